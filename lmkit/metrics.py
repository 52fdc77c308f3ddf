"""Metrics are kept as sums, so that batches and ranks can be added. Ratios are taken last."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Mean(NamedTuple):
    """A mean that has not been taken yet: `total` (a number or a scalar tensor) over `count` things."""

    total: Any
    count: Any


@dataclass
class Scores:
    """What a criterion makes of one batch.

    `losses` are the terms to minimise, summed in nats. `metrics` are only logged. `predictions` has one
    entry for each sample, and reaches `Task.evaluate` by sample id after a validation.
    """

    losses: dict[str, Mean]
    metrics: dict[str, Mean] = field(default_factory=dict)
    predictions: list[Any] | None = None


class Sums:
    """Running totals and counts by name. Tensors stay on their device until they are read."""

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        self._sums = {name: Mean(*pair) for name, pair in (state or {}).items()}

    def add(self, means: Mapping[str, Mean]) -> None:
        for name, (total, count) in means.items():
            if hasattr(total, "detach"):
                total = total.detach()
                if total.device.type == "mps":  # Apple's GPUs have no float64
                    total = total.cpu()
                total = total.double()
            before = self._sums.get(name, Mean(0.0, 0))
            self._sums[name] = Mean(before.total + total, before.count + count)

    def read(self) -> dict[str, Mean]:
        """The sums as plain numbers."""
        return {name: Mean(float(total), float(count)) for name, (total, count) in self._sums.items()}

    def means(self) -> dict[str, float]:
        """The mean of every name that has counted anything."""
        return {name: total / count for name, (total, count) in self.read().items() if count}

    def unread(self) -> dict[str, list[Any]]:
        """What `state_dict` gives, but with the tensors still on their device."""
        return {name: list(mean) for name, mean in self._sums.items()}

    def state_dict(self) -> dict[str, list[float]]:
        return {name: list(mean) for name, mean in self.read().items()}
