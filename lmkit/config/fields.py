"""A dataclass field as an option: its help, its limits, and the conversion of what users write."""

import ast
import copy
import dataclasses
import enum
import functools
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal

from lmkit.errors import UserError, suggestion

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def option(
    default: Any,
    help: str,
    *,
    min: float | None = None,
    max: float | None = None,
    aliases: tuple[str, ...] = (),
    many: bool = False,
    tunable: bool = False,
) -> Any:
    """A dataclass field with help text.

    `min` and `max` bound numbers, inclusively. `many` lets the flag of a `list[str]` take several words.
    `tunable` marks a model option that may change while the weights keep their meaning, such as dropout.
    """
    metadata = {"help": help, "min": min, "max": max, "aliases": aliases, "many": many, "tunable": tunable}
    return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclasses.dataclass(frozen=True)
class Option:
    name: str
    type: Any  # without `| None`
    nullable: bool
    default: Any  # dataclasses.MISSING if it is required
    metadata: Mapping[str, Any]

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.metadata.get("aliases", ()))

    def convert(self, value: Any) -> Any:
        """The value as this option's type. Raises ValueError with what was expected."""
        if value is None or (self.nullable and self.type is not str and value in ("None", "null")):
            if not self.nullable:
                raise ValueError("a value")
            return None
        value = _convert(self.type, value)
        low, high = self.metadata.get("min"), self.metadata.get("max")
        for number in value if isinstance(value, list | tuple) else [value]:
            if low is not None and number < low:
                raise ValueError(f"at least {low}")
            if high is not None and number > high:
                raise ValueError(f"at most {high}")
        return value


@functools.cache
def options_of(config: type) -> dict[str, Option]:
    try:
        hints = typing.get_type_hints(config)
    except NameError as error:
        raise UserError(f"The config {config.__qualname__} has a type that is unknown: {error}.") from None
    options = {}
    for field in dataclasses.fields(config):
        if not field.init:
            continue
        hint, nullable = hints[field.name], False
        if typing.get_origin(hint) in (typing.Union, types.UnionType):
            kinds = [kind for kind in typing.get_args(hint) if kind is not type(None)]
            hint, nullable = kinds[0] if len(kinds) == 1 else Any, len(kinds) < len(typing.get_args(hint))
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        options[field.name] = Option(field.name, hint, nullable or default is None, default, field.metadata)
    return options


def plain(value: Any) -> Any:
    """A config or one of its values, made of only what JSON and a safe checkpoint can hold."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {name: plain(getattr(value, name)) for name in options_of(type(value))}
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if value is None or type(value) in (bool, int, float, str) else str(value)


def choices_of(hint: Any) -> dict[str, Any]:
    if typing.get_origin(hint) is Literal:
        return {str(choice): choice for choice in typing.get_args(hint)}
    if isinstance(hint, type) and issubclass(hint, enum.Enum):
        return dict(hint.__members__)
    return {}


def _convert(hint: Any, value: Any) -> Any:
    origin = typing.get_origin(hint) or hint
    if origin in (list, tuple):
        return _convert_sequence(origin, typing.get_args(hint), value)
    if origin is dict:
        return _convert_mapping(value)
    if hint is Any:
        return value
    if isinstance(value, list | tuple | dict):
        raise ValueError("a single value")
    if choices := choices_of(hint):
        word = value.name if isinstance(value, enum.Enum) else str(value)
        for name, choice in choices.items():
            if name.lower() == word.strip().lower():
                return choice
        raise ValueError(f"one of {', '.join(choices)}.{suggestion(word, choices)}".removesuffix("."))
    if hint is bool:
        if str(value).strip().lower() not in _TRUTH:
            raise ValueError("true or false")
        return _TRUTH[str(value).strip().lower()]
    if hint in (int, float):
        return _convert_number(hint, value)
    return hint(value)


def _convert_number(kind: type, value: Any) -> int | float:
    try:
        number = float(value)
    except (ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number) or (kind is int and number != int(number)):
        raise ValueError("a whole number" if kind is int else "a number, with a point for decimals")
    if kind is int and abs(number) >= 2**53:
        raise ValueError("a whole number below 2**53")
    return int(number) if kind is int else number


def _convert_sequence(origin: type, kinds: tuple[Any, ...], value: Any) -> Any:
    kinds = kinds or (Any, ...)
    if isinstance(value, str) and kinds[0] is not str:  # fairseq writes "(0.9, 0.98)" and "4,2"
        value = value.strip().strip("()[]").replace(",", " ").split()
        if not value:
            raise ValueError("at least one value")
    items = list(value) if isinstance(value, list | tuple) else [value]
    if origin is tuple and kinds[-1] is not ...:
        if len(items) != len(kinds):
            raise ValueError(f"{len(kinds)} values, separated by commas")
        return tuple(_convert(kind, item) for kind, item in zip(kinds, items, strict=True))
    return origin(_convert(kinds[0], item) for item in items)


def _convert_mapping(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        try:
            value = ast.literal_eval(value)
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            value = None
    if not isinstance(value, dict):
        raise ValueError("a Python dict, such as \"{'dropout': 0.0}\"")
    return value
