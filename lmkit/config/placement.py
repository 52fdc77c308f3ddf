"""Finding the section and the option that each setting sets, or explaining why there is none."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping

from lmkit.config import fairseq_options
from lmkit.config.clashes import is_taken_selector, newer_names, plugin_options
from lmkit.config.fields import flag_of, options_of
from lmkit.config.foreign_options import foreign_option_hint
from lmkit.config.layouts.keys import OWN_KEYS
from lmkit.config.selection import Schema
from lmkit.config.settings import Setting
from lmkit.errors import UserError, suggestion
from lmkit.plugins import warn_once
from lmkit.registry import Registry

Address = tuple[str, str]  # (section, option)

_FAIRSEQ_SECTIONS = ("distributed_training", "common_eval", "bmuf", "ema", "bpe", "tokenizer", "scoring")
_ALSO_IN_TASKS = ("skip_invalid_size_inputs_valid_test",)  # a task's option of this name follows the section's


def place(command_schema: Schema, classes: Mapping[str, type], settings: Iterable[Setting]) -> dict[Address, Setting]:
    """Match each given value to the (section, option) that it sets, and return the last value for each option.

    `classes` are the run's config dataclasses by section. A key without a section, such as "lr", sets the option in
    every section that has it.
    """
    taken = plugin_options(classes)
    placed = {}
    for setting in _with_flat_groups(classes, _with_whole_mappings(classes, settings)):
        section, name = setting.section, setting.name
        if name == "_name" and is_taken_selector(setting.written_key, taken):
            section, name = "", setting.written_key
        elif name == "_name" and (section in command_schema.components or setting.value is None):
            continue  # it has chosen a part
        elif setting.key == "tokenizer._name":
            name = "tokenizer"  # in a command without a tokenizer section, --tokenizer is an option of the task

        addresses = _addresses(classes, section, name, setting, is_taken=name in taken)
        if not addresses and setting.is_preset:
            _check_unused_preset(command_schema, classes, setting)
            continue
        if section and section not in classes and not setting.optional:
            _check_section(command_schema, classes, setting)
        if not addresses and not setting.optional:
            _accept_as_fairseq_option(command_schema, classes, setting)
        placed.update(dict.fromkeys(addresses, setting))
    return placed


def _with_whole_mappings(classes: Mapping[str, type], settings: Iterable[Setting]) -> list[Setting]:
    """Join keys such as "eval_bleu_args.beam" into their option's dict. A file's reader took it for a section."""
    options = (option for config in classes.values() for option in options_of(config).values())
    names = {option.name for option in options if option.takes_mapping} - classes.keys()
    joined: list[Setting] = []
    for setting in settings:
        if setting.section not in names:
            joined.append(setting)
            continue
        continues = joined and joined[-1].key == setting.section and isinstance(joined[-1].value, dict)
        value = (joined.pop().value if continues else {}) | {setting.name: setting.value}
        joined.append(dataclasses.replace(setting, key=setting.section, value=value, written_key=""))
    return joined


def _with_flat_groups(classes: Mapping[str, type], settings: Iterable[Setting]) -> Iterator[Setting]:
    """Turn nested options such as `model: {encoder: {layers: 2}}`, or `model.encoder.layers`, into `encoder_layers`."""
    for setting in settings:
        section, _, path = setting.key.partition(".")
        if section in classes and "." in path and path.replace(".", "_") in options_of(classes[section]):
            setting = dataclasses.replace(setting, key=f"{section}.{path.replace('.', '_')}")
        names = options_of(classes[setting.section]) if setting.section in classes else {}
        may_be_group = isinstance(setting.value, Mapping) and setting.name not in names
        if may_be_group and any(name.startswith(f"{setting.name}_") for name in names):
            members = (
                dataclasses.replace(setting, key=f"{setting.key}_{key}", value=value, origin=f"{setting.origin}.{key}")
                for key, value in setting.value.items()
            )
            yield from _with_flat_groups(classes, members)
        else:
            yield setting


def _addresses(classes: Mapping[str, type], section: str, name: str, setting: Setting, is_taken: bool) -> list[Address]:
    """Return the (section, option) pairs that a given value sets. `is_taken` says that a plugin also has `name`."""
    found = [
        (other, option)
        for other, config in classes.items()
        for option in options_of(config).values()
        if name in option.names and not (setting.for_built_in and option.hides_built_in)
    ]
    if section:
        in_section = [(other, option) for other, option in found if other == section]
        # Otherwise any section will do, since fairseq's files repeat some options in others, as in lr_scheduler.lr.
        if (in_section or setting.optional) and (is_taken or name not in _ALSO_IN_TASKS):
            found = in_section
    if is_taken and len(found) > 1:
        built_in = [(other, option) for other, option in found if not option.is_from_plugin]
        newer = [(other, option) for other, option in built_in if name in newer_names(classes[other])]
        if newer and setting.for_built_in:  # a default of one of lmkit's own parts means lmkit's option
            return [(other, option.name) for other, option in built_in]
        found = [pair for pair in found if pair not in newer]
    return [(other, option.name) for other, option in found]


def _check_section(command_schema: Schema, classes: Mapping[str, type], setting: Setting) -> None:
    """Raise a `UserError` if a "section.option" key names a config section that this run does not have.

    Sections that fairseq's config files have, such as "bmuf", are let through.
    """
    if setting.name == "_name" and setting.written_key in plugin_options(classes):
        return
    if setting.section in command_schema.components:
        raise UserError(f"{setting.origin}: {required_message(command_schema.components[setting.section])}")
    if setting.section not in _FAIRSEQ_SECTIONS:
        hint = suggestion(setting.section, classes) or f" The sections are: {', '.join(classes)}."
        raise UserError(f"{setting.origin}: there is no section {setting.section!r}.{hint}")


def _accept_as_fairseq_option(command_schema: Schema, classes: Mapping[str, type], setting: Setting) -> None:
    """Raise a `UserError` for an unknown option, unless it is one of fairseq's that lmkit can safely ignore."""
    name = setting.section if setting.name == "_name" else setting.name
    if name not in fairseq_options.FAIRSEQ_DEFAULTS:
        further = OWN_KEYS if setting.is_translated else ()
        raise UserError(unknown_option(command_schema, classes, name, setting.origin, further))
    if not refers_to_options(setting):
        fairseq_options.accept(name, setting.value, setting.origin)


