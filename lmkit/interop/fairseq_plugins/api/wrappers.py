"""fairseq's small wrapper datasets, which a task nests to describe its batch."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmkit.interop.fairseq_plugins.api.data_utils import collate_tokens
from lmkit.interop.fairseq_plugins.api.datasets import BaseWrapperDataset, FairseqDataset, collated


class IdDataset(FairseqDataset):
    """A dataset whose sample is its own index. Its length is 0, so that it fits beside any other dataset."""

    def __getitem__(self, index: int) -> Any:
        return index

    def __len__(self) -> int:
        return 0

    def collater(self, samples: list[Any]) -> Any:
        return torch.tensor(samples)


class NumSamplesDataset(IdDataset):
    """A dataset whose batch is the number of samples in the batch."""

    def collater(self, samples: list[Any]) -> int:
        return len(samples)


class RawLabelDataset(IdDataset):
    """A dataset of the given labels. A batch is a tensor of them."""

    def __init__(self, labels: Any) -> None:
        self.labels = labels

    def __getitem__(self, index: int) -> Any:
        return self.labels[index]

    def __len__(self) -> int:
        return len(self.labels)


class NumelDataset(BaseWrapperDataset):
    """The number of elements in each sample of another dataset. With `reduce`, a batch is their sum."""

    def __init__(self, dataset: Any, reduce: bool = False) -> None:
        super().__init__(dataset)
        self.reduce = reduce

    def __getitem__(self, index: int) -> int:
        return int(np.prod(np.shape(self.dataset[index])))

    def collater(self, samples: list[int]) -> Any:
        return sum(samples) if self.reduce else torch.tensor(samples)


class PadDataset(BaseWrapperDataset):
    """Wraps a dataset of token ids, and pads the samples of a batch to one length."""

    def __init__(self, dataset: Any, pad_idx: int, left_pad: bool, pad_length: int | None = None) -> None:
        super().__init__(dataset)
        self.pad_idx, self.left_pad, self.pad_length = pad_idx, left_pad, pad_length

    def collater(self, samples: list[Tensor]) -> Tensor:
        return collate_tokens(samples, self.pad_idx, left_pad=self.left_pad, pad_to_length=self.pad_length)


class LeftPadDataset(PadDataset):
    """Pads the samples of a batch on the left."""

    def __init__(self, dataset: Any, pad_idx: int) -> None:
        super().__init__(dataset, pad_idx, left_pad=True)


class RightPadDataset(PadDataset):
    """Pads the samples of a batch on the right."""

    def __init__(self, dataset: Any, pad_idx: int) -> None:
        super().__init__(dataset, pad_idx, left_pad=False)


class _WithSizes(BaseWrapperDataset):
    """A wrapper whose samples have other sizes than those of the wrapped dataset."""

    _sizes: Any

    @property
    def sizes(self) -> Any:
        return self._sizes

    def num_tokens(self, index: int) -> int:
        return int(self._sizes[index])

    size = num_tokens


class ListDataset(_WithSizes):
    """Wraps a list. A batch is a list of its items."""

    def __init__(self, dataset: Any, sizes: Any = None) -> None:
        super().__init__(dataset)
        self._sizes = sizes

    def collater(self, samples: list[Any]) -> list[Any]:
        return samples


class PrependTokenDataset(_WithSizes):
    """Puts `token` before each sample of a dataset of token ids."""

    def __init__(self, dataset: Any, token: int | None = None) -> None:
        super().__init__(dataset)
        self.token, self._sizes = token, np.asarray(dataset.sizes) + (token is not None)

    def __getitem__(self, index: int) -> Tensor:
        item = self.dataset[index]
        return item if self.token is None else self._add_token(item, item.new_tensor([self.token]))

    def _add_token(self, item: Tensor, token: Tensor) -> Tensor:
        return torch.cat([token, item])


class AppendTokenDataset(PrependTokenDataset):
    """Puts `token` after each sample of a dataset of token ids."""

    def _add_token(self, item: Tensor, token: Tensor) -> Tensor:
        return torch.cat([item, token])


class SortDataset(BaseWrapperDataset):
    """Orders a dataset's samples by the arrays in `sort_order`, of which the last is the primary key."""

    def __init__(self, dataset: Any, sort_order: Any) -> None:
        super().__init__(dataset)
        self.sort_order = sort_order if isinstance(sort_order, list | tuple) else [sort_order]

    def ordered_indices(self) -> np.ndarray:
        return np.lexsort(self.sort_order)


class NestedDictionaryDataset(FairseqDataset):
    """Combines a nested dict of datasets. A batch is the same nested dict, with each dataset's batch in its place."""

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
            parent = batch
            for key in path[:-1]:
                parent = parent.setdefault(key, {})
            parent[path[-1]] = collated(dataset, [sample[path] for sample in samples])
        return batch

    def num_tokens(self, index: int) -> int:
        return max(int(sizes[index]) for sizes in self.sizes)

    def size(self, index: int) -> Any:
        return self.sizes[0][index] if len(self.sizes) == 1 else tuple(sizes[index] for sizes in self.sizes)

    def set_epoch(self, epoch: int) -> None:
        for dataset in self.defn.values():
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(epoch)


def _leaves(node: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each dataset in nested dicts and lists, with the tuple of keys that leads to it."""
    if isinstance(node, Mapping | list):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _leaves(child, (*path, key))
    elif node is not None:
        yield path, node
