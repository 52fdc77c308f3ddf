"""Reading the rows of a CSV or TSV file, and detecting how its cells are quoted.

Each kind of quoting is tried on the whole file. A kind is chosen only if the others do not fit the file, give the same
rows, or are implausible for a program that quotes in that way. Otherwise the user must give --quoting.
"""

import collections
import csv
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from lmkit.data.readers.text import MAX_LINE, TextFile
from lmkit.errors import UserError
from lmkit.messages import excerpt

Quoting = Literal["double", "backslash", "none"]

MAX_OPEN_QUOTE = 1 << 26  # the most characters of a row that spans several lines
_ROWS_FOR_WIDTH = 20  # without a header, the commonest width of this many first rows is the table's width
_QUOTED_TSV_CELL = re.compile(r'(?<![^\t])"((?:[^"]++|"")*+)"(?![^\t])')


class Dialect(NamedTuple):
    """The format of a CSV or TSV file: how it is split into rows and cells."""

    separator: str
    quoting: Quoting
    first_line: int = 1  # the line number of the header, or of the first row if there is no header
    has_header: bool = True
    is_ragged: bool = False  # whether rows may have any number of cells


class Row(NamedTuple):
    """One row of a CSV or TSV file, with the number of its first line."""

    line: int
    cells: list[str]  # without the spaces around them
    source: str  # the row's raw text


class DialectMismatch(UserError):
    """Raised when a CSV or TSV file cannot be read with the separator and quoting that were tried."""


def read_rows(file: TextFile, dialect: Dialect) -> Iterator[Row]:
    """Yield every row, the header and blank ones included. Raises `DialectMismatch` at a misplaced quotation mark."""
    separator, quoting = dialect.separator, dialect.quoting
    source: list[str] = []  # the lines of the row that is being read
    start = size = 0

    def lines() -> Iterator[str]:
        nonlocal start, size
        for number, line in file.lines():
            if number < dialect.first_line:
                continue
            if not source:
                start, size = number, 0
            elif size > MAX_OPEN_QUOTE:
                raise _bad_quotes(file, start, source[0])
            source.append(line)
            size += len(line)
            yield (_with_literal_backslashes(line, separator) if quoting == "backslash" else line) + "\n"

    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    reader = csv.reader(
        lines(),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL,
        escapechar="\\" if quoting == "backslash" else None,
        skipinitialspace=separator not in "\t ",
    )
    well_formed = _row_pattern(separator, quoting)
    for cells in reader:
        text = "\n".join(source)
        # The csv module accepts any quotation marks, and its strict mode refuses a mere space after a closing one.
        if quoting != "none" and ('"' in text or "\\" in text) and not well_formed.fullmatch(text):
            raise _bad_quotes(file, start, text)
        source.clear()
        yield Row(start, [cell.strip() for cell in cells], text)


def rows_with_width(file: TextFile, dialect: Dialect) -> tuple[int, Iterator[Row]]:
    """Return the table's number of columns, and its rows. Reading a row of another width raises `DialectMismatch`."""
    rows = read_rows(file, dialect)
    first_rows = list(itertools.islice(rows, 1 if dialect.has_header else _ROWS_FOR_WIDTH))
    if dialect.has_header:
        widths = [filled_width(row.cells) for row in first_rows]
    else:
        widths = [len(row.cells) for row in first_rows if any(row.cells)]
    width = collections.Counter(widths).most_common(1)[0][0] if widths else 0
    # Some published TSV files without a header, such as the STS Benchmark, add notes to the ends of a few rows.
    may_be_longer = not dialect.has_header and dialect.separator == "\t" and width > 1

    def checked() -> Iterator[Row]:
        for row in itertools.chain(first_rows, rows):
            if len(row.cells) != width and any(row.cells) and not dialect.is_ragged:
                if len(row.cells) < width or (any(row.cells[width:]) and not may_be_longer):
                    raise _bad_width(file, row, width, dialect)
            yield row

    return width, checked()


