"""Sliding windows over a passage that is too long for the model, for tasks that predict a span of the passage."""

import abc
import array
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lmkit.data.datasets.base import Dataset, Item

NO_SPAN = (-1, -1)


def window_starts(length: int, room: int, overlap: int) -> range:
    """Return the token positions at which the sliding windows over a passage start.

    Any span of up to `overlap + 1` tokens lies entirely inside some window.

    Args:
        length: The number of tokens of the passage.
        room: The most passage tokens in one window.
        overlap: The number of tokens that consecutive windows share. It is lowered to at most half of `room`.
    """
    overlap = min(overlap, room // 2)
    return range(0, max(length - overlap, 1), room - overlap)


class SpanExample(NamedTuple):
    """The lengths of one question and its passage, and the position of its answer, for `SpanWindows`."""

    before: int  # the number of tokens before the passage: the question and special tokens
    passage: int  # the number of tokens of the passage
    span: tuple[int, int] = NO_SPAN  # the answer's first and last token in the passage, or (-1, -1) for no answer


class SpanWindows(Dataset):
    """A dataset for span prediction, with one sample for each sliding window over each example's passage.

    A subclass implements `tokens`. A sample is the question, a window of the passage, and the tokens `after`. Its
    `target` [2] is the answer's first and last position in the sample, or (0, 0) if the window does not hold the whole
    answer. It also has `in_passage` [length], which marks the window's tokens, `example`, the example's number, and
    `shift`, which is added to a position in the sample to get the position in the passage.

    Args:
        examples: The lengths and the answer of each example, by its number.
        after: The special ids that end each sample.
        longest: The most tokens of a sample.
        overlap: The number of tokens that consecutive windows share; at most half a window is used.
        training: Add a window around each answer that lies inside no other window.

    Attributes:
        unreachable: The number of answers that lie inside no window.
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
        """Return two arrays of token ids: all that comes before the passage (the question), and the whole passage.

        Args:
            example: The example's number, which is its key in `examples`.
        """

    def __len__(self) -> int:
        return len(self._rows)

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        rows = self._rows[indices].astype(np.int64)
        return rows[:, 2] - rows[:, 1] + rows[:, 3] + len(self.after)

    def item(self, index: int, rng: np.random.Generator) -> Item:
        example, start, end, before, *target = self._rows[index].tolist()
        opening, passage = self.tokens(example)
        tokens = np.concatenate([opening, passage[start:end], np.array(self.after, np.int64)])
        positions = np.arange(len(tokens))
        return {
            "src_tokens": tokens,
            "src_segments": (positions >= before).astype(np.int64),
            "target": np.array(target),
            "in_passage": (positions >= before) & (positions < before + end - start),
            "example": example,
            "shift": start - before,
        }


class Span(NamedTuple):
    """The answer that a model predicts for one window or one example, as token positions in the passage."""

    example: int  # the example's number
    first: int  # the answer's first token
    last: int  # the answer's last token, inclusive
    score: float  # the start logit of `first` plus the end logit of `last`
    null_score: float  # the score of predicting "no answer"


def best_spans(windows: Mapping[int, Span]) -> dict[int, Span]:
    """Choose each example's answer from the predictions of its windows.

    Args:
        windows: The span that was predicted for each window, by sample id.

    Returns:
        The span with the highest score, by example number. Its `null_score` is the lowest of the example's windows.
    """
    best: dict[int, Span] = {}
    for span in (windows[index] for index in sorted(windows)):
        so_far = best.get(span.example, span)
        winner = span if span.score > so_far.score else so_far
        best[span.example] = winner._replace(null_score=min(span.null_score, so_far.null_score))
    return best
