"""The base classes of datasets, and the padding of samples into a batch."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

IGNORE = -100  # marks a target that is not scored; torch's losses skip this value by default

Batch = dict[str, Any]
Item = Mapping[str, Any]


class Dataset(abc.ABC):
    """The base class of datasets. A subclass implements `__len__`, `sizes` and `item`.

    lmkit shuffles the samples, groups them into batches, pads them and shares them out to the ranks. To change the
    samples of an existing dataset, subclass `DatasetWrapper`.

    Attributes:
        pad: The token id with which short rows of `src_tokens` are padded.
    """

    pad: int = 0
    _uses_global_generators = False  # if so, a batch is made when it is needed, and never in the background

    @abc.abstractmethod
    def __len__(self) -> int:
        """Return the number of samples."""

    @abc.abstractmethod
    def sizes(self, indices: np.ndarray) -> np.ndarray:
        """Return the number of input tokens of each sample, or an upper bound, as an array [samples].

        Args:
            indices: The samples' indices, [samples].
        """

    def item(self, index: int, rng: np.random.Generator) -> Item:
        """Return one sample, as a dict of `src_tokens` [length], `target`, and any other arrays or numbers.

        Args:
            index: The sample's index.
            rng: The only source of randomness to use. It depends on the seed, the epoch and the index alone, so it is
                new in every training epoch and fixed in validation.
        """
        name = type(self).__name__
        if _is_overridden(self, Dataset.batch):
            raise NotImplementedError(
                f"{name} makes only whole batches. Give it an item(), or in a wrapper override batch(), not item()."
            )
        raise NotImplementedError(f"{name} must implement item() or batch()")

    def collate(self, items: Sequence[Item]) -> Batch:
        """Pad samples on the right and stack them into a batch, whose arrays are [samples, longest, ...].

        Keys that start with `src_` go into `batch["net_input"]`, beside `src_lengths` [samples], and the model gets
        them as keyword arguments. `src_tokens` is padded with `self.pad`, `target` with `IGNORE`, and others with 0.
        A sample with several inputs holds a dict of `src_` keys for each, named `net_input1`, `net_input2`, ...

        Args:
            items: The samples, as `item` returns them. All have the same keys.
        """
        batch: Batch = {}
        if not any(key.startswith("net_input") for key in items[0]) or "src_tokens" in items[0]:
            batch["net_input"] = {"src_lengths": np.array([len(item["src_tokens"]) for item in items])}
        for key in items[0]:
            rows = [item[key] for item in items]
            if key.startswith("net_input") and isinstance(rows[0], Mapping):
                batch[key] = Dataset.collate(self, rows)["net_input"]
            elif key.startswith("src_"):
                batch["net_input"][key] = pad_rows(rows, self.pad if key == "src_tokens" else 0)
            else:
                batch[key] = pad_rows(rows, IGNORE if key == "target" else 0)
        return batch

    def batch(self, indices: np.ndarray, seed: int, epoch: int) -> Batch:
        """Return the batch of these samples, from `item` and `collate`. Override this to make a batch in one step.

        Args:
            indices: The samples' indices, [samples].
            seed: The seed of the run, or of validation.
            epoch: The training epoch, from 1. In validation it is 0.
        """
        return self.collate([self.item(index, sample_rng(seed, epoch, index)) for index in indices.tolist()])

    def max_size(self) -> int:
        """Return the size of the longest sample. By default it calls `sizes` on all samples."""
        step = 1 << 20
        parts = (np.arange(first, min(first + step, len(self))) for first in range(0, len(self), step))
        return max((int(self.sizes(part).max()) for part in parts), default=0)

    def ordered_batches(self, seed: int, epoch: int) -> Sequence[np.ndarray] | None:
        """Return an epoch's batches as arrays of indices, or None to let lmkit shuffle and group the samples.

        Override this for a dataset whose order matters.

        Args:
            seed: The seed of the run, or of validation.
            epoch: The training epoch, from 1. In validation it is 0.
        """
        return None


class SeededDataset(Dataset):
    """A dataset that makes many samples at once from the seed and the epoch, and needs no generator for each.

    A subclass implements `items`. `item` and `batch` both use it, so they give the same samples. If a further
    subclass overrides `item`, its batches are made from that method.
    """

    @abc.abstractmethod
    def items(self, indices: np.ndarray, seed: int, epoch: int) -> list[Item]:
        """Return the samples at `indices` for this seed and epoch."""

    def item(self, index: int, rng: np.random.Generator) -> Item:
        """Return one sample, the same as in a batch. A second call with the same `rng` gives new masks or crops."""
        return self.items(np.array([index]), *seed_and_epoch(rng))[0]

    def batch(self, indices: np.ndarray, seed: int, epoch: int) -> Batch:
        if _is_overridden(self, SeededDataset.item):
            return super().batch(indices, seed, epoch)
        return self._batch_at_once(indices, seed, epoch)

    def _batch_at_once(self, indices: np.ndarray, seed: int, epoch: int) -> Batch:
        return self.collate(self.items(indices, seed, epoch))


class DatasetWrapper(Dataset):
    """A dataset that passes everything on to another one. Subclass it to change that dataset's samples or batches.

    Override `item` to change each sample, or `batch` to change each padded batch, and call `super()` for the original.
    If the samples get longer, override `sizes` too.

    Args:
        dataset: The dataset to wrap, such as `super().load_dataset(split)` in a subclass of a built-in task.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self.pad = dataset, dataset.pad

    def __len__(self) -> int:
        return len(self.dataset)

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        return self.dataset.sizes(indices)

    def item(self, index: int, rng: np.random.Generator) -> Item:
        return self.dataset.item(index, rng)

    def collate(self, items: Sequence[Item]) -> Batch:
        return self.dataset.collate(items)

    def batch(self, indices: np.ndarray, seed: int, epoch: int) -> Batch:
        if _is_overridden(self, DatasetWrapper.item) or _is_overridden(self, DatasetWrapper.collate):
            return super().batch(indices, seed, epoch)
        return self.dataset.batch(indices, seed, epoch)

    def max_size(self) -> int:
        return super().max_size() if _is_overridden(self, DatasetWrapper.sizes) else self.dataset.max_size()

    def ordered_batches(self, seed: int, epoch: int) -> Sequence[np.ndarray] | None:
        return self.dataset.ordered_batches(seed, epoch)


