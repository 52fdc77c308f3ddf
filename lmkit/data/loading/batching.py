"""An epoch: one seeded order of the samples, batched a window at a time, and a position that resumes it."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from lmkit.data.datasets.base import Dataset
from lmkit.data.loading._batching import batch_ends
from lmkit.data.randomness import keys, permuted

WINDOW = 16384  # samples that are sorted by length together


class Limits(NamedTuple):
    max_tokens: int | None = None
    max_sentences: int | None = None
    multiple: int = 1


def batch_by_size(indices: np.ndarray, sizes: np.ndarray, limits: Limits) -> list[np.ndarray]:
    """Cut `indices`, which have these `sizes`, into consecutive batches as fairseq does."""
    sizes = np.ascontiguousarray(sizes, np.int64)
    ends = batch_ends(sizes, limits.max_tokens or 0, limits.max_sentences or 0, limits.multiple)
    return np.split(indices, ends)[:-1]


@dataclasses.dataclass(frozen=True)
class Position:
    """A point in an epoch. It counts samples, so any other limits can go on from it."""

    seed: int
    epoch: int = 1
    samples: int = 0  # handed out so far
    planned: Sequence[np.ndarray] = ()  # the batches that are left of the current window
    limits: Limits | None = None  # under which those were made

    def state_dict(self) -> dict[str, Any]:
        planned = [batch.tolist() for batch in self.planned]
        limits = list(self.limits) if self.limits else None
        return {"seed": self.seed, "epoch": self.epoch, "samples": self.samples, "planned": planned, "limits": limits}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        planned = [np.array(batch, np.int64) for batch in state["planned"]]
        limits = Limits(*state["limits"]) if state["limits"] else None
        return cls(state["seed"], state["epoch"], state["samples"], planned, limits)


class _Rest(Sequence[np.ndarray]):
    """The tail of a list, without the copy that would make a window's positions quadratic."""

    def __init__(self, batches: Sequence[np.ndarray], start: int) -> None:
        self._batches, self._start = batches, start

    def __len__(self) -> int:
        return len(self._batches) - self._start

    def __getitem__(self, index: Any) -> Any:
        return self._batches[range(self._start, len(self._batches))[index]]


def epoch_batches(
    dataset: Dataset, limits: Limits, start: Position, shuffle: bool = True
) -> Iterator[tuple[np.ndarray, Position]]:
    """The rest of an epoch: each batch's indices, with the position after it."""
    samples = start.samples
    own = dataset.ordered_batches(start.seed, start.epoch)
    for window in _windows(dataset, limits, start, shuffle) if own is None else [_after(own, samples)]:
        for done, batch in enumerate(window, 1):
            samples += len(batch)
            # Under a token limit a window is reordered, so the count alone would not tell what is left of it.
            reordered = own is None and bool(limits.max_tokens or (start.planned and samples < _drawn(start)))
            yield (batch, Position(start.seed, start.epoch, samples, _Rest(window, done) if reordered else (), limits))


def count_batches(dataset: Dataset, limits: Limits, start: Position) -> int:
    """Of a whole epoch."""
    if (own := dataset.ordered_batches(start.seed, start.epoch)) is not None:
        return len(own)
    return sum(map(len, _windows(dataset, limits, start, shuffle=bool(limits.max_tokens))))


def _drawn(position: Position) -> int:
    return position.samples + sum(map(len, position.planned))


def _after(batches: Sequence[np.ndarray], samples: int) -> list[np.ndarray]:
    rest = []
    for batch in batches:
        if len(batch) > samples:
            rest.append(np.asarray(batch, np.int64)[samples:])
        samples = max(samples - len(batch), 0)
    return rest


def _windows(dataset: Dataset, limits: Limits, start: Position, shuffle: bool) -> Iterator[list[np.ndarray]]:
    drawn = _drawn(start)
    if start.planned and start.limits == limits:
        yield list(start.planned)
    elif start.planned:
        yield _batches_of(dataset, np.concatenate(list(start.planned)), limits, start, shuffle)
    window = WINDOW
    if limits.max_sentences:  # whole batches, so that none falls short at a window's end
        size = limits.max_sentences
        size -= size % limits.multiple if size > limits.multiple else 0
        window = max(WINDOW // size, 1) * size
    for first in range(drawn, len(dataset), window):
        indices = np.arange(first, min(first + window, len(dataset)))
        if shuffle:
            indices = permuted(indices, len(dataset), start.seed, start.epoch)
        yield _batches_of(dataset, indices, limits, start, shuffle)


def _batches_of(
    dataset: Dataset, indices: np.ndarray, limits: Limits, start: Position, shuffle: bool
) -> list[np.ndarray]:
    sizes = np.asarray(dataset.sizes(indices))
    if not limits.max_tokens:
        return batch_by_size(indices, sizes, limits)
    # The token limit counts padding, so samples of like length go together; their batches are then shuffled.
    order = np.argsort(-sizes, kind="stable")
    batches = batch_by_size(indices[order], sizes[order], limits)
    if shuffle:
        batches = [batches[i] for i in np.argsort(keys(start.seed, start.epoch, indices[0], range(len(batches))))]
    return batches
