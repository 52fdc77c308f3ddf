"""Converting DistilBERT to and from Hugging Face."""

from typing import Any, ClassVar

from torch import Tensor

from lmkit.interop.base import Link, block_links, require_options
from lmkit.interop.huggingface.encoders import SHARED_KEYS, EncoderFamily
from lmkit.models.encoder.config import EncoderConfig
from lmkit.registry import register_huggingface_family
from lmkit.training.loaded import LoadedModel


@register_huggingface_family("distilbert")
class DistilBert(EncoderFamily):
    """Converts DistilBERT, which has BERT's block under other names, and no segment embeddings."""

    arch, family, activation_key = "distilbert", "distilbert", "activation"
    keys: ClassVar = {
        "encoder_layers": "n_layers",
        "encoder_embed_dim": "dim",
        "encoder_ffn_embed_dim": "hidden_dim",
        "encoder_attention_heads": "n_heads",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "pooler_dropout": "seq_classif_dropout",
    }
    followed_keys = (
        *SHARED_KEYS,
        "n_layers",
        "dim",
        "hidden_dim",
        "n_heads",
        "activation",
        "dropout",
        "attention_dropout",
    )
    harmless_keys = (
        "sinusoidal_pos_embds",  # the weights include the table of positions, whether or not it is sinusoidal
        # --pooler-dropout follows the one of these that belongs to the model's head, and the other has no effect.
        *("seq_classif_dropout", "qa_dropout"),
    )

    def options(self, config: Any) -> EncoderConfig:
        options = super().options(config)
        options.norm_eps, options.pooler_activation_fn = 1e-12, "relu"
        if (config.architectures or [""])[0].endswith("QuestionAnswering"):
            options.pooler_dropout = config.qa_dropout
        return options

    def config(self, loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
        require_options(loaded.cfg.model, self.name, norm_eps=1e-12, num_segments=0)
        options = super().config(loaded, weights)
        if self.kind(loaded) == "QuestionAnswering":
            options["qa_dropout"] = options.pop("seq_classif_dropout")
        return options

    def links(self, options: EncoderConfig, kind: str) -> list[Link]:
        block = [
            Link("attention.qkv", [f"attention.{part}_lin" for part in "qkv"]),
            Link("attention.out", "attention.out_lin"),
            Link("attention_norm", "sa_layer_norm"),
            Link("up", "ffn.lin1"),
            Link("down", "ffn.lin2"),
            Link("ffn_norm", "output_layer_norm"),
        ]
        heads = [
            Link("head", "vocab_projector"),
            Link("head.dense", "vocab_transform"),
            Link("head.norm", "vocab_layer_norm"),
        ]
        if kind == "SequenceClassification":
            heads = [Link("pooler.dense", "pre_classifier"), Link("classifier", "classifier")]
        return [
            Link("stack.embeddings.tokens", "distilbert.embeddings.word_embeddings"),
            Link("stack.embeddings.positions", "distilbert.embeddings.position_embeddings"),
            Link("stack.embeddings.norm", "distilbert.embeddings.LayerNorm"),
            *block_links(options.encoder_layers, "distilbert.transformer.layer", block),
            *(self.token_links(kind) or heads),
        ]
