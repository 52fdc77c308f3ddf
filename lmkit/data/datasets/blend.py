"""Mixing several datasets by weight."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lmkit.data.datasets.base import IGNORE, Batch, Dataset, Item, SeededDataset, make_batch, pad_rows, sample_rng
from lmkit.data.randomness import keys, permuted


class _Group(NamedTuple):
    """The samples of a batch that come from one dataset of the blend, in one pass through that dataset."""

    part: int  # the dataset's number
    pass_number: int  # serves as the dataset's epoch
    rows: np.ndarray  # the samples' rows in the batch
    indices: np.ndarray  # the samples' indices in the dataset


class Blend(SeededDataset):
    """A weighted mix of datasets. An epoch has as many samples as all the datasets together.

    A dataset gives all its samples before it repeats any, also across epochs.

    Args:
        parts: The datasets.
        weights: Each dataset's relative share of the samples. With None, every sample comes exactly once.
        seed: Decides the order in which a dataset's samples are used.
        epoch: The epoch whose samples this blend holds, from 1.
    """

    def __init__(self, parts: Sequence[Dataset], weights: Sequence[float] | None, seed: int, epoch: int) -> None:
        self.parts, self.pad, self._seed, self._epoch = parts, parts[0].pad, seed, max(epoch, 1)
        self._counts = np.array([len(part) for part in parts])  # each dataset's samples in one epoch
        if weights is not None:
            wanted = np.round(self._counts.sum() * np.array(weights) / sum(weights))
            self._counts = np.maximum(wanted, 1).astype(np.int64)
        self._ends = np.cumsum(self._counts)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def max_size(self) -> int:
        return max(part.max_size() for part in self.parts)

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        sizes = np.empty(len(indices), np.int64)
        for group in self._groups(indices):
            sizes[group.rows] = self.parts[group.part].sizes(group.indices)
        return sizes

    def items(self, indices: np.ndarray, seed: int, epoch: int) -> list[Item]:
        seeds, by_row = self._seeds_of_parts(seed), {}
        for group in self._groups(indices):
            for row, index in zip(group.rows.tolist(), group.indices.tolist(), strict=True):
                rng = sample_rng(seeds[group.part], group.pass_number, index)
                by_row[row] = {**self.parts[group.part].item(index, rng), "id": indices[row]}
        return [by_row[row] for row in range(len(indices))]

    def collate(self, items: Sequence[Item]) -> Batch:
        return self.parts[0].collate(items)

    def _batch_at_once(self, indices: np.ndarray, seed: int, epoch: int) -> Batch:
        groups, seeds = self._groups(indices), self._seeds_of_parts(seed)
        batches = [
            make_batch(self.parts[group.part], group.indices, seeds[group.part], group.pass_number) for group in groups
        ]
        order = np.argsort(np.concatenate([group.rows for group in groups])).tolist()
        merged: Batch = self._merged("", batches, order)
        return merged | {"id": indices}

    def _seeds_of_parts(self, seed: int) -> list[int]:
        return list((keys(seed, range(len(self.parts))) >> np.uint64(12)).tolist())

    def _groups(self, indices: np.ndarray) -> list[_Group]:
        """Group `indices` by the dataset that each sample comes from, and by that dataset's own epoch."""
        parts, groups = self._ends.searchsorted(indices, "right"), []
        for part in np.unique(parts).tolist():
            rows, size, count = np.flatnonzero(parts == part), len(self.parts[part]), self._counts[part]
            within_epoch = indices[rows] - (self._ends[part] - count)
            passes, positions = np.divmod((self._epoch - 1) * count + within_epoch, size)
            for pass_number in np.unique(passes).tolist():
                in_pass = passes == pass_number
                own_indices = positions[in_pass]
                if count != size:  # an epoch is not one whole pass, so it takes a random selection
                    own_indices = permuted(own_indices, size, self._seed, pass_number)
                groups.append(_Group(part, pass_number, rows[in_pass], own_indices))
        return groups

    def _merged(self, key: str, values: list[Any], order: list[int]) -> Any:
        """Join the values that several batches have under `key`, and put the rows in the given order."""
        if isinstance(values[0], dict):
            return {name: self._merged(name, [value[name] for value in values], order) for name in values[0]}
        if isinstance(values[0], int):  # counts, such as ntokens
            return sum(values)
        rows = [row for value in values for row in value]
        fill = {"src_tokens": self.pad, "target": IGNORE}.get(key, 0)
        return pad_rows([rows[row] for row in order], fill)
