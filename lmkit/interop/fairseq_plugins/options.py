"""A plugin's `add_args` or dataclass as one of lmkit's configs, and back into the values that the plugin expects."""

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
from lmkit.errors import UserError
from lmkit.interop.fairseq_plugins import PORTING
from lmkit.registry import Entry, Preset, Registry

Field = tuple[str, Any, Any]  # as `make_dataclass` takes it

ARCHITECTURE_FUNCTIONS: dict[str, Callable[[Any], None]] = {}
_REFERENCE = re.compile(r"\$\{(?:(\w+)\.)?(\w+)\}")
_SECTIONS = ("common", "distributed_training", "dataset", "optimization", "checkpoint")
_COMPONENTS = ("optimizer", "lr_scheduler", "criterion", "task", "model")


class Bound:
    """The base of a plugin's config. It knows the run, since the plugin's values may come from any section."""

    plugin_dataclass: ClassVar[type | None]
    actions: ClassVar[dict[str, argparse.Action]]
    section: ClassVar[str]
    run: Config

    def bind(self, config: Config) -> None:
        self.run = config

    def for_plugin(self) -> Any:
        """Its own dataclass, or the one namespace that holds all flags."""
        if self.plugin_dataclass is None:
            return namespace_of(self.run)
        values = self.values()
        made = self.plugin_dataclass(
            **{name: values[name] for name in options_of(self.plugin_dataclass) if name in values}
        )
        for name, value in (values | {"_name": self.run.names[self.section]}).items():
            setattr(made, name, getattr(made, name) if name != "_name" and hasattr(made, name) else value)
        if self.section == "model":
            ARCHITECTURE_FUNCTIONS.get(made._name, lambda _: None)(made)
        return made

    def values(self) -> dict[str, Any]:
        values = {name: value for name, value in vars(self).items() if name != "run" and name not in self.actions}
        for name, field in options_of(self.plugin_dataclass).items() if self.plugin_dataclass else ():
            if values.get(name) is None and (match := _REFERENCE.fullmatch(str(field.default))):
                values[name] = _referred(self.run, match[1], match[2])
        for name, action in self.actions.items():
            given = getattr(self, name)
            if given is not None and (action.nargs != 0 or given):
                values[action.dest] = action.const if action.nargs == 0 else _parsed(action, given)
            elif action.default is not argparse.SUPPRESS:
                values.setdefault(action.dest, _parsed(action, action.default))
        return values


def _parsed(action: argparse.Action, value: Any) -> Any:
    if isinstance(value, list):
        return [_parsed(action, each) for each in value]
    try:
        return action.type(value) if isinstance(value, str) and callable(action.type) else value
    except (ValueError, TypeError, SyntaxError, argparse.ArgumentTypeError) as error:
        raise UserError(f"{'/'.join(action.option_strings)} cannot be {value!r}: {error}") from None


def _referred(run: Config, section: str | None, name: str) -> Any:
    homes = [getattr(run, each) for each in (section, *_COMPONENTS, *_SECTIONS) if each and hasattr(run, each)]
    found = [getattr(home, name) for home in homes if hasattr(home, name)]
    if not found and name not in FAIRSEQ_DEFAULTS:
        raise UserError(f"The plugin's config refers to {section}.{name}, which this run does not have. {PORTING}")
    return next((value for value in found if value is not None), None if found else FAIRSEQ_DEFAULTS[name])


def namespace_of(run: Config) -> argparse.Namespace:
    """One for the whole run, as in fairseq, where one part may read what another has set."""
    if "namespace" not in vars(run):
        values = dict(FAIRSEQ_DEFAULTS)
        for section in filter(None, (getattr(run, name) for name in (*_SECTIONS, *_COMPONENTS))):
            values |= section.values() if isinstance(section, Bound) else vars(section)
        names = {"arch" if section == "model" else section: name for section, name in run.names.items()}
        namespace = argparse.Namespace(**values | names | {"max_sentences": run.dataset.batch_size})
        ARCHITECTURE_FUNCTIONS.get(namespace.arch, lambda _: None)(namespace)
        vars(run)["namespace"] = namespace
    found: argparse.Namespace = vars(run)["namespace"]
    return found


def config_for(plugin: type, dataclass: type | None, section: str, extra: list[Field] | None = None) -> type:
    """`extra` are flags of fairseq's that reach such a part without its asking for them."""
    actions = {} if dataclass else _actions_of(plugin, section)
    fields = _fields_of(dataclass, section) if dataclass else (_field_of(*pair) for pair in actions.items())
    by_name = {field[0]: field for field in (*fields, *(extra or ()))}
    actions = {name: action for name, action in actions.items() if name not in [field[0] for field in extra or ()]}
    known = {"plugin_dataclass": dataclass, "actions": actions, "section": section}
    return dataclasses.make_dataclass(
        f"{plugin.__name__}Config", by_name.values(), bases=(Bound,), namespace=known, kw_only=True
    )


def _fields_of(dataclass: type, section: str) -> Iterator[Field]:
    for name, field in options_of(dataclass).items():
        reference = _REFERENCE.fullmatch(str(field.default))
        if name == "_name" or (reference and reference[1] != section):
            continue
        default = None if reference else field.default
        alias = str(field.metadata.get("argparse_alias", "")).lstrip("-").replace("-", "_")
        how = {"aliases": (alias,) * (len(alias) > 1), "tunable": "dropout" in name}
        if default in ("???", dataclasses.MISSING):
            yield name, field.type, dataclasses.field(metadata={"help": field.metadata.get("help", "")} | how)
        else:
            kind = field.type | None if field.nullable and field.type is not Any else field.type
            yield name, kind, option(default, field.metadata.get("help", ""), **how)  # type: ignore[arg-type]


def _actions_of(plugin: Any, section: str) -> dict[str, argparse.Action]:
    # A model's flags are absent unless they are typed, so that its architectures can fill them in.
    parser = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS if section == "model" else None)
    plugin.add_args(parser)
    return {_names(action)[0]: action for action in parser._actions}


def _names(action: argparse.Action) -> list[str]:
    return [flag[2:].replace("-", "_") for flag in action.option_strings if flag.startswith("--")] or [action.dest]


def _field_of(name: str, action: argparse.Action) -> Field:
    kind: Any = action.type if action.type in (int, float) else str
    if action.choices:
        kind = Literal[tuple(action.choices)]
    is_list = action.nargs not in (None, 0, "?")
    kind = bool if action.nargs == 0 else list[str] if is_list else kind
    how = {"aliases": tuple(_names(action)[1:]), "many": is_list, "tunable": "dropout" in name}
    if action.required:
        return name, kind, dataclasses.field(metadata={"help": action.help or ""} | how)
    return name, kind | None, option(None, action.help or "", **how)  # type: ignore[arg-type]


def add_entry(
    choices: Registry, name: str, plugin: Any, target: Any, config: type, defaults: Preset = lambda _: {}
) -> None:
    """fairseq's examples share a task by copying its file, and such a copy may register again."""
    source = inspect.getfile(plugin)
    earlier = choices[name].source if choices.is_loaded(name) else source
    if earlier == source or Path(earlier).read_bytes() != Path(source).read_bytes():
        choices.add(Entry(name, target, lambda: config, defaults, source), plugin.__module__)


def refuse_overrides(plugin: type, *methods: str) -> None:
    for method in (method for method in methods if hasattr(plugin, method)):
        raise UserError(f"{plugin.__name__}.{method} would never be called by lmkit. {PORTING}")
