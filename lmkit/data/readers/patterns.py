"""Brace patterns, as shards are named: `part-{000..127}.tar` and `{news,books}.txt`."""

import itertools
import math
import re
from collections.abc import Sequence

from lmkit.errors import UserError
from lmkit.messages import excerpt

MAX_NAMES = 100_000
_LONGEST = 1024
_GROUP = re.compile(r"\{([^{}]*)\}")
_RANGE = re.compile(r"([0-9]{1,18})\.\.([0-9]{1,18})")


def expand_braces(pattern: str) -> list[str]:
    """Braces that hold neither a range nor a comma are part of the name. Groups do not nest."""
    if len(pattern) > _LONGEST:
        raise UserError(f"The pattern {excerpt(pattern)} is over the limit of {_LONGEST:,} characters.")
    parts = _GROUP.split(pattern)
    choices: list[Sequence[str]] = []
    for place, part in enumerate(parts):
        choices.append(_choices(part, pattern) if place % 2 else [part])
        _check(math.prod(map(len, choices)), pattern)
    return ["".join(chosen) for chosen in itertools.product(*choices)]


def _choices(group: str, pattern: str) -> Sequence[str]:
    if not (bounds := _RANGE.fullmatch(group)):
        return group.split(",") if "," in group else [f"{{{group}}}"]
    first, last = map(int, bounds.groups())
    _check(abs(last - first) + 1, pattern)
    width = max(map(len, bounds.groups())) if any(len(n) > 1 and n[0] == "0" for n in bounds.groups()) else 0
    step = 1 if first <= last else -1
    return [str(number).zfill(width) for number in range(first, last + step, step)]


def _check(count: int, pattern: str) -> None:
    if count > MAX_NAMES:
        raise UserError(f"The pattern {excerpt(pattern)} is over the limit of {MAX_NAMES:,} files. Narrow it.")
