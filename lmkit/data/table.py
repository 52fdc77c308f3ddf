"""Records with named columns, from TSV, CSV or JSON Lines as people save them."""

import csv
import dataclasses
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lmkit.data.text import TextFile
from lmkit.errors import UserError
from lmkit.messages import excerpt, notice

MAX_CHARACTERS = 1 << 30  # a table is held in memory
_TITLE_LINES = 20  # that may stand above the header
_DECODER, _GAP = json.JSONDecoder(strict=False), re.compile(r"[\s\ufeff]*")
_DELIMITERS = "\t,;|"


def column_name(name: str) -> str:
    """Case, spaces and hyphens do not tell columns apart."""
    return re.sub(r"[\s_-]+", "", name.replace("\ufeff", "")).casefold()


@dataclasses.dataclass
class Table:
    name: str
    columns: list[str]  # as `column_name` gives them
    rows: list[tuple[int, dict[str, Any]]]  # each with its line's number


def whole_text(file: TextFile) -> str:
    """All of a file, unless it is too large to hold in memory."""
    parts, size = [], 0
    for first, text in file.chunks():
        parts.append(file.checked(first, text).decode())
        if (size := size + len(text)) > MAX_CHARACTERS:
            raise UserError(f"{file.name} is over the limit of {MAX_CHARACTERS:,} characters. Split it into files.")
    if file.bad_lines:
        notice(f"{file.name}: {file.bad_lines:,} lines had invalid bytes (--encoding-errors {file.on_error}).")
    return "".join(parts)


