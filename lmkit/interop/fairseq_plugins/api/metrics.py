"""`fairseq.metrics`. What `reduce_metrics` logs for one batch is caught, and added up as lmkit's sums."""

import builtins
import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from lmkit.metrics import Mean


@dataclasses.dataclass
class Logged:
    means: dict[str, Mean] = dataclasses.field(default_factory=dict)
    totals: set[str] = dataclasses.field(default_factory=set)  # the names that are shown as sums
    derived: dict[str, Callable[[Any], Any]] = dataclasses.field(default_factory=dict)


_logged: contextvars.ContextVar[Logged] = contextvars.ContextVar("logged")


@contextlib.contextmanager
def catching() -> Iterator[Logged]:
    token = _logged.set(Logged())
    try:
        yield _logged.get()
    finally:
        _logged.reset(token)


def log_scalar(key: str, value: Any, weight: Any = 1, priority: int = 10, round: int | None = None) -> None:
    weight, means = _number(weight), _logged.get(Logged()).means
    weight = weight + (weight == 0)  # a weight of 0 counts as 1
    before = means.get(key, Mean(0.0, 0.0))
    means[key] = Mean(before.total + _number(value) * weight, before.count + weight)


def _number(value: Any) -> Any:
    """Return a float. A GPU's tensor stays there, so that the host need not wait for it before the backward pass."""
    if isinstance(value, Tensor) and value.device.type not in ("cpu", "mps"):  # Apple's GPUs have no float64
        return value.detach().double().reshape(())
    return float(value)


def log_scalar_sum(key: str, value: Any, priority: int = 10, round: int | None = None) -> None:
    log_scalar(key, value)
    _logged.get(Logged()).totals.add(key)


def log_derived(key: str, fn: Callable[[Any], Any], priority: int = 20) -> None:
    _logged.get(Logged()).derived[key] = fn


def safe_round(number: Any, ndigits: int) -> float:
    return builtins.round(float(number), ndigits)