class Subset(SeededDataset):
    """The samples of `dataset` at the given `indices`. A sample's `id` stays its index in `dataset`."""

    def __init__(self, dataset: Dataset, indices: np.ndarray) -> None:
        self.dataset, self.indices, self.pad = dataset, indices, dataset.pad

    def __len__(self) -> int:
        return len(self.indices)

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        return self.dataset.sizes(self.indices[indices])

    def items(self, indices: np.ndarray, seed: int, epoch: int) -> list[Item]:
        chosen = self.indices[indices].tolist()
        return [{"id": index, **self.dataset.item(index, sample_rng(seed, epoch, index))} for index in chosen]

    def collate(self, items: Sequence[Item]) -> Batch:
        return self.dataset.collate(items)

    def _batch_at_once(self, indices: np.ndarray, seed: int, epoch: int) -> Batch:
        return {"id": self.indices[indices]} | self.dataset.batch(self.indices[indices], seed, epoch)


def _is_overridden(dataset: Dataset, method: Callable[..., Any]) -> bool:
    """Return whether the dataset has replaced this method of its base class."""
    return getattr(getattr(dataset, method.__name__), "__func__", None) is not method


def sample_rng(seed: int, epoch: int, index: int) -> np.random.Generator:
    """Return the random generator that `Dataset.item` gets for one sample, seeded by these three numbers."""
    return np.random.default_rng([seed, epoch, index])


def seed_and_epoch(rng: np.random.Generator) -> tuple[int, int]:
    """Return the seed and the epoch that `sample_rng` made this generator from.

    Later calls with the same generator, and calls with any other generator, return a new seed that is derived from it.
    A wrapper that asks twice for a sample thus gets two independent versions, such as two maskings.
    """
    sequence = rng.bit_generator.seed_seq
    assert isinstance(sequence, np.random.SeedSequence)
    is_first_call = sequence.n_children_spawned == 0
    (child,) = sequence.spawn(1)
    if is_first_call and isinstance(sequence.entropy, list) and len(sequence.entropy) == 3:
        return sequence.entropy[0], sequence.entropy[1]
    return int(child.generate_state(1)[0]), 1


def pad_rows(rows: Sequence[Any], fill: float) -> Any:
    """Pad arrays on the right of their first axis with `fill`, and stack them: [rows, longest, ...].

    Numbers become an array [rows]. Strings, bytes and dicts stay a list.
    """
    if isinstance(rows[0], str | bytes | Mapping):
        return list(rows)
    arrays = [np.asarray(row) for row in rows]
    if arrays[0].ndim == 0:
        return np.stack(arrays)
    filled = [array for array in arrays if array.size] or [np.zeros(0, np.int64)]
    # One row of floats makes all rows floats. A row such as [1, 0] from JSON does not show that it is meant so.
    dtype = next((array.dtype for array in filled if array.dtype.kind == "f"), filled[0].dtype)
    if dtype.kind in "iu":
        dtype = np.dtype(np.int64)
    padded = np.full((len(arrays), max(map(len, arrays)), *filled[0].shape[1:]), fill, dtype)
    for row, array in zip(padded, arrays, strict=True):
        if array.size:
            row[: len(array)] = array
    return padded


def make_batch(dataset: Dataset, indices: np.ndarray, seed: int, epoch: int) -> Batch:
    """Return a batch of the dataset, with the keys that the trainer needs: `id`, `nsentences` and `ntokens`."""
    batch = dataset.batch(indices, seed, epoch)
    if "ntokens" not in batch:
        lengths = batch.get("net_input", {}).get("src_lengths")
        batch["ntokens"] = int((dataset.sizes(indices) if lengths is None else lengths).sum())
    return {"id": indices, "nsentences": len(indices)} | batch
