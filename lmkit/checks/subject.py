"""The training set-up that `lmkit-plugin check` tests, and the exceptions by which a check reports."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from lmkit.checks.zero_weights import fill_zeros
from lmkit.config.settings import Setting
from lmkit.data.datasets.base import Dataset
from lmkit.data.loading.batching import Limits, Position, epoch_batches
from lmkit.data.loading.loader import MicroBatch
from lmkit.distributed.device import Device
from lmkit.distributed.group import Group
from lmkit.distributed.replicas import Replica
from lmkit.metrics import Scores
from lmkit.models.base import hooks_of
from lmkit.modules import keyed_dropout
from lmkit.tasks.base import Split
from lmkit.training.launch import Origin, prepare, starting_objective
from lmkit.training.train_loader import load_checked

_LOOKED_AT = 256  # samples


class Failed(Exception):
    """Raised by a check that has found a fault. The message says what was found, and what to change."""


class NotApplicable(Exception):
    """Raised by a check that does not apply to this set-up. The message says why."""


class Subject:
    """What `lmkit-plugin check` tests: a task with its data and options. `samples` are the data indices to use."""

    def __init__(self, user: Sequence[Setting], origin: Origin) -> None:
        self.cfg, self.task, self.device = prepare(user, origin, announces_defaults=False)
        self._origin, self.seed = origin, self.cfg.common.seed
        self.split = Split(self.cfg.dataset.train_subset, True, combine=True, seed=self.seed)
        self.dataset = self.load_dataset()
        plan = epoch_batches(self.dataset, Limits(max_sentences=_LOOKED_AT), Position(self.seed))
        if self.dataset.ordered_batches(self.seed, 1) is None:
            # The last block of a text is often the only short one.
            self.samples = np.array(list(dict.fromkeys([*next(plan)[0], len(self.dataset) - 1])))
        else:  # its batches may not be mixed, so the one with the most lengths stands for all
            batches = (indices for indices, _ in itertools.islice(plan, _LOOKED_AT))
            self.samples = max(batches, key=lambda indices: (len(set(self.dataset.sizes(indices))), len(indices)))

    def load_dataset(self) -> Dataset:
        """Return a newly loaded training dataset."""
        return load_checked(self.task, self.split, None)

    def replica(self, device: Device | None = None, keeps_zeros: bool = False) -> Replica:
        """Return a new copy of the model and criterion as training would start them, in evaluation mode.

        It is on `device`, or by default on the device that training would use. Without `keeps_zeros`, weights that
        start at zero get random values, so that every layer affects the output.
        """
        objective = starting_objective(self.cfg, self.task, self._origin).eval()
        if not keeps_zeros:
            fill_zeros(objective)
        return Replica(objective, device or self.device, Group())

    def micro_batch(self, samples: Sequence[int] | np.ndarray) -> MicroBatch:
        """Return the batch of these samples, as the first epoch would make it."""
        return MicroBatch.of(self.dataset, (np.asarray(samples, np.int64), self.seed, 1))

    def some(self, count: int) -> np.ndarray:
        """Return the indices of `count` samples that may share a batch."""
        if len(self.samples) < count:
            raise NotApplicable(f"it needs a batch of {count} samples, and the task has {len(self.samples)}")
        return self.samples[:count]

    def require_causal(self, model: torch.nn.Module) -> None:
        """Skip the current check, by raising `NotApplicable`, unless the task or the model predicts next tokens."""
        if not {"causal", "seq2seq"} & {self.task.objective, hooks_of(model).objective}:
            raise NotApplicable("neither the task nor the model has the objective `causal` or `seq2seq`")

    @torch.no_grad()
    def scores(self, replica: Replica, micro_batch: MicroBatch) -> Scores:
        """Run the model and the criterion on a batch without gradients, and return the losses and metrics."""
        with keyed_dropout(self.seed, 0, np.asarray(micro_batch.batch["id"])):
            scores = replica.run(micro_batch.batch)
        if scores is None:
            raise NotApplicable("it ran out of memory")
        return scores
