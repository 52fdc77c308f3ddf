"""Okapi BM25 over the few passages of one table."""

import collections
import math
import re
from collections.abc import Sequence

_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75  # the usual k1 and b


def _terms(text: str) -> list[str]:
    """A word's first letters stand for its stem."""
    return [word if word.isdigit() else word[:6] for word in re.findall(r"\w+", text.casefold())]


class Bm25:
    def __init__(self, texts: Sequence[str]) -> None:
        self._counts = [collections.Counter(_terms(text)) for text in texts]
        self._spread = collections.Counter(term for counts in self._counts for term in counts)
        mean = sum(counts.total() for counts in self._counts) / max(len(texts), 1) or 1
        self._norms = [_SATURATION * (1 + _LENGTH_WEIGHT * (counts.total() / mean - 1)) for counts in self._counts]

    def scores(self, query: str) -> list[float]:
        rarity = {
            term: math.log((len(self._counts) + 1) / (self._spread[term] + 0.5))
            for term in dict.fromkeys(_terms(query))
            if term in self._spread
        }
        return [
            sum(weight * counts[term] * (_SATURATION + 1) / (counts[term] + norm) for term, weight in rarity.items())
            for counts, norm in zip(self._counts, self._norms, strict=True)
        ]
