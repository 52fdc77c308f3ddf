"""Recognising the layout of a config file, and turning a file of another trainer into lmkit's settings."""

import dataclasses
from collections.abc import Iterable, Sequence

from lmkit.bundled import bundled_plugins
from lmkit.config.fields import options_of
from lmkit.config.layouts import fengshenbang, keys  # noqa: F401 (the import registers that layout)
from lmkit.config.layouts.config_file import ConfigFile, Reading, is_within
from lmkit.config.layouts.registration import LAYOUTS, ConfigLayout
from lmkit.config.layouts.training_arguments import read_training_arguments
from lmkit.config.resolve import TRAINING
from lmkit.config.schema import SECTIONS
from lmkit.config.selection import possible_plugin_owner
from lmkit.config.settings import ParsedFile, Setting, last_value, normal_key
from lmkit.errors import UserError, suggestion
from lmkit.plugins import import_installed
from lmkit.registry import MODEL_TRANSFORMS

_HUGGING_FACE = ConfigLayout("Hugging Face", tuple(sorted(keys.OWN_KEYS)), "", lambda file: None)


class Translation:
    """A config file of another trainer, read in its layout. Any keys of lmkit's own in it keep their meaning.

    Args:
        layout: The file's layout.
        parsed: The file.
        early: The user's settings that are known so far: the file's as they are written, and those of some flags.
    """

    def __init__(self, layout: ConfigLayout, parsed: ParsedFile, early: Sequence[Setting]) -> None:
        self.path = parsed.path
        candidates = {_top(key) for key in parsed.values} & keys.OWN_KEYS
        for_plugins = {name for name in candidates if _is_a_plugins(name, early)}
        self._reading = Reading(
            parsed.path,
            {key: entry for key, entry in parsed.values.items() if _top(key) not in for_plugins},
            chosen=_names(each for each in early if each.file is None or each.name == "_name"),
            plugins=_user_dirs(early),
            task=last_value(early, "task._name"),
        )
        _read(layout, self._reading)
        taken = {_top(key) for key in self._reading.asked} - for_plugins
        self._own = [
            dataclasses.replace(setting, is_translated=True)
            for setting in early
            if setting.file and _top(setting.written_key) not in taken
        ]
        self._refuse_repeated_options()

    def settings(self, flags: Sequence[Setting]) -> list[Setting]:
        """Return the settings that the file stands for, without those that one of the user's `flags` displaces."""
        given = _names([*self._own, *flags])
        kept = [each.setting for each in self._reading.translated.values() if not given.intersection(each.unless)]
        return [*kept, *self._own]

    def notices(self) -> list[str]:
        """Return a sentence for each group of keys that have no effect."""
        return [
            f"{self.path}: {', '.join(names)} {'changes' if len(names) == 1 else 'change'} nothing here: {reason}."
            for reason, names in self._reading.ignored.items()
        ]

    def _refuse_repeated_options(self) -> None:
        """Raise a `UserError` if the file sets an option under both its names, as with `lr` and `learning_rate`."""
        for own in self._own:
            other = self._reading.translated.get(own.key if own.name == "_name" else own.name)
            if other and not other.setting.optional:
                key = other.setting.origin.rpartition(": ")[2]
                raise UserError(f"{own.origin} sets the same option as {key}. Keep one of the two.")


def translate(early: Sequence[Setting]) -> Translation | None:
    """Return the translation of the config file among these settings, or None if there is none or it is lmkit's own.

    A file is lmkit's own unless it has a key that marks a layout and that is no option of a plugin.
    """
    parsed = next((setting.file for setting in early if setting.file), None)
    if parsed is None or all(_top(key) in SECTIONS for key in parsed.values):
        return None
    import_installed()
    layouts = [layout for layout in LAYOUTS.values() if _fits(layout, parsed, early)]
    if len(layouts) > 1:
        names = " and of ".join(layout.name for layout in layouts)
        raise UserError(f"{parsed.path} has keys of the layouts of {names}. Keep those of one.")
    if layouts:
        return Translation(layouts[0], parsed, early)
    _refuse_unknown_layout(parsed, early)
    return Translation(_HUGGING_FACE, parsed, early) if _fits(_HUGGING_FACE, parsed, early) else None


