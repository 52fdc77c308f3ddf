"""Converting a fairseq plugin's `add_args` or dataclass to an lmkit config, and its values back for the plugin."""

import argparse
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal

from lmkit.config import Config, option
from lmkit.config.fairseq_options import FAIRSEQ_DEFAULTS
from lmkit.config.fields import options_of
from lmkit.errors import NeedsFairseq, UserError
from lmkit.interop.fairseq_plugins import USE_REAL
from lmkit.interop.fairseq_plugins.library import BUILT_IN
from lmkit.registry import Entry, Preset, Registry

Field = tuple[str, Any, Any]  # the name, type and `dataclasses.field` that `make_dataclass` takes

ARCHITECTURE_FUNCTIONS: dict[str, Callable[[Any], None]] = {}
_REFERENCE = re.compile(r"\$\{(?:(\w+)\.)?(\w+)\}")  # a default such as II("task.seed")
TRAINER_SECTIONS = ("common", "distributed_training", "dataset", "optimization", "checkpoint")
_COMPONENTS = ("optimizer", "lr_scheduler", "criterion", "task", "model")


class PluginConfig:
    """The base of the config that lmkit generates for a fairseq plugin's class.

    It keeps the whole run's config in `run`, because a fairseq plugin may read the options of any section.
    """

    plugin_dataclass: ClassVar[type | None]
    actions: ClassVar[dict[str, argparse.Action]]
    section: ClassVar[str]
    run: Config

    def bind(self, config: Config) -> None:
        self.run = config

    def for_plugin(self) -> Any:
        """Return the options as the plugin expects them: its own dataclass, or else a namespace of all flags."""
        if self.plugin_dataclass is None:
            return namespace_of(self.run)
        values = self.values()
        config = self.plugin_dataclass(
            **{name: values[name] for name in options_of(self.plugin_dataclass) if name in values}
        )
        for name, value in values.items():
            if not hasattr(config, name):
                setattr(config, name, value)
        config._name = self.run.names[self.section]
        if self.section == "model" and config._name in ARCHITECTURE_FUNCTIONS:
            ARCHITECTURE_FUNCTIONS[config._name](config)
        return config

    def values(self) -> dict[str, Any]:
        """Return the plugin's options by name, with argparse's types and defaults applied.

        A default of the form `${section.name}` is replaced by the value of that option.
        """
        values = {name: value for name, value in vars(self).items() if name != "run" and name not in self.actions}
        fields = options_of(self.plugin_dataclass) if self.plugin_dataclass else {}
        for name, field in fields.items():
            if values.get(name) is None and (match := _REFERENCE.fullmatch(str(field.default))):
                values[name] = _referred(self.run, match[1], match[2])
        for name, action in self.actions.items():
            given = getattr(self, name)
            if given is not None and (action.nargs != 0 or given):
                values[action.dest] = action.const if action.nargs == 0 else parsed(action, given)
            elif action.default is not argparse.SUPPRESS:
                values.setdefault(action.dest, parsed(action, action.default))
        return values


def parsed(action: argparse.Action, value: Any) -> Any:
    """Return a flag's value after the `type` function of its argparse action."""
    if isinstance(value, list):
        return [parsed(action, each) for each in value]
    try:
        return action.type(value) if isinstance(value, str) and callable(action.type) else value
    except (ValueError, TypeError, SyntaxError, argparse.ArgumentTypeError) as error:
        raise UserError(f"{'/'.join(action.option_strings)} cannot be {value!r}: {error}") from None


def _referred(run: Config, section: str | None, name: str) -> Any:
    """Return the value that `${section.name}` refers to. If that section lacks it, the others are searched."""
    sections = [
        getattr(run, each) for each in (section, *_COMPONENTS, *TRAINER_SECTIONS) if each and hasattr(run, each)
    ]
    found = [getattr(each, name) for each in sections if hasattr(each, name)]
    if not found and name not in FAIRSEQ_DEFAULTS:
        raise NeedsFairseq(f"The plugin's config refers to {section}.{name}, which this run does not have. {USE_REAL}")
    if not found:
        return FAIRSEQ_DEFAULTS[name]
    return next((value for value in found if value is not None), None)


