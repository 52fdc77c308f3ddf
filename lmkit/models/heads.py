"""What a task wants a built-in model to predict."""

from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass
from typing import Any, Self

LABELS = "labels.json"  # the asset that names a classifier's classes
# Weights that a task or a format may leave out. A plugin's own heads go under `heads`.
HEAD_PREFIXES = ("head.", "heads.", "pooler.", "pair_classifier.", "classifier.", "token_classifier.")
_GLOBAL = ".global_qkv."


@dataclass(frozen=True)
class Heads:
    """The model's output is that of the first head here that it has."""

    classes: int = 0  # of the whole text; 1 is a regression
    token_classes: int = 0  # of each token; 2 serve as the start and the end of a span
    vocabulary: bool = True
    pair: bool = False  # BERT's second objective, on two segments
    pooler: bool = False  # keep BERT's pooler, although no classifier needs it
    global_projections: bool = False  # likewise Longformer's, although no token is global

    @classmethod
    def of(cls, weights: Mapping[str, Sized]) -> Self:
        """The heads that a state dict holds."""
        return cls(
            len(weights.get("classifier.weight", ())),
            len(weights.get("token_classifier.weight", ())),
            "head.weight" in weights,
            "pair_classifier.weight" in weights,
            "pooler.dense.weight" in weights,
            any(_GLOBAL in name for name in weights),
        )


def is_optional(name: str) -> bool:
    """Whether a task may have no use for this weight."""
    return name.startswith(HEAD_PREFIXES) or _GLOBAL in name


def copy_global_projections(weights: dict[str, Any], wanted: Iterable[str]) -> None:
    """A model that has never had global tokens starts their projections as copies of the others."""
    for name in (name for name in wanted if _GLOBAL in name and name not in weights):
        if (local := name.replace(_GLOBAL, ".qkv.")) in weights:
            weights[name] = weights[local].clone()
