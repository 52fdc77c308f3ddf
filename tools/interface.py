"""The public interface as lines of facts, so that a test can tell when one of them stops being true."""

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import lmkit
from lmkit.cli import COMMANDS
from lmkit.registry import REGISTRIES
from tools.flags import flags


def facts(with_inherited: bool = False) -> set[str]:
    """Return what a later release must keep true. `with_inherited` repeats a base class's members for its heirs."""
    found = {
        f"{choices.kind} {name}" for choices in REGISTRIES for name in choices.names() if choices.is_built_in(name)
    }
    found |= {f"lmkit-{name}" for name in COMMANDS} | flags()
    for name in lmkit.__all__:
        found |= set(_facts(f"lmkit.{name}", getattr(lmkit, name), with_inherited))
    return found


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
    for member in (member for member in own - inherited if not member.startswith("_")):
        yield from _facts(f"{name}.{member}", getattr(value, member))


def _parameters(name: str, function: Any) -> Iterator[str]:
    """What a call must give, and the place of each thing that it may give."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    yield f"{name}({', '.join(each.name for each in named if each.default is each.empty)})"
    for place, each in enumerate(parameters, 1):
        if each not in named:
            yield f"{name} takes any {'words' if each.kind is each.VAR_KEYWORD else 'number'}"
        elif each.default is not each.empty:
            yield f"{name} takes {each.name}{f' at {place}' * (each.kind is not each.KEYWORD_ONLY)}"