def filled_width(cells: list[str]) -> int:
    """Return the number of cells in a row, not counting empty cells at its end."""
    return max((number for number, cell in enumerate(cells, 1) if cell), default=0)


def choose_quoting(file: TextFile, dialect: Dialect) -> Dialect:
    """Return `dialect` with the quoting that fits the file, or raise a `UserError` if none or several fit."""
    has_quotes, has_escapes = _special_characters(file, dialect.separator)
    if not has_quotes and not has_escapes:
        return dialect._replace(quoting="none")
    double, none = (_Trial.run(file, dialect._replace(quoting=quoting)) for quoting in ("double", "none"))
    is_tsv = dialect.separator == "\t"
    plausible = _plausible_for_tsv(double, none) if is_tsv else _plausible_for_csv(double, none)
    if has_escapes:
        backslash = _Trial.run(file, dialect._replace(quoting="backslash"))
        if not backslash.error and double.error and double.quoted_header:
            plausible = [backslash]
        elif not backslash.error:
            plausible.append(backslash)
    if not plausible:
        is_probably_unquoted = is_tsv and not double.quoted_header
        error = (none.error or double.error) if is_probably_unquoted else (double.error or none.error)
        assert error is not None
        raise error
    for other in plausible[1:]:
        _check_same_rows(file, plausible[0].dialect, other.dialect)
    return plausible[0].dialect


@dataclasses.dataclass
class _Trial:
    """What reading a whole CSV or TSV file with one kind of quoting has shown, such as errors or uneven rows."""

    dialect: Dialect
    error: DialectMismatch | None = None
    width: int = 0
    rows: int = 0
    is_even: bool = True  # no row is shorter or longer than the others
    quoted_header: bool = False
    # The remaining fields are recorded only for TSV with double quoting.
    bare_quote: bool = False  # a quotation mark in a cell that is not quoted
    needless_quotes: bool = False  # quotes around a cell that a spreadsheet would not have quoted
    doubled_quote: bool = False
    swallows_rows: bool = False  # a quoted cell starts and ends in lines that would be whole rows by themselves

    @classmethod
    def run(cls, file: TextFile, dialect: Dialect) -> "_Trial":
        trial = cls(dialect)
        first_line = next((line for number, line in file.lines() if number >= dialect.first_line), "")
        if dialect.has_header:
            trial.quoted_header = first_line.startswith('"') or first_line.endswith('"')
        else:
            trial.quoted_header = all(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in first_line.split("\t"))
        try:
            trial.width, rows = rows_with_width(file, dialect)
            for row in rows:
                if any(row.cells):
                    trial._note(row)
        except DialectMismatch as error:
            trial.error = error
        return trial

    def _note(self, row: Row) -> None:
        self.rows += 1
        if len(row.cells) < self.width or any(row.cells[self.width :]):
            self.is_even = False
        if '"' in row.source and self.dialect[:2] == ("\t", "double"):
            self.bare_quote |= '"' in _QUOTED_TSV_CELL.sub("", row.source)
            for inside in _QUOTED_TSV_CELL.findall(row.source):
                self.doubled_quote |= '"' in inside
                self.needless_quotes |= bool(re.fullmatch('[^"\t\n,]+', inside))  # Excel also quotes for a comma
            lines = row.source.split("\n")
            if len(lines) > 1 and lines[0].count("\t") == lines[-1].count("\t") == self.width - 1 > 0:
                self.swallows_rows = True


def _plausible_for_csv(double: _Trial, none: _Trial) -> list[_Trial]:
    """Given a CSV file's trial readings with `double` quoting and with `none`, return those that may be right.

    CSV is quoted by convention, so `none` is plausible only if stray quotation marks may have joined whole rows.
    """
    if double.error:
        return []
    may_join_rows = not none.error and none.is_even and none.width > 1 and none.rows != double.rows
    return [double, none] if may_join_rows and not double.quoted_header else [double]


