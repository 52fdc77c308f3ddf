"""A command's arguments as a `Request`."""

import dataclasses
import itertools
from collections.abc import Sequence

from lmkit.api.request import Outcome, Request
from lmkit.cli.arguments import Arguments
from lmkit.config.fields import flag_of
from lmkit.config.resolve import Schema
from lmkit.config.settings import Setting
from lmkit.distributed.job import Job
from lmkit.distributed.launcher import launch_ranks


class CommandRequest(Request):
    """The options of a command. Ranks are started by running the same command again.

    Args:
        argv: The command's name and its arguments.
        source: The command's flags, or all its settings if they are already known, as Hydra's are.
    """

    def __init__(self, argv: Sequence[str], source: Arguments | list[Setting]) -> None:
        super().__init__(source.early if isinstance(source, Arguments) else source)
        self._argv, self._source = argv, source

    def settings(self, schema: Schema, inherited: Sequence[Setting] = ()) -> list[Setting]:
        if not isinstance(self._source, Arguments):
            return self._source
        self._source.line = dataclasses.replace(self._source.line, command_schema=schema)
        return self._source.settings(inherited)

    def turns_on(self, name: str) -> bool:
        return flag_of(name) in self._argv or super().turns_on(name)

    def possible_data(self) -> list[str]:
        words = [word for flag, word in itertools.pairwise(self._argv) if flag not in ("--tokenizer", "--save-dir")]
        return [*super().possible_data(), *(word.removeprefix("--data=") for word in words)]

    def start_ranks(self, count: int, job: Job | None, heartbeat_timeout: float) -> Outcome:
        return Outcome(launch_ranks(count, ["-m", "lmkit", *self._argv], job, heartbeat_timeout))
