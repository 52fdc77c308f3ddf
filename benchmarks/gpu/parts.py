"""The types for a part of the GPU command, which is one check or one timing, and for its result."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

Status = Literal["passed", "skipped", "failed", "crashed", "hung", "out of time"]
FAILURES = ("failed", "crashed", "hung")


class Part(NamedTuple):
    """One check or timing: a function that a worker calls in an empty folder. It returns a `Finding`, or raises."""

    name: str
    function: str  # as `module:name`
    arguments: tuple[Any, ...] = ()
    then: "Callable[[Any], list[Part]] | None" = None  # makes further parts from the finding's value


class Finding(NamedTuple):
    """What a part that has passed returns."""

    text: str  # one line for the report
    value: Any = None  # a measurement or other data, of built-in types only


class SkippedError(Exception):
    """Raised by a part that does not apply on this machine. The message gives the reason."""


class Outcome(NamedTuple):
    """How a part has ended, for the report."""

    name: str
    status: Status
    text: str
    seconds: float = 0.0
    value: Any = None
    log: str = ""  # the end of the part's output, if it did not pass
