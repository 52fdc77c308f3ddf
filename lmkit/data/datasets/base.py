"""The dataset contract, and the collation of samples into a batch."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

IGNORE = -100  # a target that is not scored; torch's losses skip it by default

Batch = dict[str, Any]
Item = Mapping[str, Any]


class Dataset(abc.ABC):
    """Samples by index. Implement `__len__`, `sizes` and `item`; the framework does the rest."""

    pad: int = 0  # fills the short rows of `src_tokens`

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def sizes(self, indices: np.ndarray) -> np.ndarray:
        """The number of input tokens of each of these samples, or a bound on it."""

    def item(self, index: int, rng: np.random.Generator) -> Item:
        """One sample: `src_tokens`, `target`, and any other arrays or numbers.

        Draw only from `rng`. It is new in every training epoch and fixed in validation.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement item() or batch()")

    def collate(self, items: Sequence[Item]) -> Batch:
        """Right-pad the items. `src_*` keys go into `net_input`, which the model gets as its arguments."""
        batch: Batch = {"net_input": {"src_lengths": np.array([len(item["src_tokens"]) for item in items])}}
        for key in items[0]:
            fill = {"src_tokens": self.pad, "target": IGNORE}.get(key, 0)
            home = batch["net_input"] if key.startswith("src_") else batch
            home[key] = pad_rows([item[key] for item in items], fill)
        return batch

    def batch(self, indices: np.ndarray, seed: int, epoch: int) -> Batch:
        """The batch of these samples. Override it to make a whole batch at once."""
        return self.collate([self.item(i, np.random.default_rng([seed, epoch, i])) for i in indices.tolist()])

    def max_size(self) -> int:
        """The size of the longest sample."""
        step = 1 << 20
        parts = (np.arange(first, min(first + step, len(self))) for first in range(0, len(self), step))
        return max((int(self.sizes(part).max()) for part in parts), default=0)

    def ordered_batches(self, seed: int, epoch: int) -> Sequence[np.ndarray] | None:
        """The epoch's batches as indices, for a dataset whose order matters. By default they are drawn."""
        return None


class Subset(Dataset):
    """Some samples of another dataset."""

    def __init__(self, dataset: Dataset, indices: np.ndarray) -> None:
        self.dataset, self.indices = dataset, indices

    def __len__(self) -> int:
        return len(self.indices)

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        return self.dataset.sizes(self.indices[indices])

    def batch(self, indices: np.ndarray, seed: int, epoch: int) -> Batch:
        return {"id": self.indices[indices]} | self.dataset.batch(self.indices[indices], seed, epoch)


def pad_rows(rows: Sequence[Any], fill: float) -> Any:
    """Arrays as one, right-padded along their first axis. Numbers are stacked; text stays a list."""
    if isinstance(rows[0], str | bytes | Mapping):
        return list(rows)
    arrays = [np.asarray(row) for row in rows]
    if arrays[0].ndim == 0:
        return np.stack(arrays)
    filled = [array for array in arrays if array.size] or [np.zeros(0, np.int64)]
    dtype = np.int64 if filled[0].dtype.kind in "iu" else filled[0].dtype
    padded = np.full((len(arrays), max(map(len, arrays)), *filled[0].shape[1:]), fill, dtype)
    for row, array in zip(padded, arrays, strict=True):
        if array.size:
            row[: len(array)] = array
    return padded


def make_batch(dataset: Dataset, indices: np.ndarray, seed: int, epoch: int) -> Batch:
    """The dataset's batch, with the `id`, `nsentences` and `ntokens` that the trainer counts on."""
    batch = dataset.batch(indices, seed, epoch)
    if "ntokens" not in batch:
        lengths = batch.get("net_input", {}).get("src_lengths")
        batch["ntokens"] = int((dataset.sizes(indices) if lengths is None else lengths).sum())
    return {"id": indices, "nsentences": len(indices)} | batch
