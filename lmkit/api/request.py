"""What a command or a Python call asks for, and what comes of it."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

from lmkit.config.resolve import Schema
from lmkit.config.settings import Setting
from lmkit.distributed.job import Job


class Outcome(NamedTuple):
    """The result of a request that has not raised an error."""

    status: int = 0  # the exit status of a command; 128 plus its number if a signal has stopped the work
    value: Any = None  # for a Python caller; it is plain JSON data, so that a rank can send it back


class Request(abc.ABC):
    """The user's options for one piece of work, given as flags or as keyword arguments.

    Options are read in two steps, because plugins and checkpoints decide which options exist. `early` holds at least
    the settings that choose plugins, checkpoints and ranks. `settings` returns them all.
    """

    def __init__(self, early: list[Setting]) -> None:
        self.early = early

    @abc.abstractmethod
    def settings(self, schema: Schema, inherited: Sequence[Setting] = ()) -> list[Setting]:
        """Return all of the user's settings. `inherited` are a checkpoint's, which may choose the task or the model."""

    @abc.abstractmethod
    def start_ranks(self, count: int, job: Job | None, heartbeat_timeout: float) -> Outcome:
        """Run this request on `count` new processes of this machine, and wait for them. See `launch_ranks`."""
