"""What a reader finds wrong with its records, gathered so that one pass reports all of it."""

import collections
import re
from collections.abc import Callable
from typing import Any

from lmkit.errors import UserError

_SURROGATE = re.compile("[\ud800-\udfff]")


class Findings:
    """Counts by kind, with the first places of each. Its size does not grow with the input."""

    def __init__(self, places: int = 3) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self._places: dict[str, list[str]] = collections.defaultdict(list)
        self._most = places

    def __bool__(self) -> bool:
        return bool(self.counts)

    def add(self, kind: str, where: str = "", count: int = 1) -> None:
        self.counts[kind] += count
        if where and len(self._places[kind]) < self._most and where not in self._places[kind]:
            self._places[kind].append(where)

    def __str__(self) -> str:
        lines = []
        for kind, count in self.counts.most_common():
            places = self._places[kind]
            lines += [f"\n  {count:,} x {kind}{':' * bool(places)}", *(f"\n    {place}" for place in places)]
            lines += ["\n    ..."] * (0 < len(places) == self._most < count)
        return "".join(lines)

    def report(self, say: Callable[[str], None], title: str) -> None:
        """Through `notice` or `warn`, if there is anything to say."""
        if self:
            say(f"{title}:{self}")


def checked_text(value: Any, where: str) -> str:
    """A record's value as text, or a `UserError` that says where it stands."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise UserError(f"{where} is {'missing' if value is None else 'not text'}. Mend the record.")
    if not str(value).isascii() and _SURROGATE.search(str(value)):
        raise UserError(f"{where} holds half of a surrogate pair, which is no character. Mend the record.")
    return str(value)
