"""The training data as a stream of updates, epoch after epoch and shard after shard."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Generator, Iterator
from importlib.machinery import ModuleSpec
from typing import NamedTuple

import numpy as np

from lmkit.config import Config
from lmkit.data.datasets.base import Batch, Dataset, Subset
from lmkit.data.loading.batching import Limits, Position, count_batches, epoch_batches
from lmkit.data.loading.loader import Loader, MicroBatch
from lmkit.distributed.group import Group
from lmkit.errors import UserError
from lmkit.messages import notice, unless_repeated, warn
from lmkit.tasks.base import Split, Task
from lmkit.training.data_watch import DataWatch

DEFAULT_MAX_TOKENS = 4096


def load_checked(task: Task, split: Split, longest: int | None, skip_long: bool = False) -> Dataset:
    """Return the split's dataset, after checking that it has samples and that each has at most `longest` tokens.

    With `skip_long`, longer samples are left out with a warning. Without it, they raise a `UserError`.
    """
    dataset = task.dataset(split)
    if longest and dataset.max_size() > longest:
        sizes = np.asarray(dataset.sizes(np.arange(len(dataset))))
        long = np.flatnonzero(sizes > longest)
        found = (
            f"{split.name}: {len(long):,} of {len(sizes):,} samples ({sizes[long].sum():,} tokens) are longer "
            f"than the model's {longest} positions"
        )
        if not skip_long:
            skip = "" if split.training else ", or add --skip-invalid-size-inputs-valid-test"
            raise UserError(f"{found}; sample {long[0]} has {sizes[long[0]]}. Shorten them{skip}.")
        warn(f"{found}, and are left out.")
        dataset = Subset(dataset, np.flatnonzero(sizes <= longest))
    if not len(dataset):
        raise UserError(f"The split {split.name!r} gives no samples. Check it with lmkit-inspect.")
    return dataset


def batch_limits(dataset: Dataset, max_tokens: int | None, batch_size: int | None, multiple: int = 1) -> Limits:
    """Return the limits on a batch's tokens and samples. If neither is given, a batch has at most 4,096 tokens.

    Batch sizes are rounded down to a multiple of `multiple`. It warns if a sample of `dataset` exceeds `max_tokens`.
    """
    if not max_tokens and not batch_size:
        max_tokens = DEFAULT_MAX_TOKENS
    elif max_tokens and dataset.max_size() > max_tokens:
        warn(f"Some samples exceed --max-tokens {max_tokens} (up to {dataset.max_size()}); each is a batch.")
    return Limits(max_tokens, batch_size, multiple)


class Step(NamedTuple):
    """This rank's micro-batches for one update. At the end of an epoch, a rank may have none."""

    micro_batches: list[MicroBatch]
    filler: Callable[[], MicroBatch]  # makes a batch of two samples, for a dummy pass that keeps the ranks in step
    epoch: int
    position: Position  # in the data, after this update; after an epoch's last update, the start of the next epoch

    @property
    def ends_epoch(self) -> bool:
        """Whether this is the last update of its epoch."""
        return self.position.epoch > self.epoch