def json_values(text: str, name: str, first: int = 1) -> Iterator[tuple[int, Any]]:
    """Each value of a JSON or JSON Lines text, with the line that it starts on."""
    place, line = 0, first
    while (start := _GAP.match(text, place).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", place, start)
        try:
            value, place = _DECODER.raw_decode(text, start)
        except RecursionError:
            raise UserError(f"{name}, line {line} is nested too deeply (the limit is about 1,000 levels).") from None
        except ValueError as error:
            where = f"{name}, line {line}" if text.startswith("\n{", text.find("\n", start)) else None
            where = where or f"{name}, line {first - 1 + getattr(error, 'lineno', line - first + 1)}"
            raise UserError(f"{where} is not valid JSON ({getattr(error, 'msg', error)}). Mend it.") from None
        yield line, value
        line += text.count("\n", start, place)


def read_json(file: TextFile, on_bad_line: Callable[[str], None] | None = None) -> Iterator[tuple[int, Any]]:
    """The records of JSON Lines, which is streamed, or of a JSON array, each with the number of its line.

    `on_bad_line` gets the message about a line that is no JSON, in place of an error.
    """
    lines = ((number, line) for number, line in file.lines() if line.strip("\ufeff \t"))
    for count, (number, line) in enumerate(lines):
        if not count and (line.strip() == "{" or line.lstrip().startswith("[")):
            values = json_values(whole_text(file), file.name)
            yield from ((at, item) for at, value in values for item in (value if isinstance(value, list) else [value]))
            return
        try:
            yield from json_values(line, file.name, number)
        except UserError as error:
            if on_bad_line is None:
                raise
            on_bad_line(str(error))
    if file.bad_lines:
        notice(f"{file.name}: {file.bad_lines:,} lines had invalid bytes (--encoding-errors {file.on_error}).")


def read_grid(file: TextFile) -> list[list[str]]:
    """The cells of a CSV or TSV file as they are written, the header first. Rows may differ in length."""
    if file.is_parquet:
        records = [record for _, record in read_json(file)]
        return [list(record) for record in records[:1]] + [
            ["" if v is None else str(v) for v in r.values()] for r in records
        ]
    lines = whole_text(file).split("\n")[:-1]
    filled = [number for number, line in enumerate(lines) if line.strip(_DELIMITERS + ' "')][:_TITLE_LINES]
    if not filled:
        raise UserError(f"{file.name} is empty. Give a file with a header and rows.")
    splits = {number: _split_header(lines[number], file) for number in filled}
    widths = {number: _width(lines[number], splits[number][0]) for number in filled}
    usual = max(widths.values(), key=lambda width: (list(widths.values()).count(width), width))
    first = next(number for number in filled if widths[number] >= min(usual, 2))  # a title has one cell
    if first > filled[0]:
        notice(f"{file.name}: the header is on line {first + 1}; what stands above it is left out.")
    delimiter, header = splits[first]
    rows = _cells(lines, first, first, delimiter, len(header), file.name)
    grid = [[cell.strip() for cell in cells] for _, cells in rows if any(cell.strip() for cell in cells)]
    width = max((place for cells in grid for place, cell in enumerate(cells, 1) if cell), default=0)
    return [cells[:width] for cells in grid]


def _width(line: str, delimiter: str) -> int:
    """Up to the last cell that is filled."""
    return len(re.sub(r'"[^"]*"', "x", line).rstrip(delimiter + " ").split(delimiter))


def has_column(file: TextFile, name: str) -> bool:
    lines = itertools.islice(file.lines(), _TITLE_LINES)
    return any(column_name(name) in _split_header(line, file)[1] for _, line in lines)


def read_table(file: TextFile, is_header: Callable[[Sequence[str]], bool]) -> Table:
    """The header is the first line that `is_header` accepts, or else the first line."""
    text = whole_text(file)
    if not text.strip():
        raise UserError(f"{file.name} is empty. Give a file with a header and rows.")
    is_json = file.is_json or text.lstrip().startswith(('{"', "[{"))
    table = _from_json(text, file.name) if is_json else _from_delimited(text, file, is_header)
    if not table.rows:
        raise UserError(f"{file.name} has no rows below its header.")
    return table


def _from_json(text: str, name: str) -> Table:
    rows = []
    for line, value in json_values(text, name):
        for record in value if isinstance(value, list) else [value]:
            if not isinstance(record, dict):
                raise UserError(f"{name}, line {line}: a record must be a JSON object, with a key for each column.")
            rows.append((line, {column_name(key): item for key, item in record.items()}))
    return Table(name, list(dict.fromkeys(key for _, record in rows for key in record)), rows)


def _from_delimited(text: str, file: TextFile, is_header: Callable[[Sequence[str]], bool]) -> Table:
    lines, name = text.split("\n")[:-1], file.name
    filled = [number for number, line in enumerate(lines[:_TITLE_LINES]) if line.strip(_DELIMITERS + ' "')] or [0]
    first, (delimiter, header) = next(
        ((number, split) for number in filled if is_header((split := _split_header(lines[number], file))[1])),
        (filled[0], _split_header(lines[filled[0]], file)),
    )
    if first > filled[0]:
        notice(f"{name}: the header is on line {first + 1}; what stands above it is left out.")
    if repeated := [column for number, column in enumerate(header) if column and column in header[:number]]:
        raise UserError(f"{name}, line {first + 1}: two columns are called {repeated[0]!r}. Rename one.")
    rows = []
    for line, cells in _cells(lines, first, first + 1, delimiter, len(header), name):
        named = len(header) - next((n for n, column in enumerate(reversed(header)) if column), 0)
        if not any(cell.strip() for cell in cells) or [column_name(cell) for cell in cells] == header:
            continue
        if len(cells) < named or any(cell.strip() for cell in cells[named:]):
            raise UserError(
                f"{name}, line {line} has {len(cells)} cells, and the header has {named}: {excerpt(lines[line - 1])}. "
                f"Put quotes around a cell that holds {delimiter!r}."
            )
        rows.append((line, {column: cell.strip() for column, cell in zip(header, cells, strict=False) if column}))
    return Table(name, [column for column in header if column], rows)


def _split_header(line: str, file: TextFile) -> tuple[str, list[str]]:
    """With a single column, a .csv file still has quotes, and any other file has none."""
    fallback = "," if file.suffix == ".csv" else "\t"
    delimiter = "\t" if "\t" in line else max(fallback + _DELIMITERS, key=line.count)
    return delimiter, [column_name(cell.strip().strip('"')) for cell in line.split(delimiter)]


def _cells(
    lines: list[str], header: int, first: int, delimiter: str, width: int, name: str
) -> Iterator[tuple[int, list[str]]]:
    """The rows from `lines[first]` on, with the numbers of their lines."""
    body = lines[first:]
    # GLUE's files have no quoting: a quotation mark there is text, and need not be closed.
    if delimiter == "\t" and all(line.count("\t") == width - 1 for line in body if line.strip()):
        all_quoted = lines[header].startswith('"')
        for number, line in enumerate(body, first + 1):
            yield number, [_unquoted(cell, all_quoted) for cell in line.split("\t")]
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    reader = csv.reader(io.StringIO("\n".join(body) + "\n"), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    start = first + 1
    for cells in reader:
        if first + reader.line_num >= len(lines) and cells and cells[-1].endswith("\n"):
            raise UserError(
                f"{name}, line {start}: a quotation mark opens a cell and is never closed. Double it, or close it."
            )
        yield start, cells
        start = first + 1 + reader.line_num


def _unquoted(cell: str, always: bool) -> str:
    """A spreadsheet puts quotes around a cell that holds one, and doubles those inside."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell)
    return quoted[1].replace('""', '"') if quoted and (always or '""' in quoted[1]) else cell
