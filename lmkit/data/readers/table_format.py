"""The format of a CSV or TSV file: the flags that set its separator, quoting and header, and their detection."""

import contextlib
import csv
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from lmkit.config import option
from lmkit.data.readers.delimited import Dialect, DialectMismatch, Quoting, choose_quoting, rows_with_width
from lmkit.data.readers.text import TextFile
from lmkit.errors import UserError
from lmkit.messages import excerpt, notice

ID_COLUMNS = ("id", "idx", "index", "guid", "uid", "pairid")  # the usual names of a column with each row's id
IsHeader = Callable[[Sequence[str]], bool]

_HEADER_LINES = 20  # the header must be among this many first lines
_SEPARATORS = {"tab": "\t", "comma": ",", "semicolon": ";", "bar": "|"}


@dataclasses.dataclass(kw_only=True)
class TableConfig:
    """The options that say how CSV and TSV files are read. Mix it into a `FilesConfig`, and pass it to `read_table`."""

    column_separator: str | None = option(
        None,
        "the separator of a table's cells: tab, comma, semicolon, bar, or any one character (default: detected from "
        "the header)",
    )
    quoting: Quoting | None = option(
        None,
        'how a table writes a quotation mark inside a cell: double writes "", backslash writes \\", and none means '
        "that cells are never quoted (default: detected from the file)",
    )
    no_header: bool = option(False, "read tables as having no header; their columns are then numbered from 1")
    header_line: int | None = option(
        None,
        "the number of the line that holds a table's header, from 1 (default: the first line with the expected "
        "column names)",
        min=1,
    )


@functools.lru_cache(1024)
def column_name(name: str) -> str:
    """Return a column's normalized name: in lower case, and without spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", name.replace("\ufeff", "")).casefold()


def has_column(file: TextFile, name: str) -> bool:
    """Return whether one of the file's first lines, taken as a header, has a column of that name."""
    splits = (split for _, line in header_candidates(file) for split in header_readings(line, file, TableConfig()))
    return any(column_name(name) in cells for _, cells in splits)


def choose_dialect(file: TextFile, is_header: IsHeader, cfg: TableConfig, is_ragged: bool = False) -> Dialect:
    """Return the file's separator, quoting and header line, detecting what `cfg` leaves open, and print them.

    With `is_ragged`, rows may have any number of cells.
    """
    if cfg.no_header and cfg.header_line:
        raise UserError("--no-header and --header-line exclude each other. Keep one.")
    lines = header_candidates(file, cfg)
    if not lines:
        raise UserError(f"{file.name} is empty, or ends before --header-line. Give a file with a header and rows.")
    if cfg.no_header:
        dialect = _dialect_without_header(file, lines, cfg, is_ragged)
    else:
        splits = [(number, *split) for number, line in lines for split in header_readings(line, file, cfg)]
        number, separator, cells = next((split for split in splits if is_header(split[2])), splits[0])
        written = [cell.strip(' "') for cell in dict(lines)[number].split(separator)]
        if len(cells) == len(splits[0][2]) and any(map(looks_like_data, written)):
            number, separator, cells = splits[0]  # the line is a row of data that happens to hold a column's name
        try:
            dialect = _with_quoting(file, Dialect(separator, "double", number, True, is_ragged), cfg)
        except UserError as error:
            written = [cell.strip(' "') for cell in lines[0][1].split(separator)]
            if is_header(cells) or not any(map(looks_like_data, written)):
                raise
            hint = missing_header_hint(number, excerpt(", ".join(written), 200), "their flags")
            raise UserError(f"{error}\n{hint}") from None
    names = {separator: name for name, separator in _SEPARATORS.items()}
    header = f"--header-line {dialect.first_line}" if dialect.has_header else "--no-header"
    separator = names.get(dialect.separator, repr(dialect.separator))
    notice(f"{file.name}: read with --column-separator {separator} --quoting {dialect.quoting} {header}.")
    above = [(number, line) for number, line in header_candidates(file) if number < dialect.first_line]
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
    """Return the dialect of a table without a header, by trying each possible separator on the whole file."""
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
    if len(dialects) == 1:
        return _with_quoting(file, dialects[0], cfg)
    fitting = []
    for dialect in dialects:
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


def header_candidates(file: TextFile, cfg: TableConfig | None = None) -> list[tuple[int, str]]:
    """Return (line number, text) for the lines that may be a table's header: the first 20 that are not blank.

    With `--header-line`, only that line is returned.
    """
    if cfg and cfg.header_line:
        return list(itertools.islice(((n, line) for n, line in file.lines() if n >= cfg.header_line), 1))
    blank = "".join(_SEPARATORS.values()) + ' "'
    if cfg and cfg.no_header:  # a first row may consist of these characters
        blank = " "
    return list(itertools.islice(((n, line) for n, line in file.lines() if line.strip(blank)), _HEADER_LINES))


def header_readings(line: str, file: TextFile, cfg: TableConfig) -> Iterator[tuple[str, list[str]]]:
    """Yield each separator that a header line may have, the likeliest first, with the column names it gives."""
    usual = "," if file.suffix == ".csv" else "\t"
    if cfg.column_separator:
        separators = [_named_separator(cfg.column_separator)]
    else:
        present = [separator for separator in _SEPARATORS.values() if separator in re.sub(r'"[^"]*"', "", line)]
        separators = sorted(present, key=lambda each: (each != "\t", -line.count(each))) or [usual]
        for separator in separators:
            # A spreadsheet fills a title's row with empty cells, and the title itself may hold a comma.
            if line.endswith(separator) and (separator == separators[0] or ", " in line):
                separators = [separator]
                break
    for separator in separators:
        cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])
        yield separator, [column_name(cell) for cell in cells]


def _named_separator(name: str) -> str:
    separator = (_SEPARATORS | {"\\t": "\t"}).get(name.lower(), name)
    if len(separator) != 1 or separator in '"\\\r\n':
        raise UserError(f"--column-separator is {name!r}, but must be {', '.join(_SEPARATORS)} or one character.")
    return separator


def looks_like_data(cell: str) -> bool:
    """Return whether a cell is a number or a sentence, and so is unlikely to be the name of a column."""
    return bool(re.fullmatch(r"[-+]?[\d.,]+|.*[.!]|(\S+\s+){3,}\S+", cell, re.DOTALL))


def missing_header_hint(line: int, cells: str, flag: str) -> str:
    """Return the advice for a table whose first line seems to be a row of data."""
    return (
        f"The header seems to be missing, since line {line} looks like a row: {cells}. "
        f"Add --no-header, and give the columns by number, from 1, with {flag}."
    )
