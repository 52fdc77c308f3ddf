"""Finding the layers that a plugin has put into a model's transformer blocks, which other formats cannot hold."""

from torch import nn

from lmkit.modules import Stack


def plugin_layers(model: nn.Module) -> list[str]:
    """Return the names of the classes from plugins in the blocks of `model.stack`, such as a custom attention."""
    stack = getattr(model, "stack", None)
    if not isinstance(stack, Stack):
        return []
    classes = {type(module) for module in stack.blocks.modules()}
    return sorted({each.__name__ for each in classes if each.__module__.partition(".")[0] not in ("lmkit", "torch")})


def describe_plugin_layers(names: list[str]) -> str:
    """Return the start of a message that names these classes."""
    kind = "class" if len(names) == 1 else "classes"
    return f"The model's blocks use the plugin's own {kind} {', '.join(names)}"
