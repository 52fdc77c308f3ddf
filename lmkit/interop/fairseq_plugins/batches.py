"""A fairseq task's batches, as one of lmkit's datasets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lmkit.data.datasets.base import IGNORE, Batch, Dataset
from lmkit.data.randomness import keys
from lmkit.errors import UserError
from lmkit.interop.fairseq_plugins import PORTING
from lmkit.interop.fairseq_plugins.api.data_utils import numpy_seed
from lmkit.interop.fairseq_plugins.api.iterators import EpochBatchIterator


class PluginBatches(Dataset):
    """They come in fairseq's order. Where a built-in model or criterion gets them, they take on its conventions."""

    def __init__(self, plan: EpochBatchIterator, training: bool, ranks: int, pad: int, ours: set[str]) -> None:
        """`ours` says which of `model` and `criterion` are lmkit's."""
        self._plan, self._training, self._ours, self.pad = plan, training, ours, pad
        self._copies = ranks // plan.num_shards  # a task that shards by itself has other data on each rank
        self._epoch: int | None = None

    def __len__(self) -> int:
        return len(self._plan.dataset)

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        try:
            return np.array([self._plan.dataset.num_tokens(index) for index in indices.tolist()])
        except (AttributeError, NotImplementedError):  # its task makes the batches without them
            return np.ones(len(indices), np.int64)

    def ordered_batches(self, seed: int, epoch: int) -> Sequence[np.ndarray]:
        return [batch for batch in self._plan.batches(max(epoch, 1), self._training) for _ in range(self._copies)]

    def batch(self, indices: np.ndarray, seed: int, epoch: int) -> Batch:
        dataset, items = self._plan.dataset, []
        if epoch != self._epoch:
            self._epoch = epoch
            getattr(dataset, "set_epoch", lambda _: None)(max(epoch, 1))
        for index, key in zip(indices.tolist(), keys(seed, epoch, indices).tolist(), strict=True):
            with numpy_seed(key % 2**32):  # for a dataset that draws without a seed of its own
                items.append(dataset[index])
        batch = dict(self._plan.collate_fn(items))
        for name in (name for name in batch if name.startswith("net_input") and "model" in self._ours):
            batch[name] = self._with_lengths(batch[name])
        target = batch.get("target")
        if "criterion" in self._ours and isinstance(target, torch.Tensor) and target.ndim == 2 and target.size(1) > 1:
            batch["target"] = target.masked_fill(target == self.pad, IGNORE)
        return batch

    def _with_lengths(self, inputs: dict[str, Any]) -> dict[str, Any]:
        is_padding = inputs["src_tokens"] == self.pad
        lengths = (
            torch.as_tensor(np.asarray(inputs["src_lengths"])) if "src_lengths" in inputs else (~is_padding).sum(1)
        )
        if not is_padding[torch.arange(is_padding.size(1)) >= lengths[:, None]].all():
            raise UserError(f"The task pads on the left, and lmkit's models take padding on the right. {PORTING}")
        return inputs | {"src_lengths": lengths}
