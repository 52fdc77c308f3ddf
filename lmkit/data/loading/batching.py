"""The batches of an epoch, and the position from which an epoch resumes.

The samples are shuffled by the seed and the epoch, and then batched one chunk of consecutive samples at a time, so that
memory does not grow with the dataset. Under a token limit, each chunk is sorted by length first.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from lmkit.data.datasets.base import Dataset
from lmkit.data.loading._batching import batch_ends
from lmkit.data.randomness import keys, permuted

WINDOW = 16384  # the samples of a chunk, which are sorted by length and batched together


class Limits(NamedTuple):
    """The limits on the size of a batch.

    A batch has at most `max_tokens` tokens, counting padding, and at most `max_sentences` samples. Its number of
    samples is rounded down to a multiple of `multiple` where possible.
    """

    max_tokens: int | None = None
    max_sentences: int | None = None
    multiple: int = 1


def batch_by_size(indices: np.ndarray, sizes: np.ndarray, limits: Limits) -> list[np.ndarray]:
    """Cut `indices` into consecutive batches within the limits, as fairseq does. `sizes` are the samples' lengths."""
    sizes = np.ascontiguousarray(sizes, np.int64)
    ends = batch_ends(sizes, limits.max_tokens or 0, limits.max_sentences or 0, limits.multiple)
    return np.split(indices, ends)[:-1]


@dataclasses.dataclass(frozen=True)
class Position:
    """A position in an epoch. It counts samples, not batches, so a run can resume from it with other batch limits."""

    seed: int
    epoch: int = 1
    samples: int = 0  # the samples of this epoch that have been yielded
    planned: Sequence[np.ndarray] = ()  # the remaining batches of the current chunk, as arrays of indices
    limits: Limits | None = None  # the limits under which `planned` was batched

    def state_dict(self) -> dict[str, Any]:
        """Return the position as plain numbers and lists, for a checkpoint."""
        planned = [batch.tolist() for batch in self.planned]
        limits = list(self.limits) if self.limits else None
        return {"seed": self.seed, "epoch": self.epoch, "samples": self.samples, "planned": planned, "limits": limits}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """Restore a position from what `state_dict` returned."""
        planned = [np.array(batch, np.int64) for batch in state["planned"]]
        limits = Limits(*state["limits"]) if state["limits"] else None
        return cls(state["seed"], state["epoch"], state["samples"], planned, limits)


class _Tail(Sequence[np.ndarray]):
    """A view of `batches[start:]`. Copying the remaining batches after every batch would take quadratic time."""

    def __init__(self, batches: Sequence[np.ndarray], start: int) -> None:
        self._batches, self._start = batches, start

    def __len__(self) -> int:
        return len(self._batches) - self._start

    def __getitem__(self, index: Any) -> Any:
        return self._batches[range(self._start, len(self._batches))[index]]


def epoch_batches(
    dataset: Dataset, limits: Limits, start: Position, shuffle: bool = True
) -> Iterator[tuple[np.ndarray, Position]]:
    """Yield the batches of an epoch from `start` on: each batch's sample indices, and the position after the batch."""
    samples = start.samples
    ordered = dataset.ordered_batches(start.seed, start.epoch)
    chunks = _chunks(dataset, limits, start, shuffle) if ordered is None else [_after(ordered, samples)]
    for chunk in chunks:
        for done, batch in enumerate(chunk, 1):
            samples += len(batch)
            # A chunk that was sorted by length is reordered, so the count alone would not tell what remains of it.
            is_resumed_chunk = bool(start.planned) and samples < _drawn(start)
            is_reordered = ordered is None and (bool(limits.max_tokens) or is_resumed_chunk)
            planned = _Tail(chunk, done) if is_reordered else ()
            yield batch, Position(start.seed, start.epoch, samples, planned, limits)


def count_batches(dataset: Dataset, limits: Limits, start: Position) -> int:
    """Return the number of batches in an epoch. `start` must be the position at that epoch's beginning."""
    if (own := dataset.ordered_batches(start.seed, start.epoch)) is not None:
        return len(own)
    return sum(map(len, _chunks(dataset, limits, start, shuffle=bool(limits.max_tokens))))


def _drawn(position: Position) -> int:
    """Return how many of the epoch's samples have been put into batches, whether or not those were yielded yet."""
    return position.samples + sum(map(len, position.planned))


def _after(batches: Sequence[np.ndarray], samples: int) -> list[np.ndarray]:
    """Return the batches that remain after their first `samples` samples."""
    rest = []
    for batch in batches:
        if len(batch) > samples:
            rest.append(np.asarray(batch, np.int64)[samples:])
        samples = max(samples - len(batch), 0)
    return rest


def _chunks(dataset: Dataset, limits: Limits, start: Position, shuffle: bool) -> Iterator[list[np.ndarray]]:
    """Yield the epoch's remaining batches, as one list for each chunk of about `WINDOW` samples.

    The first list has the samples that were already batched, but not yet yielded, at the position `start`.
    """
    drawn = _drawn(start)
    if start.planned and start.limits == limits:
        yield list(start.planned)
    elif start.planned:
        yield _batches_of(dataset, np.concatenate(list(start.planned)), limits, start, shuffle)
    chunk_size = WINDOW
    if limits.max_sentences:  # whole batches, so that none falls short at the end of a chunk
        size = limits.max_sentences
        if size > limits.multiple:
            size -= size % limits.multiple
        chunk_size = max(WINDOW // size, 1) * size
    for first in range(drawn, len(dataset), chunk_size):
        indices = np.arange(first, min(first + chunk_size, len(dataset)))
        if shuffle:
            indices = permuted(indices, len(dataset), start.seed, start.epoch)
        yield _batches_of(dataset, indices, limits, start, shuffle)


def _batches_of(
    dataset: Dataset, indices: np.ndarray, limits: Limits, start: Position, shuffle: bool
) -> list[np.ndarray]:
    """Group the samples at `indices` into batches. Under a token limit, samples of similar length go together."""
    sizes = np.asarray(dataset.sizes(indices))
    if not limits.max_tokens:
        return batch_by_size(indices, sizes, limits)
    # The token limit counts padding, so samples of like length go together; their batches are then shuffled.
    order = np.argsort(-sizes, kind="stable")
    batches = batch_by_size(indices[order], sizes[order], limits)
    if shuffle:
        batches = [batches[i] for i in np.argsort(keys(start.seed, start.epoch, indices[0], range(len(batches))))]
    return batches
