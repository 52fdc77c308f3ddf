"""Reading tables, and the passages that their cells link to."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import lmkit

_DELIMITED = (".csv", ".tsv", ".tab", ".txt")


class Cell(NamedTuple):
    """A table cell's text, and its links, such as `/wiki/London`."""

    text: str
    links: tuple[str, ...] = ()


@dataclasses.dataclass
class LinkedTable:
    """A table with the passages that its cells link to."""

    name: str
    rows: list[list[Cell]]  # the header comes first, and all rows have the same length
    passages: dict[str, str] = dataclasses.field(default_factory=dict)  # by link

    @property
    def texts(self) -> list[list[str]]:
        return [[cell.text for cell in row] for row in self.rows]


@dataclasses.dataclass
class TablesConfig(lmkit.TableConfig, lmkit.FilesConfig):
    """Options for reading tables and their linked passages."""

    tables: list[str] = lmkit.option(
        [],
        "files of tables: JSON Lines with the keys uid, header and data, or CSV files that are one table each",
        many=True,
    )
    passages: list[str] = lmkit.option(
        [], "JSON Lines with the keys table_id and passages, which gives the text of each link in that table", many=True
    )
    valid_share: float = lmkit.option(
        0.05, "the share of the --passages whose sentences go into the validation split", min=0, max=0.9
    )


def title_of(link: str) -> str:
    """Return the title in a link: `New York` for `/wiki/New_York`."""
    return unquote(link.partition("/wiki/")[2] or link).partition("#")[0].replace("_", " ")


def _is_grid(file: lmkit.TextFile) -> bool:
    """Return whether the file is itself one table, such as a CSV file, and not a list of table records."""
    if file.is_parquet:
        return not any({"header", "data"} <= row.keys() for _, row in itertools.islice(lmkit.read_json(file), 1))
    return file.suffix in _DELIMITED


def read_tables(
    files: Sequence[lmkit.TextFile],
    passage_files: Sequence[lmkit.TextFile],
    repairs: lmkit.Findings,
    cfg: lmkit.TableConfig | None = None,
) -> dict[str, LinkedTable]:
    """Return the tables by name, with their passages. What is repaired or left out is added to `repairs`."""
    tables: dict[str, LinkedTable] = {}
    for where, name, rows in (found for file in files for found in _tables_of(file, cfg)):
        if name in tables:
            raise lmkit.UserError(f"{where}: a second table is called {name!r}. Give each its own uid.")
        if not any(cell.text for row in rows[1:] for cell in row):
            repairs.add("tables without text below the header, left out", f"{where} ({name})")
            continue
        if len({len(row) for row in rows}) > 1:
            repairs.add("tables with ragged rows, filled with empty cells", f"{where} ({name})")
        width = max(map(len, rows))
        tables[name] = LinkedTable(name, [row + [Cell("")] * (width - len(row)) for row in rows])
    if not tables:
        raise lmkit.UserError(f"{', '.join(file.name for file in files)}: there is no table with any text.{repairs}")
    _add_passages(tables, passage_files, repairs)
    return tables


def _tables_of(file: lmkit.TextFile, cfg: lmkit.TableConfig | None) -> Iterator[tuple[str, str, list[list[Cell]]]]:
    if _is_grid(file):
        rows = [[Cell(text) for text in row] for row in lmkit.read_grid(file, cfg)]
        yield file.name, Path(file.name).name.partition(".")[0], rows
        return
    for number, (line, record) in enumerate(lmkit.read_json(file)):
        where = f"{file.name}, line {line}"
        if not isinstance(record, dict) or not {"header", "data"} <= record.keys():
            raise lmkit.UserError(f"{where} is not a table. It needs the keys uid, header and data.")
        written = [record["header"] or [], *(record["data"] if isinstance(record["data"], list) else [None])]
        if not all(isinstance(row, list) for row in written):
            raise lmkit.UserError(f"{where}: the header and each row of data must be a list of cells.")
        name = record.get("uid", record.get("table_id", record.get("id", number)))
        yield where, str(name), [[_cell(cell, where) for cell in row] for row in written]


def _cell(value: Any, where: str) -> Cell:
    """Parse a cell that is written as `[text, [link, ...]]`, or as its text alone."""
    text, links = value if isinstance(value, list) and len(value) == 2 else (value, [])
    if not isinstance(links or [], list):
        raise lmkit.UserError(f'{where}: a cell must be its text, or [text, ["/wiki/Link", ...]].')
    return Cell(
        lmkit.checked_text("" if text is None else text, f"{where}: a cell").strip(),
        tuple(lmkit.checked_text(link, f"{where}: a link") for link in links or ()),
    )


def _add_passages(tables: dict[str, LinkedTable], files: Sequence[lmkit.TextFile], repairs: lmkit.Findings) -> None:
    """Fill each table's `passages` with the texts in `files` that its cells link to. A link's first text wins."""
    texts: dict[str, str] = {}
    for file in files:
        for line, record in lmkit.read_json(file):
            where = f"{file.name}, line {line}"
            passages = record.get("passages", record) if isinstance(record, dict) else None
            if not isinstance(passages, dict):
                raise lmkit.UserError(f'{where} must be {{"table_id": ..., "passages": {{LINK: TEXT, ...}}}}.')
            for link, value in passages.items():
                text = lmkit.checked_text("" if value is None else value, f"{where}: the passage of {link}")
                if text.strip() and texts.setdefault(link, text) != text:
                    repairs.add("second, different passages of a link, left out", f"{where} ({link})")
    used = set()
    for table in tables.values():
        for link in dict.fromkeys(link for row in table.rows for cell in row for link in cell.links):
            if link in texts:
                table.passages[link] = texts[link]
                used.add(link)
            elif files:
                repairs.add("links without a passage", f"{table.name} ({link})")
    for link in texts:
        if link not in used:
            repairs.add("passages that no table links to, left out", link)
