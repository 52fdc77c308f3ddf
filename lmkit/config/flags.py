"""Command-line flags, made from the dataclasses."""

import argparse
import dataclasses
import inspect
import re
import typing
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from lmkit.config.fairseq_options import FAIRSEQ_DEFAULTS
from lmkit.config.fields import Option, choices_of, flag_of, options_of
from lmkit.config.resolve import Schema, classes_of, unknown_option
from lmkit.config.schema import DistributedConfig
from lmkit.config.settings import Setting
from lmkit.errors import UserError
from lmkit.registry import Entry

# What must be known before the other flags can be: they choose the plugins, the components or a checkpoint.
_EARLY = (
    "config",
    "user_dir",
    "save_dir",
    "restore_file",
    "finetune_from_model",
    "path",
    *options_of(DistributedConfig),
)
_EARLY_SWITCHES = ("cpu", "dry_run", "no_save", "no_last_checkpoints", "reset_optimizer", "reset_dataloader")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See --help.")


@dataclasses.dataclass(frozen=True)
class CommandLine:
    prog: str
    description: str
    command_schema: Schema
    positional: str | None = None  # the option that a bare word sets
    switches: tuple[str, ...] = ()  # flags that the command reads itself, from `peek`

    def peek(self, argv: Sequence[str]) -> list[Setting]:
        """The few settings that decide which flags there are."""
        parser = self._parser()
        for name in _EARLY:
            parser.add_argument(flag_of(name), action="append" if name == "user_dir" else "store")
        for name in _EARLY_SWITCHES:
            parser.add_argument(flag_of(name), action="store_true")
        self._add_selectors(parser)
        return _settings(vars(parser.parse_known_args(_spelt_with_hyphens(argv))[0]))

    def parse(self, argv: Sequence[str], chosen: Mapping[str, Entry]) -> list[Setting]:
        parsed, rest = self._full_parser(chosen).parse_known_args(_spelt_with_hyphens(argv))
        values = vars(parsed)
        values.pop("config", None)
        for word in rest:
            if word.startswith("-"):
                flag = word.partition("=")[0]
                classes = classes_of(self.command_schema, chosen)
                raise UserError(unknown_option(self.command_schema, classes, flag.lstrip("-").replace("-", "_"), flag))
        if self.positional and rest and self.positional not in values:
            values[self.positional] = rest.pop(0)
        if rest:
            raise UserError(f"The word {rest[0]!r} belongs to no flag. Quote a value that has spaces.")
        return _settings(values)

    def help(self, chosen: Mapping[str, Entry]) -> str:
        return self._full_parser(chosen).format_help()

    def _parser(self) -> Parser:
        return Parser(
            self.prog,
            usage=f"%(prog)s {self.positional.upper() + ' ' if self.positional else ''}[options]",
            description=self.description,
            add_help=False,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=38),
        )

    def _add_selectors(self, parser: Any) -> None:
        for choices in self.command_schema.components.values():
            flags = [choices.flag, "-a"] if choices.flag == "--arch" else [choices.flag]
            parser.add_argument(*flags, metavar="NAME", help=", ".join(choices.names()))
        for name in self.switches:
            parser.add_argument(flag_of(name), metavar="NAME")

    def _full_parser(self, chosen: Mapping[str, Entry]) -> Parser:
        parser = self._parser()
        group = parser.add_argument_group("Choices (add one to --help to see its options)")
        self._add_selectors(group)
        group.add_argument("--config", metavar="FILE", help="options from a YAML or JSON file; flags win")
        taken = {choices.flag for choices in self.command_schema.components.values()} | {
            "--config",
            *map(flag_of, self.switches),
        }
        classes = classes_of(self.command_schema, chosen)
        declared = {name for config in classes.values() for name in options_of(config)}
        for section, config in classes.items():
            entry = chosen.get(section)
            title = f"{self.command_schema.components[section].flag} {entry.name}" if entry else inspect.getdoc(config)
            group = parser.add_argument_group(title)
            presets = entry.defaults({}) if entry else {}
            for field in options_of(config).values():
                flags = [flag_of(name) for name in field.names if flag_of(name) not in taken]
                if flag_of(field.name) in flags:
                    _add_flag(group, field, flags, presets.get(field.name, field.default), declared)
                    taken.update(flags)
        for name, default in FAIRSEQ_DEFAULTS.items():
            if flag_of(name) not in taken:
                action = "store_true" if default is False else "store"
                parser.add_argument(flag_of(name), action=action, help=argparse.SUPPRESS)
        return parser


def _add_flag(group: Any, field: Option, flags: list[str], default: Any, declared: set[str]) -> None:
    text = field.metadata.get("help", "")
    if default is not dataclasses.MISSING and default not in (None, [], "", {}, False):
        shown = ",".join(map(str, default)) if isinstance(default, list | tuple) else default
        text += f" (default: {shown})"
    how: dict[str, Any] = {"dest": field.name}
    if field.type is bool:
        how["action"] = "store_true"
        opposite = field.name.removeprefix("no_") if field.name.startswith("no_") else f"no_{field.name}"
        if opposite not in declared and opposite not in FAIRSEQ_DEFAULTS:
            group.add_argument(flag_of(opposite), dest=field.name, action="store_false", help=argparse.SUPPRESS)
            text += f" (off: {flag_of(opposite)})" if default is not False else ""
    elif choices := choices_of(field.type):
        how["metavar"] = "{" + ",".join(choices) + "}"
    elif typing.get_origin(field.type) is list and typing.get_args(field.type) == (str,):
        how |= {"action": "extend", "nargs": "+"} if field.metadata.get("many") else {"action": "append"}
        how["metavar"] = "TEXT" if field.name in ("prompt", "question", "skip_label") else "PATH"
    else:
        how["metavar"] = {int: "N", str: "TEXT"}.get(field.type, "X")
    group.add_argument(flags[0], help=text.replace("%", "%%"), **how)
    if flags[1:]:
        group.add_argument(*flags[1:], help=argparse.SUPPRESS, **how)


def _spelt_with_hyphens(argv: Sequence[str]) -> list[str]:
    return [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in argv]


def _settings(values: Mapping[str, Any]) -> list[Setting]:
    return [Setting(name, value, flag_of(name)) for name, value in values.items()]
