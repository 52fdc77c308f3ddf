"""Collecting the problems that a reader finds in its records, so that one message reports all of them."""

import collections
from collections.abc import Callable
from typing import Any

from lmkit.data.readers.text import SURROGATE
from lmkit.errors import UserError


class Findings:
    """A collection of problems found in the input: a count for each kind, and where the first few occurred.

    It is true if anything was added, and `str()` gives the report. Its size does not grow with the input.

    Args:
        places: How many locations to keep for each kind of problem.
    """

    def __init__(self, places: int = 3) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self._places: dict[str, list[str]] = collections.defaultdict(list)
        self._max_places = places

    def __bool__(self) -> bool:
        return bool(self.counts)

    def add(self, kind: str, where: str = "", count: int = 1) -> None:
        """Record a problem.

        Args:
            kind: What is wrong, such as "an empty text". Problems of one kind are counted together.
            where: The location, such as "train.tsv, line 3".
            count: How many problems this call stands for.
        """
        self.counts[kind] += count
        if where and len(self._places[kind]) < self._max_places and where not in self._places[kind]:
            self._places[kind].append(where)

    def __str__(self) -> str:
        lines = []
        for kind, count in self.counts.most_common():
            places = self._places[kind]
            lines.append(f"\n  {count:,} x {kind}:" if places else f"\n  {count:,} x {kind}")
            lines += [f"\n    {place}" for place in places]
            if places and len(places) == self._max_places and count > len(places):
                lines.append("\n    ...")
        return "".join(lines)

    def report(self, say: Callable[[str], None], title: str) -> None:
        """Print the problems under a title, if there are any.

        Args:
            say: The function that prints, such as `lmkit.notice` or `lmkit.warn`.
            title: The first line of the report.
        """
        if self:
            say(f"{title}:{self}")


def checked_text(value: Any, where: str) -> str:
    """Return a field of a record as a string. Raises a `UserError` if it is missing, or is not text or a number.

    Args:
        value: The field's value, or None if the record lacks it.
        where: The subject of the error message, such as "train.jsonl, line 3: the question".
    """
    if isinstance(value, bool):  # it could mean "true", "True" or "yes"
        word = str(value).lower()
        raise UserError(f'{where} is not text, but the truth value {word}. Put it in quotes, as in "{word}".')
    if not isinstance(value, str | int | float):
        raise UserError(f"{where} is {'missing' if value is None else 'not text'}. Mend the record.")
    if not str(value).isascii() and SURROGATE.search(str(value)):
        raise UserError(f"{where} holds half of a surrogate pair, which is no character. Mend the record.")
    return str(value)
