"""Reading tables: records with named columns, streamed from CSV, TSV, JSON Lines or Parquet."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from lmkit.data.readers.delimited import Dialect, filled_width, rows_with_width
from lmkit.data.readers.findings import Findings
from lmkit.data.readers.json_records import json_records, read_json, report_invalid_bytes
from lmkit.data.readers.table_format import (
    IsHeader,
    TableConfig,
    choose_dialect,
    column_name,
    header_candidates,
    header_readings,
    looks_like_data,
    missing_header_hint,
)
from lmkit.data.readers.text import TextFile
from lmkit.errors import UserError, suggestion
from lmkit.messages import excerpt, notice, warn

Record = dict[str, Any]


class TableFile:
    """A table on disk. Opening it detects its format and prints the result; `records()` then streams its rows."""

    def __init__(self, file: TextFile, is_header: IsHeader, cfg: TableConfig | None = None) -> None:
        """Open a table. See `read_table` for the arguments."""
        self.file, self.name = file, file.name
        self.dialect: Dialect | None = None  # None for JSON and Parquet
        self.spellings: dict[str, str] = {}  # from each normalized column name to the name in the file
        self._header: list[str] = []  # a name for each cell of a row; empty for a column without one
        self._has_reported = False
        if _holds_json(file):
            for _, written in self._json_objects():
                for column, key in _columns_of(tuple(written)).items():
                    self.spellings.setdefault(column, key)
        else:
            self._open_delimited(is_header, cfg or TableConfig())
        self.columns = list(self.spellings)  # normalized by `column_name`

    def records(self) -> Iterator[tuple[int, Record]]:
        """Yield each row's line number and its cells by column. The first full pass reports the rows left out."""
        findings, count = Findings(), 0
        for numbered in self._delimited_records(findings) if self.dialect else self._json_records():
            count += 1
            yield numbered
        if not count:
            raise UserError(f"{self.name} has no rows below its header.")
        if not self._has_reported:
            self._has_reported = True
            findings.report(notice, self.name)
            report_invalid_bytes(self.file)

    def column(self, name: str, flag: str) -> str:
        """Return the normalized name of the column that `flag` names, or raise a `UserError` if there is none."""
        if column_name(name) not in self.columns:
            raise self.missing_column(f"no column {name!r}.{suggestion(column_name(name), self.columns)}", flag)
        return column_name(name)

    def missing_column(self, problem: str, flag: str) -> UserError:
        """Return the error for a column that was not found. Its message is "FILE has `problem`", with a hint."""
        if self.dialect and not self.dialect.has_header:
            return UserError(f"{self.name} has {problem} Give {flag} a number from 1 to {len(self.columns)}.")
        if self.dialect and any(map(looks_like_data, self.spellings.values())):
            cells = excerpt(", ".join(self.spellings.values()), 200)
            return UserError(f"{self.name} has {problem} {missing_header_hint(self.dialect.first_line, cells, flag)}")
        shown = [excerpt(name) for name in self.spellings.values()]
        names = ", ".join(shown if len(shown) <= 20 else [*shown[:20], "..."])
        hint = " If that line is a row, add --no-header." if self.dialect else ""
        return UserError(f"{self.name} has {problem} Its header has: {names}. Name one with {flag}.{hint}")

    def report_columns(self, used: dict[str, Sequence[str | None]]) -> None:
        """Print which columns are used and which are not. `used` has them by purpose: `{"text": ["sentence"]}`."""
        roles = {role: [column for column in columns if column] for role, columns in used.items()}
        parts = [f"{role} from {self._listed(columns)}" for role, columns in roles.items() if columns]
        taken = set(itertools.chain(*roles.values()))
        unused = [repr(spelling) for column, spelling in self.spellings.items() if column not in taken]
        unused += [f"column {number} (no name)" for number, name in enumerate(self._header, 1) if not name]
        if len(unused) > 30:
            unused[30:] = [f"and {len(unused) - 30:,} more"]
        notice(f"{self.name}: {'; '.join(parts)}." + (f" Not used: {', '.join(unused)}." if unused else ""))

    def _listed(self, columns: Sequence[str]) -> str:
        noun = "column" if len(columns) == 1 else "columns"
        return f"{noun} {', '.join(repr(self.spellings[column]) for column in columns)}"

    def _open_delimited(self, is_header: IsHeader, cfg: TableConfig) -> None:
        self.dialect = dialect = choose_dialect(self.file, is_header, cfg)
        width, rows = rows_with_width(self.file, dialect)
        first = next(rows).cells[:width]
        if dialect.has_header:
            spellings = [cell.strip('"') for cell in first]
        else:
            spellings = [str(number) for number in range(1, width + 1)]
            if width > 1 and is_header([column_name(cell) for cell in first]):
                warn(f"{self.name}, line {dialect.first_line} looks like a header, and --no-header makes it a row.")
        self._header = [column_name(spelling) for spelling in spellings]
        for column, spelling in zip(self._header, spellings, strict=True):
            if column in self.spellings:
                hint = "Rename one."
                if any(map(looks_like_data, spellings)):
                    hint = missing_header_hint(dialect.first_line, excerpt(", ".join(spellings), 200), "their flags")
                raise UserError(f"{self.name}, line {dialect.first_line}: two columns are called {spelling!r}. {hint}")
            if column:
                self.spellings[column] = spelling

    def _delimited_records(self, findings: Findings) -> Iterator[tuple[int, Record]]:
        assert self.dialect is not None
        header, has_header = self._header, self.dialect.has_header
        width, rows = rows_with_width(self.file, self.dialect)
        last_row: tuple[int, list[str]] = (0, [])
        for line, cells, source in itertools.islice(rows, 1 if has_header else 0, None):
            if not any(cells):
                findings.add("blank rows, left out", f"line {line}")
                continue
            if has_header and _repeats_header(cells, header):
                if width > 1:
                    findings.add("repetitions of the header, left out", f"line {line}")
                    continue
                findings.add("rows that look like the header, kept", f"line {line}")
            if any(cells[width:]):
                findings.add(f"rows with cells beyond column {width}, which are not used", f"line {line}")
            if "\n" in source:
                findings.add("rows that span several lines", f"line {line}")
            record = dict(zip(header, cells, strict=False))
            record.pop("", None)
            last_row = line, cells
            yield line, record
        if width > 1 and "".join(last_row[1][:1]).casefold().rstrip(":") in ("total", "totals", "sum"):
            findings.add("a last row that looks like a spreadsheet's total, kept", f"line {last_row[0]}")

    def _json_records(self) -> Iterator[tuple[int, Record]]:
        for line, written in self._json_objects():
            yield line, {column: written[key] for column, key in _columns_of(tuple(written)).items()}

    def _json_objects(self) -> Iterator[tuple[int, Record]]:
        for line, value in json_records(self.file):
            if isinstance(value, dict) and value and all(_is_pandas_column(item) for item in value.values()):
                raise UserError(
                    f"{self.name} has an object for each column, not for each row. "
                    'In pandas, save it with to_json(orient="records", lines=True).'
                )
            for written in value if isinstance(value, list) else [value]:
                if not isinstance(written, dict):
                    raise UserError(
                        f"{self.file.place(line)}: a record must be a JSON object, with a key for each column."
                    )
                yield line, written