def namespace_of(run: Config) -> argparse.Namespace:
    """Return all the run's options as fairseq's flat `args`.

    The plugin's task, model and criterion get the same object, so each sees the others' changes.
    """
    if "namespace" not in vars(run):
        values = dict(FAIRSEQ_DEFAULTS)
        for section in filter(None, (getattr(run, name) for name in (*TRAINER_SECTIONS, *_COMPONENTS))):
            values |= section.values() if isinstance(section, PluginConfig) else vars(section)
        names = {"arch" if section == "model" else section: name for section, name in run.names.items()}
        namespace = argparse.Namespace(**values | names | {"max_sentences": run.dataset.batch_size})
        if namespace.arch in ARCHITECTURE_FUNCTIONS:
            ARCHITECTURE_FUNCTIONS[namespace.arch](namespace)
        vars(run)["namespace"] = namespace
    found: argparse.Namespace = vars(run)["namespace"]
    return found


def config_for(plugin: type, dataclass: type | None, section: str, extra: list[Field] | None = None) -> type:
    """Return an lmkit config dataclass with a field for each option of a fairseq plugin's class.

    Args:
        plugin: The plugin's class. Its `add_args` gives the options if there is no `dataclass`.
        dataclass: The config dataclass that the plugin has registered, if any.
        section: The kind of class, such as "task" or "model".
        extra: Options that fairseq gives every such class, whether or not it declares them.
    """
    actions = {} if dataclass else _actions_of(plugin, section)
    fields = _fields_of(dataclass, section) if dataclass else (_field_of(*pair) for pair in actions.items())
    by_name = {field[0]: field for field in (*fields, *(extra or ()))}
    actions = {name: action for name, action in actions.items() if name not in [field[0] for field in extra or ()]}
    known = {"plugin_dataclass": dataclass, "actions": actions, "section": section}
    return dataclasses.make_dataclass(
        f"{plugin.__name__}Config", by_name.values(), bases=(PluginConfig,), namespace=known, kw_only=True
    )


def _fields_of(dataclass: type, section: str) -> Iterator[Field]:
    """Yield lmkit's field for each field of a plugin's dataclass, except those that refer to another section."""
    for name, field in options_of(dataclass).items():
        reference = _REFERENCE.fullmatch(str(field.default))
        if name == "_name" or (reference and reference[1] != section):
            continue
        default = None if reference else field.default
        alias = str(field.metadata.get("argparse_alias", "")).lstrip("-").replace("-", "_")
        metadata = {"aliases": (alias,) if len(alias) > 1 else (), "tunable": "dropout" in name}
        if default in ("???", dataclasses.MISSING):
            yield name, field.type, dataclasses.field(metadata={"help": field.metadata.get("help", "")} | metadata)
        else:
            kind = field.type | None if field.nullable and field.type is not Any else field.type
            yield name, kind, option(default, field.metadata.get("help", ""), **metadata)  # type: ignore[arg-type]


def _actions_of(plugin: Any, section: str) -> dict[str, argparse.Action]:
    """Return the argparse actions that the plugin's `add_args` defines, by option name."""
    # A model's flags are absent unless the user gives them, so that its architectures can fill them in.
    parser = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS if section == "model" else None)
    plugin.add_args(parser)
    return {_names(action)[0]: action for action in parser._actions}


def _names(action: argparse.Action) -> list[str]:
    """Return the option names of an action's long flags, such as `max_len` for `--max-len`."""
    return [flag[2:].replace("-", "_") for flag in action.option_strings if flag.startswith("--")] or [action.dest]


def _field_of(name: str, action: argparse.Action) -> Field:
    """Convert an argparse action to the (name, type, field) of a config dataclass."""
    kind: Any = action.type if action.type in (int, float) else str
    if action.choices:
        kind = Literal[tuple(action.choices)]
    is_list = action.nargs not in (None, 0, "?")
    if action.nargs == 0:
        kind = bool
    elif is_list:
        kind = list[str]
    metadata = {"aliases": tuple(_names(action)[1:]), "many": is_list, "tunable": "dropout" in name}
    if action.required:
        return name, kind, dataclasses.field(metadata={"help": action.help or ""} | metadata)
    return name, kind | None, option(None, action.help or "", **metadata)  # type: ignore[arg-type]


def add_entry(
    choices: Registry, name: str, plugin: Any, target: Any, config: type, defaults: Preset = lambda _: {}
) -> None:
    """Add `target`, lmkit's wrapper of the fairseq class or function `plugin`, to the registry `choices` as `name`.

    `config` is the dataclass of its options, and `defaults` gives their default values.

    A second registration from an identical copy of the file is ignored, since fairseq's examples share files that way.
    """
    source = inspect.getfile(plugin)
    earlier = next((entry.source for entry in choices.plugin_entries() if entry.name == name), source)
    if earlier == source or Path(earlier).read_bytes() != Path(source).read_bytes():
        choices.add(Entry(name, target, lambda: config, defaults, source, runs_on=BUILT_IN), plugin.__module__)
