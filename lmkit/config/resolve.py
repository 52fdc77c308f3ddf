"""Turning settings into config dataclasses.

From the weakest to the strongest, a value comes from the field's default, the `defaults` of a chosen part, a
checkpoint, a config file, or the command line.
"""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from lmkit import registry
from lmkit.config import schema
from lmkit.config.clashes import newer_names, report_clashes
from lmkit.config.fields import Option, flag_of, options_of, plain
from lmkit.config.placement import Address, place, refers_to_options, required_message
from lmkit.config.presets import follows_recipe, preset_settings, recipe_settings
from lmkit.config.selection import Schema, classes_of, possible_plugin_owner, select
from lmkit.config.settings import Setting
from lmkit.errors import UserError
from lmkit.messages import excerpt
from lmkit.registry import Entry

_REQUIRED = "???"  # OmegaConf's mark for a value that the user must set
_EARLY_SECTIONS = ("checkpoint", "distributed_training")  # commands read these before the run's parts are known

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
    {
        **EVALUATION.sections,
        "optimization": schema.OptimizationConfig,
        "tuning": schema.TuningConfig,
        "checkpoint": schema.CheckpointConfig,
    },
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
    """The options of one command, converted and checked."""

    sections: dict[str, Any]  # the config dataclass instance of each section
    names: dict[str, str]  # the registered name of the part that was chosen for each section
    given: frozenset[str]  # "section.option" for every option that the user has set

    def config(self) -> schema.Config:
        """Return these options as a `Config`. Raises a `UserError` if no task, model or criterion is chosen."""
        for section in ("task", "model", "criterion"):
            if section not in self.names:
                raise UserError(required_message(EVALUATION.components[section]))
        sections = {name: section for name, section in self.sections.items() if name in schema.SECTIONS}
        config = schema.Config(**sections, names=self.names, given=self.given)
        for section in sections.values():
            if hasattr(section, "bind"):  # a fairseq plugin's config, whose options may refer to other sections
                section.bind(config)
        return config


def resolve(command_schema: Schema, user: Sequence[Setting], inherited: Sequence[Setting] = ()) -> Resolved:
    """Merge defaults, a checkpoint's values and the user's into one config dataclass per section, such as "task".

    Args:
        command_schema: The sections of the command.
        user: The user's settings. A later one wins over an earlier one.
        inherited: A checkpoint's settings. They win over the parts' defaults, and lose to the user's.
    """
    chosen = select(command_schema, [*inherited, *user])
    classes = classes_of(command_schema, chosen)
    report_clashes(classes, chosen, command_schema.components)
    from_user = place(command_schema, classes, user)
    if command_schema.components:
        _refuse_ambiguous_early_options(from_user, classes, user)
    explicit = place(command_schema, classes, inherited) | from_user
    winners = _place_presets(command_schema, chosen, explicit) | explicit
    values = _convert(classes, _interpolate(classes, winners))
    sections = {}
    for section, config in classes.items():
        for name, field in options_of(config).items():
            if name not in values[section] and field.default is dataclasses.MISSING:
                raise UserError(f"{flag_of(name)} is required.")
        sections[section] = config(**values[section])
    names = {section: entry.name for section, entry in chosen.items()}
    given = {f"{section}.{name}" for section, name in from_user}
    given |= {setting.key for setting in user if setting.name == "_name"}
    return Resolved(sections, names, frozenset(given))


def early_settings(section: str, user: Sequence[Setting]) -> list[Setting]:
    """Return the user's values for a section, such as "checkpoint", that is read before the task and model are known.

    A value that may be meant for a plugin's option of the same name is left out.
    """
    config = TRAINING.sections[section]
    newer, found = newer_names(config), []
    for setting in user:
        if setting.name not in options_of(config):
            continue
        may_be_a_plugins = setting.name in newer and setting.section != section
        if not (may_be_a_plugins and possible_plugin_owner(TRAINING, user, setting.name)):
            found.append(setting)
    return found


def _refuse_ambiguous_early_options(
    from_user: Mapping[Address, Setting], classes: Mapping[str, type], user: Sequence[Setting]
) -> None:
    """Raise a `UserError` if a checkpoint or distributed option was skipped as a plugin's, but is lmkit's after all.

    That happens when a plugin's task or model has an option of the same name, and the run turns out not to use it.
    """
    for (section, name), setting in from_user.items():
        if section in _EARLY_SECTIONS and setting.section != section and name in newer_names(classes[section]):
            if owner := possible_plugin_owner(TRAINING, user, name):
                raise UserError(
                    f"{setting.origin} is both lmkit's option and one of the plugin's {owner}. "
                    f"For lmkit's, name the run's --task and --arch, or set {section}.{name} in a config file."
                )


def default_values(command_schema: Schema, chosen: Mapping[str, Entry], user: Sequence[Setting]) -> dict[Address, Any]:
    """Return, by (section, option), the defaults that the `chosen` task, architecture and other components set.

    They may depend on the values in `user`, such as the model's width.
    """
    classes = classes_of(command_schema, chosen)
    explicit = place(command_schema, classes, user)
    values = _convert(classes, _place_presets(command_schema, chosen, explicit))
    return {(section, name): value for section, options in values.items() for name, value in options.items()}


def _place_presets(
    command_schema: Schema, chosen: Mapping[str, Entry], explicit: Mapping[Address, Setting]
) -> dict[Address, Setting]:
    """Return, by (section, option), the `defaults=` of the chosen components. The architecture's lose to the others."""
    classes = classes_of(command_schema, chosen)
    given = _convert(classes, explicit, skip_references=True)
    presets: list[Setting] = []
    for section in sorted(chosen, key=lambda section: section != "model"):
        presets += preset_settings(chosen[section], given[section])
    if "model" in chosen and "optimizer" in chosen and follows_recipe(chosen["model"].name, chosen["optimizer"].name):
        presets = recipe_settings(chosen["model"], given["model"]) + presets
    return place(command_schema, classes, presets)


def _convert(
    classes: Mapping[str, type], settings: Mapping[Address, Setting], skip_references: bool = False
) -> dict[str, dict[str, Any]]:
    """Return the settings' values by section and option, each converted to its option's type."""
    values: dict[str, dict[str, Any]] = {section: {} for section in classes}
    for (section, name), setting in settings.items():
        if not (skip_references and refers_to_options(setting)):
            values[section][name] = _convert_one(options_of(classes[section])[name], section, setting)
    return values


def _convert_one(field: Option, section: str, setting: Setting) -> Any:
    if isinstance(setting.value, str) and setting.value == _REQUIRED:
        raise UserError(f"{setting.origin} is marked {_REQUIRED}, so it must be set: {section}.{field.name}=...")
    has_default = field.default is not dataclasses.MISSING
    if setting.is_from_checkpoint and has_default and setting.value == plain(field.default):
        # The run had the field's default as the plugin wrote it, which may be a value that the flag would refuse.
        return copy.deepcopy(field.default)
    try:
        return field.convert(setting.value)
    except (ValueError, TypeError) as error:
        shown = "empty" if setting.value is None else excerpt(str(setting.value))
        raise UserError(f"{setting.origin} is {shown}, but must be {error}".rstrip(".") + ".") from None


def _interpolate(classes: Mapping[str, type], winners: dict[Address, Setting]) -> dict[Address, Setting]:
    """Replace "${section.option}" and OmegaConf's other references by their values."""
    referring = {address: setting for address, setting in winners.items() if refers_to_options(setting)}
    if not referring:
        return winners
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    tree: dict[str, dict[str, Any]] = {}
    for section, values in _convert(classes, winners, skip_references=True).items():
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