@dataclasses.dataclass
class Table:
    """A whole table in memory, as `read_table` returns it."""

    name: str
    columns: list[str]  # normalized by `column_name`
    rows: list[tuple[int, Record]]  # each row's line number, and its cells by column


def read_table(file: TextFile, is_header: IsHeader, cfg: TableConfig | None = None) -> Table:
    """Read a whole CSV, TSV, JSON Lines or Parquet table into memory, and print the format that was detected.

    Args:
        file: The file, as from `input_files` or `named_files`.
        is_header: Gets the cells of a line, in lower case and without spaces, hyphens and underscores, and returns
            whether they are the header. If it accepts none of the first 20 lines, the first line is the header.
        cfg: The user's flags for the table's format. What they leave open is detected.

    Returns:
        A table with `name`, `columns` (normalized as for `is_header`) and `rows`. A row is a pair of its line number
            and a dict from column to cell.
    """
    table = TableFile(file, is_header, cfg)
    return Table(table.name, table.columns, list(table.records()))


def read_grid(file: TextFile, cfg: TableConfig | None = None) -> list[list[str]]:
    """Return the cells of a CSV, TSV or Parquet file as a list of rows, the header first. Rows may differ in length.

    Args:
        file: The file, as from `input_files` or `named_files`.
        cfg: The user's flags for the table's format. What they leave open is detected.
    """
    if file.is_parquet:
        records = [record for _, record in read_json(file)]
        cells = [["" if value is None else str(value) for value in record.values()] for record in records]
        return [list(record) for record in records[:1]] + cells
    cfg = cfg or TableConfig()
    widths = [filled_width(next(header_readings(line, file, cfg))[1]) for _, line in header_candidates(file)]
    has_columns = 2 * widths.count(1) <= len(widths)
    # A title has one cell, so the header is the first line that has more.
    dialect = choose_dialect(file, lambda cells: not has_columns or filled_width(list(cells)) > 1, cfg, is_ragged=True)
    grid = [row.cells for row in rows_with_width(file, dialect)[1] if any(row.cells)]
    report_invalid_bytes(file)
    width = max(map(filled_width, grid), default=0)
    if not dialect.has_header:
        grid.insert(0, [""] * width)
    return [cells[:width] for cells in grid]


@functools.lru_cache(64)
def _columns_of(keys: tuple[str, ...]) -> dict[str, str]:
    """Map normalized column names to a JSON object's keys. Of `id` and `_id`, the shorter key becomes `id`."""
    owners: dict[str, str] = {}
    for key in sorted(keys, key=lambda key: (len(key), key != key.casefold())):
        owners.setdefault(column_name(key), key)
    return {column_name(key) if owners[column_name(key)] == key else key: key for key in keys}


def _is_pandas_column(value: Any) -> bool:
    """Return whether a JSON value is a column as pandas saves it by default: an object keyed by row number."""
    return isinstance(value, dict) and bool(value) and all(key.isdigit() for key in value)


def _holds_json(file: TextFile) -> bool:
    first = next((line.lstrip() for _, line in file.lines() if line.strip()), None)
    if first is None:
        raise UserError(f"{file.name} is empty. Give a file with a header and rows.")
    return file.is_json or first.startswith(('{"', "[{"))


def _repeats_header(cells: list[str], header: list[str]) -> bool:
    """Return whether a row is a copy of the header, as in files that were concatenated."""
    for cell, name in zip(cells, header, strict=False):
        if len(cell) > 2 * len(name) + 2 or column_name(cell) != name:  # the length is much quicker to compare
            return False
    return True
