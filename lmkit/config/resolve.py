"""From settings to dataclasses: field default < preset < the checkpoint's architecture < YAML < typed."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lmkit import registry
from lmkit.config import fairseq_options, schema
from lmkit.config.fields import Option, flag_of, options_of, plain
from lmkit.config.settings import Setting, last_value
from lmkit.errors import UserError, suggestion
from lmkit.messages import excerpt
from lmkit.registry import Entry, Registry

_REQUIRED = "???"
_FAIRSEQ_SECTIONS = ("distributed_training", "common_eval", "bmuf", "ema", "bpe", "tokenizer", "scoring")


@dataclasses.dataclass(frozen=True)
class Schema:
    """The sections of one command. A component may choose those after it, through its defaults."""

    sections: Mapping[str, type]
    components: Mapping[str, Registry]
    default_names: Mapping[str, str] = dataclasses.field(default_factory=dict)


EVALUATION = Schema(
    {"common": schema.CommonConfig, "distributed_training": schema.DistributedConfig, "dataset": schema.DatasetConfig},
    {
        "task": registry.TASKS,
        "model": registry.ARCHITECTURES,
        "model_transform": registry.MODEL_TRANSFORMS,
        "criterion": registry.CRITERIONS,
    },
)
TRAINING = Schema(
    {**EVALUATION.sections, "optimization": schema.OptimizationConfig, "checkpoint": schema.CheckpointConfig},
    {
        **EVALUATION.components,
        "optimizer": registry.OPTIMIZERS,
        "lr_scheduler": registry.LR_SCHEDULERS,
        "reporter": registry.REPORTERS,
    },
    {"optimizer": "adamw", "lr_scheduler": "wsd"},
)


@dataclasses.dataclass
class Resolved:
    sections: dict[str, Any]
    names: dict[str, str]
    given: frozenset[str]

    def config(self) -> schema.Config:
        """The sections of a run, which must have its task, model and criterion."""
        for section in ("task", "model", "criterion"):
            if section not in self.names:
                raise UserError(_required(EVALUATION.components[section]))
        known = {field.name for field in dataclasses.fields(schema.Config)}
        sections = {name: section for name, section in self.sections.items() if name in known}
        config = schema.Config(**sections, names=self.names, given=self.given)
        for section in (section for section in sections.values() if hasattr(section, "bind")):
            section.bind(config)  # for options that follow those of other sections
        return config


def select(command_schema: Schema, settings: Sequence[Setting], loaded_only: Iterable[str] = ()) -> dict[str, Entry]:
    """The components that the settings choose. A default of `loaded_only` is left out rather than imported."""
    chosen: dict[str, Entry] = {}
    defaults = [Setting(section, name, "default") for section, name in command_schema.default_names.items()]
    for section, choices in command_schema.components.items():
        key = f"{section}._name"
        name = last_value(settings, key) or last_value(defaults, key)
        if name is None or (section in loaded_only and not choices.is_loaded(name)):
            continue
        name = str(name).strip()
        if name in fairseq_options.UNSUPPORTED_NAMES and name not in choices:
            raise UserError(f"{choices.flag} {name}: {fairseq_options.UNSUPPORTED_NAMES[name]}.")
        chosen[section] = choices[name]
        defaults += _defaults_of(chosen[section], {})
    return chosen


def classes_of(command_schema: Schema, chosen: Mapping[str, Entry]) -> dict[str, type]:
    return {**command_schema.sections, **{section: entry.options() for section, entry in chosen.items()}}


def resolve(command_schema: Schema, user: Sequence[Setting], inherited: Sequence[Setting] = ()) -> Resolved:
    """Build every section. Later settings win; `inherited` ones lie between the presets and the user's."""
    chosen = select(command_schema, [*inherited, *user])
    classes = classes_of(command_schema, chosen)
    placed = _place(command_schema, classes, user)
    explicit = _convert(classes, _place(command_schema, classes, inherited) | placed, defer=True)
    presets: list[Setting] = []
    for section in sorted(chosen, key=lambda section: section != "model"):  # the task outranks the preset
        presets += _defaults_of(chosen[section], explicit[section])
    winners = _place(command_schema, classes, [*presets, *inherited]) | placed
    values = _convert(classes, _interpolate(classes, winners))
    sections = {}
    for section, config in classes.items():
        for name, field in options_of(config).items():
            if name not in values[section] and field.default is dataclasses.MISSING:
                raise UserError(f"{flag_of(name)} is required.")
        sections[section] = config(**values[section])
    names = {section: entry.name for section, entry in chosen.items()}
    given = {f"{section}.{name}" for section, name in placed} | {s.key for s in user if s.name == "_name"}
    return Resolved(sections, names, frozenset(given))


def _defaults_of(entry: Entry, given: Mapping[str, Any]) -> list[Setting]:
    return [
        Setting(key, value, f"{entry.source}: the default {key} of {entry.name}", optional="." in key)
        for key, value in entry.defaults(given).items()
    ]


