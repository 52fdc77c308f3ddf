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
    text: str
    links: tuple[str, ...] = ()


@dataclasses.dataclass
class LinkedTable:
    name: str
    rows: list[list[Cell]]  # the header first; all of one length
    passages: dict[str, str] = dataclasses.field(default_factory=dict)  # by link

    @property
    def texts(self) -> list[list[str]]:
        return [[cell.text for cell in row] for row in self.rows]


@dataclasses.dataclass
class TablesConfig(lmkit.TableConfig, lmkit.FilesConfig):
    """Input and output"""

    tables: list[str] = lmkit.option([], "JSON Lines with uid, header and data, or CSV files", many=True)
    passages: list[str] = lmkit.option([], "JSON Lines with table_id and the passages of its links", many=True)
    valid_share: float = lmkit.option(0.05, "the share that is held out, without a --validpref", min=0, max=0.9)


def title_of(link: str) -> str:
    return unquote(link.partition("/wiki/")[2] or link).partition("#")[0].replace("_", " ")


def _is_grid(file: lmkit.TextFile) -> bool:
    """Whether the file is one table, and not a record for each."""
    if file.is_parquet:
        return not any({"header", "data"} <= row.keys() for _, row in itertools.islice(lmkit.read_json(file), 1))
    return file.suffix in _DELIMITED


def read_tables(
    files: Sequence[lmkit.TextFile],
    passage_files: Sequence[lmkit.TextFile],
    mended: lmkit.Findings,
    cfg: lmkit.TableConfig | None = None,
) -> dict[str, LinkedTable]:
    tables: dict[str, LinkedTable] = {}
    for where, name, rows in (found for file in files for found in _tables_of(file, cfg)):
        if name in tables:
            raise lmkit.UserError(f"{where}: a second table is called {name!r}. Give each its own uid.")
        if not any(cell.text for row in rows[1:] for cell in row):
            mended.add("tables without text below the header, left out", f"{where} ({name})")
            continue
        if len({len(row) for row in rows}) > 1:
            mended.add("tables with ragged rows, filled with empty cells", f"{where} ({name})")
        width = max(map(len, rows))
        tables[name] = LinkedTable(name, [row + [Cell("")] * (width - len(row)) for row in rows])
    if not tables:
        raise lmkit.UserError(f"{', '.join(file.name for file in files)}: there is no table with any text.{mended}")
    _add_passages(tables, passage_files, mended)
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
    """`[text, [link, ...]]`, or the text alone."""
    text, links = value if isinstance(value, list) and len(value) == 2 else (value, [])
    if not isinstance(links or [], list):
        raise lmkit.UserError(f'{where}: a cell must be its text, or [text, ["/wiki/Link", ...]].')
    return Cell(
        lmkit.checked_text("" if text is None else text, f"{where}: a cell").strip(),
        tuple(lmkit.checked_text(link, f"{where}: a link") for link in links or ()),
    )


def _add_passages(tables: dict[str, LinkedTable], files: Sequence[lmkit.TextFile], mended: lmkit.Findings) -> None:
    """A link has one passage, whichever table's record brings it."""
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
                    mended.add("second, different passages of a link, left out", f"{where} ({link})")
    used = set()
    for table in tables.values():
        for link in dict.fromkeys(link for row in table.rows for cell in row for link in cell.links):
            if link in texts:
                table.passages[link] = texts[link]
                used.add(link)
            elif files:
                mended.add("links without a passage", f"{table.name} ({link})")
    for link in (link for link in texts if link not in used):
        mended.add("passages that no table links to, left out", link)
