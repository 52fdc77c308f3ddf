"""Refusing to export a plugin's own attention and feed-forward layers, which other toolkits' models do not have."""

from torch import nn

from lmkit.errors import UserError
from lmkit.modules.stack import plugin_layers


def describe_plugin_layers(names: list[str]) -> str:
    """Return the start of an error message, which says that the model's blocks use the plugin classes in `names`."""
    kind = "class" if len(names) == 1 else "classes"
    return f"The model's blocks use the plugin's own {kind} {', '.join(names)}"


def refuse_plugin_layers(model: nn.Module, target: str) -> None:
    """Raise a `UserError` if the model has a plugin's layers. `target` is what the message calls the format.

    A comparison of outputs would not be enough: an attention may differ from the standard one only on long inputs.
    """
    if layers := plugin_layers(model):
        raise UserError(
            f"{describe_plugin_layers(layers)}, which {target} has no equivalent of. "
            "Use --to lmkit, and load the result with the plugin."
        )
