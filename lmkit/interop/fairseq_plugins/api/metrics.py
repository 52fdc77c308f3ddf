"""`fairseq.metrics`. What a plugin's `reduce_metrics` logs for a batch is collected as lmkit's sums and counts."""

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
    """The metrics that a plugin has logged."""

    means: dict[str, Mean] = dataclasses.field(default_factory=dict)
    totals: set[str] = dataclasses.field(default_factory=set)  # the metrics that are shown as sums, not means
    derived: dict[str, Callable[[Any], Any]] = dataclasses.field(default_factory=dict)


_logged: contextvars.ContextVar[Logged] = contextvars.ContextVar("logged")


@contextlib.contextmanager
def catching() -> Iterator[Logged]:
    """Yield a `Logged` that collects everything that is logged inside the `with` block."""
    token = _logged.set(Logged())
    try:
        yield _logged.get()
    finally:
        _logged.reset(token)


def log_scalar(key: str, value: Any, weight: Any = 1, priority: int = 10, round: int | None = None) -> None:
    """Add `value` to the weighted mean that is logged as `key`. `priority` and `round` have no effect."""
    weight, means = _number(weight), _logged.get(Logged()).means
    weight = weight + (weight == 0)  # a weight of 0 counts as 1; an `if` would wait for the GPU
    before = means.get(key, Mean(0.0, 0.0))
    means[key] = Mean(before.total + _number(value) * weight, before.count + weight)


def _number(value: Any) -> Any:
    """Return the value as a float. A GPU tensor stays a tensor, so that the host need not wait for the GPU."""
    if isinstance(value, Tensor) and value.device.type not in ("cpu", "mps"):  # Apple's GPUs have no float64
        return value.detach().double().reshape(())
    return float(value)


def log_scalar_sum(key: str, value: Any, priority: int = 10, round: int | None = None) -> None:
    """Add `value` to the sum that is logged as `key`."""
    log_scalar(key, value)
    _logged.get(Logged()).totals.add(key)


def log_derived(key: str, fn: Callable[[Any], Any], priority: int = 20) -> None:
    """Log `fn(meters)` as `key`, where `meters` maps the other metrics' names to objects with `sum` and `avg`."""
    _logged.get(Logged()).derived[key] = fn


def safe_round(number: Any, ndigits: int) -> float:
    """Round a number, or a tensor of one element, to a float with `ndigits` decimals."""
    return builtins.round(float(number), ndigits)
