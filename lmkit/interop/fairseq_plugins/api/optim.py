"""The base classes of `fairseq.optim` and `fairseq.optim.lr_scheduler`."""

from typing import Any

import torch


class FairseqOptimizer:
    """fairseq's base class of optimizers. A subclass stores a torch optimizer in `_optimizer`, which lmkit steps."""

    _optimizer: torch.optim.Optimizer

    def __init__(self, cfg: Any) -> None:
        self.cfg = self.args = cfg

    @classmethod
    def add_args(cls, parser: Any) -> None:
        pass

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._optimizer


class FairseqLRScheduler:
    """fairseq's base class of learning-rate schedulers. A subclass calls `self.optimizer.set_lr`."""

    def __init__(self, cfg: Any, optimizer: Any) -> None:
        self.cfg = self.args = cfg
        self.optimizer, self.best = optimizer, None

    @classmethod
    def add_args(cls, parser: Any) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass

    def step_begin_epoch(self, epoch: int) -> None:
        pass

    def step(self, epoch: int, val_loss: float | None = None) -> None:
        pass

    def step_update(self, num_updates: int) -> Any:
        return self.optimizer.get_lr()


LegacyFairseqOptimizer, LegacyFairseqLRScheduler = FairseqOptimizer, FairseqLRScheduler
