"""Between seconds and units, and the scores of a predicted stretch of time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

FRAME_SECONDS = 0.02  # of HuBERT and wav2vec 2.0

Interval = tuple[float, float]


class Units(NamedTuple):
    ids: np.ndarray
    frames: np.ndarray  # the length of each one's run

    @classmethod
    def of_frames(cls, labels: np.ndarray) -> "Units":
        starts = np.flatnonzero(np.diff(labels, prepend=-1))
        return cls(labels[starts], np.diff(starts, append=len(labels)))


def unit_span(frames: np.ndarray, interval: Interval, frame_seconds: float = FRAME_SECONDS) -> tuple[int, int]:
    """The first and the last unit that the interval overlaps."""
    start, end = np.round(np.array(interval) / frame_seconds, 6)  # or 0.14 s would be just past 7 frames
    ends = frames.cumsum()[:-1]
    first = int(ends.searchsorted(start, "right"))
    return first, max(int(ends.searchsorted(end)), first)


def interval_of(frames: np.ndarray, first: int, last: int, frame_seconds: float = FRAME_SECONDS) -> Interval:
    return round(float(frames[:first].sum()) * frame_seconds, 6), round(
        float(frames[: last + 1].sum()) * frame_seconds, 6
    )


def is_inside(interval: Interval, seconds: float) -> bool:
    """Encoders lose a frame or so of each chunk, so an answer may end a little after the last unit."""
    return 0 <= interval[0] < min(interval[1], seconds) and interval[1] <= seconds + max(0.1, seconds / 100)


def interval_scores(predicted: Interval, golds: Sequence[Interval]) -> tuple[float, float]:
    """Frame-F1 and the audio overlap score in percent, each against the gold answer that suits it best."""
    starts, ends = np.array(golds).T
    overlaps = (np.minimum(ends, predicted[1]) - np.maximum(starts, predicted[0])).clip(0)
    both = ends - starts + predicted[1] - predicted[0]
    return float((200 * overlaps / both).max()), float((100 * overlaps / (both - overlaps)).max())
