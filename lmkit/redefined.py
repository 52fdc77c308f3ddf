"""Keeps a plugin's config field apart from a field of the same name that its built-in base class has gained later.

The plugin was written when the name was free, so its value may have another type and another meaning. One config object
serves the plugin's code and lmkit's. Each therefore reads its own value: the plugin the one that the user has set, and
lmkit the default of the built-in field.
"""

import dataclasses
import functools
import sys
from typing import Any

from lmkit import released


@functools.cache
def separate_redefined_fields(config: type) -> frozenset[str]:
    """Keep apart a plugin's options and built-in options of the same name that lmkit added later. Return those names.

    On the dataclass `config`, the plugin then sees its own value, and lmkit sees the built-in default. A field that
    lmkit's first release had is an ordinary override. So is every field of a config that extends a class which the
    first release lacked, because its author has seen that class.
    """
    own_classes = [base for base in config.__mro__ if not released.is_lmkit_class(base)]
    parents = [base for own in own_classes for base in own.__bases__ if released.is_lmkit_class(base)]
    parents = [parent for parent in parents if dataclasses.is_dataclass(parent)]
    if any(parent.__name__ not in released.OPTIONS for parent in parents):
        return frozenset()
    fields = {field.name: field for field in dataclasses.fields(config)}
    redefined = set()
    for parent in parents:
        for built_in in dataclasses.fields(parent):
            name = built_in.name
            if is_plugin_field(config, name) and not released.had_option(config, name):
                setattr(config, name, _SeparatedField(fields[name], built_in))
                redefined.add(name)
    return frozenset(redefined)


def is_plugin_field(config: type, name: str) -> bool:
    """Return whether a plugin's class declares this field of the config, as opposed to a built-in base class."""
    field = config.__dataclass_fields__[name]  # type: ignore[attr-defined]
    built_in_classes = filter(released.is_lmkit_class, config.__mro__)
    return not any(getattr(base, "__dataclass_fields__", {}).get(name) is field for base in built_in_classes)


class _SeparatedField:
    """A config field whose name both a plugin and lmkit declare, for unrelated options.

    This descriptor holds one value for lmkit's modules and another for all other code.
    """

    def __init__(self, own: dataclasses.Field[Any], built_in: dataclasses.Field[Any]) -> None:
        self._own, self._built_in = own, built_in
        self._built_in_key = f"_lmkit_{own.name}"

    def __get__(self, config: Any, owner: type | None = None) -> Any:
        values = {} if config is None else vars(config)
        if config is not None and _is_accessed_by_lmkit():
            if self._built_in_key not in values:
                field = self._built_in
                factory = field.default_factory
                values[self._built_in_key] = field.default if factory is dataclasses.MISSING else factory()
            return values[self._built_in_key]
        value = values.get(self._own.name, self._own.default)
        if value is dataclasses.MISSING:
            raise AttributeError(self._own.name)
        return value

    def __set__(self, config: Any, value: Any) -> None:
        vars(config)[self._built_in_key if _is_accessed_by_lmkit() else self._own.name] = value


def _is_accessed_by_lmkit() -> bool:
    """Return whether the code that is reading or setting a config field is lmkit's own, and not a plugin's.

    `lmkit.config` does not count as lmkit's, because it must save the values that the user gave to the plugin.
    """
    module = sys._getframe(2).f_globals.get("__name__", "")  # frame 1 is the descriptor's method
    return bool(module.startswith("lmkit.") and not module.startswith("lmkit.config."))
