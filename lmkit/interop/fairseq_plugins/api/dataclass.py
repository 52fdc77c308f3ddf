"""`fairseq.dataclass`"""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass
class FairseqDataclass:
    _name: str | None = None


class _Choice(enum.StrEnum):
    """A member equals its name."""


def ChoiceEnum(choices: Sequence[str]) -> Any:
    return _Choice("Choices", {choice: choice for choice in choices})  # type: ignore[call-arg]