def _place(
    command_schema: Schema, classes: Mapping[str, type], settings: Iterable[Setting]
) -> dict[tuple[str, str], Setting]:
    """The winning setting of each (section, option). A bare name sets every section that has it."""
    placed = {}
    for setting in settings:
        if setting.name == "_name" and (setting.section in command_schema.components or setting.value is None):
            continue
        # Without a section of its own, --tokenizer is a task's option.
        wanted = "tokenizer" if setting.key == "tokenizer._name" else setting.name
        homes = [
            (section, field.name)
            for section, config in classes.items()
            for field in options_of(config).values()
            if wanted in field.names
        ]
        if setting.section in classes or (setting.section and setting.optional):
            # fairseq's files repeat some options in a second section, as in lr_scheduler.lr.
            own = [home for home in homes if home[0] == setting.section]
            homes = own if own or setting.optional else homes
        elif setting.section in command_schema.components:
            raise UserError(f"{setting.origin}: {_required(command_schema.components[setting.section])}")
        elif setting.section and setting.section not in _FAIRSEQ_SECTIONS:
            hint = suggestion(setting.section, classes) or f" The sections are: {', '.join(classes)}."
            raise UserError(f"{setting.origin}: there is no section {setting.section!r}.{hint}")
        placed.update(dict.fromkeys(homes, setting))
        if not homes and not setting.optional:
            name = setting.section if setting.name == "_name" else setting.name
            if name not in fairseq_options.FAIRSEQ_DEFAULTS:
                raise UserError(unknown_option(command_schema, classes, name, setting.origin))
            if not _refers(setting):
                fairseq_options.accept(name, setting.value, setting.origin)
    return placed


def unknown_option(command_schema: Schema, classes: Mapping[str, type], name: str, origin: str) -> str:
    """Why there is no such option: it belongs to a component that was not chosen, or it is misspelt."""
    owners = [
        f"{choices.flag} {other}"
        for section, choices in command_schema.components.items()
        if section != "criterion"  # finding out would import torch
        for other in choices.names()
        if name in options_of(choices[other].options())
    ]
    if owners and "task" not in classes and "task" in command_schema.components:
        return _required(command_schema.components["task"])
    if owners:
        return f"{origin} is an option of {' or '.join(owners[:4])}, which this command does not use."
    spell = flag_of if origin.startswith("--") else str
    known = [name for config in classes.values() for name in options_of(config)]
    known += [choices.flag[2:].replace("-", "_") for choices in command_schema.components.values()]
    return f"{origin} is not an option.{suggestion(spell(name), map(spell, known)) or ' See --help.'}"


def _required(choices: Registry) -> str:
    return f"{choices.flag} is required. It takes: {', '.join(choices.names())}."


def _refers(setting: Setting) -> bool:
    return setting.interpolate and "${" in str(setting.value)


def _convert(
    classes: Mapping[str, type], winners: Mapping[tuple[str, str], Setting], defer: bool = False
) -> dict[str, dict[str, Any]]:
    values: dict[str, dict[str, Any]] = {section: {} for section in classes}
    for (section, name), setting in winners.items():
        if not (defer and _refers(setting)):
            values[section][name] = _convert_one(options_of(classes[section])[name], section, setting)
    return values


def _convert_one(field: Option, section: str, setting: Setting) -> Any:
    if isinstance(setting.value, str) and setting.value == _REQUIRED:
        raise UserError(f"{setting.origin} is marked {_REQUIRED}, so it must be set: {section}.{field.name}=...")
    try:
        return field.convert(setting.value)
    except (ValueError, TypeError) as error:
        shown = "empty" if setting.value is None else excerpt(str(setting.value))
        raise UserError(f"{setting.origin} is {shown}, but must be {error}".rstrip(".") + ".") from None


def _interpolate(
    classes: Mapping[str, type], winners: dict[tuple[str, str], Setting]
) -> dict[tuple[str, str], Setting]:
    """Replace "${section.option}" and OmegaConf's other references by their values."""
    referring = {home: setting for home, setting in winners.items() if _refers(setting)}
    if not referring:
        return winners
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    tree: dict[str, dict[str, Any]] = {}
    for section, values in _convert(classes, winners, defer=True).items():
        defaults = {name: field.default for name, field in options_of(classes[section]).items()}
        tree[section] = {name: value for name, value in plain(defaults | values).items() if "${" not in str(value)}
    whole = OmegaConf.create(tree)
    setting = next(iter(referring.values()))
    try:
        for (section, name), setting in referring.items():
            whole[section][name] = setting.value
        for (section, name), setting in referring.items():
            value = whole[section][name]
            value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
            winners[section, name] = dataclasses.replace(setting, value=value, interpolate=False)
    except (OmegaConfBaseException, RecursionError) as error:
        raise UserError(f"{setting.origin} cannot be resolved: {str(error).splitlines()[0]}") from None
    return winners
