"""`fairseq.data.iterators`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lmkit.interop.fairseq_plugins.api.data_utils import numpy_seed


class EpochBatchIterator:
    """Holds a dataset and its batches, under the name of fairseq's iterator. lmkit's loader does the iterating.

    The arguments about workers and buffers have no effect, since lmkit's own flags set those.
    """

    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[list[Any]], Any],
        batch_sampler: Any,
        seed: int = 1,
        num_shards: int = 1,
        shard_id: int = 0,
        num_workers: int = 0,
        epoch: int = 1,
        buffer_size: int = 0,
        timeout: int = 0,
        disable_shuffling: bool = False,
        **loading: Any,
    ) -> None:
        self.dataset, self.collate_fn, self.seed, self.num_shards = dataset, collate_fn, seed, num_shards
        self.batch_sampler, self.disable_shuffling = batch_sampler, disable_shuffling

    def batches(self, epoch: int, shuffle: bool) -> list[np.ndarray]:
        """Return the sample indices of each batch of an epoch, in the order that fairseq would give them."""
        sampler = self.batch_sampler(self.dataset, epoch) if callable(self.batch_sampler) else self.batch_sampler
        batches = [np.asarray(batch, np.int64) for batch in sampler]
        if shuffle and not self.disable_shuffling:
            with numpy_seed(self.seed + epoch):
                np.random.shuffle(batches)
        return batches