def _fits(layout: ConfigLayout, parsed: ParsedFile, early: Sequence[Setting]) -> bool:
    found = (mark.lower() for mark in layout.keys if any(is_within(key, mark.lower()) for key in parsed.values))
    return any(not _is_a_plugins(_top(mark), early) for mark in found)


def _is_a_plugins(name: str, early: Sequence[Setting]) -> bool:
    """Return whether a plugin's part that may be in this run has an option of this name."""
    of_transforms = any(name in options_of(entry.options()) for entry in MODEL_TRANSFORMS.plugin_entries())
    return of_transforms or possible_plugin_owner(TRAINING, early, name) is not None


def _refuse_unknown_layout(parsed: ParsedFile, early: Sequence[Setting]) -> None:
    """Raise a `UserError` if the file has `TrainingArguments` in a section, as when the user forgets a plugin."""
    for key, entry in parsed.values.items():
        section, _, name = key.partition(".")
        if name in ("learning_rate", "output_dir", "num_train_epochs", "max_steps") and section not in SECTIONS:
            if not _is_a_plugins(section, early) and not _is_a_plugins(name, early):
                raise UserError(
                    f"{parsed.path}, line {entry.line}: {entry.key} is one of Hugging Face's TrainingArguments, in a "
                    "layout that lmkit does not know. Move them to the top level, or add the plugin that reads the "
                    f"file with --user-dir. These come with lmkit: {', '.join(bundled_plugins())}."
                )


def _read(layout: ConfigLayout, reading: Reading) -> None:
    """Fill `reading` from the file's `TrainingArguments`, and then from the layout's own keys."""
    section = layout.training_arguments
    if section is not None:
        arguments = ConfigFile(reading, section)
        read_training_arguments(arguments)
        for key in keys.INTERPRETED:
            if normal_key(f"{section}.{key}" if section else key) not in reading.asked:
                arguments.ignore(key, "the file's other keys, or their defaults, leave no use for that")
    layout.read(ConfigFile(reading))
    _refuse_unread_keys(layout, reading)


def _refuse_unread_keys(layout: ConfigLayout, reading: Reading) -> None:
    """Raise a `UserError` for an unknown key in one of the layout's sections. Others may be lmkit's options."""
    sections = {_top(key) for key in reading.asked}
    for key, entry in reading.values.items():
        if _top(key) in sections and not any(is_within(key, asked) for asked in reading.asked):
            if entry.value is None and any(is_within(asked, key) for asked in reading.asked):
                continue  # an empty section
            parent, _, name = key.rpartition(".")
            siblings = [asked.rpartition(".")[2] for asked in reading.asked if asked.rpartition(".")[0] == parent]
            hint = suggestion(name, siblings) or " Remove it. Options of lmkit go at the top level of the file."
            place = f"{reading.path}, line {entry.line}"
            raise UserError(f"{place}: {entry.key} is not a key of {layout.name}'s files.{hint}")


def _names(settings: Iterable[Setting]) -> set[str]:
    """Return the names of the options that the settings turn on or give a value to, such as "lr" and "arch"."""
    active = [setting for setting in settings if str(setting.value).lower() not in ("none", "false", "")]
    names = {setting.section if setting.name == "_name" else setting.name for setting in active}
    return {"arch" if name == "model" else name for name in names}


def _user_dirs(early: Sequence[Setting]) -> list[str]:
    values = [setting.value for setting in early if setting.name == "user_dir" and setting.value]
    return [str(path) for value in values for path in (value if isinstance(value, list) else [value])]


def _top(key: str) -> str:
    return key.partition(".")[0]
