"""fairseq's small datasets, which a task nests to describe its batch."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmkit.interop.fairseq_plugins.api.data_utils import collate_tokens
from lmkit.interop.fairseq_plugins.api.datasets import BaseWrapperDataset, FairseqDataset, collated


class IdDataset(FairseqDataset):
    def __getitem__(self, index: int) -> Any:
        return index

    def __len__(self) -> int:
        return 0

    def collater(self, samples: list[Any]) -> Any:
        return torch.tensor(samples)


class NumSamplesDataset(IdDataset):
    def collater(self, samples: list[Any]) -> int:
        return len(samples)


class RawLabelDataset(IdDataset):
    def __init__(self, labels: Any) -> None:
        self.labels = labels

    def __getitem__(self, index: int) -> Any:
        return self.labels[index]

    def __len__(self) -> int:
        return len(self.labels)


class NumelDataset(BaseWrapperDataset):
    def __init__(self, dataset: Any, reduce: bool = False) -> None:
        super().__init__(dataset)
        self.reduce = reduce

    def __getitem__(self, index: int) -> int:
        return int(np.prod(np.shape(self.dataset[index])))

    def collater(self, samples: list[int]) -> Any:
        return sum(samples) if self.reduce else torch.tensor(samples)


class PadDataset(BaseWrapperDataset):
    def __init__(self, dataset: Any, pad_idx: int, left_pad: bool, pad_length: int | None = None) -> None:
        super().__init__(dataset)
        self.pad_idx, self.left_pad, self.pad_length = pad_idx, left_pad, pad_length

    def collater(self, samples: list[Tensor]) -> Tensor:
        return collate_tokens(samples, self.pad_idx, left_pad=self.left_pad, pad_to_length=self.pad_length)


class LeftPadDataset(PadDataset):
    def __init__(self, dataset: Any, pad_idx: int) -> None:
        super().__init__(dataset, pad_idx, left_pad=True)


class RightPadDataset(PadDataset):
    def __init__(self, dataset: Any, pad_idx: int) -> None:
        super().__init__(dataset, pad_idx, left_pad=False)


class _WithSizes(BaseWrapperDataset):
    _sizes: Any

    @property
    def sizes(self) -> Any:
        return self._sizes

    def num_tokens(self, index: int) -> int:
        return int(self._sizes[index])

    size = num_tokens


class ListDataset(_WithSizes):
    def __init__(self, dataset: Any, sizes: Any = None) -> None:
        super().__init__(dataset)
        self._sizes = sizes

    def collater(self, samples: list[Any]) -> list[Any]:
        return samples


class PrependTokenDataset(_WithSizes):
    def __init__(self, dataset: Any, token: int | None = None) -> None:
        super().__init__(dataset)
        self.token, self._sizes = token, np.asarray(dataset.sizes) + (token is not None)

    def __getitem__(self, index: int) -> Tensor:
        item = self.dataset[index]
        return item if self.token is None else self._with(item, item.new_tensor([self.token]))

    def _with(self, item: Tensor, token: Tensor) -> Tensor:
        return torch.cat([token, item])


class AppendTokenDataset(PrependTokenDataset):
    def _with(self, item: Tensor, token: Tensor) -> Tensor:
        return torch.cat([item, token])


class SortDataset(BaseWrapperDataset):
    def __init__(self, dataset: Any, sort_order: Any) -> None:
        super().__init__(dataset)
        self.sort_order = sort_order if isinstance(sort_order, list | tuple) else [sort_order]

    def ordered_indices(self) -> np.ndarray:
        return np.lexsort(self.sort_order)


class NestedDictionaryDataset(FairseqDataset):
    def __init__(self, defn: Mapping[str, Any], sizes: Any = None) -> None:
        self.defn = dict(_leaves(defn, ()))
        self.sizes = sizes if isinstance(sizes, list | tuple) else [sizes]
        if len(lengths := {len(dataset) for dataset in self.defn.values()} - {0}) != 1:
            raise ValueError(f"the nested datasets must have one length, and have {sorted(lengths)}")
        self._length = lengths.pop()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[tuple[Any, ...], Any]:
        return {path: dataset[index] for path, dataset in self.defn.items()}

    def collater(self, samples: list[Any]) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        for path, dataset in self.defn.items():
            home = batch
            for key in path[:-1]:
                home = home.setdefault(key, {})
            home[path[-1]] = collated(dataset, [sample[path] for sample in samples])
        return batch

    def num_tokens(self, index: int) -> int:
        return max(int(sizes[index]) for sizes in self.sizes)

    def size(self, index: int) -> Any:
        return self.sizes[0][index] if len(self.sizes) == 1 else tuple(sizes[index] for sizes in self.sizes)

    def set_epoch(self, epoch: int) -> None:
        for dataset in self.defn.values():
            getattr(dataset, "set_epoch", lambda _: None)(epoch)


def _leaves(node: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(node, Mapping | list):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _leaves(child, (*path, key))
    elif node is not None:
        yield path, node
