"""Expanding brace patterns in file names, such as `part-{000..127}.tar` and `{news,books}.txt`."""

import itertools
import math
import re

from braceexpand import braceexpand

from lmkit.errors import UserError
from lmkit.messages import excerpt

MAX_NAMES = 100_000
_MAX_PATTERN_LENGTH = 1024
_GROUP = re.compile(r"(\{[^{}]*\})")
_NUMBER_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\s*\}")


def expand_braces(pattern: str) -> list[str]:
    """Return the names that a shell's brace expansion gives, or raise a `UserError` if they are over `MAX_NAMES`.

    Braces that hold neither a range nor a comma are part of the name. Groups do not nest.
    """
    if len(pattern) > _MAX_PATTERN_LENGTH:
        raise UserError(f"The pattern {excerpt(pattern)} is over the limit of {_MAX_PATTERN_LENGTH:,} characters.")
    # braceexpand holds whole ranges in memory and refuses a lone brace, so it gets one checked group at a time.
    choices: list[list[str]] = []
    for part in _GROUP.split(pattern):
        _check_count(_range_size(part), pattern)
        choices.append(list(braceexpand(part, escape=False)) if _GROUP.fullmatch(part) else [part])
        _check_count(math.prod(map(len, choices)), pattern)
    return ["".join(chosen) for chosen in itertools.product(*choices)]


def _range_size(part: str) -> int:
    """Return how many numbers `{FIRST..LAST}` or `{FIRST..LAST..STEP}` stands for, or 1 for any other text."""
    found = _NUMBER_RANGE.fullmatch(part)
    if not found:
        return 1
    step = max(int(found[3] or 1), 1)
    return abs(int(found[2]) - int(found[1])) // step + 1


def _check_count(count: int, pattern: str) -> None:
    if count > MAX_NAMES:
        raise UserError(f"The pattern {excerpt(pattern)} is over the limit of {MAX_NAMES:,} files. Narrow it.")
