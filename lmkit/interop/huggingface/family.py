"""The base class that maps one Hugging Face `model_type` to an lmkit model, for import and for export."""

from typing import Any, ClassVar

from torch import Tensor

from lmkit.errors import UserError
from lmkit.interop.base import Link
from lmkit.models.heads import LABELS
from lmkit.registry import TASKS
from lmkit.training.loaded import LoadedModel

# Maps Hugging Face's name of an activation to lmkit's. An export takes the first entry that fits.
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
    """Maps the config and the weight names of one Hugging Face model type to an lmkit model, in both directions.

    Register a subclass with `@lmkit.register_huggingface_family(MODEL_TYPE)`. An import calls `options`, `links`
    and `imported`. An export calls `accepts`, `config`, `kind` and `links`. A "kind" is what follows `AutoModelFor`
    in the name of a transformers class, such as "MaskedLM".

    Args:
        name: What messages call the Hugging Face model.

    Attributes:
        arch: The `--arch` of an imported model.
        task: The `--task` of an imported model that has its pretraining head. It may be a plugin's task.
        pretraining_kind: The kind of the class that has the pretraining head.
        kinds: The kinds of the classes whose fine-tuning heads can be converted.
        aliases: Maps a second name that Hugging Face has for a weight to the name that `links` gives.
        followed_keys: The config keys that `options` converts or refuses. If a class lists them itself, an import
            refuses any other key of the config class that is not harmless and not at its default.
        harmless_keys: The config keys that change no output. An export writes them again.
        output_head: The name of the module in `model.heads` that is the pretraining head in Hugging Face's model.
            The export is checked by calling it on the hidden states, [tokens, width].
        training_only: The modules that an export leaves out, with a notice, as in `("heads.generator",)`.
    """

    arch: ClassVar[str]
    task: ClassVar[str] = "masked_lm"
    pretraining_kind: ClassVar[str] = "MaskedLM"
    kinds: ClassVar[tuple[str, ...]] = ("SequenceClassification", "QuestionAnswering", "TokenClassification")
    aliases: ClassVar[dict[str, str]] = {}
    followed_keys: ClassVar[tuple[str, ...]] = ()
    harmless_keys: ClassVar[tuple[str, ...]] = ()
    output_head: ClassVar[str | None] = None
    training_only: ClassVar[tuple[str, ...]] = ()

    def __init__(self, name: str) -> None:
        self.name = name

    def options(self, config: Any) -> Any:
        """For an import: return the lmkit model's config dataclass for `config`, which is a transformers config."""
        raise NotImplementedError

    def links(self, options: Any, kind: str) -> list[Link]:
        """Return a `Link` for each module, which pairs its name in lmkit with its name in Hugging Face's model.

        Args:
            options: The lmkit model's config dataclass.
            kind: What follows `AutoModelFor` in the name of the transformers class, such as "MaskedLM".
        """
        raise NotImplementedError

    def imported(self, weights: dict[str, Tensor], config: Any) -> None:
        """For an import: edit, in place, the weights that need more than a new name.

        Args:
            weights: The state dict, which already has lmkit's names.
            config: The transformers config.
        """

    @classmethod
    def accepts(cls, loaded: LoadedModel) -> bool:
        """Return whether the model should be exported as this Hugging Face model type.

        By default, a family whose `task` is a plugin's takes the models of that task, and any other takes none.
        If a plugin's family and a built-in one both accept a model, the plugin's is used. A model with a plugin's
        own attention or feed-forward layer is exported only by a family that overrides this method to accept it.
        """
        return has_plugin_task(cls) and loaded.cfg.names["task"] == cls.task

    def config(self, loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
        """For an export: return the keyword arguments of the transformers config.

        Args:
            loaded: The model to export, with its task and config.
            weights: Its state dict, still with lmkit's names. The method may add, replace or remove entries.
        """
        raise NotImplementedError

    def kind(self, loaded: LoadedModel) -> str:
        """For an export: return what follows `AutoModelFor` in the class that has the model's head.

        Return "" to export the model without a head.
        """
        heads = loaded.task.heads
        if self.output_head in heads.named:
            return self.pretraining_kind
        if heads.classes:
            wanted = "SequenceClassification"
        elif heads.span or (heads.predicts_spans and LABELS not in loaded.task.assets):
            wanted = "QuestionAnswering"
        elif heads.token_classes:
            wanted = "TokenClassification"
        elif not heads.vocabulary:
            return ""
        elif self.pretraining_kind == "PreTraining" and not heads.pair:
            return "MaskedLM"
        else:
            return self.pretraining_kind
        return wanted if wanted in self.kinds else ""

    def require(self, config: Any, **required: Any) -> None:
        """For an import: raise a `UserError` that names the first config key with a value that lmkit cannot follow.

        Args:
            config: The transformers config.
            **required: The value that each key must have. A key may also be absent or None.
        """
        for name, value in required.items():
            if (found := getattr(config, name, None)) not in (None, value):
                raise UserError(f"{self.name} has {name} = {found!r} in its config, which lmkit has no equivalent of.")

    def our_activation(self, config: Any, key: str) -> Any:
        """Return lmkit's name for the activation under `key` in a transformers config, or raise a `UserError`."""
        if getattr(config, key) not in _ACTIVATIONS:
            self.require(config, **{key: "gelu"})
        return _ACTIVATIONS[getattr(config, key)]

    @staticmethod
    def their_activation(name: str) -> str:
        """Return Hugging Face's name for the activation that lmkit's `--activation-fn` calls `name`."""
        return next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == name)


def has_plugin_task(family: type[Family]) -> bool:
    """Return whether the `--task` that this converter gives to imported models is defined by a plugin."""
    return not TASKS[family.task].target.__module__.startswith("lmkit.")


def is_causal(family: Family) -> bool:
    """Return whether the family's models are causal, which means that a token sees only those before it."""
    return family.pretraining_kind == "CausalLM" or TASKS[family.task].target.objective == "causal"
