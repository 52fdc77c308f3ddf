"""The schedule contract: the learning rate as a function of the update and the epoch."""

import abc
from collections.abc import Sequence
from typing import Any

from lmkit.errors import UserError


class Schedule(abc.ABC):
    """The base of learning-rate schedules. Implement `rate(updates, epoch)`."""

    per_epoch = False  # whether --lr may list a rate for each epoch

    def __init__(self, cfg: Any, rates: Sequence[float], total: int | None) -> None:
        """`rates` is `--lr`. `total` is the run's number of updates, if it has a limit of updates or epochs."""
        if len(rates) > 1 and not self.per_epoch:
            raise UserError("This schedule takes one --lr. A rate for each epoch needs --lr-scheduler fixed.")
        self.cfg, self.rates, self.peak, self.total = cfg, rates, rates[0], total

    @abc.abstractmethod
    def rate(self, updates: int, epoch: int) -> float:
        """The rate of the next update, when `updates` have been made."""

    def state_dict(self) -> dict[str, Any]:
        """What a schedule that is no pure function must keep over a resume."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        pass


def ramp(start: float, end: float, step: int, steps: int) -> float:
    return start + (end - start) * step / steps
