"""Tables: records with named columns, streamed from CSV, TSV, JSON Lines or Parquet."""

import contextlib
import csv
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lmkit.config import option
from lmkit.data.readers.delimited import (
    Dialect,
    DialectMismatch,
    Quoting,
    choose_quoting,
    filled_width,
    rows_with_width,
)
from lmkit.data.readers.findings import Findings
from lmkit.data.readers.json_records import json_records, read_json, report_invalid_bytes
from lmkit.data.readers.text import TextFile
from lmkit.errors import UserError, suggestion
from lmkit.messages import excerpt, notice, warn

Record = dict[str, Any]
IsHeader = Callable[[Sequence[str]], bool]

_HEADER_LINES = 20  # the header is looked for in so many lines
_SEPARATORS = {"tab": "\t", "comma": ",", "semicolon": ";", "bar": "|"}


@dataclasses.dataclass(kw_only=True)
class TableConfig:
    """The flags that say how CSV and TSV files are read. Mix it into a `FilesConfig`, and give it to `read_table`."""

    column_separator: str | None = option(
        None, "what stands between the cells of a table: tab, comma, or one character (default: as in the header)"
    )
    quoting: Quoting | None = option(
        None,
        'how a table\'s cells hold a quotation mark: doubled as "", escaped as \\", or with none, as ordinary text '
        "(default: the one that fits the file)",
    )
    no_header: bool = option(False, "the tables have no header, so their columns are numbered from 1")
    header_line: int | None = option(
        None, "the number of the header's line (default: the first line with the columns' names)", min=1
    )


@functools.lru_cache(1024)
def column_name(name: str) -> str:
    """Return the form in which column names are compared: without case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", name.replace("\ufeff", "")).casefold()


class TableFile:
    """A table on disk. Opening it decides how to read it, and prints that; each `records()` is one pass."""

    def __init__(self, file: TextFile, is_header: IsHeader, cfg: TableConfig | None = None) -> None:
        """`is_header` gets the cells of a line, as `column_name` gives them, and says whether they are the header."""
        self.file, self.name = file, file.name
        self.dialect: Dialect | None = None  # None for JSON and Parquet
        self.spellings: dict[str, str] = {}  # each column's name as the file has it
        self._header: list[str] = []  # a name for each cell of a row; empty for a column without one
        self._has_reported = False
        if _holds_json(file):
            for _, written in self._json_objects():
                for column, key in _columns_of(tuple(written)).items():
                    self.spellings.setdefault(column, key)
        else:
            self._open_delimited(is_header, cfg or TableConfig())
        self.columns = list(self.spellings)  # as `column_name` gives them

    def records(self) -> Iterator[tuple[int, Record]]:
        """Yield each row with the number of its line. The first whole pass reports the rows that were left out."""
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
        """Return the column that a flag names, or raise a `UserError` if the table lacks it."""
        if column_name(name) not in self.columns:
            raise self.missing_column(f"no column {name!r}.{suggestion(column_name(name), self.columns)}", flag)
        return column_name(name)

    def missing_column(self, problem: str, flag: str) -> UserError:
        """Return the error for a column that was not found. `problem` is what follows "FILE has"."""
        if self.dialect and not self.dialect.has_header:
            return UserError(f"{self.name} has {problem} Give {flag} a number from 1 to {len(self.columns)}.")
        names = excerpt(", ".join(self.spellings.values()), 200)
        if self.dialect and any(map(_looks_like_data, self.spellings.values())):
            return UserError(f"{self.name} has {problem} {_header_is_missing(self.dialect.first_line, names, flag)}")
        hint = " If that line is a row, add --no-header." if self.dialect else ""
        return UserError(f"{self.name} has {problem} Its header has: {names}. Name one with {flag}.{hint}")

    def report_columns(self, used: dict[str, Sequence[str | None]]) -> None:
        """Print which columns are used for what, as in `{"text": ["sentence"]}`, and which are not used."""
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
        self.dialect = dialect = _choose_dialect(self.file, is_header, cfg)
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
                if any(map(_looks_like_data, spellings)):
                    hint = _header_is_missing(dialect.first_line, excerpt(", ".join(spellings), 200), "their flags")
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
    """A table in memory."""

    name: str
    columns: list[str]  # as `column_name` gives them
    rows: list[tuple[int, Record]]  # each with the number of its line


def read_table(file: TextFile, is_header: IsHeader, cfg: TableConfig | None = None) -> Table:
    """Read a whole table into memory. Its header is the first line that `is_header` accepts, or else the first line."""
    table = TableFile(file, is_header, cfg)
    return Table(table.name, table.columns, list(table.records()))


def read_grid(file: TextFile, cfg: TableConfig | None = None) -> list[list[str]]:
    """Return the cells of a CSV, TSV or Parquet file, the header first. Rows may differ in length."""
    if file.is_parquet:
        records = [record for _, record in read_json(file)]
        cells = [["" if value is None else str(value) for value in record.values()] for record in records]
        return [list(record) for record in records[:1]] + cells
    cfg = cfg or TableConfig()
    widths = [filled_width(next(_splits(line, file, cfg))[1]) for _, line in _first_lines(file)]
    has_columns = 2 * widths.count(1) <= len(widths)
    # A title has one cell, so the header is the first line that has more.
    dialect = _choose_dialect(file, lambda cells: not has_columns or filled_width(list(cells)) > 1, cfg, is_ragged=True)
    grid = [row.cells for row in rows_with_width(file, dialect)[1] if any(row.cells)]
    report_invalid_bytes(file)
    width = max(map(filled_width, grid), default=0)
    header = [] if dialect.has_header else [[""] * width]
    return header + [cells[:width] for cells in grid]


def has_column(file: TextFile, name: str) -> bool:
    """Return whether one of the file's first lines, taken as a header, has a column of that name."""
    splits = (split for _, line in _first_lines(file) for split in _splits(line, file, TableConfig()))
    return any(column_name(name) in cells for _, cells in splits)


