"""Ranking the cells of a table's columns by the numbers or dates in them, for TAPAS's rank embeddings."""

import re
import unicodedata
from collections.abc import Sequence

MAX_RANK = 128  # higher ranks are clipped to this one

_NAMES = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTHS = {name[:size]: number for number, name in enumerate(_NAMES, 1) for size in (3, 4, 9)}
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})\b ?\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?(?: ?- ?\d\d?)?(?![\d:])"
_YEAR = r"(?P<year>\d{4})\b"
_WEEKDAY = re.compile(r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]* ?[.,]? ")
_NAMED_DATES = [
    re.compile(pattern)
    for pattern in (
        rf"{_DAY}[ -](?:of )?{_MONTH}(?: ?[,-]? ?{_YEAR})?",
        rf"{_MONTH} ?,? ?{_YEAR}",
        rf"{_MONTH} ?{_DAY}(?: ?,? ?{_YEAR})?",
        rf"{_YEAR} ?,? {_MONTH}(?: ?{_DAY})?",
        rf"{_YEAR}[-/.](?P<month>\d\d?)[-/.]{_DAY}",
        rf"{_MONTH}$",
    )
]
_NUMERIC_DATE = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d(?=$))")
_BEFORE_NUMBER = re.compile(r"(?:[#=~≈<>≤≥( ]|(?:no|c|ca|approx) ?\.|t-?(?=\d)|[a-z]{0,3} ?[$€£¥₹]|usd|eur|gbp)*")
_CLOCK = re.compile(r"\d{1,3}(?::\d\d){1,2}(?:\.\d+)?(?P<half> ?[ap] ?\.? ?m\b)?")
_FEET = re.compile(r"""(\d) ?(?:ft|')[ .]*(\d\d?) ?(?:in|"|'')""")
_NUMBER = re.compile(r"\d{1,3}(?:[ ']\d{3})+(?!\d)(?:[.,]\d+)?|\d+(?:[.,]\d+)*|\.\d+")
_SCALE = re.compile(r" ?(thousand|million|billion|trillion|mn|bn)\b")
_SCALES = {"thousand": 1e3, "million": 1e6, "mn": 1e6, "billion": 1e9, "bn": 1e9, "trillion": 1e12}
_SHORT_SCALES = {"k": 1e3, "m": 1e6, "b": 1e9}  # only for amounts of money, since "5 m" is also a length
_DECIMAL_COMMA = re.compile(r"(?<![\d,])\d[\d.]*,(?:\d\d?|\d{4,})(?![\d,])|\d\.\d{3}[.,]\d|(?<!\d)0,\d")
_LONGEST_VALUE = 80  # a cell with more characters is prose, and has no value


def table_ranks(rows: Sequence[Sequence[str]]) -> tuple[list[list[int]], list[list[int]]]:
    """Return each cell's rank in its column from the lowest value, and from the highest, as [rows][columns].

    Cells of the header, and cells without a value, have the rank 0.
    """
    columns = [[0, *column_ranks(column[1:])] for column in zip(*rows, strict=True)]
    inverse = []
    for ranks in columns:
        highest = max(ranks)
        inverse.append([highest + 1 - rank if rank else 0 for rank in ranks])
    return _clipped_rows(columns), _clipped_rows(inverse)


def _clipped_rows(columns: list[list[int]]) -> list[list[int]]:
    return [[min(rank, MAX_RANK) for rank in row] for row in zip(*columns, strict=True)]


