"""Reading a command's arguments. It takes two steps, because plugins and checkpoints decide which flags exist."""

import dataclasses
from collections.abc import Sequence

from lmkit.api.keywords import import_plugins
from lmkit.bundled import locate
from lmkit.config.file import read_config
from lmkit.config.flags import CommandLine, has_own_config_flag
from lmkit.config.resolve import select
from lmkit.config.settings import Setting, last_value
from lmkit.errors import UserError
from lmkit.messages import emit
from lmkit.plugin_files import imports_fairseq


class Arguments:
    """The command-line arguments of one command. Creating it reads `--config` and imports the plugins.

    `early` then holds the config file's values, and those of the flags that must be read first: the ones that choose
    the task, the model and other components, the checkpoints and the ranks. A command may change `line` and `argv`
    before it calls `settings`.
    """

    def __init__(self, line: CommandLine, argv: Sequence[str]) -> None:
        self.line, self.argv = line, argv
        flags = line.peek(argv)
        config = last_value(flags, "config")
        if config and any(imports_fairseq(locate(path)) for path in last_value(flags, "user_dir", [])):
            import_plugins(flags)
            if has_own_config_flag(select(line.command_schema, flags)):
                config = None
        self._from_file = read_config(locate(config)) if config else []
        self.early = [*self._from_file, *(flag for flag in flags if flag.key != "config")]
        import_plugins(self.early)

    def answer_help(self, default_task: str | None = None) -> bool:
        """If `--help` was given, print the help and return True. Without `--task`, it shows `default_task`'s flags."""
        if not {"-h", "--help"} & set(self.argv):
            return False
        command_schema = self.line.command_schema
        if default_task:
            command_schema = dataclasses.replace(
                command_schema, default_names={"task": default_task, **command_schema.default_names}
            )
        chosen = select(command_schema, self.early, loaded_only=["criterion"])  # a built-in criterion imports torch
        try:
            words = [word for word in self.argv if word not in ("-h", "--help")]
            text = self.line.help(chosen, [*self._from_file, *self.line.parse(words, chosen)])
        except UserError:  # a mistake in the other flags must not withhold the help
            text = self.line.help(chosen)
        emit(text, end="")
        return True

    def settings(self, inherited: Sequence[Setting] = ()) -> list[Setting]:
        """Return every option value that the user has given: those of the config file, then those of the flags.

        `inherited`, a checkpoint's values, are not returned. They only help to decide the task and the model, and so
        which flags exist.
        """
        chosen = select(self.line.command_schema, [*inherited, *self.early])
        return [*self._from_file, *self.line.parse(self.argv, chosen)]
