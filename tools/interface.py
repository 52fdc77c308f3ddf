"""The public interface as lines of facts, so that a test can tell when one of them stops being true."""

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import lmkit
from lmkit.cli import COMMANDS
from lmkit.registry import REGISTRIES
from tools.flags import bundled_parts, flags

# Members that are visible on a public class by accident, or that only lmkit itself may call. They are not promised.
_NOT_PROMISED = (
    "lmkit.AttentionContext(",  # lmkit makes it, from private types
    "lmkit.AttentionContext takes",
    "lmkit.AuxiliaryLoss.extra_repr",  # PyTorch's hook for printing
    "lmkit.Checkpoint takes plugin_",  # lmkit's own records of what came from a plugin
    "lmkit.Checkpoint.plugin_",
    "lmkit.Checkpoint takes unmerged",  # set while a LoRA checkpoint is open
    "lmkit.Checkpoint.unmerged",
    "lmkit.Task.preprocess_config ",  # its options are promised as flags
)


def facts(with_inherited: bool = False) -> set[str]:
    """Return what is true of the interface. `with_inherited` repeats a base class's members for its subclasses."""
    found = {
        f"{choices.kind} {name}" for choices in REGISTRIES for name in choices.names() if choices.is_built_in(name)
    }
    found |= {f"--user-dir {plugin} has the {choices.kind} {entry.name}" for plugin, choices, entry in bundled_parts()}
    found |= {f"lmkit-{name}" for name in COMMANDS} | flags()
    for name in lmkit.__all__:
        found |= set(_facts(f"lmkit.{name}", getattr(lmkit, name), with_inherited))
    return found


def promises() -> set[str]:
    """Return the facts that a later release must keep true."""
    return {fact for fact in facts() if not fact.startswith(_NOT_PROMISED)}


def _facts(name: str, value: Any, with_inherited: bool = False) -> Iterator[str]:
    yield name
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield from _parameters(name, value)
    if not inspect.isclass(value) or not value.__module__.startswith("lmkit."):
        return
    public = [base for base in value.__mro__[1:] if getattr(lmkit, base.__name__, None) is base]
    yield from (f"{name} is a {base.__name__}" for base in public)
    inherited = {member for base in public for member in (*dir(base), *getattr(base, "__dataclass_fields__", ()))}
    if with_inherited:
        inherited = set()
    if name.endswith("Config"):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(value) if field.name not in inherited)
    elif any(
        {"__init__", "__new__"} & vars(base).keys() for base in value.__mro__ if base.__module__.startswith("lmkit.")
    ):
        yield from _parameters(name, value)
    own = {member for base in value.__mro__ if base.__module__.startswith("lmkit.") for member in vars(base)}
    for member in own - inherited:
        if not member.startswith("_"):
            yield from _facts(f"{name}.{member}", getattr(value, member))


def _parameters(name: str, function: Any) -> Iterator[str]:
    """Yield a fact for the required parameters, and one for each optional parameter with its position."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    yield f"{name}({', '.join(each.name for each in named if each.default is each.empty)})"
    for place, each in enumerate(parameters, 1):
        if each not in named:
            yield f"{name} takes any {'words' if each.kind is each.VAR_KEYWORD else 'number'}"
        elif each.default is not each.empty:
            position = "" if each.kind is each.KEYWORD_ONLY else f" at {place}"
            yield f"{name} takes {each.name}{position}"
