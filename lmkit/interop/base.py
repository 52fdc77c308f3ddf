"""The converter contract, and the tables that rename weights in either direction."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lmkit.checkpoint.format import Checkpoint
from lmkit.config.fields import flag_of, plain
from lmkit.data.dictionary import Dictionary
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.models.heads import HEAD_PREFIXES
from lmkit.training.loaded import LoadedModel

MODEL_FILE = "model.pt"  # what a format whose model is one file calls it in `Converter.write`


class Converter:
    """A model format. Implement `recognises` and `read`, or `write`, or all three."""

    @classmethod
    def recognises(cls, source: str) -> bool:
        return False

    @classmethod
    def read(cls, source: str, data: str | None) -> Checkpoint:
        raise NotImplementedError

    @classmethod
    def write(cls, loaded: LoadedModel, folder: Path) -> None:
        """Write into an empty folder. If `recognises` then knows the result, it is read back and compared."""
        raise UserError(f"{cls.__name__} can only read models.")


class Link(NamedTuple):
    """A module's name here and there. Several modules there are one here, stacked by rows."""

    ours: str
    theirs: str | Sequence[str]
    transposed: bool = False
    sizes: Sequence[int] | None = None  # of the stacked parts, if they are unequal

    def parts(self, leaf: str) -> list[str]:
        return [f"{name}.{leaf}" for name in ([self.theirs] if isinstance(self.theirs, str) else self.theirs)]


def block_links(layers: int, prefix: str, links: Iterable[Link]) -> list[Link]:
    """The links of one block, for each layer. `prefix` stands before a layer's number there."""
    links = list(links)
    return [
        link._replace(
            ours=f"stack.blocks.{layer}.{link.ours}",
            theirs=[f"{prefix}.{layer}.{name.removesuffix('.')}" for name in link.parts("")],
        )
        for layer in range(layers)
        for link in links
    ]


def import_weights(theirs: Mapping[str, Tensor], links: Iterable[Link]) -> tuple[dict[str, Tensor], list[str]]:
    """Our weights, and the names of those there that have no link."""
    ours, used = {}, set()
    for link in links:
        for leaf in ("weight", "bias"):
            if all(name in theirs for name in link.parts(leaf)):
                parts = [theirs[name].float() for name in link.parts(leaf)]
                joined = parts[0] if len(parts) == 1 else torch.cat(parts)
                ours[f"{link.ours}.{leaf}"] = joined.t().contiguous() if link.transposed else joined
                used.update(link.parts(leaf))
    return ours, [name for name in theirs if name not in used]


def export_weights(ours: Mapping[str, Tensor], links: Iterable[Link], target: str) -> dict[str, Tensor]:
    theirs: dict[str, Tensor] = {}
    used = set()
    for link in links:
        for leaf in ("weight", "bias"):
            if (name := f"{link.ours}.{leaf}") in ours:
                names, joined = link.parts(leaf), ours[name].t().contiguous() if link.transposed else ours[name]
                parts = joined.split(list(link.sizes)) if link.sizes else joined.chunk(len(names))
                theirs.update(zip(names, parts, strict=True))
                used.add(name)
    left = [name for name in ours if name not in used]
    if inner := [name for name in left if not name.startswith(HEAD_PREFIXES)]:
        raise UserError(f"{target} has no place for the weight {inner[0]}.")
    if left:
        notice(f"Left out, since {target} has no place for them: {', '.join(left)}.")
    return theirs


def require_options(cfg: Any, target: str, **required: Any) -> None:
    """For an export: refuse, by its flag, the first option that is not as `target` has it."""
    for name, value in required.items():
        if (own := plain(getattr(cfg, name))) != value:
            state = {True: "with", False: "without"}[own] if isinstance(own, bool) else "with"
            shown = "" if isinstance(own, bool) else f" {own}"
            raise UserError(f"{target} has no equivalent of a model {state} {flag_of(name)}{shown}.")


def unknown_symbols(size: int, masked: bool) -> Dictionary:
    """A stand-in for a dictionary that did not come with its model: each symbol is its own id."""
    dictionary = Dictionary()
    for index in range(len(dictionary), size - masked):
        dictionary.add_symbol(str(index))
    if masked:
        dictionary.add_special("mask", "<mask>")
    return dictionary
