"""BERT, RoBERTa, DistilBERT and ModernBERT."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.errors import UserError
from lmkit.interop.base import Link, block_links, require_options
from lmkit.interop.huggingface.family import Family
from lmkit.models.encoder.config import EncoderConfig
from lmkit.models.encoder.model import Encoder
from lmkit.registry import register_huggingface_family
from lmkit.training.loaded import LoadedModel

_POSITIONS, _SEGMENTS = "stack.embeddings.positions.weight", "stack.embeddings.segments.weight"
_SIZES = {
    "encoder_layers": "num_hidden_layers",
    "encoder_embed_dim": "hidden_size",
    "encoder_ffn_embed_dim": "intermediate_size",
    "encoder_attention_heads": "num_attention_heads",
}
_SHARED_KEYS = ("max_position_embeddings", "tie_word_embeddings")


class _EncoderFamily(Family):
    family: ClassVar[Any]
    keys: ClassVar[dict[str, str]]  # their name for each of our options that they have as it is
    activation_key: ClassVar[str]
    is_long: ClassVar[bool] = False  # whether it has global tokens

    @classmethod
    def accepts(cls, loaded: LoadedModel) -> bool:
        cfg = loaded.cfg.model
        return type(loaded.model) is Encoder and cfg.family == cls.family and cfg.global_tokens == cls.is_long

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
            require_options(cfg, self.name, attention_windows=[], **({} if modern else {"attention_window": None}))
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
        return {
            "QuestionAnswering": [Link("token_classifier", "qa_outputs")],
            "TokenClassification": [Link("token_classifier", "classifier")],
        }.get(kind, [])


@register_huggingface_family("bert")
class BertFamily(_EncoderFamily):
    """Also the base of model types that have BERT's block."""

    arch, family, pretraining_kind, activation_key = "bert_base", "bert", "PreTraining", "hidden_act"
    body = "bert"  # what the names of its encoder's weights start with
    aliases: ClassVar = {"cls.predictions.bias": "cls.predictions.decoder.bias"}
    keys: ClassVar = _SIZES | {
        "num_segments": "type_vocab_size",
        "norm_eps": "layer_norm_eps",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
    }
    followed_keys: ClassVar[tuple[str, ...]] = (
        *keys.values(),
        *_SHARED_KEYS,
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
        pooler = Link("pooler.dense", f"{self.body}.pooler.dense")
        if kind == "SequenceClassification":
            return [pooler, Link("classifier", "classifier")]
        return [
            Link("head", "cls.predictions.decoder"),
            Link("head.dense", "cls.predictions.transform.dense"),
            Link("head.norm", "cls.predictions.transform.LayerNorm"),
            *([pooler, Link("pair_classifier", "cls.seq_relationship")] if kind == "PreTraining" else []),
        ]


@register_huggingface_family("roberta")
class Roberta(BertFamily):
    """Its positions start after the padding id, and its head always uses GELU."""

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
    followed_keys = Roberta.followed_keys

    @classmethod
    def accepts(cls, loaded: LoadedModel) -> bool:
        return False  # it goes out as the RoBERTa that it is


@register_huggingface_family("distilbert")
class DistilBert(_EncoderFamily):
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
        *_SHARED_KEYS,
        "n_layers",
        "dim",
        "hidden_dim",
        "n_heads",
        "activation",
        "dropout",
        "attention_dropout",
    )
    harmless_keys = (
        "sinusoidal_pos_embds",  # the table of positions is among the weights either way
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


@register_huggingface_family("modernbert")
class ModernBert(_EncoderFamily):
    arch, family, activation_key = "modernbert_base", "modernbert", "hidden_activation"
    keys: ClassVar = _SIZES | {
        "norm_eps": "norm_eps",
        "dropout": "embedding_dropout",
        "attention_dropout": "attention_dropout",
        "activation_dropout": "mlp_dropout",
        "pooler_dropout": "classifier_dropout",
    }
    followed_keys = (
        *keys.values(),
        *_SHARED_KEYS,
        *("hidden_activation", "classifier_activation", "classifier_pooling", "layer_types", "local_attention"),
        *("rope_parameters", "norm_bias", "attention_bias", "mlp_bias", "classifier_bias", "decoder_bias"),
    )
    harmless_keys = (
        *("cls_token_id", "sep_token_id"),  # only the tokenizer adds them
        *("initializer_cutoff_factor", "deterministic_flash_attn", "sparse_prediction", "sparse_pred_ignore_index"),
    )

    def options(self, config: Any) -> EncoderConfig:
        self.require(config, head_dim=config.hidden_size // config.num_attention_heads)
        self.require(config, norm_bias=False, attention_bias=False, mlp_bias=False, classifier_bias=False)
        options, rope = super().options(config), config.rope_parameters
        if any(rope[kind]["rope_type"] != "default" for kind in set(config.layer_types)):
            raise UserError(
                f"{self.name} has rope_parameters, or rope_scaling, of {rope} in its config. "
                "For this model type, lmkit follows only the type default."
            )
        options.encoder_normalize_before, options.rotary_theta = True, rope["full_attention"]["rope_theta"]
        options.head_activation_fn = self.our_activation(config, "classifier_activation")
        options.embedding_dropout, options.dropout = config.embedding_dropout or None, 0.0
        options.pooling = "mean" if config.classifier_pooling == "mean" else "first"
        if "sliding_attention" in config.layer_types:
            full = [layer for layer, kind in enumerate(config.layer_types) if kind == "full_attention"]
            options.global_attention_every = [*full, options.encoder_layers][1] if full else 0
            options.attention_window = config.local_attention // 2
            options.local_rotary_theta = rope["sliding_attention"]["rope_theta"]
        self.require(config, layer_types=self._layer_types(options))
        return options

    def imported(self, weights: dict[str, Tensor], config: Any) -> None:
        if "head.weight" in weights:
            weights.setdefault("head.bias", torch.zeros(config.vocab_size))

    def config(self, loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
        cfg, specials = loaded.cfg.model, loaded.task.dictionary.specials
        require_options(cfg, self.name, num_segments=0)
        return super().config(loaded, weights) | {
            "embedding_dropout": cfg.dropout if cfg.embedding_dropout is None else cfg.embedding_dropout,
            "layer_types": self._layer_types(cfg),
            "global_attn_every_n_layers": 1 if cfg.attention_window is None else cfg.global_attention_every or 1,
            "local_attention": 2 * (cfg.attention_window or 64),
            "global_rope_theta": cfg.rotary_theta,
            "local_rope_theta": cfg.local_rotary_theta or cfg.rotary_theta,
            "classifier_activation": self.their_activation(cfg.head_activation_fn or cfg.activation_fn),
            "classifier_pooling": "mean" if cfg.pooling == "mean" else "cls",
            "cls_token_id": specials.get("bos"),
            "sep_token_id": specials.get("eos"),
        }

    @staticmethod
    def _layer_types(cfg: EncoderConfig) -> list[str]:
        every = 1 if cfg.attention_window is None else cfg.global_attention_every
        return [
            "full_attention" if every and n % every == 0 else "sliding_attention" for n in range(cfg.encoder_layers)
        ]

    def links(self, options: EncoderConfig, kind: str) -> list[Link]:
        block = [
            Link("attention_norm", "attn_norm"),
            Link("attention.qkv", "attn.Wqkv"),
            Link("attention.out", "attn.Wo"),
            Link("ffn_norm", "mlp_norm"),
            Link("up", "mlp.Wi"),
            Link("down", "mlp.Wo"),
        ]
        transform = "head" if kind == "MaskedLM" else "pooler"
        last = {"MaskedLM": ("head", "decoder"), "SequenceClassification": ("classifier", "classifier")}
        return [
            Link("stack.embeddings.tokens", "model.embeddings.tok_embeddings"),
            Link("stack.embeddings.norm", "model.embeddings.norm"),
            *block_links(options.encoder_layers, "model.layers", block),
            Link("stack.norm", "model.final_norm"),
            Link(f"{transform}.dense", "head.dense"),
            Link(f"{transform}.norm", "head.norm"),
            Link(*last.get(kind, ("token_classifier", "classifier"))),
        ]
