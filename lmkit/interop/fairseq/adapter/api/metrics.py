"""`fairseq.metrics`. What `reduce_metrics` logs for one batch is caught, and added up as lmkit's sums."""

import builtins
import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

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
    weight, means = float(weight) or 1.0, _logged.get(Logged()).means
    before = means.get(key, Mean(0.0, 0.0))
    means[key] = Mean(before.total + float(value) * weight, before.count + weight)


def log_scalar_sum(key: str, value: Any, priority: int = 10, round: int | None = None) -> None:
    log_scalar(key, value)
    _logged.get(Logged()).totals.add(key)


def log_derived(key: str, fn: Callable[[Any], Any], priority: int = 20) -> None:
    _logged.get(Logged()).derived[key] = fn


def safe_round(number: Any, ndigits: int) -> float:
    return builtins.round(float(number), ndigits)