def _plausible_for_tsv(double: _Trial, none: _Trial) -> list[_Trial]:
    """Given a TSV file's trial readings with `double` quoting and with `none`, return those that may be right.

    Both are common: spreadsheets quote cells, and most data sets do not.
    """
    if double.error or double.bare_quote:
        return [] if none.error or (double.error and double.quoted_header and double.dialect.has_header) else [none]
    if double.quoted_header:
        return [double]
    if none.error:
        return [] if double.swallows_rows and not double.doubled_quote else [double]
    if double.is_even and not none.is_even and not double.swallows_rows:
        return [double]
    if double.needless_quotes and not double.doubled_quote and double.dialect.has_header:
        return [none]
    if double.doubled_quote and not double.needless_quotes and not double.swallows_rows:
        return [double]
    return [double, none]


def _special_characters(file: TextFile, separator: str) -> tuple[bool, bool]:
    """Return whether the file has a quotation mark, and whether a backslash stands where it could be an escape."""
    has_quotes = has_escapes = False
    for _, text in file.chunks():
        has_quotes = has_quotes or '"' in text
        has_escapes = has_escapes or any("\\" + special in text for special in ('"', separator, "\n"))
    return has_quotes, has_escapes


def _check_same_rows(file: TextFile, first: Dialect, second: Dialect) -> None:
    """Raise a `UserError` that shows both readings if two dialects give different rows."""
    missing = Row(0, [], "")
    for one, other in itertools.zip_longest(read_rows(file, first), read_rows(file, second), fillvalue=missing):
        if one.cells != other.cells:
            raise UserError(
                f"{file.name}, line {one.line or other.line} can be read in two ways. Add the flag that is right:"
                f"\n  --quoting {first.quoting} gives {_shown(one)}\n  --quoting {second.quoting} gives {_shown(other)}"
            )


def _shown(row: Row) -> str:
    return " | ".join(excerpt(cell) for cell in row.cells[:12])


@functools.cache
def _row_pattern(separator: str, quoting: Quoting) -> re.Pattern[str]:
    """Return a regular expression for the raw text of a row whose quotation marks are all well formed."""
    sep = re.escape(separator)
    indent = "" if separator in "\t " else " *+"
    if quoting == "backslash":
        cell = rf'{indent}"(?:[^"\\]++|\\[^{sep}\n])*+"{indent}|(?:[^"\\{sep}\n]++|\\["\\{sep}\n])*+'
    else:
        cell = rf'{indent}"(?:[^"]++|"")*+" *|(?!{indent}")[^{sep}\n]*+'
    return re.compile(rf"(?:{cell})(?:{sep}(?:{cell}))*+", re.DOTALL)


def _with_literal_backslashes(line: str, separator: str) -> str:
    r"""Double each backslash that escapes nothing, as in C:\data. The csv module would drop it."""
    return re.sub(r"\\(.)", lambda found: found[0] if found[1] in f'"\\{separator}' else "\\" + found[0], line)


def _bad_quotes(file: TextFile, line: int, source: str) -> DialectMismatch:
    return DialectMismatch(
        f"{file.name}, line {line}: a quotation mark opens a cell that is not closed at its end, or stands where the "
        f'quoting allows none: {excerpt(source)}. Inside a quoted cell, write it as "". If quotation marks are '
        "ordinary text in this file, add --quoting none."
    )


def _bad_width(file: TextFile, row: Row, width: int, dialect: Dialect) -> DialectMismatch:
    others = "the header has" if dialect.has_header else "the first rows have"
    hint = f"Put quotes around a cell that holds {dialect.separator!r} or a line break."
    if dialect.quoting == "none" and '"' in row.source:
        hint += " If the file has such quotes, add --quoting double."
    return DialectMismatch(
        f"{file.name}, line {row.line} has {len(row.cells)} cells, and {others} {width}: {excerpt(row.source)}. {hint}"
    )
