"""The `--arch` presets of the causal model: lmkit's own, Llama, GPT-2, and fairseq's transformer_lm family."""

import functools
from collections.abc import Mapping
from typing import Any

from lmkit.config.presets import RECIPE
from lmkit.models.decoder.config import DecoderConfig
from lmkit.models.recipes import causal_recipe
from lmkit.models.sizes import gated_ffn_for, heads_for, rate_for
from lmkit.registry import Preset, register_model_architecture

Options = Mapping[str, Any]

_PRE_NORM = {"decoder_normalize_before": True}
_TIED = _PRE_NORM | {"share_decoder_input_output_embed": True}
_LLAMA = _TIED | {"family": "llama", "activation_fn": "silu", "no_scale_embedding": True, "dropout": 0.0}
_GPT2 = _TIED | {
    "family": "gpt2",
    "activation_fn": "gelu_accurate",
    "decoder_learned_pos": True,
    "no_scale_embedding": True,
    "attention_dropout": 0.1,
}
_FAIRSEQ_GPT = _PRE_NORM | {"activation_fn": "gelu", "attention_dropout": 0.1}
_FAIRSEQ_GPT3 = _TIED | {"activation_fn": "gelu", "decoder_learned_pos": True, "dropout": 0.0}


def _preset(block: Options, layers: int, width: int, heads: int, length: int = 1024, ffn: int | None = None) -> Preset:
    """Return the function that gives an `--arch` its defaults: these sizes, and samples of `length` tokens.

    `block` has the options of the model's design, such as Llama's or GPT-2's.
    """

    def preset(given: Options) -> Options:
        depth, dim = given.get("decoder_layers", layers), given.get("decoder_embed_dim", width)
        is_fairseqs = "family" not in block
        # In fairseq, changing the width changes neither the heads nor the feed-forward size, so its presets keep both.
        keeps_heads = dim == width or (is_fairseqs and dim % heads == 0)
        plain_ffn = (ffn or 4 * width) if is_fairseqs and block is not _FAIRSEQ_GPT3 else 4 * dim
        pre_norm = given.get("decoder_normalize_before", "decoder_normalize_before" in block)
        return {
            **block,
            "decoder_layers": depth,
            "decoder_embed_dim": dim,
            "decoder_attention_heads": heads if keeps_heads else heads_for(dim, 32 if dim <= 256 else 64),
            "decoder_ffn_embed_dim": gated_ffn_for(dim) if block is _LLAMA else plain_ffn,
            "task.tokens_per_sample": min(given.get("max_target_positions") or length, 2048),
            "optimization.lr": rate_for(dim, depth, pre_norm),
        }

    return preset


def _causal(layers: int, width: int, heads: int, length: int = 1024) -> Preset:
    """Return the function that gives a `causal_*` architecture its defaults: a Qwen3 with a tuned recipe."""
    llama = _preset(_LLAMA, layers, width, heads, length)

    def preset(given: Options) -> Options:
        plain = llama(given)
        return {
            **plain,
            "family": "qwen3",
            "decoder_initialization": "scaled",
            "share_decoder_input_output_embed": False,
            "no_scale_embedding": False,  # with the scale, the embeddings learn that much faster than the output layer
            RECIPE: causal_recipe(plain["decoder_embed_dim"]),
        }

    return preset


_register = functools.partial(register_model_architecture, "decoder", dataclass=DecoderConfig)
_register("causal_small")(_causal(2, 128, 4, length=128))
_register("causal_medium")(_causal(6, 384, 6, length=256))
_register("causal_base")(_causal(12, 768, 12))
_register("causal_large")(_causal(24, 1024, 16))
_register("llama_small")(_preset(_LLAMA, 2, 128, 4, length=128))
_register("llama_medium")(_preset(_LLAMA, 6, 384, 6, length=256))
_register("llama_base")(_preset(_LLAMA, 12, 768, 12))
_register("llama_large")(_preset(_LLAMA, 24, 1024, 16))
_register("gpt2")(_preset(_GPT2, 12, 768, 12))
_register("gpt2_medium")(_preset(_GPT2, 24, 1024, 16))
_register("gpt2_large")(_preset(_GPT2, 36, 1280, 20))
_register("gpt2_xl")(_preset(_GPT2, 48, 1600, 25))
_register("transformer_lm")(_preset({}, 6, 512, 8))
_register("transformer_lm_big")(_preset(_PRE_NORM, 12, 1024, 16))
_register("transformer_lm_gpt")(_preset(_FAIRSEQ_GPT, 12, 768, 12))
_register("transformer_lm_gpt2_tiny")(_preset(_FAIRSEQ_GPT, 2, 64, 1, ffn=64))
_register("transformer_lm_gpt2_small")(_preset(_FAIRSEQ_GPT, 24, 1024, 16))
_register("transformer_lm_gpt2_medium")(_preset(_FAIRSEQ_GPT, 36, 1280, 20))
_register("transformer_lm_gpt2_big")(_preset(_FAIRSEQ_GPT, 48, 1600, 25))
_register("transformer_lm_gpt2_big_wide")(_preset(_FAIRSEQ_GPT, 24, 2048, 32))
_register("transformer_lm_gpt2_bigger")(_preset(_FAIRSEQ_GPT, 48, 2048, 32))
_register("transformer_lm_gpt3_small")(_preset(_FAIRSEQ_GPT3, 12, 768, 12))
_register("transformer_lm_gpt3_medium")(_preset(_FAIRSEQ_GPT3, 24, 1024, 16))
_register("transformer_lm_gpt3_large")(_preset(_FAIRSEQ_GPT3, 24, 1536, 16))
_register("transformer_lm_gpt3_xl")(_preset(_FAIRSEQ_GPT3, 24, 2048, 32))
_register("transformer_lm_gpt3_2_7")(_preset(_FAIRSEQ_GPT3, 32, 2560, 32))
_register("transformer_lm_gpt3_6_7")(_preset(_FAIRSEQ_GPT3, 32, 4096, 32))
