"""Okapi BM25, for choosing among the few passages that one table links to."""

import collections
import math
import re
from collections.abc import Sequence

_K1, _B = 1.2, 0.75  # the usual weights of term saturation and of length


def _terms(text: str) -> list[str]:
    """Return the text's words in lower case. A word is cut to six letters, which is a crude stemmer."""
    return [word if word.isdigit() else word[:6] for word in re.findall(r"\w+", text.casefold())]


class Bm25:
    """An index that scores a fixed list of texts against a query."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._counts = [collections.Counter(_terms(text)) for text in texts]
        self._text_counts = collections.Counter(term for counts in self._counts for term in counts)
        mean = sum(counts.total() for counts in self._counts) / max(len(texts), 1) or 1
        self._norms = [_K1 * (1 + _B * (counts.total() / mean - 1)) for counts in self._counts]

    def scores(self, query: str) -> list[float]:
        """Return each text's BM25 score for the query."""
        idf = {
            term: math.log((len(self._counts) + 1) / (self._text_counts[term] + 0.5))
            for term in dict.fromkeys(_terms(query))
            if term in self._text_counts
        }
        return [
            sum(weight * counts[term] * (_K1 + 1) / (counts[term] + norm) for term, weight in idf.items())
            for counts, norm in zip(self._counts, self._norms, strict=True)
        ]
