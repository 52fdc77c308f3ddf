"""Converting BERT, RoBERTa and XLM-RoBERTa to and from Hugging Face."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.errors import UserError
from lmkit.interop.base import Link, block_links, require_options
from lmkit.interop.huggingface.encoders import SHARED_KEYS, SIZE_KEYS, EncoderFamily
from lmkit.models.encoder.config import EncoderConfig
from lmkit.registry import register_huggingface_family
from lmkit.training.loaded import LoadedModel

_POSITIONS, _SEGMENTS = "stack.embeddings.positions.weight", "stack.embeddings.segments.weight"


@register_huggingface_family("bert")
class BertFamily(EncoderFamily):
    """Converts Hugging Face's BERT. Subclass it for another model type with BERT's block, such as ELECTRA.

    A subclass usually sets `body`, and overrides `head_links` for its own head. `lmkit.Family` has the other
    attributes and methods.

    Args:
        name: What messages call the Hugging Face model.

    Attributes:
        body: The prefix of the encoder's weights in Hugging Face's model, such as "bert".
        keys: Maps each lmkit option that has a direct equivalent to its key in the transformers config.
    """

    arch, family, pretraining_kind, activation_key = "bert_base", "bert", "PreTraining", "hidden_act"
    body = "bert"
    aliases: ClassVar = {"cls.predictions.bias": "cls.predictions.decoder.bias"}
    keys: ClassVar = SIZE_KEYS | {
        "num_segments": "type_vocab_size",
        "norm_eps": "layer_norm_eps",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
    }
    followed_keys: ClassVar[tuple[str, ...]] = (
        *keys.values(),
        *SHARED_KEYS,
        *("hidden_act", "classifier_dropout", "position_embedding_type", "is_decoder", "add_cross_attention"),
    )

    def options(self, config: Any) -> EncoderConfig:
        self.require(config, position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
        options = super().options(config)
        dropout = getattr(config, "classifier_dropout", None)
        options.pooler_dropout = options.dropout if dropout is None else dropout
        return options

    def config(self, loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
        cfg = loaded.cfg.model
        weights.setdefault(_SEGMENTS, torch.zeros(1, cfg.encoder_embed_dim))
        own = {"type_vocab_size": len(weights[_SEGMENTS]), "classifier_dropout": cfg.pooler_dropout}
        return super().config(loaded, weights) | own

    def links(self, options: EncoderConfig, kind: str) -> list[Link]:
        body = self.body
        block = [
            Link("attention.qkv", [f"attention.self.{part}" for part in ("query", "key", "value")]),
            Link("attention.out", "attention.output.dense"),
            Link("attention_norm", "attention.output.LayerNorm"),
            Link("up", "intermediate.dense"),
            Link("down", "output.dense"),
            Link("ffn_norm", "output.LayerNorm"),
        ]
        return [
            Link("stack.embeddings.tokens", f"{body}.embeddings.word_embeddings"),
            Link("stack.embeddings.positions", f"{body}.embeddings.position_embeddings"),
            Link("stack.embeddings.segments", f"{body}.embeddings.token_type_embeddings"),
            Link("stack.embeddings.norm", f"{body}.embeddings.LayerNorm"),
            *block_links(options.encoder_layers, f"{body}.encoder.layer", block),
            *(self.token_links(kind) or self.head_links(kind)),
        ]

    def head_links(self, kind: str) -> list[Link]:
        """Return the `Link`s that map lmkit's names to Hugging Face's, for the pretraining head or the text classifier.

        Args:
            kind: What follows `AutoModelFor` in the name of the transformers class, such as "MaskedLM".
        """
        pooler = Link("pooler.dense", f"{self.body}.pooler.dense")
        if kind == "SequenceClassification":
            return [pooler, Link("classifier", "classifier")]
        links = [
            Link("head", "cls.predictions.decoder"),
            Link("head.dense", "cls.predictions.transform.dense"),
            Link("head.norm", "cls.predictions.transform.LayerNorm"),
        ]
        if kind == "PreTraining":
            links += [pooler, Link("pair_classifier", "cls.seq_relationship")]
        return links


@register_huggingface_family("roberta")
class Roberta(BertFamily):
    """Converts RoBERTa. It differs from BERT in that positions start after the padding id, and the head uses GELU."""

    arch, family, body, pretraining_kind = "roberta", "roberta", "roberta", "MaskedLM"
    aliases: ClassVar = {"lm_head.bias": "lm_head.decoder.bias"}
    followed_keys = BertFamily.followed_keys

    def options(self, config: Any) -> EncoderConfig:
        options = super().options(config)
        if config.pad_token_id is None:
            raise UserError(f"{self.name} has no pad_token_id in its config, and its positions start after that id.")
        options.max_positions = config.max_position_embeddings - config.pad_token_id - 1
        options.head_activation_fn = None if options.activation_fn == "gelu" else "gelu"
        return options

    def imported(self, weights: dict[str, Tensor], config: Any) -> None:
        """Shift the table of positions so that it starts at row 2, as in lmkit, whatever the padding id is."""
        weights[_POSITIONS] = F.pad(weights[_POSITIONS], (0, 0, 1 - config.pad_token_id, 0))

    def config(self, loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
        cfg, pad = loaded.cfg.model, loaded.task.dictionary.specials.get("pad")
        if "head.weight" in weights and (cfg.head_activation_fn or cfg.activation_fn) != "gelu":
            require_options(cfg, self.name, activation_fn="gelu", head_activation_fn=None)
        if pad is None:
            raise UserError(f"{self.name} needs a padding token, and this --tokenizer has none.")
        weights[_POSITIONS] = F.pad(weights[_POSITIONS], (0, 0, pad - 1, 0))
        return super().config(loaded, weights) | {"max_position_embeddings": len(weights[_POSITIONS])}

    def head_links(self, kind: str) -> list[Link]:
        if kind == "SequenceClassification":
            return [Link("pooler.dense", "classifier.dense"), Link("classifier", "classifier.out_proj")]
        return [
            Link("head", "lm_head.decoder"),
            Link("head.dense", "lm_head.dense"),
            Link("head.norm", "lm_head.layer_norm"),
        ]


@register_huggingface_family("xlm-roberta")
class XlmRoberta(Roberta):
    """Imports XLM-RoBERTa, which has RoBERTa's architecture."""

    followed_keys = Roberta.followed_keys

    @classmethod
    def accepts(cls, loaded: LoadedModel) -> bool:
        return False  # such a model is exported as RoBERTa
