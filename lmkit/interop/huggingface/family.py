"""What lmkit must know of one Hugging Face `model_type`."""

from typing import Any, ClassVar

from torch import Tensor

from lmkit.errors import UserError
from lmkit.interop.base import Link
from lmkit.models.heads import LABELS
from lmkit.training.loaded import LoadedModel

# Ours for each of theirs. On the way out, the first that fits is taken.
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_accurate",
    "gelu_pytorch_tanh": "gelu_accurate",
    "gelu_fast": "gelu_fast",
    "gelu_python": "gelu",
    "relu": "relu",
    "relu2": "relu_squared",
    "silu": "silu",
    "swish": "swish",
    "tanh": "tanh",
    "linear": "linear",
}


class Family:
    """The config and the names of the weights of one Hugging Face model type."""

    arch: ClassVar[str]  # an architecture of the lmkit model
    task: ClassVar[str] = "masked_lm"
    pretraining_kind: ClassVar[str] = "MaskedLM"  # what follows `AutoModelFor` in its pretraining class
    kinds: ClassVar[tuple[str, ...]] = ("SequenceClassification", "QuestionAnswering", "TokenClassification")
    aliases: ClassVar[dict[str, str]] = {}  # second names of weights there, with the names that have links
    # If a class lists these itself, an import refuses any other key of its config class that is not at its default.
    followed_keys: ClassVar[tuple[str, ...]] = ()  # the keys that `options` follows or refuses
    harmless_keys: ClassVar[tuple[str, ...]] = ()  # those that change no output; an export writes them again

    def __init__(self, name: str) -> None:
        self.name = name  # of the Hugging Face side, for messages

    def options(self, config: Any) -> Any:
        """The lmkit model's config dataclass for a transformers config."""
        raise NotImplementedError

    def links(self, options: Any, kind: str) -> list[Link]:
        """The names of the weights, in the class `AutoModelFor{kind}`."""
        raise NotImplementedError

    def imported(self, weights: dict[str, Tensor], config: Any) -> None:
        """Change, in place, the weights that need more than a new name."""

    @classmethod
    def accepts(cls, loaded: LoadedModel) -> bool:
        """Whether an export of this model is of this type."""
        return False

    def config(self, loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
        """The arguments of the transformers config. It may change `weights`, which are about to be renamed."""
        raise NotImplementedError

    def kind(self, loaded: LoadedModel) -> str:
        """What follows `AutoModelFor` in the class for the model's heads, or nothing for a bare model."""
        heads = loaded.task.heads
        if heads.classes or heads.token_classes:
            for_tokens = "TokenClassification" if LABELS in loaded.task.assets else "QuestionAnswering"
            wanted = "SequenceClassification" if heads.classes else for_tokens
            return wanted if wanted in self.kinds else ""
        if heads.vocabulary:
            return "MaskedLM" if self.pretraining_kind == "PreTraining" and not heads.pair else self.pretraining_kind
        return ""

    def require(self, config: Any, **required: Any) -> None:
        """For an import: refuse, by its key, the first option that lmkit's model cannot follow."""
        for name, value in required.items():
            if (found := getattr(config, name, None)) not in (None, value):
                raise UserError(f"{self.name} has {name} = {found!r} in its config, which lmkit has no equivalent of.")

    def our_activation(self, config: Any, key: str) -> Any:
        if getattr(config, key) not in _ACTIVATIONS:
            self.require(config, **{key: "gelu"})
        return _ACTIVATIONS[getattr(config, key)]

    @staticmethod
    def their_activation(name: str) -> str:
        return next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == name)
