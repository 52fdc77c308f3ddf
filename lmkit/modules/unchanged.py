"""Tells whether a kernel may stand in for the call of a module, which a plugin or a hook could have changed."""

from torch import nn
from torch.nn.modules import module as all_modules


def is_unchanged(module: nn.Module, *classes: type[nn.Module]) -> bool:
    """Return whether the module is of exactly one of these classes, keeps its `forward`, and has no hooks."""
    own_hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    has_hooks = any(own_hooks) or all_modules._has_any_global_hook()
    return type(module) in classes and "forward" not in vars(module) and not has_hooks
