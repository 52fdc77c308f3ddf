"""Converting GPT-2, Llama, Mistral, Qwen2 and Qwen3 to and from Hugging Face."""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor

from lmkit.errors import UserError
from lmkit.interop.base import Link, block_links, require_options
from lmkit.interop.huggingface.family import Family
from lmkit.models.decoder.config import LLAMA_FAMILIES, DecoderConfig
from lmkit.models.decoder.model import Decoder
from lmkit.modules.embeddings import sinusoids
from lmkit.registry import register_huggingface_family
from lmkit.training.loaded import LoadedModel

_TOKENS, _POSITIONS = "stack.embeddings.tokens.weight", "stack.embeddings.positions.weight"
# The parameters of each type of rotary scaling that lmkit implements.
_ROPE_SCALING_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
# The config keys that Llama shares with Mistral and Qwen.
_LLAMA_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "hidden_act", "max_position_embeddings", "rms_norm_eps", "rope_parameters"),
    *("attention_dropout", "tie_word_embeddings", "token_classification_bias"),
)
_QWEN_KEYS = (*_LLAMA_KEYS, "use_sliding_window", "sliding_window", "max_window_layers", "layer_types")
_FULL, _SLIDING = "full_attention", "sliding_attention"  # the entries of a config's layer_types


class _DecoderFamily(Family):
    """The base of the Hugging Face model types that become lmkit's `Decoder`."""

    task, pretraining_kind = "language_modeling", "CausalLM"

    def config(self, loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
        cfg = loaded.cfg.model
        require_options(
            cfg, self.name, decoder_normalize_before=True, no_decoder_final_norm=False, layernorm_embedding=False
        )
        require_options(cfg, self.name, decoder_input_dim=None, decoder_output_dim=None)
        if not cfg.no_scale_embedding:  # the scale goes into the embeddings, which unties them from the output
            weights[_TOKENS] = weights[_TOKENS] * cfg.decoder_embed_dim**0.5
        return {
            "hidden_size": cfg.decoder_embed_dim,
            "num_hidden_layers": cfg.decoder_layers,
            "num_attention_heads": cfg.decoder_attention_heads,
            "max_position_embeddings": loaded.model.max_positions,
            "tie_word_embeddings": cfg.share_decoder_input_output_embed and cfg.no_scale_embedding,
        }

    @staticmethod
    def base_options(config: Any) -> dict[str, Any]:
        """Return the lmkit options that GPT-2's and Llama's configs give under the same keys."""
        return {
            "decoder_embed_dim": config.hidden_size,
            "decoder_layers": config.num_hidden_layers,
            "decoder_attention_heads": config.num_attention_heads,
            "max_target_positions": config.max_position_embeddings,
            "share_decoder_input_output_embed": config.tie_word_embeddings,
            "decoder_normalize_before": True,
            "no_scale_embedding": True,
        }


@register_huggingface_family("gpt2")
class Gpt2(_DecoderFamily):
    """Converts GPT-2. Pre-norm `transformer_lm` models are exported as GPT-2 too, with their sinusoids as a table."""

    arch = "gpt2"
    followed_keys = (
        *("n_positions", "n_embd", "n_layer", "n_head", "n_inner", "activation_function", "layer_norm_epsilon"),
        *("resid_pdrop", "embd_pdrop", "attn_pdrop", "tie_word_embeddings"),
        *("scale_attn_weights", "scale_attn_by_inverse_layer_idx", "add_cross_attention"),
    )
    harmless_keys = (
        "reorder_and_upcast_attn",  # computes attention in fp32
        # These describe the multiple-choice head, which is left out.
        *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels", "summary_first_dropout"),
    )

    @classmethod
    def accepts(cls, loaded: LoadedModel) -> bool:
        return type(loaded.model) is Decoder and loaded.cfg.model.family not in LLAMA_FAMILIES

    def options(self, config: Any) -> DecoderConfig:
        self.require(config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
        return DecoderConfig(
            "gpt2",
            decoder_ffn_embed_dim=config.n_inner or 4 * config.n_embd,
            activation_fn=self.our_activation(config, "activation_function"),
            decoder_learned_pos=True,
            norm_eps=config.layer_norm_epsilon,
            dropout=config.resid_pdrop,
            embedding_dropout=None if config.embd_pdrop == config.resid_pdrop else config.embd_pdrop,
            attention_dropout=config.attn_pdrop,
            **self.base_options(config),
        )

    def config(self, loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
        cfg = loaded.cfg.model
        require_options(cfg, self.name, decoder_kv_heads=None, decoder_head_dim=None, sliding_window=None)
        assert isinstance(loaded.model, Decoder)
        spec = loaded.model.stack.spec
        places = torch.arange(spec.max_positions) + spec.position_offset
        if spec.positions == "learned":
            weights[_POSITIONS] = weights[_POSITIONS][places]
        elif spec.positions == "sinusoidal":
            weights[_POSITIONS] = sinusoids(places, spec.width)
        else:
            weights[_POSITIONS] = torch.zeros(len(places), spec.width)
        return super().config(loaded, weights) | {
            "n_inner": cfg.decoder_ffn_embed_dim,
            "activation_function": self.their_activation(cfg.activation_fn),
            "layer_norm_epsilon": cfg.norm_eps,
            "resid_pdrop": cfg.dropout,
            "embd_pdrop": cfg.dropout if cfg.embedding_dropout is None else cfg.embedding_dropout,
            "attn_pdrop": cfg.attention_dropout,
        }

    def links(self, options: DecoderConfig, kind: str) -> list[Link]:
        block = [
            Link("attention_norm", "ln_1"),
            Link("attention.qkv", "attn.c_attn", transposed=True),
            Link("attention.out", "attn.c_proj", transposed=True),
            Link("ffn_norm", "ln_2"),
            Link("up", "mlp.c_fc", transposed=True),
            Link("down", "mlp.c_proj", transposed=True),
        ]
        return [
            Link("stack.embeddings.tokens", "transformer.wte"),
            Link("stack.embeddings.positions", "transformer.wpe"),
            *block_links(options.decoder_layers, "transformer.h", block),
            Link("stack.norm", "transformer.ln_f"),
            _head_link(kind, for_tokens="classifier"),
        ]


@register_huggingface_family("llama")
class Llama(_DecoderFamily):
    """Converts Llama: pre-norm blocks with RMSNorm, rotary positions and a gated feed-forward layer."""

    arch = "llama_base"
    followed_keys: ClassVar[tuple[str, ...]] = (*_LLAMA_KEYS, "attention_bias", "mlp_bias")
    harmless_keys = ("pretraining_tp",)  # the degree of tensor parallelism during pretraining
    _body_under_span_head = "transformer"  # what AutoModelForQuestionAnswering calls the stack

    @classmethod
    def accepts(cls, loaded: LoadedModel) -> bool:
        return _model_type_of(loaded) == "llama"

    def options(self, config: Any) -> DecoderConfig:
        self.require(config, attention_bias=False, mlp_bias=False)
        return self._shared_options(config)

    def _shared_options(self, config: Any) -> DecoderConfig:
        """Convert the config keys that Llama shares with Mistral and Qwen."""
        self.require(config, token_classification_bias=True)
        rope = dict(config.rope_parameters)
        if rope["rope_type"] not in _ROPE_SCALING_KEYS or rope.get("partial_rotary_factor", 1) != 1:
            raise UserError(
                f"{self.name} has rope_parameters, or rope_scaling, of {rope} in its config. lmkit follows only the "
                "types default, linear and llama3, on whole heads."
            )
        heads = config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads  # Qwen2's config may lack it
        return DecoderConfig(
            "llama",
            decoder_ffn_embed_dim=config.intermediate_size,
            decoder_kv_heads=None if config.num_key_value_heads == heads else config.num_key_value_heads,
            decoder_head_dim=None if head_dim * heads == config.hidden_size else head_dim,
            activation_fn=self.our_activation(config, "hidden_act"),
            norm_eps=config.rms_norm_eps,
            rotary_theta=rope["rope_theta"],
            rotary_scaling={name: rope[name] for name in _ROPE_SCALING_KEYS[rope["rope_type"]]},
            dropout=0.0,
            attention_dropout=config.attention_dropout,
            **self.base_options(config),
        )

    def config(self, loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
        cfg = loaded.cfg.model
        require_options(cfg, self.name, decoder_learned_pos=False, no_token_positional_embeddings=False)
        rope_type = "linear" if len(cfg.rotary_scaling) == 1 else "llama3"
        return super().config(loaded, weights) | {
            "intermediate_size": cfg.decoder_ffn_embed_dim,
            "num_key_value_heads": cfg.decoder_kv_heads or cfg.decoder_attention_heads,
            "head_dim": cfg.decoder_head_dim or cfg.decoder_embed_dim // cfg.decoder_attention_heads,
            "hidden_act": self.their_activation(cfg.activation_fn),
            "rms_norm_eps": cfg.norm_eps,
            "rope_theta": cfg.rotary_theta,
            **({"rope_scaling": {"rope_type": rope_type, **cfg.rotary_scaling}} if cfg.rotary_scaling else {}),
            "attention_dropout": cfg.attention_dropout,
        }

    def links(self, options: DecoderConfig, kind: str) -> list[Link]:
        heads = options.decoder_attention_heads
        kv_heads = options.decoder_kv_heads or heads
        dim = options.decoder_head_dim or options.decoder_embed_dim // heads
        block = [
            Link("attention_norm", "input_layernorm"),
            Link(
                "attention.qkv",
                [f"self_attn.{part}_proj" for part in "qkv"],
                sizes=[heads * dim, kv_heads * dim, kv_heads * dim],
            ),
            Link("attention.out", "self_attn.o_proj"),
            Link("ffn_norm", "post_attention_layernorm"),
            Link("up", ["mlp.gate_proj", "mlp.up_proj"]),
            Link("down", "mlp.down_proj"),
        ]
        body = self._body_under_span_head if kind == "QuestionAnswering" else "model"
        return [
            Link("stack.embeddings.tokens", f"{body}.embed_tokens"),
            *block_links(options.decoder_layers, f"{body}.layers", block),
            Link("stack.norm", f"{body}.norm"),
            _head_link(kind, for_tokens="score"),
        ]


@register_huggingface_family("mistral")
class Mistral(Llama):
    """Converts Mistral, which is Llama with a sliding window in all layers or in none."""

    followed_keys = (*_LLAMA_KEYS, "sliding_window")
    _body_under_span_head = "model"

    @classmethod
    def accepts(cls, loaded: LoadedModel) -> bool:
        return _model_type_of(loaded) == "mistral"

    def options(self, config: Any) -> DecoderConfig:
        return _with_windows(self._shared_options(config), "mistral", config, self.name)

    def config(self, loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
        return super().config(loaded, weights) | {"sliding_window": loaded.cfg.model.sliding_window}


@register_huggingface_family("ministral")
class Ministral(Llama):
    """Converts Ministral, which is transformers' name for a Mistral with a sliding window in some layers."""

    followed_keys = (*_LLAMA_KEYS, "sliding_window", "layer_types")

    @classmethod
    def accepts(cls, loaded: LoadedModel) -> bool:
        return _model_type_of(loaded) == "ministral"

    def options(self, config: Any) -> DecoderConfig:
        return _with_windows(self._shared_options(config), "mistral", config, self.name)

    def config(self, loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
        cfg = loaded.cfg.model
        windows = {"sliding_window": cfg.sliding_window, "layer_types": _layer_types(cfg)}
        return super().config(loaded, weights) | windows


@register_huggingface_family("qwen2")
class Qwen2(Llama):
    """Converts Qwen2 and Qwen2.5, which are Llama with a bias on queries, keys and values."""

    followed_keys = _QWEN_KEYS

    @classmethod
    def accepts(cls, loaded: LoadedModel) -> bool:
        return _model_type_of(loaded) == "qwen2"

    def options(self, config: Any) -> DecoderConfig:
        return _with_windows(self._shared_options(config), "qwen2", config, self.name)

    def config(self, loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
        if loaded.checkpoint.knows_symbols and loaded.checkpoint.tokenizer_name != "huggingface":
            raise UserError(
                f"transformers reads the tokenizer of any qwen2 model as Qwen's own, so it cannot take --tokenizer "
                f"{loaded.checkpoint.tokenizer_name}. Train with Qwen's tokenizer, or with --family qwen3."
            )
        return super().config(loaded, weights) | _qwen_windows(loaded.cfg.model)


@register_huggingface_family("qwen3")
class Qwen3(Llama):
    """Converts Qwen3, which is Llama with an RMSNorm on each head's query and key."""

    followed_keys = (*_QWEN_KEYS, "attention_bias")

    @classmethod
    def accepts(cls, loaded: LoadedModel) -> bool:
        return _model_type_of(loaded) == "qwen3"

    def options(self, config: Any) -> DecoderConfig:
        self.require(config, attention_bias=False)
        return _with_windows(self._shared_options(config), "qwen3", config, self.name)

    def config(self, loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
        return super().config(loaded, weights) | _qwen_windows(loaded.cfg.model)

    def links(self, options: DecoderConfig, kind: str) -> list[Link]:
        norms = [Link("attention.query_norm", "self_attn.q_norm"), Link("attention.key_norm", "self_attn.k_norm")]
        body = self._body_under_span_head if kind == "QuestionAnswering" else "model"
        return [*super().links(options, kind), *block_links(options.decoder_layers, f"{body}.layers", norms)]


def _model_type_of(loaded: LoadedModel) -> str | None:
    """Return the Hugging Face model type of a decoder of Llama's design, or None for any other model."""
    cfg = loaded.cfg.model
    if type(loaded.model) is not Decoder or cfg.family not in LLAMA_FAMILIES:
        return None
    if cfg.family in ("llama", "mistral") and cfg.sliding_window is not None:
        return "ministral" if cfg.full_attention_layers else "mistral"
    return str(cfg.family)


def _with_windows(options: DecoderConfig, family: Any, config: Any, source: str) -> DecoderConfig:
    """Return the options with this `family`, and with the sliding windows of a transformers config."""
    window, layer_types = config.sliding_window, getattr(config, "layer_types", None) or []
    if set(layer_types) - {_FULL, _SLIDING}:
        raise UserError(f"{source} has layer_types = {layer_types} in its config, which lmkit has no equivalent of.")
    if window is None and _SLIDING in layer_types:
        raise UserError(
            f"{source} has {_SLIDING} in the layer_types of its config, and no window. Set sliding_window there, "
            "and for Qwen also use_sliding_window."
        )
    if window is not None and window < 1:
        raise UserError(f"{source} has sliding_window = {window} in its config. It must be at least 1, or null.")
    full = [layer for layer, kind in enumerate(layer_types) if kind == _FULL]
    if len(full) == options.decoder_layers:
        window, full = None, []
    return dataclasses.replace(options, family=family, sliding_window=window, full_attention_layers=full)


def _layer_types(cfg: DecoderConfig) -> list[str]:
    full = range(cfg.decoder_layers) if cfg.sliding_window is None else cfg.full_attention_layers
    return [_FULL if layer in full else _SLIDING for layer in range(cfg.decoder_layers)]


def _qwen_windows(cfg: DecoderConfig) -> dict[str, Any]:
    """Return the keys of Qwen's config that describe its sliding windows."""
    layer_types = _layer_types(cfg)
    return {
        "use_sliding_window": cfg.sliding_window is not None,
        "sliding_window": cfg.sliding_window,
        "layer_types": layer_types,
        # Versions of transformers that know no layer_types give a window to the layers from this one on.
        "max_window_layers": layer_types.index(_SLIDING) if _SLIDING in layer_types else len(layer_types),
    }


def _head_link(kind: str, for_tokens: str) -> Link:
    """Return the `Link` from lmkit's name for the output head to its name in transformers' `AutoModelFor{kind}`.

    `for_tokens` is transformers' name for the token classifier, which differs between model types.
    """
    return {
        "SequenceClassification": Link("classifier", "score"),
        "TokenClassification": Link("token_classifier", for_tokens),
        "QuestionAnswering": Link("token_classifier", "qa_outputs"),
    }.get(kind, Link("head", "lm_head"))
