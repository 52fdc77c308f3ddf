"""The command-line flags and the `--help` text, generated from the config dataclasses."""

import argparse
import dataclasses
import inspect
import re
import typing
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

from lmkit import released
from lmkit.config.clashes import is_taken_selector, newer_names, plugin_flags, plugin_options
from lmkit.config.fairseq_options import FAIRSEQ_DEFAULTS
from lmkit.config.fields import Option, choices_of, flag_of, options_of, plain
from lmkit.config.placement import Address, unknown_option
from lmkit.config.presets import preset_settings, recipe_settings
from lmkit.config.resolve import default_values
from lmkit.config.schema import DistributedConfig
from lmkit.config.selection import Schema, classes_of
from lmkit.config.settings import Setting, last_value
from lmkit.errors import UserError
from lmkit.registry import FAIRSEQ_PREFIX, Entry, Registry

# These flags choose plugins, checkpoints or ranks, so they are read before it is known which other flags exist.
_EARLY = (
    "config",
    "user_dir",
    "fairseq_dir",
    "save_dir",
    "restore_file",
    "finetune_from_model",
    "path",
    *options_of(DistributedConfig),
)
_EARLY_SWITCHES = ("cpu", "dry_run", "no_save", "no_last_checkpoints", "reset_optimizer", "reset_dataloader")
_PURPOSES = {
    "--task": "the task, which turns the data into samples and targets",
    "--arch": "the architecture, which is a model with default sizes",
    "--model-transform": "a plugin's function that changes the built model, for example to freeze layers",
    "--criterion": "the criterion, which computes the loss",
    "--reporter": "a further destination for the log's metrics",
}
_SHORT_FLAGS = {"source_lang": "-s", "target_lang": "-t"}  # as in fairseq
_STATED_DEFAULT = re.compile(r" \(default:[^)]*\)")