class TrainLoader:
    """Loads the training split, and yields this rank's micro-batches for each update.

    `longest` is the most tokens that the model takes in a sample, and `watch` notices data that changes on disk.
    """

    def __init__(self, cfg: Config, task: Task, longest: int | None, group: Group, watch: DataWatch) -> None:
        self._watch = watch
        self._cfg, self._task, self._longest, self._group = cfg, task, longest, group
        options = cfg.dataset
        self._seen: set[int] = set()
        self._loaded = self._split(1, cfg.common.seed)
        self._dataset = self._load(self._loaded)
        size, multiple = options.batch_size, options.required_batch_size_multiple
        self.limits = batch_limits(self._dataset, options.max_tokens, size, multiple)
        if options.drop_last_batch and (options.max_tokens or not size or multiple > 1):
            raise UserError("--drop-last-batch is for batches that --batch-size alone limits. Remove one of the flags.")
        if size and size > multiple and size % multiple:
            notice(f"--required-batch-size-multiple {multiple} rounds batches down to {size - size % multiple}.")
        for epoch in range(2, task.shards + 1):  # so that a bad shard is known before the first update
            self._load(self._split(epoch, cfg.common.seed))

    def dataset(self, epoch: int, seed: int | None = None) -> Dataset:
        """Return the dataset of an epoch, counted from 1. It is loaded again only if it differs from the last one."""
        split = self._split(epoch, self._cfg.common.seed if seed is None else seed)
        if split != self._loaded:
            self._loaded, self._dataset = split, self._load(split)
        return self._dataset

    def count_updates(self, epochs: int) -> int:
        """Return the number of updates in `epochs` epochs.

        Epochs that read the same data folder are assumed to have as many batches as the first of them.
        """
        shards = min(self._task.shards, epochs)
        batches = [self._count_batches(epoch) for epoch in range(1, shards + 1)]

        def updates_in(epoch: int) -> int:
            whole, rest = divmod(batches[(epoch - 1) % shards], self._batches_of_update(epoch))
            return whole + bool(rest and not self._cfg.optimization.skip_remainder_batch)

        # Once the list of --update-freq has ended, the epochs repeat with the shards.
        listed = min(len(self._cfg.optimization.update_freq), epochs)
        total = sum(map(updates_in, range(1, listed + 1)))
        for epoch in range(listed + 1, listed + shards + 1):
            total += updates_in(epoch) * len(range(epoch, epochs + 1, shards))
        return total

    def steps(self, position: Position, stage: Callable[[Batch], Batch]) -> Generator[Step, None, None]:
        """Yield this rank's micro-batches for each update, from a position in the data on, epoch after epoch.

        Close the generator to stop the data workers. `stage` is applied to each batch ahead of its use, for example to
        move it into pinned memory.
        """
        options = self._cfg.dataset
        while True:
            dataset = self.dataset(position.epoch, position.seed)
            with (
                _hiding_main_script() if options.num_workers else contextlib.nullcontext(),
                Loader(dataset, options.num_workers, options.data_buffer_size, stage) as loader,
            ):
                while self.dataset(position.epoch, position.seed) is dataset:
                    following = Position(self._cfg.common.seed, position.epoch + 1)
                    yield from self._epoch(loader, position, following)
                    position = following

    def _epoch(self, loader: Loader, start: Position, following: Position) -> Iterator[Step]:
        """Yield this rank's micro-batches for each update of an epoch, from the data position `start` on.

        All ranks compute the same list of batches, and share it round-robin. `following` is the next epoch's start.
        """
        rank, ranks = self._group.rank, self._group.size
        to_load, to_pair = itertools.tee(self._updates(loader.dataset, start, following))
        micro_batches = loader.load(
            (own, start.seed, start.epoch) for batches, _ in to_load for own in batches[rank::ranks]
        )
        for batches, position in to_pair:
            filler = functools.partial(MicroBatch.of, loader.dataset, (batches[0][:2], start.seed, start.epoch))
            yield Step(list(itertools.islice(micro_batches, len(batches[rank::ranks]))), filler, start.epoch, position)

    def _updates(
        self, dataset: Dataset, start: Position, following: Position
    ) -> Iterator[tuple[list[np.ndarray], Position]]:
        """Yield each update's batches over all ranks, as arrays of sample indices, with the data position after it.

        It runs from `start` to the end of that epoch. `following` is the position at the start of the next epoch.
        """
        size = self._batches_of_update(start.epoch)
        least = size if self._cfg.optimization.skip_remainder_batch else 1
        plan = self._batches(dataset, start)
        group = list(itertools.islice(plan, size))
        if len(group) < least and not start.samples:
            raise UserError(f"An epoch has {len(group)} batches, too few for an update. Lower --update-freq.")
        while len(group) >= least:
            upcoming = list(itertools.islice(plan, size))
            yield [indices for indices, _ in group], group[-1][1] if len(upcoming) >= least else following
            group = upcoming

    def _batches(self, dataset: Dataset, start: Position) -> Iterator[tuple[np.ndarray, Position]]:
        """Yield an epoch's batches from `start` on, each with the data position after it."""
        batches = epoch_batches(dataset, self.limits, start)
        if not self._cfg.dataset.drop_last_batch:
            return batches
        round_size = (self.limits.max_sentences or 1) * self._group.size
        used = len(dataset) - len(dataset) % round_size
        if not used:
            raise UserError(f"--drop-last-batch leaves none of the {len(dataset)} samples. Lower --batch-size.")
        return itertools.takewhile(lambda batch: batch[1].samples <= used, batches)

    def _count_batches(self, epoch: int) -> int:
        dataset, start = self.dataset(epoch), Position(self._cfg.common.seed, epoch)
        if self._cfg.dataset.drop_last_batch:
            return sum(1 for _ in self._batches(dataset, start))
        return count_batches(dataset, self.limits, start)

    def _batches_of_update(self, epoch: int) -> int:
        sizes = self._cfg.optimization.update_freq
        return sizes[min(epoch, len(sizes)) - 1] * self._group.size

    def _split(self, epoch: int, seed: int) -> Split:
        """Return the argument for `Task.load_dataset` in this epoch. It is equal for epochs that share a dataset."""
        epoch = epoch if self._task.changes_each_epoch else (epoch - 1) % self._task.shards + 1
        return Split(self._cfg.dataset.train_subset, training=True, epoch=epoch, combine=True, seed=seed)

    def _load(self, split: Split) -> Dataset:
        self._watch.check()
        shard = (split.epoch - 1) % self._task.shards
        with unless_repeated(shard in self._seen):
            self._seen.add(shard)
            return load_checked(self._task, split, self._longest)


@contextlib.contextmanager
def _hiding_main_script() -> Iterator[None]:
    """Keep the worker processes that start in the block from running the user's script, which would train again.

    multiprocessing runs the main module in each new process, unless that module's spec has the name "__main__".
    """
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    main.__spec__ = ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec
