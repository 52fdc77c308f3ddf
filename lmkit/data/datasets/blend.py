"""Several datasets as one, mixed by weight."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lmkit.data.datasets.base import IGNORE, Batch, Dataset, make_batch, pad_rows
from lmkit.data.randomness import keys, permuted


class Blend(Dataset):
    """An epoch has as many samples as all parts together, in the proportions of `weights`.

    A part goes through all its samples before it repeats one, also across epochs. Without weights, each sample
    comes once.
    """

    def __init__(self, parts: Sequence[Dataset], weights: Sequence[float] | None, seed: int, epoch: int) -> None:
        self.parts, self._seed, self._epoch = parts, seed, max(epoch, 1)
        self._counts = np.array([len(part) for part in parts])
        if weights is not None:
            self._counts = np.maximum(np.round(self._counts.sum() * np.array(weights) / sum(weights)), 1).astype(
                np.int64
            )
        self._ends = np.cumsum(self._counts)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def max_size(self) -> int:
        return max(part.max_size() for part in self.parts)

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        sizes = np.empty(len(indices), np.int64)
        for part, _, rows, inner in self._groups(indices):
            sizes[rows] = self.parts[part].sizes(inner)
        return sizes

    def batch(self, indices: np.ndarray, seed: int, epoch: int) -> Batch:
        groups = self._groups(indices)
        seeds = (keys(seed, range(len(self.parts))) >> np.uint64(12)).tolist()
        batches = [make_batch(self.parts[part], inner, seeds[part], turn) for part, turn, _, inner in groups]
        order = np.argsort(np.concatenate([rows for _, _, rows, _ in groups])).tolist()
        merged: Batch = self._merged("", batches, order)
        return merged | {"id": indices}

    def _groups(self, indices: np.ndarray) -> list[tuple[int, int, np.ndarray, np.ndarray]]:
        """For each part and pass through it: the places in `indices`, and the part's own indices."""
        parts, groups = self._ends.searchsorted(indices, "right"), []
        for part in np.unique(parts).tolist():
            rows, size, count = np.flatnonzero(parts == part), len(self.parts[part]), self._counts[part]
            turns, places = np.divmod((self._epoch - 1) * count + indices[rows] - (self._ends[part] - count), size)
            for turn in np.unique(turns).tolist():
                inner = places[turns == turn]
                groups.append(
                    (
                        part,
                        turn,
                        rows[turns == turn],
                        inner if count == size else permuted(inner, size, self._seed, turn),
                    )
                )
        return groups

    def _merged(self, key: str, values: list[Any], order: list[int]) -> Any:
        if isinstance(values[0], dict):
            return {name: self._merged(name, [value[name] for value in values], order) for name in values[0]}
        if isinstance(values[0], int):  # counts, such as ntokens
            return sum(values)
        rows = [row for value in values for row in value]
        return pad_rows(
            [rows[place] for place in order], {"src_tokens": self.parts[0].pad, "target": IGNORE}.get(key, 0)
        )