class Parser(argparse.ArgumentParser):
    """An argument parser that raises a `UserError` instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See --help.")


@dataclasses.dataclass(frozen=True)
class CommandLine:
    """The flags of one command. Which flags exist depends on the chosen task, model and other parts."""

    prog: str
    description: str
    command_schema: Schema
    positional: str | None = None  # the option that is set by a word without a flag
    switches: tuple[str, ...] = ()  # further flags that take a name, which the command itself reads from `peek`
    peeked: tuple[str, ...] = ()  # options of some tasks that `peek` reads too, since they imply such a task

    def peek(self, argv: Sequence[str]) -> list[Setting]:
        """Return the settings of the few flags that decide which other flags exist.

        Unlike `parse`, it is lenient about their form, since a plugin may define a flag of the same name differently.
        """
        parser = self._parser()
        for name in _EARLY:
            if name == "user_dir":
                parser.add_argument(flag_of(name), action="append")
            else:
                parser.add_argument(flag_of(name), nargs="?" if name in newer_names(DistributedConfig) else None)
        for name in _EARLY_SWITCHES:
            parser.add_argument(flag_of(name), action="store_true")
        for section, choices in self.command_schema.components.items():
            parser.add_argument(*_selector_flags(choices), nargs=None if section in released.SELECTORS else "?")
        for name in self.switches:
            parser.add_argument(flag_of(name))
        for name in self.peeked:
            parser.add_argument(*_flags_of(name), nargs="?")
        switches_with_a_value = tuple(f"{flag_of(name)}=" for name in _EARLY_SWITCHES)
        words = [word for word in _spelt_with_hyphens(argv) if not word.startswith(switches_with_a_value)]
        values = vars(parser.parse_known_args(words)[0])
        return _settings({name: value for name, value in values.items() if value is not None})

    def parse(self, argv: Sequence[str], chosen: Mapping[str, Entry]) -> list[Setting]:
        """Return the settings of all flags. `chosen` holds the run's parts, whose options are flags too."""
        parsed, rest = self._full_parser(chosen, {}).parse_known_args(_spelt_with_hyphens(argv))
        values = vars(parsed)
        if not has_own_config_flag(chosen):
            values.pop("config", None)
        for word in rest:
            if word.startswith("-"):
                flag = word.partition("=")[0]
                classes = classes_of(self.command_schema, chosen)
                raise UserError(unknown_option(self.command_schema, classes, flag.lstrip("-").replace("-", "_"), flag))
        unplaced = list(rest)
        if self.positional and rest and self.positional not in values:
            values[self.positional] = rest.pop(0)
        if rest:
            cure = _comma_hint(argv, unplaced, classes_of(self.command_schema, chosen))
            raise UserError(f"The word {rest[0]!r} belongs to no flag. {cure or 'Quote a value that has spaces.'}")
        return _settings(values)

    def help(self, chosen: Mapping[str, Entry], user: Sequence[Setting] = ()) -> str:
        """Return the `--help` text. It shows the defaults that apply with the `chosen` parts and the `user`'s sizes."""
        defaults = default_values(self.command_schema, chosen, user)
        if not self._evaluates_a_checkpoint:
            names = [Setting(section, name, "default") for section, name in self.command_schema.default_names.items()]
            if "model" in chosen:
                names += recipe_settings(chosen["model"], {})
            names += [setting for entry in chosen.values() for setting in preset_settings(entry, {})]
            for section in self.command_schema.components:
                defaults[section, "_name"] = last_value(names, f"{section}._name")
        parser = self._full_parser(chosen, defaults)
        if self._evaluates_a_checkpoint:
            parser.epilog = "The task, the model, the criterion and the batch size default to those of the checkpoint."
        return parser.format_help()

    @property
    def _evaluates_a_checkpoint(self) -> bool:
        return "common_eval" in self.command_schema.sections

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

    def _full_parser(self, chosen: Mapping[str, Entry], defaults: Mapping[Address, Any]) -> Parser:
        """Return the parser of all flags. `defaults` replace the fields' own defaults in the help text."""
        parser = self._parser()
        classes = classes_of(self.command_schema, chosen)
        added = self._add_choices(parser, plugin_options(classes), defaults)
        for_plugins = plugin_flags(classes)
        # The names that each option answers to. A newer built-in name gives way to a plugin's.
        names_of: dict[Address, list[str]] = {}
        for section, config in classes.items():
            given_up = newer_names(config) & for_plugins.keys()
            for field in options_of(config).values():
                names_of[section, field.name] = [n for n in field.names if field.is_from_plugin or n not in given_up]
        declared = {name for names in names_of.values() for name in names}

        for section, config in classes.items():
            entry = chosen.get(section)
            title = f"{self.command_schema.components[section].flag} {entry.name}" if entry else inspect.getdoc(config)
            group = parser.add_argument_group(title and title.partition("\n")[0].removesuffix("."))
            for field in options_of(config).values():
                names = names_of[section, field.name]
                if names and flag_of(names[0]) not in added:  # otherwise one flag sets this option in two sections
                    names = [name for name in names if flag_of(name) not in added]
                    _add_flag(group, field, names, defaults.get((section, field.name), field.default), declared)
                    added.update(map(flag_of, names))
        for name, default in FAIRSEQ_DEFAULTS.items():
            if flag_of(name) not in added:
                action = "store_true" if default is False else "store"
                parser.add_argument(flag_of(name), action=action, help=argparse.SUPPRESS)
        return parser

    def _add_choices(self, parser: Parser, taken: Mapping[str, str], defaults: Mapping[Address, Any]) -> set[str]:
        """Add and return the flags that choose parts, except a newer one whose name a plugin has `taken`."""
        group = parser.add_argument_group("Choices (add one to --help to see its options)")
        added = {"--config"}
        for section, choices in self.command_schema.components.items():
            if not is_taken_selector(section, taken):
                text = f"{purpose_of(choices)}: {', '.join(choices.names())}"
                if default := defaults.get((section, "_name")):
                    text += f" (default: {default})"
                group.add_argument(*_selector_flags(choices), metavar="NAME", help=text.replace("%", "%%"))
                added.add(choices.flag)
        for name in self.switches:
            group.add_argument(flag_of(name), metavar="NAME", help=f"the {name} that this command is for")
            added.add(flag_of(name))
        group.add_argument("--config", metavar="FILE", help="read options from a YAML or JSON file; flags win over it")
        return added