def column_ranks(cells: Sequence[str]) -> list[int]:
    """Rank a column's cells by the number or date in each, from 1 for the lowest. A cell without one gets 0.

    Equal values share a rank. In a column that is mostly text, all are 0.
    """
    texts = [_plain(cell) for cell in cells]
    numeric_dates = [match for text in texts if (match := _NUMERIC_DATE.match(text))]
    month_first = not any(int(match[1]) > 12 for match in numeric_dates) and any(
        int(match[3]) > 12 or match[2] == "/" for match in numeric_dates
    )
    decimal_comma = any(_DECIMAL_COMMA.search(text) for text in texts)
    dates = [_date(text, month_first) for text in texts]
    numbers = [None if date else _number(text, decimal_comma) for text, date in zip(texts, dates, strict=True)]
    years = [number * 10_000 if number and 1000 <= number < 2200 else None for number in numbers]
    values = numbers
    if any(dates) and _count(dates) + _count(years) >= _count(numbers):
        values = [date or year for date, year in zip(dates, years, strict=True)]
    if 2 * _count(values) < sum(any(map(str.isalnum, text)) and text not in ("n/a", "tbd", "tba") for text in texts):
        return [0] * len(cells)
    order = {value: rank for rank, value in enumerate(sorted({v for v in values if v is not None}), 1)}
    return [0 if value is None else order[value] for value in values]


def _count(values: Sequence[float | None]) -> int:
    return sum(value is not None for value in values)


def _plain(cell: str) -> str:
    """Return a cell's text in a normal form: lower case, plain dashes and spaces, and no footnote marks."""
    text = unicodedata.normalize("NFKC", cell[: _LONGEST_VALUE + 1].replace("½", ".5")).casefold()
    text = " ".join(re.sub("[\u2010-\u2015\u2212]", "-", re.sub(r"\[[^]]*\]", "", text)).split())
    return "prose" if len(cell) > _LONGEST_VALUE else re.sub(r"(?<=\d) ([:,]) (?=\d{2,3}\b)", r"\1", text)


def _date(text: str, month_first: bool) -> float | None:
    """Return the date that the text starts with as the number YYYYMMDD, with zeros for missing parts, or None."""
    text = text[weekday.end() :] if (weekday := _WEEKDAY.match(text)) else text
    if match := _NUMERIC_DATE.match(text):
        day, month = (int(match[3]), int(match[1])) if month_first else (int(match[1]), int(match[3]))
        year = int(match[4])
        if len(match[4]) == 2:
            year += 2000 if year < 50 else 1900
    elif match := next(filter(None, (pattern.match(text) for pattern in _NAMED_DATES)), None):
        parts = match.groupdict()
        month = _MONTHS.get(parts["month"]) or int(parts["month"])
        year, day = int(parts.get("year") or 0), int(parts.get("day") or 0)
    else:
        return None
    return year * 10_000 + month * 100 + day if 1 <= month <= 12 and day <= 31 else None


def _number(text: str, decimal_comma: bool) -> float | None:
    """Return the number, amount, time or height that the text starts with, or None. A range gives its first."""
    sign, rest = 1, text
    for _ in range(2):  # a sign may stand before a currency, or after it
        if rest[:1] in ("-", "+"):
            sign, rest = -1 if rest[0] == "-" else 1, rest[1:]
        rest = _BEFORE_NUMBER.sub("", rest, count=1)
    if clock := _CLOCK.match(rest):
        parts = [float(part) for part in clock[0].removesuffix(clock["half"] or "").split(":")]
        if clock["half"]:
            parts[0] = parts[0] % 12 + (12 if "p" in clock["half"] else 0)
        return sign * sum(part * 60**place for place, part in enumerate(reversed(parts)))
    if height := _FEET.match(rest):
        return int(height[1]) + int(height[2]) / 12
    if not (match := _NUMBER.match(rest)):
        return None
    digits = re.sub(r"[ '.]" if decimal_comma else r"[ ',]", "", match[0]).replace(",", ".")
    if digits.count(".") > 1:
        return None
    unit = rest[match.end() :]
    scale = _SCALES[named[1]] if (named := _SCALE.match(unit)) else 1.0
    if re.search("[$€£¥₹]", text):
        scale = _SHORT_SCALES.get(unit.strip(), scale)
    return -float(digits) if re.match(r" ?bce?\b", unit) else sign * float(digits) * scale
