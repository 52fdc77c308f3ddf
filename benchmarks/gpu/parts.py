"""A part of the command, and what became of it."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

Status = Literal["passed", "skipped", "failed", "crashed", "hung", "out of time"]
FAILURES = ("failed", "crashed", "hung")


class Part(NamedTuple):
    """A function that a worker calls in an empty folder. It returns a `Finding`, or fails by raising."""

    name: str
    function: str  # as `module:name`
    arguments: tuple[Any, ...] = ()
    then: "Callable[[Any], list[Part]] | None" = None  # makes further parts from the finding's value


class Finding(NamedTuple):
    text: str  # one line for the report
    value: Any = None  # of Python's own types


class SkippedError(Exception):
    """The part does not apply on this machine, for the reason in the message."""


class Outcome(NamedTuple):
    name: str
    status: Status
    text: str
    seconds: float = 0.0
    value: Any = None
    log: str = ""  # the end of the part's output, if it did not pass