def _comma_hint(argv: Sequence[str], unplaced: Collection[str], classes: Mapping[str, type]) -> str:
    """Return how to write a list if one of the `unplaced` words follows the value of a list's flag, or else ""."""
    options = [option for config in classes.values() for option in options_of(config).values()]
    lists = [option for option in options if typing.get_origin(option.type) is list or "listing" in option.metadata]
    flags = {flag_of(name) for option in lists for name in option.names}
    for flag, first, second in zip(argv, argv[1:], argv[2:], strict=False):
        if flag.replace("_", "-") in flags and second in unplaced:
            return f"Put commas between the values of a list, as in {flag} {first},{second}."
    return ""


def has_own_config_flag(chosen: Mapping[str, Entry]) -> bool:
    """Return whether `--config` is a flag of a part on the real fairseq, which then takes the place of lmkit's."""
    real = [entry for entry in chosen.values() if entry.name.startswith(FAIRSEQ_PREFIX)]
    return any("config" in options_of(entry.options()) for entry in real)


def purpose_of(choices: Registry) -> str:
    """Return the help text of the flag that chooses from a registry, without the names that it takes."""
    return _PURPOSES.get(choices.flag, f"the {choices.kind}")


def _selector_flags(choices: Registry) -> list[str]:
    return [choices.flag, "-a"] if choices.flag == "--arch" else [choices.flag]


def _flags_of(name: str) -> list[str]:
    return [flag_of(name), _SHORT_FLAGS[name]] if name in _SHORT_FLAGS else [flag_of(name)]


def shown_default(default: Any) -> str:
    """Return a default as a user would type it, or "" if it is unset, empty or a switch that is off."""
    if default is dataclasses.MISSING:
        return ""
    value = plain(default)
    if value is None or value is False or value == {}:
        return ""
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _add_flag(group: Any, field: Option, names: list[str], default: Any, declared: Collection[str]) -> None:
    """Add an option's flag under `names`, of which the help shows the first. `declared` has all options' names."""
    text = field.metadata.get("help", "")
    shown = "off" if default is False and field.default is None else shown_default(default)
    if shown:
        text = f"{_STATED_DEFAULT.sub('', text)} (default: {'on' if default is True else shown})"
    how: dict[str, Any] = {"dest": names[0]}
    if field.type is bool and field.metadata.get("takes_word"):
        how |= {"nargs": "?", "const": not field.metadata.get("turns_off"), "metavar": "True|False"}
    elif field.metadata.get("turns_off"):
        how["action"] = "store_false"
    elif field.type is bool:
        how["action"] = "store_true"
        if field.opposite not in declared and field.opposite not in FAIRSEQ_DEFAULTS:
            group.add_argument(flag_of(field.opposite), dest=names[0], action="store_false", help=argparse.SUPPRESS)
            if default is not False:
                text += f"; {flag_of(field.opposite)} turns it off"
    elif choices := choices_of(field.type):
        how["metavar"] = "{" + ",".join(choices) + "}"
    elif typing.get_origin(field.type) is list and typing.get_args(field.type) == (str,):
        how |= {"action": "extend", "nargs": "+"} if field.metadata.get("many") else {"action": "append"}
        how["metavar"] = "TEXT"
    else:
        how["metavar"] = {int: "N", str: "TEXT"}.get(field.type, "X")
    if field.metadata.get("const") is not None:
        how |= {"nargs": "?", "const": field.metadata["const"]}
    group.add_argument(*_flags_of(names[0]), help=text.replace("%", "%%"), **how)
    hidden = [*map(flag_of, names[1:]), *field.metadata.get("spellings", ())]  # such as -k, or --T with a capital
    if hidden := [flag for flag in dict.fromkeys(hidden) if flag not in group._option_string_actions]:
        group.add_argument(*hidden, help=argparse.SUPPRESS, **how)


def _spelt_with_hyphens(argv: Sequence[str]) -> list[str]:
    return [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in argv]


def _settings(values: Mapping[str, Any]) -> list[Setting]:
    return [Setting(name, value, flag_of(name)) for name, value in values.items()]
