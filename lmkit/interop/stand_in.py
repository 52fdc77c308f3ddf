"""The inert objects through which lmkit reads other programs' pickles without running the code that they name."""

from typing import Any, ClassVar


class PickleStandIn:
    """An inert object that an unpickler builds in place of a class that the file names. It only stores data.

    Attributes:
        name: The name of the class that it replaces.
        arguments: The arguments that the pickle passes to that class.
        state: What the pickle passes to `__setstate__`, which is usually a dict of attributes.
    """

    name: ClassVar[str] = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    @classmethod
    def named(cls, name: str) -> type["PickleStandIn"]:
        """Return a new subclass to stand in for the class `name`, for use in `Unpickler.find_class`."""
        return type("PickleStandIn", (cls,), {"name": name})
