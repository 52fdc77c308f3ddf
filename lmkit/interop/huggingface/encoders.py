"""What the Hugging Face families of lmkit's `Encoder` have in common."""

from typing import Any, ClassVar

from torch import Tensor

from lmkit.interop.base import Link, require_options
from lmkit.interop.huggingface.family import Family, has_plugin_task
from lmkit.models.encoder.config import EncoderConfig
from lmkit.models.encoder.model import Encoder
from lmkit.training.loaded import LoadedModel

# Maps lmkit's size options to the config keys that most encoders have for them.
SIZE_KEYS = {
    "encoder_layers": "num_hidden_layers",
    "encoder_embed_dim": "hidden_size",
    "encoder_ffn_embed_dim": "intermediate_size",
    "encoder_attention_heads": "num_attention_heads",
}
SHARED_KEYS = ("max_position_embeddings", "tie_word_embeddings")


class EncoderFamily(Family):
    """The base of the Hugging Face model types that become lmkit's `Encoder`.

    Attributes:
        family: The `--family` of the encoder, which is the kind of its block.
        keys: Maps each lmkit option that has a direct equivalent to its key in the transformers config.
        activation_key: The config key that names the activation.
        is_long: Whether the model has Longformer's global tokens.
    """

    family: ClassVar[Any]
    keys: ClassVar[dict[str, str]]
    activation_key: ClassVar[str]
    is_long: ClassVar[bool] = False

    @classmethod
    def accepts(cls, loaded: LoadedModel) -> bool:
        """Return whether to export the model as this Hugging Face model type.

        It must be an `Encoder` whose `--family` is this class's `family`. If this class's `task` is a plugin's, only
        that task's models are accepted. They may be subclasses of `Encoder`.
        """
        if has_plugin_task(cls):
            fits = super().accepts(loaded) and isinstance(loaded.model, Encoder)
        else:
            fits = type(loaded.model) is Encoder
        if cls.output_head is not None and cls.output_head not in loaded.task.heads.named:
            return False
        return fits and loaded.cfg.model.family == cls.family and loaded.cfg.model.global_tokens == cls.is_long

    def options(self, config: Any) -> EncoderConfig:
        same: dict[str, Any] = {ours: getattr(config, theirs) for ours, theirs in self.keys.items()}
        return EncoderConfig(
            self.family,
            max_positions=config.max_position_embeddings,
            activation_fn=self.our_activation(config, self.activation_key),
            untie_weights_roberta=not config.tie_word_embeddings,
            **same,
        )

    def config(self, loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
        cfg, modern = loaded.cfg.model, self.family == "modernbert"
        require_options(cfg, self.name, encoder_normalize_before=modern, layernorm_embedding=True)
        if not self.is_long:
            require_options(cfg, self.name, attention_windows=[])
        if not self.is_long and not modern:
            require_options(cfg, self.name, attention_window=None)
        if not modern:
            require_options(cfg, self.name, pooling="first")
        if not modern and "classifier.weight" in weights:
            require_options(cfg, self.name, pooler_activation_fn="relu" if self.family == "distilbert" else "tanh")
        if self.family in ("bert", "distilbert") and cfg.head_activation_fn != cfg.activation_fn:
            require_options(cfg, self.name, head_activation_fn=None)
        return {theirs: getattr(cfg, ours) for ours, theirs in self.keys.items()} | {
            "max_position_embeddings": loaded.model.max_positions,
            self.activation_key: self.their_activation(cfg.activation_fn),
            "tie_word_embeddings": not cfg.untie_weights_roberta,
        }

    @staticmethod
    def token_links(kind: str) -> list[Link]:
        """Return a list with the `Link` that names the token classifier in `AutoModelFor{kind}`, or else []."""
        if kind == "QuestionAnswering":
            return [Link("token_classifier", "qa_outputs")]
        if kind == "TokenClassification":
            return [Link("token_classifier", "classifier")]
        return []
