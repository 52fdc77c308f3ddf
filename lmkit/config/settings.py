"""A setting is one value from any source: a flag, a file, an override, a preset or a checkpoint."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

_SELECTORS = {"arch": "model._name", "model.arch": "model._name"} | {
    section: f"{section}._name"
    for section in (
        "task",
        "model",
        "model_transform",
        "criterion",
        "optimizer",
        "lr_scheduler",
        "reporter",
        "tokenizer",
    )
}


@dataclasses.dataclass(frozen=True)
class Setting:
    key: str  # "section.option", or the bare option as a flag names it
    value: Any
    origin: str  # for messages: "--lr", or "base.yaml, line 7: lr"
    optional: bool = False  # a default for an option that this run may not have
    interpolate: bool = False  # "${section.option}" in the value refers to another option

    def __post_init__(self) -> None:
        key = self.key.strip().lstrip("-").replace("-", "_").lower()
        object.__setattr__(self, "key", _SELECTORS.get(key, key))

    @property
    def section(self) -> str:
        return self.key.rpartition(".")[0]

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[2]


def settings_from(values: Mapping[str, Any], origin: str, **how: bool) -> list[Setting]:
    """Settings from a dict of options, of sections of options, or of both."""
    found = []
    for key, value in values.items():
        inner = value.items() if isinstance(value, Mapping) else [("", value)]
        for name, item in inner:
            path = f"{key}.{name}" if name else str(key)
            found.append(Setting(path, item, f"{origin}: {path}", **how))
    return found


def last_value(settings: Iterable[Setting], key: str, default: Any = None) -> Any:
    """The value that wins for "section.option", before any conversion."""
    bare = key.rpartition(".")[2]
    values = [setting.value for setting in settings if setting.key in (key, bare)]
    return values[-1] if values and values[-1] not in (None, "???") else default
