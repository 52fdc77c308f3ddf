"""The bidirectional model: RoBERTa or ModernBERT, on the shared stack."""

import dataclasses
from typing import Any, cast

from lmkit.kernels import Activation
from lmkit.models.base import LanguageModel
from lmkit.models.encoder_config import KERNEL_ACTIVATIONS, EncoderConfig
from lmkit.modules import Stack, StackSpec, VocabularyHead
from lmkit.modules.stack import initialize_normal
from lmkit.registry import register_model


def encoder_spec(cfg: EncoderConfig, vocab_size: int, max_positions: int) -> StackSpec:
    roberta = StackSpec(
        vocab_size,
        max_positions,
        cfg.encoder_layers,
        cfg.encoder_embed_dim,
        cfg.encoder_attention_heads,
        cfg.encoder_ffn_embed_dim,
        activation=cast(Activation, KERNEL_ACTIVATIONS.get(cfg.activation_fn, cfg.activation_fn)),
        position_offset=2,
        norm_eps=cfg.norm_eps,
        pre_norm=cfg.encoder_normalize_before,
        embedding_norm=cfg.layernorm_embedding,
        final_norm=cfg.encoder_normalize_before,
        embedding_dropout=cfg.dropout,
        attention_dropout=cfg.attention_dropout,
        attention_output_dropout=cfg.dropout,
        activation_dropout=cfg.activation_dropout,
        ffn_output_dropout=cfg.dropout,
        checkpoint_activations=cfg.checkpoint_activations,
    )
    if cfg.family == "roberta":
        return roberta
    return dataclasses.replace(
        roberta,
        positions="rotary",
        position_offset=0,
        rotary_theta=cfg.rotary_theta,
        gated=True,
        bias=False,
        first_norm=not (cfg.layernorm_embedding and cfg.encoder_normalize_before),
    )


@register_model("encoder", dataclass=EncoderConfig)
class Encoder(LanguageModel):
    def __init__(self, cfg: EncoderConfig, task: Any) -> None:
        spec = encoder_spec(cfg, len(task.dictionary), cfg.max_positions or task.max_positions or 512)
        if spec.positions == "learned":
            cfg.max_positions = spec.max_positions  # part of the weights' shape, so it must be saved
        stack = Stack(spec)
        tied_to = None if cfg.untie_weights_roberta else stack.embeddings.tokens
        super().__init__(stack, VocabularyHead(spec, tied_to, transform=True, bias=True))
        initialize_normal(self)
