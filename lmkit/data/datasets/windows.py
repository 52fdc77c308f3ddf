"""Sliding windows over a passage that is too long for a model, for any task that points at a span."""

import abc
import array
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lmkit.data.datasets.base import Dataset, Item

NO_SPAN = (-1, -1)


def window_starts(length: int, room: int, overlap: int) -> range:
    """Neighbours share `overlap` tokens, but at most half a window. So a span of one more lies whole in some window."""
    overlap = min(overlap, room // 2)
    return range(0, max(length - overlap, 1), room - overlap)


class SpanExample(NamedTuple):
    """The shape of one question."""

    before: int  # tokens that stand before the passage, the question among them
    passage: int  # the passage's length
    span: tuple[int, int] = NO_SPAN  # the answer's first and last token in the passage


class SpanWindows(Dataset):
    """A sample for each window of each example: `before`, a stretch of the passage, `after`.

    Its target is the span's first and last position, or position 0 twice if the window does not hold it whole.
    """

    def __init__(
        self, examples: Mapping[int, SpanExample], after: list[int], longest: int, overlap: int, training: bool
    ) -> None:
        self.after, self.unreachable = after, 0
        rows = array.array("i")
        for number, (before, length, (first, last)) in examples.items():
            room = longest - before - len(after)
            starts = list(window_starts(length, room, overlap))
            if first >= 0 and not any(start <= first and last < start + room for start in starts):
                if training and last - first < room:  # in evaluation, such a window would give the answer away
                    starts.append(max(first - (room - (last - first + 1)) // 2, 0))
                else:
                    self.unreachable += 1
            for start in starts:
                end = min(start + room, length)
                target = (first - start + before, last - start + before) if start <= first and last < end else (0, 0)
                rows.extend((number, start, end, before, *target))
        self._rows = np.frombuffer(rows, np.intc).reshape(-1, 6)

    @abc.abstractmethod
    def tokens(self, example: int) -> tuple[np.ndarray, np.ndarray]:
        """What stands before the passage, and the passage."""

    def __len__(self) -> int:
        return len(self._rows)

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        rows = self._rows[indices].astype(np.int64)
        return rows[:, 2] - rows[:, 1] + rows[:, 3] + len(self.after)

    def item(self, index: int, rng: np.random.Generator) -> Item:
        example, start, end, before, *target = self._rows[index].tolist()
        opening, passage = self.tokens(example)
        tokens = np.concatenate([opening, passage[start:end], np.array(self.after, np.int64)])
        places = np.arange(len(tokens))
        return {
            "src_tokens": tokens,
            "src_segments": (places >= before).astype(np.int64),
            "target": np.array(target),
            "in_passage": (places >= before) & (places < before + end - start),
            "example": example,
            "shift": start - before,  # from a position in the sample to one in the passage
        }


class Span(NamedTuple):
    """The best span of a window or of an example, in the passage's tokens."""

    example: int
    first: int
    last: int
    score: float  # the sum of its two logits
    null_score: float  # that of "no answer"


def best_spans(windows: Mapping[int, Span]) -> dict[int, Span]:
    """For each example, the best span of all its windows, with the lowest of their scores for "no answer"."""
    best: dict[int, Span] = {}
    for span in (windows[index] for index in sorted(windows)):
        before = best.get(span.example, span)
        winner = span if span.score > before.score else before
        best[span.example] = winner._replace(null_score=min(span.null_score, before.null_score))
    return best