@functools.lru_cache(64)
def _columns_of(keys: tuple[str, ...]) -> dict[str, str]:
    """Return the key of each column of a JSON object. Of keys such as `id` and `_id`, the shorter gets the name."""
    owners: dict[str, str] = {}
    for key in sorted(keys, key=lambda key: (len(key), key != key.casefold())):
        owners.setdefault(column_name(key), key)
    return {column_name(key) if owners[column_name(key)] == key else key: key for key in keys}


def _is_pandas_column(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(key.isdigit() for key in value)


def _holds_json(file: TextFile) -> bool:
    first = next((line.lstrip() for _, line in file.lines() if line.strip()), None)
    if first is None:
        raise UserError(f"{file.name} is empty. Give a file with a header and rows.")
    return file.is_json or first.startswith(('{"', "[{"))


def _choose_dialect(file: TextFile, is_header: IsHeader, cfg: TableConfig, is_ragged: bool = False) -> Dialect:
    """Decide whatever the flags leave open, and print the result as flags."""
    if cfg.no_header and cfg.header_line:
        raise UserError("--no-header and --header-line exclude each other. Keep one.")
    lines = _first_lines(file, cfg)
    if not lines:
        raise UserError(f"{file.name} is empty, or ends before --header-line. Give a file with a header and rows.")
    if cfg.no_header:
        dialect = _dialect_without_header(file, lines, cfg, is_ragged)
    else:
        splits = [(number, *split) for number, line in lines for split in _splits(line, file, cfg)]
        number, separator, cells = next((split for split in splits if is_header(split[2])), splits[0])
        written = [cell.strip(' "') for cell in dict(lines)[number].split(separator)]
        if len(cells) == len(splits[0][2]) and any(map(_looks_like_data, written)):
            number, separator, cells = splits[0]  # it is one row among others, which happens to hold a column's name
        try:
            dialect = _with_quoting(file, Dialect(separator, "double", number, True, is_ragged), cfg)
        except UserError as error:
            written = [cell.strip(' "') for cell in lines[0][1].split(separator)]
            if is_header(cells) or not any(map(_looks_like_data, written)):
                raise
            hint = _header_is_missing(number, excerpt(", ".join(written), 200), "their flags")
            raise UserError(f"{error}\n{hint}") from None
    names = {separator: name for name, separator in _SEPARATORS.items()}
    header = f"--header-line {dialect.first_line}" if dialect.has_header else "--no-header"
    separator = names.get(dialect.separator, repr(dialect.separator))
    notice(f"{file.name}: read with --column-separator {separator} --quoting {dialect.quoting} {header}.")
    above = [(number, line) for number, line in _first_lines(file) if number < dialect.first_line]
    if above:
        number, line = above[0]
        notice(
            f"{file.name}: the header is on line {dialect.first_line}, so the lines above it are left out, "
            f"from line {number} on: {excerpt(line)}"
        )
    return dialect


def _with_quoting(file: TextFile, dialect: Dialect, cfg: TableConfig) -> Dialect:
    return dialect._replace(quoting=cfg.quoting) if cfg.quoting else choose_quoting(file, dialect)


def _dialect_without_header(file: TextFile, lines: list[tuple[int, str]], cfg: TableConfig, is_ragged: bool) -> Dialect:
    """No header shows the separator, so each one in the first lines is tried on the whole file."""
    number, text = lines[0][0], "".join(line for _, line in lines)
    if cfg.column_separator:
        separators = [_named_separator(cfg.column_separator)]
    elif file.suffix == ".tsv":
        separators = ["\t"]
    else:
        usual = "," if file.suffix == ".csv" else "\t"
        present = [separator for separator in _SEPARATORS.values() if separator in text]
        separators = list(dict.fromkeys([usual, *present]))
    dialects = [Dialect(separator, "double", number, False, is_ragged) for separator in separators]
    fitting = []
    for dialect in dialects if len(dialects) > 1 else []:
        with contextlib.suppress(DialectMismatch):
            dialect = _with_quoting(file, dialect, cfg)
            width, rows = rows_with_width(file, dialect)
            if sum(1 for _ in rows) and width > 1:
                fitting.append(dialect)
    if len(fitting) > 1:
        raise UserError(
            f"{file.name} can be read in two ways: its cells may be separated by {fitting[0].separator!r} or by "
            f"{fitting[1].separator!r}. Name the right one with --column-separator."
        )
    if fitting:
        return fitting[0]
    # Either the table has one column, or it has a mistake, which is then reported for the likeliest separator.
    in_every_line = [each for each in dialects if all(each.separator in line for _, line in lines)]
    return _with_quoting(file, (in_every_line or dialects)[0], cfg)


def _first_lines(file: TextFile, cfg: TableConfig | None = None) -> list[tuple[int, str]]:
    """Return the numbered lines that may be the header."""
    if cfg and cfg.header_line:
        return list(itertools.islice(file.lines(), cfg.header_line - 1, cfg.header_line))
    blank = "".join(_SEPARATORS.values()) + ' "'
    if cfg and cfg.no_header:  # a first row may consist of these characters
        blank = " "
    return list(itertools.islice(((n, line) for n, line in file.lines() if line.strip(blank)), _HEADER_LINES))


def _splits(line: str, file: TextFile, cfg: TableConfig) -> Iterator[tuple[str, list[str]]]:
    """Yield each separator that the line may have, the likeliest first, with the column names that it gives."""
    usual = "," if file.suffix == ".csv" else "\t"
    if cfg.column_separator:
        separators = [_named_separator(cfg.column_separator)]
    else:
        present = [separator for separator in _SEPARATORS.values() if separator in re.sub(r'"[^"]*"', "", line)]
        separators = sorted(present, key=lambda each: (each != "\t", -line.count(each))) or [usual]
    for separator in separators:
        cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])
        yield separator, [column_name(cell) for cell in cells]


def _named_separator(name: str) -> str:
    separator = (_SEPARATORS | {"\\t": "\t"}).get(name.lower(), name)
    if len(separator) != 1 or separator in '"\\\r\n':
        raise UserError(f"--column-separator is {name!r}, but must be {', '.join(_SEPARATORS)} or one character.")
    return separator


def _repeats_header(cells: list[str], header: list[str]) -> bool:
    """Files that were joined end to end have a header for each."""
    for cell, name in zip(cells, header, strict=False):
        if len(cell) > 2 * len(name) + 2 or column_name(cell) != name:  # the length is much quicker to compare
            return False
    return True


def _looks_like_data(cell: str) -> bool:
    """Return whether a cell is a number or a sentence, as the names of columns seldom are."""
    return bool(re.fullmatch(r"[-+]?[\d.,]+|.*[.!]|(\S+\s+){3,}\S+", cell, re.DOTALL))


def _header_is_missing(line: int, cells: str, flag: str) -> str:
    return (
        f"The header seems to be missing, since line {line} looks like a row: {cells}. "
        f"Add --no-header, and give the columns by number, from 1, with {flag}."
    )
