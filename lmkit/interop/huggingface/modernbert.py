"""Converting ModernBERT to and from Hugging Face."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from lmkit.errors import UserError
from lmkit.interop.base import Link, block_links, require_options
from lmkit.interop.huggingface.encoders import SHARED_KEYS, SIZE_KEYS, EncoderFamily
from lmkit.models.encoder.config import EncoderConfig
from lmkit.registry import register_huggingface_family
from lmkit.training.loaded import LoadedModel


@register_huggingface_family("modernbert")
class ModernBert(EncoderFamily):
    """Converts ModernBERT: pre-norm blocks with rotary positions, and windows in some of the layers."""

    arch, family, activation_key = "modernbert_base", "modernbert", "hidden_activation"
    keys: ClassVar = SIZE_KEYS | {
        "norm_eps": "norm_eps",
        "dropout": "embedding_dropout",
        "attention_dropout": "attention_dropout",
        "activation_dropout": "mlp_dropout",
        "pooler_dropout": "classifier_dropout",
        "attention_bias": "attention_bias",
    }
    followed_keys = (
        *keys.values(),
        *SHARED_KEYS,
        *("hidden_activation", "classifier_activation", "classifier_pooling", "layer_types", "local_attention"),
        *("rope_parameters", "norm_bias", "mlp_bias", "classifier_bias", "decoder_bias"),
    )
    harmless_keys = (
        *("cls_token_id", "sep_token_id"),  # only the tokenizer uses these ids
        *("initializer_cutoff_factor", "deterministic_flash_attn", "sparse_prediction", "sparse_pred_ignore_index"),
    )

    def options(self, config: Any) -> EncoderConfig:
        self.require(config, head_dim=config.hidden_size // config.num_attention_heads)
        self.require(config, norm_bias=False, mlp_bias=False, classifier_bias=False)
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
            if len(full) > 1:
                options.global_attention_every = full[1]
            elif full:  # only the first layer has full attention
                options.global_attention_every = options.encoder_layers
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
        """Return the config's `layer_types`, which says for each layer whether its attention has a window."""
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
        # Hugging Face's `head` is the dense layer and norm before the last projection, whichever that is.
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
