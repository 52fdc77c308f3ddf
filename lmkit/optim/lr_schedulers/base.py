"""The base class of learning-rate schedules."""

import abc
import math
from collections.abc import Sequence
from typing import Any

from lmkit.config import option
from lmkit.errors import UserError


class Schedule(abc.ABC):
    """The base class of learning-rate schedules. Implement `rate`, and register it with `register_lr_scheduler`.

    Args:
        cfg: The schedule's options.
        rates: The values of `--lr`.
        total: The number of updates in the whole run, or None if it has no limit of updates or epochs.

    Attributes:
        peak: The first value of `--lr`.
        per_epoch: Set it to True in a subclass that accepts one `--lr` for each epoch.
    """

    per_epoch = False

    def __init__(self, cfg: Any, rates: Sequence[float], total: int | None) -> None:
        if len(rates) > 1 and not self.per_epoch:
            raise UserError("This schedule takes one --lr. A rate for each epoch needs --lr-scheduler fixed.")
        self.cfg, self.rates, self.peak, self.total = cfg, rates, rates[0], total

    @abc.abstractmethod
    def rate(self, updates: int, epoch: int) -> float:
        """Return the learning rate of the next update, after `updates` updates. `epoch` counts from 1."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state to save in checkpoints. Override it only if `rate` depends on more than its arguments."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restore what `state_dict` has returned, when a run resumes."""

    def _attach(self, optimizer: Any) -> None:  # noqa: B027
        """Called with the run's optimizer, before any other method."""

    def _end_epoch(self, updates: int, epoch: int, score: float | None) -> None:  # noqa: B027
        """Called after an epoch, with the validation's `--best-checkpoint-metric`, or None if it had no validation."""


def warmup_ratio_option() -> Any:
    """Return the field of `--warmup-ratio`, for a schedule's config."""
    return option(None, "in place of --warmup-updates, warm up over this fraction of the run, rounded up", min=0, max=1)


def warmup_length(updates: int, ratio: float | None, total: int | None) -> int:
    """Return the updates of the warm-up, given `--warmup-updates`, `--warmup-ratio` and the run's `total` updates."""
    if ratio is None:
        return updates
    if not total:
        raise UserError("--warmup-ratio needs to know the length of the run. Give --max-update or --max-epoch.")
    return math.ceil(total * ratio)


def ramp(start: float, end: float, step: int, steps: int) -> float:
    """Return the value after `step` of `steps` steps on a straight line from `start` to `end`."""
    if step == steps:  # rounding could otherwise leave a rate just below zero
        return end
    return start + (end - start) * step / steps
