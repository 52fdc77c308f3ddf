"""Converting between seconds and positions of speech units, and scoring a predicted time interval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

FRAME_SECONDS = 0.02  # the length of a frame in HuBERT and wav2vec 2.0

Interval = tuple[float, float]


class Units(NamedTuple):
    """A recording as speech units: the k-means cluster ids of its audio frames, with consecutive repeats merged."""

    ids: np.ndarray
    frames: np.ndarray  # the number of frames that each unit lasts

    @classmethod
    def of_frames(cls, labels: np.ndarray) -> "Units":
        """Return a recording's speech units by merging consecutive repeats in `labels`, each frame's cluster id."""
        starts = np.flatnonzero(np.diff(labels, prepend=-1))
        return cls(labels[starts], np.diff(starts, append=len(labels)))


def unit_span(frames: np.ndarray, interval: Interval, frame_seconds: float = FRAME_SECONDS) -> tuple[int, int]:
    """Return the positions of the first and the last speech unit (token) that an interval in seconds overlaps.

    `frames` is the number of audio frames that each unit of the recording lasts.
    """
    start, end = np.round(np.array(interval) / frame_seconds, 6)  # or 0.14 s would be just past 7 frames
    ends = frames.cumsum()[:-1]
    first = int(ends.searchsorted(start, "right"))
    return first, max(int(ends.searchsorted(end)), first)


def interval_of(frames: np.ndarray, first: int, last: int, frame_seconds: float = FRAME_SECONDS) -> Interval:
    """Convert the span of speech units (tokens) from `first` to `last` into a start and an end in seconds.

    `frames` is the number of audio frames that each unit of the recording lasts.
    """
    start, end = float(frames[:first].sum()), float(frames[: last + 1].sum())
    return round(start * frame_seconds, 6), round(end * frame_seconds, 6)


def is_inside(interval: Interval, seconds: float) -> bool:
    """Return whether a time interval lies in a recording that is `seconds` long.

    It may end late by 0.1 s or 1% of the recording, whichever is more, since encoders lose a few frames.
    """
    return 0 <= interval[0] < min(interval[1], seconds) and interval[1] <= seconds + max(0.1, seconds / 100)


def interval_scores(predicted: Interval, golds: Sequence[Interval]) -> tuple[float, float]:
    """Return the frame-level F1 and the audio overlap score in percent, each for the best-matching gold answer."""
    starts, ends = np.array(golds).T
    overlaps = (np.minimum(ends, predicted[1]) - np.maximum(starts, predicted[0])).clip(0)
    both = ends - starts + predicted[1] - predicted[0]
    return float((200 * overlaps / both).max()), float((100 * overlaps / (both - overlaps)).max())
