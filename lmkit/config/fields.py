"""Dataclass fields as options: their help texts and limits, and converting what users write to each field's type."""

import ast
import copy
import csv
import dataclasses
import enum
import functools
import io
import json
import math
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from lmkit.errors import UserError, suggestion
from lmkit.redefined import is_plugin_field, separate_redefined_fields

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
    const: str | None = None,
) -> Any:
    """Return a field for a config dataclass. The field `mask_prob` becomes the flag `--mask-prob` and a config key.

    The field's type annotation decides how a value is read, as in `layers: int = option(2, "the number of layers")`.

    Args:
        default: The value if the user sets none. A list or a dict is copied for each config.
        help: The text for `--help`.
        min: The smallest number allowed.
        max: The largest number allowed.
        aliases: Other names for the option, with underscores.
        many: Whether the flag of a `list[str]` takes several words at once. Otherwise the flag is repeated.
        tunable: For a model's option: whether it may differ from a checkpoint's value, as dropout may. Any other
            difference is refused, since the weights would mean something else.
        const: For a text option whose flag may stand alone: the value that it then has.
    """
    metadata = {"help": help, "min": min, "max": max, "aliases": aliases, "many": many, "tunable": tunable}
    metadata["const"] = const
    return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


def listing_option(default: str | None, help: str, *, pairs: bool = False, aliases: tuple[str, ...] = ()) -> Any:
    """Return a text option that lists names with commas between them. `split_listing` reads its value.

    Python and config files may give it a list instead, or with `pairs`, a dict for the items `key=value`.
    """
    metadata = {**option(default, help, aliases=aliases).metadata, "listing": "pairs" if pairs else "names"}
    return dataclasses.field(default_factory=lambda: default, metadata=metadata)


def split_listing(text: str | None) -> list[str]:
    """Return the items of a `listing_option`. One that holds a comma is quoted, as in CSV."""
    return [item.strip() for row in csv.reader((text or "").splitlines(), skipinitialspace=True) for item in row]


def _joined_listing(items: Iterable[Any]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(_convert(str, item) for item in items)
    return text.getvalue()


def flag_of(name: str) -> str:
    """Return an option's flag, such as "--max-update" for "max_update"."""
    return "--" + name.replace("_", "-")


@dataclasses.dataclass(frozen=True)
class Option:
    """One field of a config dataclass, with its resolved type."""

    name: str
    type: Any  # without `| None`
    nullable: bool
    default: Any  # dataclasses.MISSING if it is required
    metadata: Mapping[str, Any]
    is_from_plugin: bool = False
    hides_built_in: bool = False  # it is a plugin's, and its built-in base class has a newer field of the same name

    @property
    def names(self) -> tuple[str, ...]:
        """The option's name, followed by its aliases."""
        return (self.name, *self.metadata.get("aliases", ()))

    @property
    def opposite(self) -> str:
        """The name of the flag that turns this switch off: "no_x" for "x", and "x" for "no_x"."""
        return self.name.removeprefix("no_") if self.name.startswith("no_") else f"no_{self.name}"

    @property
    def takes_mapping(self) -> bool:
        """Whether a dict can be its value. That includes a text of JSON, as fairseq's `--eval-bleu-args` is."""
        if self.metadata.get("listing") == "pairs":
            return True
        return (typing.get_origin(self.type) or self.type) is dict or (self.type is str and self.default == "{}")

    def convert(self, value: Any) -> Any:
        """Return the value as this option's type, or raise a `ValueError` whose message says what was expected."""
        value = as_python(value)
        if value is None or (self.nullable and self.type is not str and value in ("None", "null")):
            if not self.nullable:
                raise ValueError("a value")
            return None
        if value is True and self.metadata.get("const") is not None:  # the keyword for a flag that stands alone
            return self.metadata["const"]
        if self.metadata.get("listing") == "pairs" and isinstance(value, Mapping):
            value = [f"{key}={_convert(str, item)}" for key, item in value.items()]
        if "listing" in self.metadata and isinstance(value, list | tuple):
            return _joined_listing(value)
        if self.type is str and self.takes_mapping and isinstance(value, Mapping):
            return json.dumps(plain(_convert_mapping(value)))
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
    """Return the options of a config dataclass, by name."""
    try:
        hints = typing.get_type_hints(config)
    except NameError as error:
        raise UserError(f"The config {config.__qualname__} has a type that is unknown: {error}.") from None
    options, redefined = {}, separate_redefined_fields(config)
    for field in dataclasses.fields(config):
        if not field.init:
            continue
        hint, nullable = hints[field.name], False
        if typing.get_origin(hint) in (typing.Union, types.UnionType):
            kinds = [kind for kind in typing.get_args(hint) if kind is not type(None)]
            nullable = len(kinds) < len(typing.get_args(hint))
            hint = kinds[0] if len(kinds) == 1 else Any
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        options[field.name] = Option(
            field.name,
            hint,
            nullable or default is None,
            default,
            field.metadata,
            is_from_plugin=is_plugin_field(config, field.name),
            hides_built_in=field.name in redefined,
        )
    return options


def as_python(value: Any) -> Any:
    """Return a NumPy or torch value as Python numbers and lists, and a range as a list. Other values are unchanged."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    if type(value) in (list, tuple):
        return type(value)(as_python(item) for item in value)
    return list(value) if isinstance(value, range) else value


def plain(value: Any) -> Any:
    """Return a config, or one of its values, as the dicts, lists and scalars that JSON and checkpoints can hold."""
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
    """Return the values of a `Literal` or an enum type by the names that users write, or {} for any other type."""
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
        return _convert_choice(choices, value)
    if isinstance(value, enum.Enum):
        value = value.name if hint is str and not isinstance(value.value, str) else value.value
    if hint is bool:
        if str(value).strip().lower() not in _TRUTH:
            raise ValueError("true or false")
        return _TRUTH[str(value).strip().lower()]
    if hint in (int, float):
        return _convert_number(hint, value)
    return hint(value)


def _convert_choice(choices: Mapping[str, Any], value: Any) -> Any:
    """Return the choice that `value` names, ignoring case. An enum's member also goes by its value."""
    words = [value.name, str(value.value)] if isinstance(value, enum.Enum) else [str(value)]
    by_value = {str(choice.value): choice for choice in choices.values() if isinstance(choice, enum.Enum)}
    for word in words:
        for name, choice in [*choices.items(), *by_value.items()]:
            if name.lower() == word.strip().lower():
                return choice
    raise ValueError(f"one of {', '.join(choices)}.{suggestion(words[0], choices)}".removesuffix("."))


def _convert_number(kind: type, value: Any) -> int | float:
    try:
        number = float(value)
    except (ValueError, TypeError, OverflowError):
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
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = None
    if not isinstance(value, Mapping):
        raise ValueError("a Python dict, such as \"{'dropout': 0.0}\"")
    return {key: as_python(item) for key, item in value.items()}