def _check_unused_preset(command_schema: Schema, classes: Mapping[str, type], setting: Setting) -> None:
    """Warn or raise if a key in a plugin's `defaults=` is no option of any registered task, model or other component.

    Commands that only evaluate skip this check, since they do not know the options of training.
    """
    only_evaluates = "task" in command_schema.components and "optimization" not in classes
    if setting.for_built_in or only_evaluates:
        return
    for section, choices in command_schema.components.items():
        if setting.section in ("", section):
            for other in choices.names():
                if any(setting.name in option.names for option in options_of(choices[other].options()).values()):
                    return
    if not setting.optional:
        _accept_as_fairseq_option(command_schema, classes, setting)
        return
    # The first release ignored such a default, so a plugin that has one must still run.
    known = [f"{section}.{name}" for section, config in classes.items() for name in options_of(config)]
    warn_once(f"{setting.origin} is not an option, and changes nothing.{suggestion(setting.key, known)}")


def unknown_option(
    command_schema: Schema, classes: Mapping[str, type], name: str, origin: str, further: Iterable[str] = ()
) -> str:
    """Return the error message for an unknown option: it names a task or model that has it, or a similar spelling.

    `origin` is how the user wrote the option, such as "--lr". `further` are names to suggest beside the options.
    """
    owners = [
        f"{choices.flag} {other}"
        for section, choices in command_schema.components.items()
        if section != "criterion"  # looking the criterions up would import torch
        for other in choices.names()
        if name in options_of(choices[other].options())
    ]
    if owners and "task" not in classes and "task" in command_schema.components:
        return required_message(command_schema.components["task"])
    if owners:
        return f"{origin} is an option of {' or '.join(owners[:4])}, which this command does not use. Remove it."
    spell = flag_of if origin.startswith("--") else str
    known = [name for config in classes.values() for name in options_of(config)]
    if advice := foreign_option_hint(name, known, spell):
        return f"{origin} is not an option. {advice}"
    if name in ("system", "system_prompt") and origin.startswith("chat"):
        return f'{origin} is not an option. Start the list of messages with {{"role": "system", "content": TEXT}}.'
    known += [choices.flag[2:].replace("-", "_") for choices in command_schema.components.values()]
    hint = suggestion(spell(name), map(spell, [*known, *further])) or " See --help."
    if name in OWN_KEYS:
        hint += " Hugging Face's TrainingArguments are read only from the file of lmkit-train --config."
    return f"{origin} is not an option.{hint}"


def required_message(choices: Registry) -> str:
    """Return the error message for a missing flag such as `--task`, which lists the registered `choices`."""
    return f"{choices.flag} is required. It takes: {', '.join(choices.names())}."


def refers_to_options(setting: Setting) -> bool:
    """Return whether the setting's value contains a reference such as "${task.data}"."""
    return setting.interpolate and "${" in str(setting.value)
