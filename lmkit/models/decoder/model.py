"""The causal model: Llama, Mistral, Qwen, GPT-2 or fairseq's transformer_lm, on the shared stack."""

import math
from typing import Any, Literal

import torch
from torch import nn

from lmkit.models.activations import kernel_activation
from lmkit.models.decoder.config import LLAMA_FAMILIES, DecoderConfig
from lmkit.models.heads import Heads
from lmkit.models.language_model import LanguageModel
from lmkit.modules import Stack, StackSpec, VocabularyHead
from lmkit.modules.initialization import initialize_normal, initialize_scaled
from lmkit.registry import register_model


def decoder_spec(cfg: DecoderConfig, vocab_size: int, max_positions: int) -> StackSpec:
    """Convert a decoder's command-line options into the `StackSpec` from which its transformer is built."""
    llama = cfg.family in LLAMA_FAMILIES
    return StackSpec(
        vocab_size,
        max_positions,
        cfg.decoder_layers,
        cfg.decoder_embed_dim,
        cfg.decoder_attention_heads,
        cfg.decoder_ffn_embed_dim,
        kv_heads=cfg.decoder_kv_heads,
        head_dim=cfg.decoder_head_dim,
        input_width=cfg.decoder_input_dim,
        output_width=cfg.decoder_output_dim,
        causal=True,
        window=_windows(cfg),
        activation=kernel_activation(cfg.activation_fn),
        gated=llama,
        bias=not llama,
        qkv_bias=cfg.family == "qwen2",
        qk_norm=cfg.family == "qwen3",
        positions=_kind_of_positions(cfg),
        position_offset=2 if cfg.family == "transformer_lm" else 0,
        rotary_theta=cfg.rotary_theta,
        rotary_scaling={name: float(value) for name, value in cfg.rotary_scaling.items()},
        embedding_scale=1.0 if cfg.no_scale_embedding else math.sqrt(cfg.decoder_embed_dim),
        norm="rms" if llama else "layer",
        norm_eps=cfg.norm_eps,
        pre_norm=cfg.decoder_normalize_before,
        embedding_norm=cfg.layernorm_embedding,
        final_norm=cfg.decoder_normalize_before and not cfg.no_decoder_final_norm,
        embedding_dropout=cfg.dropout if cfg.embedding_dropout is None else cfg.embedding_dropout,
        attention_dropout=cfg.attention_dropout,
        attention_output_dropout=cfg.dropout,
        activation_dropout=cfg.activation_dropout,
        ffn_output_dropout=cfg.dropout,
        checkpoint_activations=cfg.checkpoint_activations,
    )


def _windows(cfg: DecoderConfig) -> list[int | None] | None:
    """Return how far back each layer's attention reaches. `--sliding-window` also counts the token itself."""
    if cfg.sliding_window is None:
        return None
    reach = cfg.sliding_window - 1
    return [None if layer in cfg.full_attention_layers else reach for layer in range(cfg.decoder_layers)]


def _kind_of_positions(cfg: DecoderConfig) -> Literal["learned", "sinusoidal", "rotary", "none"]:
    if cfg.no_token_positional_embeddings:
        return "none"
    if cfg.decoder_learned_pos:
        return "learned"
    return "rotary" if cfg.family in LLAMA_FAMILIES else "sinusoidal"


@register_model("decoder", dataclass=DecoderConfig)
class Decoder(LanguageModel):
    """The built-in causal model, which serves as Llama, Mistral, Qwen2, Qwen3, GPT-2 or fairseq's transformer_lm.

    Args:
        cfg: The sizes and options.
        task: The task, which gives the dictionary, the length of the samples and the heads.
    """

    def __init__(self, cfg: DecoderConfig, task: Any) -> None:
        spec = decoder_spec(cfg, len(task.dictionary), cfg.max_target_positions or task.max_positions or 1024)
        if spec.positions == "learned":
            cfg.max_target_positions = spec.max_positions  # part of the weights' shape, so it must be saved
        stack = self.build_stack(cfg, spec)
        heads: Heads = getattr(task, "heads", Heads())
        tied_to = stack.embeddings.tokens if cfg.share_decoder_input_output_embed else None
        head = VocabularyHead(spec, tied_to, transform=False, bias=False) if heads.vocabulary else None
        super().__init__(stack, head)
        self.add_classifiers(Heads(heads.classes, heads.token_classes), pooling="last")
        with torch.no_grad():
            if cfg.decoder_initialization == "scaled":
                initialize_scaled(self, stack, head)
            elif cfg.family == "transformer_lm":
                self._initialize_as_fairseq()
            else:
                self._initialize_as_gpt2()

    @classmethod
    def build_stack(cls, cfg: Any, spec: StackSpec) -> Stack:
        """Return the model's stack. Override it to bring your own attention, feed-forward layer or embeddings.

        The linear layers and embeddings of the stack are initialized afterwards, as the model's family does it.

        Args:
            cfg: The model's options, including those that your config class adds.
            spec: The sizes and options that follow from `cfg`. Change them with `dataclasses.replace`.
        """
        return Stack(spec)

    def _initialize_as_gpt2(self) -> None:
        """Initialize from N(0, 0.02²), and scale the projections into the residual stream down with the depth."""
        initialize_normal(self)
        for name, parameter in self.stack.blocks.named_parameters():
            if name.endswith(("out.weight", "down.weight")):
                parameter.div_(math.sqrt(2 * self.stack.spec.layers))

    def _initialize_as_fairseq(self) -> None:
        """Initialize as fairseq's transformer_lm does, where the feed-forward layers keep torch's defaults."""
        width = self.stack.spec.width
        for name, parameter in self.named_parameters():
            if name.endswith(("tokens.weight", "positions.weight", "head.weight")):
                nn.init.normal_(parameter, std=parameter.size(1) ** -0.5)
            elif name.endswith("qkv.weight"):  # Xavier's, for each of the three, with a gain of 1 / sqrt(2)
                nn.init.uniform_(parameter, -math.sqrt(1.5 / width), math.sqrt(1.5 / width))
            elif name.endswith(("out.weight", "projection.weight")):
                nn.init.xavier_uniform_(parameter)
            elif name.endswith("out.bias"):
                nn.init.zeros_(parameter)
