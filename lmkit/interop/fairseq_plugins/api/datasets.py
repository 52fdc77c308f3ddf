"""The base classes of fairseq's datasets, and the datasets that read binarized text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from lmkit.data.datasets.blocks import block_bounds
from lmkit.data.storage.indexed import IndexedArrays


class FairseqDataset(Dataset[Any]):
    """fairseq's base class of datasets. `collater` makes a batch, and `num_tokens` gives a sample's size."""

    supports_prefetch, can_reuse_epoch_itr_across_epochs = False, True

    def __len__(self) -> int:
        raise NotImplementedError

    def collater(self, samples: list[Any]) -> Any:
        raise NotImplementedError

    def num_tokens(self, index: int) -> int:
        raise NotImplementedError

    def size(self, index: int) -> Any:
        raise NotImplementedError

    def ordered_indices(self) -> np.ndarray:
        return np.arange(len(self))

    def set_epoch(self, epoch: int) -> None:
        pass


class BaseWrapperDataset(FairseqDataset):
    """fairseq's base class of datasets that wrap another. By default, every method calls the wrapped dataset."""

    def __init__(self, dataset: Any) -> None:
        super().__init__()
        self.dataset = dataset

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def sizes(self) -> Any:
        return self.dataset.sizes

    def collater(self, samples: list[Any]) -> Any:
        return collated(self.dataset, samples)

    def num_tokens(self, index: int) -> int:
        return int(self.dataset.num_tokens(index))

    def size(self, index: int) -> Any:
        return self.dataset.size(index)

    def ordered_indices(self) -> np.ndarray:
        return np.asarray(self.dataset.ordered_indices())

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)


def collated(dataset: Any, samples: list[Any]) -> Any:
    """Make a batch of samples with the dataset's own `collater`, or with torch's default if it has none."""
    has_own = getattr(type(dataset), "collater", FairseqDataset.collater) is not FairseqDataset.collater
    return dataset.collater(samples) if has_own else default_collate(samples)


class _Sized(FairseqDataset):
    """A dataset whose `sizes` array gives its length and the number of tokens of each sample."""

    sizes: np.ndarray

    def __len__(self) -> int:
        return len(self.sizes)

    def num_tokens(self, index: int) -> int:
        return int(self.sizes[index])

    size = num_tokens


class IndexedDataset(_Sized):
    """The lines of one or more binarized files, concatenated. A sample is one line's token ids."""

    def __init__(self, files: Sequence[IndexedArrays]) -> None:
        self.files, self._ends = files, np.cumsum([len(file) for file in files])
        self.sizes = np.concatenate([file.sizes for file in files])

    def __getitem__(self, index: int) -> Tensor:
        index = range(len(self))[int(index)]
        part = int(self._ends.searchsorted(index, "right"))
        return torch.from_numpy(self.files[part][index - self._ends[part] + len(self.files[part])])


class TokenBlockDataset(_Sized):
    """fairseq's dataset that cuts lines of token ids into blocks of at most `block_size` tokens.

    With `include_targets`, a sample is (source, target, past target). `storage` takes fairseq's arguments about
    shared memory, which have no effect here.
    """

    def __init__(
        self,
        dataset: Any,
        sizes: Any,
        block_size: int | None,
        pad: int | None,
        eos: int | None,
        break_mode: Any = None,
        include_targets: bool = False,
        **storage: Any,
    ) -> None:
        self.dataset, self.pad, self.eos, self.include_targets = dataset, pad, eos, include_targets
        sizes, mode = np.asarray(sizes), str(break_mode or "none")
        self._edges = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        self.slice_indices = block_bounds(sizes, block_size or 1, mode)  # type: ignore[arg-type]
        self.sizes = np.diff(self.slice_indices)[:, 0]

    def __getitem__(self, index: int) -> Any:
        start, end = self.slice_indices[int(index)].tolist()
        first, stop = int(self._edges.searchsorted(start, "right")) - 1, int(self._edges.searchsorted(end))
        lines = torch.cat([self.dataset[line] for line in range(first, stop)])
        start, end = start - self._edges[first], end - self._edges[first]
        if not self.include_targets:
            return lines[start:end]
        # The source is the block shifted by one token, and the past target the block shifted by two.
        earlier = torch.cat([lines.new_tensor([self.pad, self.eos]), lines])
        return earlier[start + 1 : end + 1], lines[start:end], earlier[start:end]
