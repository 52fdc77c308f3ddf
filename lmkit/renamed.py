"""Keeps a renamed method or attribute of a public class working under its old name."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

_ABSENT = object()


class KeepsOldNames:
    """A base class whose `_renamed` maps old names to new ones. A plugin may call, override or set either name."""

    _renamed: ClassVar[Mapping[str, str]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for names in cls._renamed.items():
            # The nearest class that defines either name decides what both mean.
            nearest = next(vars(base)[name] for base in cls.__mro__ for name in names if name in vars(base))
            for name in names:
                if inspect.getattr_static(cls, name, _ABSENT) is not nearest:
                    setattr(cls, name, nearest)

    def __setattr__(self, name: str, value: Any) -> None:
        both_names = [names for names in self._renamed.items() if name in names]
        for each in both_names[0] if both_names else [name]:
            super().__setattr__(each, value)
