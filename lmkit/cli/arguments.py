"""A command's arguments, read in two steps: plugins and checkpoints decide which flags there are."""

import dataclasses
from collections.abc import Sequence

from lmkit.bundled import locate
from lmkit.config.file import read_config
from lmkit.config.flags import CommandLine
from lmkit.config.resolve import select
from lmkit.config.settings import Setting, last_value
from lmkit.errors import UserError
from lmkit.messages import emit
from lmkit.plugins import import_user_dir


def import_plugins(settings: Sequence[Setting]) -> None:
    for setting in settings:
        if setting.name == "user_dir" and setting.value:
            for path in setting.value if isinstance(setting.value, list) else [setting.value]:
                import_user_dir(str(path))


class Arguments:
    def __init__(self, line: CommandLine, argv: Sequence[str]) -> None:
        self.line, self._argv = line, argv
        flags = line.peek(argv)
        config = last_value(flags, "config")
        self._from_file = read_config(locate(config)) if config else []
        self.early = [*self._from_file, *(flag for flag in flags if flag.key != "config")]
        import_plugins(self.early)

    def answer_help(self, default_task: str | None = None) -> bool:
        """Print the help, if that is what was asked for."""
        if not {"-h", "--help"} & set(self._argv):
            return False
        command_schema = self.line.command_schema
        if default_task:
            command_schema = dataclasses.replace(
                command_schema, default_names={"task": default_task, **command_schema.default_names}
            )
        emit(self.line.help(select(command_schema, self.early, loaded_only=["criterion"])), end="")
        return True

    def settings(self, inherited: Sequence[Setting] = ()) -> list[Setting]:
        """The config file's, then the flags'. `inherited` may choose components, and so bring flags."""
        chosen = select(self.line.command_schema, [*inherited, *self.early])
        return [*self._from_file, *self.line.parse(self._argv, chosen)]


def required_model(path: str | None) -> str:
    if not path:
        raise UserError("--path MODEL is required, as in --path checkpoints/checkpoint_best.pt.")
    return path
