"""Whether the names in a checkpoint's config, such as its task's, meant built-in parts or a plugin's.

lmkit may gain a built-in part under a name that a plugin already uses. A checkpoint must never open with the other one.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lmkit import released
from lmkit.config.resolve import TRAINING
from lmkit.errors import UserError
from lmkit.registry import TOKENIZERS

if TYPE_CHECKING:
    from lmkit.checkpoint.format import Checkpoint

_REGISTRIES = {**TRAINING.components, "tokenizer": TOKENIZERS}


def plugin_sections(checkpoint: "Checkpoint") -> list[str]:
    """Return the sections of the checkpoint, such as "task", whose part comes from a plugin."""
    if checkpoint.plugin_sections is not None:
        return checkpoint.plugin_sections
    names = _part_names(checkpoint.config, checkpoint.tokenizer_name)
    return [section for section, name in names.items() if not _REGISTRIES[section].is_built_in(name)]


def stored_plugin_sections(content: Mapping[str, Any]) -> list[str]:
    """Return `plugin_sections` for the content of a checkpoint file.

    The first release did not store them. In its files, every name that it did not have built in is a plugin's.
    """
    if "plugin_sections" in content:
        return list(content["plugin_sections"])
    names = _part_names(content["config"], content["tokenizer"]["name"])
    return [section for section, name in names.items() if not released.had_name(_REGISTRIES[section].kind, name)]


def require_same_provider(checkpoint: "Checkpoint", section: str) -> None:
    """Raise a `UserError` if the checkpoint's task, model or other `section` is not the one that it was saved with.

    That is so if its plugin is absent, or its name meant a plugin's part and now means a built-in one, or the reverse.
    """
    name, choices = _part_names(checkpoint.config, checkpoint.tokenizer_name).get(section), _REGISTRIES[section]
    if name is None:
        return
    if name not in choices:
        raise UserError(
            f"{checkpoint.source} was made with the {choices.kind} {name!r}, which is not built in. "
            "Add its plugin with --user-dir."
        )
    was_from_plugin = section in plugin_sections(checkpoint)
    if was_from_plugin and choices.is_built_in(name):
        raise UserError(
            f"{checkpoint.source} was made with a plugin's {choices.kind} {name!r}, not with lmkit's own of that "
            "name. Add the plugin with --user-dir."
        )
    if not was_from_plugin and not choices.is_built_in(name):
        raise UserError(
            f"{checkpoint.source} was made with lmkit's own {choices.kind} {name!r}, which the plugin "
            f"{choices[name].source} replaces. Run without that plugin, or rename its part."
        )


def _part_names(config: Mapping[str, Mapping[str, Any]], tokenizer: str) -> dict[str, str]:
    names = {section: config[section]["_name"] for section in TRAINING.components if "_name" in config.get(section, ())}
    return names | {"tokenizer": tokenizer}
