"""A setting is one value of one option, from a flag, a config file, a Hydra override, a preset or a checkpoint."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

_PARTS = ("task", "model", "model_transform", "criterion", "optimizer", "lr_scheduler", "reporter", "tokenizer")
# The keys that choose a registered part. Each stands for the `_name` of that part's section.
_SELECTORS = {"arch": "model._name", "model.arch": "model._name"} | {part: f"{part}._name" for part in _PARTS}


class FileValue(NamedTuple):
    """One value in a config file, which is not a section."""

    key: str  # its dotted path, as it is written
    line: int
    value: Any


class ParsedFile(NamedTuple):
    """A config file with all its values, by the `normal_key` of their paths."""

    path: Path
    values: Mapping[str, FileValue]


def normal_key(key: str) -> str:
    """Return a key or a flag in lower case, and with underscores."""
    return key.strip().lstrip("-").replace("-", "_").lower()


@dataclasses.dataclass(frozen=True)
class Setting:
    """One value for an option, not yet converted to the option's type, and where it came from."""

    key: str  # "section.option", or the option's name alone, as in a flag
    value: Any
    origin: str  # for messages: "--lr", or "base.yaml, line 7: lr"
    optional: bool = False  # it is skipped if this run has no such option
    interpolate: bool = False  # "${section.option}" in the value refers to another option
    is_preset: bool = False  # it is one of the `defaults` of a registered part
    for_built_in: bool = False  # it comes from a built-in part, so it means lmkit's option if a plugin has the name too
    written_key: str = ""  # the key before a selector such as "task" was expanded to "task._name"
    file: ParsedFile | None = dataclasses.field(default=None, compare=False, repr=False)  # that of --config
    is_translated: bool = False  # it comes from a file in another trainer's layout

    def __post_init__(self) -> None:
        key = normal_key(self.key)
        object.__setattr__(self, "written_key", self.written_key or key)
        object.__setattr__(self, "key", _SELECTORS.get(key, key))

    @property
    def is_from_checkpoint(self) -> bool:
        """Whether a checkpoint's config has the value, as opposed to the user or a part's `defaults`."""
        return self.optional and not self.is_preset

    @property
    def section(self) -> str:
        """The config section in the key, such as "optimization" for "optimization.lr", or "" for a bare "lr"."""
        return self.key.rpartition(".")[0]

    @property
    def name(self) -> str:
        """The option's name without its config section, such as "lr" for the key "optimization.lr"."""
        return self.key.rpartition(".")[2]


def settings_from(values: Mapping[str, Any], origin: str, **how: Any) -> list[Setting]:
    """Turn a dict such as {"seed": 1, "optimization": {"lr": 0.1}} into one `Setting` for each value.

    `origin` says where the dict came from, for error messages. `how` holds further arguments for each `Setting`.
    """
    found = []
    for key, value in values.items():
        if isinstance(value, Mapping):
            found += [Setting(f"{key}.{name}", item, f"{origin}: {key}.{name}", **how) for name, item in value.items()]
        else:
            found.append(Setting(str(key), value, f"{origin}: {key}", **how))
    return found


def last_value(settings: Iterable[Setting], key: str, default: Any = None) -> Any:
    """Return the unconverted value of the last setting for `key`, which is "section.option", or else `default`."""
    name = key.rpartition(".")[2]
    values = [setting.value for setting in settings if setting.key in (key, name)]
    return values[-1] if values and values[-1] not in (None, "???") else default
