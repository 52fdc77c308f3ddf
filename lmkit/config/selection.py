"""Which sections a command has, and which registered parts its settings choose."""

import dataclasses
import enum
from collections.abc import Collection, Iterable, Mapping, Sequence

from lmkit import released
from lmkit.config import fairseq_options
from lmkit.config.clashes import is_taken_selector, plugin_options
from lmkit.config.presets import preset_settings, recipe_settings
from lmkit.config.settings import Setting, last_value
from lmkit.errors import UserError, suggestion
from lmkit.plugins import fairseq_library, import_installed
from lmkit.registry import FAIRSEQ_PREFIX, Entry, Registry

# With this among the settings, a name that both lmkit and fairseq have means fairseq's part.
ON_FAIRSEQ = Setting("common.on_fairseq", True, "the real fairseq", optional=True)
_USED_TOGETHER = ("task", "model", "criterion")  # either all of these are the real fairseq's, or none is
_MAY_BE_FAIRSEQS = (*_USED_TOGETHER, "optimizer", "lr_scheduler")


@dataclasses.dataclass(frozen=True)
class Schema:
    """The config sections of one command."""

    sections: Mapping[str, type]  # the dataclass of each section that the command always has
    # The registry of each section that belongs to a chosen part. The `defaults` of a part may choose the later ones.
    components: Mapping[str, Registry]
    default_names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # by section, if nothing chooses a part


def select(command_schema: Schema, settings: Sequence[Setting], loaded_only: Iterable[str] = ()) -> dict[str, Entry]:
    """Return the part that the settings choose for each section.

    A section in `loaded_only` is left out if its part has not been imported yet.
    """
    newer = [section for section in command_schema.components if section not in released.SELECTORS]
    chosen = _select(command_schema, settings, list(loaded_only), ignored=newer)
    if not newer:
        return chosen
    taken = plugin_options(classes_of(command_schema, chosen))
    ignored = [section for section in newer if is_taken_selector(section, taken)]
    return _select(command_schema, settings, list(loaded_only), ignored)


def _select(
    command_schema: Schema, settings: Sequence[Setting], loaded_only: Collection[str], ignored: Collection[str]
) -> dict[str, Entry]:
    """Choose the parts in order. The flags in `ignored` choose nothing, because they may be options of a plugin."""
    chosen: dict[str, Entry] = {}
    usual = [Setting(f"{section}._name", name, "default") for section, name in command_schema.default_names.items()]
    of_parts: list[Setting] = []
    on_fairseq = is_on_fairseq(command_schema, settings)
    if on_fairseq:
        usual.append(Setting("task._name", "translation", "default"))
    has_trained_model = any(each.key == "model._name" and each.is_from_checkpoint for each in settings)
    for section, choices in command_schema.components.items():
        key = f"{section}._name"
        typed = last_value((setting for setting in settings if setting.written_key not in ignored), key)
        presets = [each for each in (*usual, *of_parts) if each.key == key and each.written_key not in ignored]
        name = typed or last_value(presets, key)
        if name is None or (section in loaded_only and not choices.is_loaded(name)):
            continue
        name = _as_name(name)
        if on_fairseq and section in _MAY_BE_FAIRSEQS:
            name = _name_on_fairseq(section, choices, name)
        if not typed and name not in choices:
            raise UserError(
                f"{presets[-1].origin} is {name!r}, and there is no such {choices.kind}."
                f"{suggestion(name, choices.names())} If it comes from another plugin, add that with --user-dir."
            )
        chosen[section] = choices[name]
        of_parts += preset_settings(chosen[section], {})
        if section == "model" and not has_trained_model:
            usual += recipe_settings(chosen[section], {})
    return chosen


def _as_name(value: object) -> str:
    return str(value.value if isinstance(value, enum.Enum) else value).strip()


def is_on_fairseq(command_schema: Schema, settings: Sequence[Setting]) -> bool:
    """Return whether the run's task, model and criterion are the real fairseq's. If any part needs it, it is imported.

    They are if any setting names one of them, even a checkpoint's setting that the user's overrides.
    """
    if "model" not in command_schema.components:
        return False
    named = [
        (setting.section, command_schema.components[setting.section], _as_name(setting.value))
        for setting in settings
        if setting.name == "_name" and setting.value not in (None, "???")
        if setting.section in _MAY_BE_FAIRSEQS and setting.section in command_schema.components
    ]
    for section, choices, name in named:
        if name not in choices and fairseq_options.fairseq_has(section, name):
            hint = suggestion(name, choices.names())
            fairseq_library().use_real(f"lmkit has no {choices.kind} called {name!r}.{hint} As fairseq's name, it")
    if ON_FAIRSEQ in settings or last_value(settings, "common.fairseq_dir"):
        return True
    return any(
        section in _USED_TOGETHER and name in choices and not choices.is_built_in(name) and _is_fairseqs(choices[name])
        for section, choices, name in named
    )


def _is_fairseqs(entry: Entry) -> bool:
    return entry.name.startswith(FAIRSEQ_PREFIX)


def _name_on_fairseq(section: str, choices: Registry, name: str) -> str:
    """Return the name of the real fairseq's part for `name`. An optimizer or a schedule may also be lmkit's."""
    if FAIRSEQ_PREFIX + name in choices:
        return FAIRSEQ_PREFIX + name
    if section in _USED_TOGETHER and name in choices and not _is_fairseqs(choices[name]):
        raise UserError(
            f"{choices.flag} {name} is made for lmkit, and this run has parts that need the real fairseq. The task, "
            f"the model and the criterion must all be of one kind. Choose one of fairseq's for {choices.flag}."
        )
    return name


def classes_of(command_schema: Schema, chosen: Mapping[str, Entry]) -> dict[str, type]:
    """Return the config dataclass of every section: the command's own, and those of the chosen parts."""
    return {**command_schema.sections, **{section: entry.options() for section, entry in chosen.items()}}


def possible_plugin_owner(command_schema: Schema, user: Sequence[Setting], name: str) -> str | None:
    """Return the choice, such as "--task mine", of a plugin's part that has the option `name` and may be in this run.

    This serves the options that are read before any checkpoint is. A checkpoint may still choose the task or the
    model, so every plugin's task or model counts unless the user names one.
    """
    import_installed()
    open_sections = [section for section in ("task", "model") if not last_value(user, f"{section}._name")]
    # The value of a newer selector, such as --model-transform, may be meant for a plugin's flag too.
    newer = {part: choices for part, choices in command_schema.components.items() if part not in released.SELECTORS}
    usable = [each for each in user if each.written_key not in newer or str(each.value) in newer[each.written_key]]
    candidates = list(select(command_schema, usable, loaded_only=["criterion"]).items())
    for section, choices in command_schema.components.items():
        if section in open_sections or (section == "criterion" and "task" in open_sections):
            candidates += [(section, entry) for entry in choices.plugin_entries()]
    for section, entry in candidates:
        if name in plugin_options({section: entry.options()}):
            return f"{command_schema.components[section].flag} {entry.name}"
    return None
