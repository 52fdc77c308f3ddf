"""A replacement for the little of Hydra that fairseq uses, to turn its flat `args` into a nested config.

Hydra's own store and state belong to the whole process, which may be `lmkit-hydra-train` or a user's Hydra program.
fairseq would fill the one and clear the other. Hydra also takes most of a second for each conversion.
"""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

_DEFAULTS = {"criterion": "cross_entropy", "lr_scheduler": "fixed"}  # those of fairseq's config/config.yaml
_WORDS = {"null": None, "True": True, "False": False}


class Hydra:
    """Stands for Hydra's `ConfigStore`, `GlobalHydra`, `initialize` and `compose` in fairseq's modules."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[str | None, str], Any] = {}

    def instance(self) -> "Hydra":
        return self

    def store(self, name: str, node: Any, group: str | None = None, **_: Any) -> None:
        self._nodes[group, name] = node

    def clear(self) -> None:
        """Do nothing, since nothing is left over from a conversion."""

    def initialize(self, *_: Any, **__: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def compose(self, config_name: str, overrides: Sequence[str] = (), **_: Any) -> DictConfig:
        """Return the stored config, changed by overrides such as `task=translation` and `task.data='folder'`."""
        pairs = [(key, _parse(text)) for key, _, text in (override.partition("=") for override in overrides)]
        cfg = OmegaConf.structured(self._nodes[None, config_name])
        OmegaConf.set_struct(cfg, False)  # so that it takes new keys
        for group, name in (_DEFAULTS | {key: value for key, value in pairs if "." not in key}).items():
            cfg[group] = self._nodes.get((group, name), name)
        for key, value in pairs:
            if "." in key:
                OmegaConf.update(cfg, key, value, force_add=True)
        return cfg


def _parse(text: str) -> Any:
    """Return the value of an override. Hydra's parser, which is slow, gets only the unusual ones."""
    if text in _WORDS:
        return _WORDS[text]
    if re.fullmatch(r"'[^'\\]*'", text):
        return text[1:-1]
    if re.fullmatch(r"0|-?[1-9]\d*", text):
        return int(text)
    if re.fullmatch(r"-?\d+\.\d+|-?\d(\.\d+)?e[-+]\d+", text):
        return float(text)
    return OverridesParser.create().parse_override(f"key={text}").value()
