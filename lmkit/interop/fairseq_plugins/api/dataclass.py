"""`fairseq.dataclass`: the base class of configs, and enums for options with fixed choices."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass
class FairseqDataclass:
    """fairseq's base class of configs."""

    _name: str | None = None


class _Choice(enum.StrEnum):
    """An enum whose members compare equal to their names."""


def ChoiceEnum(choices: Sequence[str]) -> Any:
    """Return an enum type with a member for each choice, to be used as the type of a config field."""
    return _Choice("Choices", {choice: choice for choice in choices})  # type: ignore[call-arg]
