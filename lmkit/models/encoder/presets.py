"""The `--arch` presets of the bidirectional model: lmkit's own, ModernBERT, fairseq's RoBERTa, BERT and Longformer."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from lmkit.config.presets import RECIPE
from lmkit.models.encoder.config import EncoderConfig
from lmkit.models.recipes import masked_recipe
from lmkit.models.sizes import gated_ffn_for, heads_for, rate_for
from lmkit.registry import Preset, register_model_architecture

Options = Mapping[str, Any]


def _modernbert(layers: int, width: int, length: int, initialization: str = "normal") -> Preset:
    def preset(given: Options) -> Options:
        depth, dim = given.get("encoder_layers", layers), given.get("encoder_embed_dim", width)
        return {
            "family": "modernbert",
            "initialization": initialization,
            "encoder_layers": depth,
            "encoder_embed_dim": dim,
            "encoder_ffn_embed_dim": gated_ffn_for(dim),
            "encoder_attention_heads": heads_for(dim, 32 if dim <= 256 else 64),
            "encoder_normalize_before": True,
            "dropout": 0.0,
            "attention_dropout": 0.0,
            "task.tokens_per_sample": given.get("max_positions") or length,
            "optimization.lr": rate_for(dim, depth, pre_norm=True),
        }

    return preset


def _masked(layers: int, width: int, length: int) -> Preset:
    """Return the function that gives a `masked_*` architecture its defaults: a ModernBERT with a tuned recipe."""
    modernbert = _modernbert(layers, width, length)

    def preset(given: Options) -> Options:
        plain = modernbert(given)
        dim, is_modernbert = plain["encoder_embed_dim"], given.get("family", "modernbert") == "modernbert"
        return {
            **plain,
            "initialization": "scaled" if is_modernbert else "auto",  # the other families have no rotary positions
            "attention_bias": is_modernbert,
            "encoder_ffn_embed_dim": math.ceil(1.5 * dim / 32) * 32,  # as in ModernBERT-base
            RECIPE: masked_recipe(dim),
        }

    return preset


def _roberta(layers: int, width: int, heads: int, pre_norm: bool = False) -> Preset:
    def preset(given: Options) -> Options:
        depth, dim = given.get("encoder_layers", layers), given.get("encoder_embed_dim", width)
        return {
            "encoder_layers": depth,
            "encoder_embed_dim": dim,
            # As in fairseq, a user's width changes neither of these two, unless the heads do not divide it.
            "encoder_ffn_embed_dim": 4 * width,
            "encoder_attention_heads": heads_for(dim, 64) if dim % heads else heads,
            "encoder_normalize_before": pre_norm,
            "layernorm_embedding": not pre_norm,
            "task.tokens_per_sample": given.get("max_positions") or 1024,
            "optimization.lr": rate_for(dim, depth, given.get("encoder_normalize_before", pre_norm)),
        }

    return preset


def bert_preset(layers: int, width: int, family: str = "bert") -> Preset:
    """Return a BERT architecture of the given size, to register with `register_model_architecture`.

    The number of heads, the feed-forward size and the learning rate follow from the sizes, even the user's own.

    Args:
        layers: The number of transformer layers.
        width: The hidden size.
        family: "bert", or "distilbert" for the variant without segment embeddings.
    """

    def preset(given: Options) -> Options:
        depth, dim = given.get("encoder_layers", layers), given.get("encoder_embed_dim", width)
        return {
            "family": family,
            "encoder_layers": depth,
            "encoder_embed_dim": dim,
            "encoder_ffn_embed_dim": 4 * dim,
            "encoder_attention_heads": heads_for(dim, 64),
            "num_segments": 2 if family == "bert" else 0,
            "norm_eps": 1e-12,
            "pooler_activation_fn": "tanh" if family == "bert" else "relu",
            "pooler_dropout": 0.1,
            "task.tokens_per_sample": given.get("max_positions") or 512,
            "optimization.lr": rate_for(dim, depth, pre_norm=False),
        }

    return preset


def _overlap_bert(given: Options) -> Options:
    """Return the defaults of a small BERT that learns next-sentence prediction from scratch in a minute on a CPU."""
    small = bert_preset(layers=2, width=128)(given)
    return {**small, "initialization": "overlap", "dropout": 0.0, "attention_dropout": 0.0}


def _longformer(layers: int, width: int, window: int, length: int) -> Preset:
    bert = bert_preset(layers, width)

    def preset(given: Options) -> Options:
        return {
            **bert(given),
            "family": "roberta",
            "num_segments": 1,
            "norm_eps": 1e-5,
            "attention_window": window,
            "global_tokens": True,
            "task.tokens_per_sample": given.get("max_positions") or length,
        }

    return preset


def _small_longformer(given: Options) -> Options:
    """Return the defaults of a Longformer that is small enough to train from scratch on a CPU."""
    large = _longformer(layers=2, width=128, window=32, length=4096)(given)
    depth, dim = large["encoder_layers"], large["encoder_embed_dim"]
    return {
        **large,
        "encoder_ffn_embed_dim": 2 * dim,
        "encoder_attention_heads": heads_for(dim, 32),
        "initialization": "local",
        **dict.fromkeys(("dropout", "attention_dropout", "pooler_dropout"), 0.0),
        "optimization.lr": rate_for(dim, depth, pre_norm=True) * 2 / 3,
    }


_register = functools.partial(register_model_architecture, "encoder", dataclass=EncoderConfig)
_register("masked_small")(_masked(layers=2, width=128, length=128))
_register("masked_medium")(_masked(layers=6, width=384, length=256))
_register("masked_base")(_masked(layers=12, width=768, length=512))
_register("masked_large")(_masked(layers=24, width=1024, length=512))
_register("modernbert_small")(_modernbert(layers=2, width=128, length=128, initialization="auto"))
_register("modernbert_medium")(_modernbert(layers=6, width=384, length=256))
_register("modernbert_base")(_modernbert(layers=12, width=768, length=512))
_register("modernbert_large")(_modernbert(layers=24, width=1024, length=512))
_register("roberta")(_roberta(layers=12, width=768, heads=12))
_register("roberta_base")(_roberta(layers=12, width=768, heads=12))
_register("roberta_large")(_roberta(layers=24, width=1024, heads=16))
_register("roberta_prenorm")(_roberta(layers=12, width=768, heads=12, pre_norm=True))
_register("xlm")(_roberta(layers=16, width=1280, heads=16))
_register("bert_overlap")(_overlap_bert)
_register("bert_small")(bert_preset(layers=2, width=128))
_register("bert_base")(bert_preset(layers=12, width=768))
_register("bert_large")(bert_preset(layers=24, width=1024))
_register("distilbert")(bert_preset(layers=6, width=768, family="distilbert"))
_register("longformer")(_longformer(layers=12, width=768, window=256, length=4096))
_register("longformer_small")(_small_longformer)
_register("longformer_base")(_longformer(layers=12, width=768, window=256, length=4096))
_register("longformer_large")(_longformer(layers=24, width=1024, window=256, length=4096))
