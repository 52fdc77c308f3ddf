"""What a command or a Python call asks for, and what comes of it."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

from lmkit.config.resolve import Schema
from lmkit.config.settings import Setting, last_value
from lmkit.distributed.job import Job


class Outcome(NamedTuple):
    """What a command or a call such as `lmkit.train(...)` ends with: an exit status, and a value for the caller."""

    status: int = 0  # the exit status of a command; 128 plus its number if a signal has stopped the work
    value: Any = None  # for a Python caller; it is plain JSON data, so that a rank can send it back


class Request(abc.ABC):
    """The options that the user has given to one command, or to one call such as `lmkit.train(...)`.

    Options are read in two steps, because plugins and checkpoints decide which options exist. `early` holds at least
    the settings that choose plugins, checkpoints and ranks. `settings` returns them all.
    """

    def __init__(self, early: list[Setting]) -> None:
        self.early = early

    @abc.abstractmethod
    def settings(self, schema: Schema, inherited: Sequence[Setting] = ()) -> list[Setting]:
        """Return every option value that the user has given, in a config file, as a flag or as a keyword argument.

        `inherited`, a checkpoint's values, are not returned. They only help to decide the task and the model, and so
        which options exist.
        """

    def turns_on(self, name: str) -> bool:
        """Return whether the user has turned on the option `name`. It can be asked before the options are known."""
        return last_value(self.early, name) is True

    def possible_data(self) -> list[str]:
        """Return the values that may be DATA. In a command, that is not certain until all its flags are known."""
        data = last_value(self.early, "task.data")
        return [] if data is None else [str(data)]

    @abc.abstractmethod
    def start_ranks(self, count: int, job: Job | None, heartbeat_timeout: float) -> Outcome:
        """Repeat the user's command or Python call in `count` new worker processes, and wait for their result."""
