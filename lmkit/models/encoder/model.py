"""The bidirectional model: ModernBERT, RoBERTa, Longformer, BERT or DistilBERT, on the shared stack."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from lmkit.kernels import on_host
from lmkit.models.activations import kernel_activation
from lmkit.models.encoder.config import EncoderConfig
from lmkit.models.heads import Heads
from lmkit.models.language_model import LanguageModel
from lmkit.modules import Pooler, Stack, StackSpec, VocabularyHead
from lmkit.modules.initialization import initialize_local, initialize_normal, initialize_overlap, initialize_scaled
from lmkit.registry import register_model


def encoder_spec(cfg: EncoderConfig, vocab_size: int, max_positions: int) -> StackSpec:
    """Convert an encoder's command-line options into the `StackSpec` from which its transformer is built."""
    classic = StackSpec(
        vocab_size,
        max_positions,
        cfg.encoder_layers,
        cfg.encoder_embed_dim,
        cfg.encoder_attention_heads,
        cfg.encoder_ffn_embed_dim,
        activation=kernel_activation(cfg.activation_fn),
        segments=cfg.num_segments,
        window=cfg.attention_windows or cfg.attention_window,
        global_every=cfg.global_attention_every,
        position_offset=2 if cfg.family == "roberta" else 0,
        norm_eps=cfg.norm_eps,
        pre_norm=cfg.encoder_normalize_before,
        embedding_norm=cfg.layernorm_embedding,
        final_norm=cfg.encoder_normalize_before,
        embedding_dropout=cfg.dropout if cfg.embedding_dropout is None else cfg.embedding_dropout,
        attention_dropout=cfg.attention_dropout,
        attention_output_dropout=0.0 if cfg.family == "distilbert" else cfg.dropout,
        activation_dropout=cfg.activation_dropout,
        ffn_output_dropout=cfg.dropout,
        checkpoint_activations=cfg.checkpoint_activations,
    )
    if cfg.family != "modernbert":
        return classic
    return dataclasses.replace(
        classic,
        positions="rotary",
        rotary_theta=cfg.rotary_theta,
        local_rotary_theta=cfg.local_rotary_theta,
        gated=True,
        bias=False,
        attention_bias=cfg.attention_bias,
        first_norm=not (cfg.layernorm_embedding and cfg.encoder_normalize_before),
    )


@register_model("encoder", dataclass=EncoderConfig)
class Encoder(LanguageModel):
    """The built-in bidirectional model, which serves as ModernBERT, RoBERTa, Longformer, BERT or DistilBERT.

    Args:
        cfg: The sizes and options.
        task: The task, which gives the dictionary, the length of the samples and the heads.
    """

    def __init__(self, cfg: EncoderConfig, task: Any) -> None:
        spec = encoder_spec(cfg, len(task.dictionary), cfg.max_positions or task.max_positions or 512)
        if spec.positions == "learned":
            cfg.max_positions = spec.max_positions  # part of the weights' shape, so it must be saved
        heads: Heads = getattr(task, "heads", Heads())
        has_global = cfg.global_tokens and bool(heads.classes or heads.predicts_spans or heads.global_projections)
        stack = self.build_stack(cfg, dataclasses.replace(spec, global_projections=has_global))
        tied_to = None if cfg.untie_weights_roberta else stack.embeddings.tokens
        activation = kernel_activation(cfg.head_activation_fn or cfg.activation_fn)
        modern = cfg.family == "modernbert"  # its pooler is like its vocabulary head, and serves tokens too
        pooler = None
        if heads.pooler or heads.pair or heads.classes or (modern and heads.token_classes):
            pooler = Pooler(spec, activation if modern else kernel_activation(cfg.pooler_activation_fn), norm=modern)
        head = None
        if heads.vocabulary:
            head = VocabularyHead(spec, tied_to, transform=True, bias=True, activation=activation)
        super().__init__(stack, head)
        self.add_classifiers(heads, cfg.pooling, pooler, cfg.pooler_dropout, pools_tokens=modern)
        if cfg.initialization == "scaled":
            initialize_scaled(self, stack, head)
        else:
            initialize_normal(self)
        if cfg.initialization == "local" or (cfg.initialization == "auto" and heads.vocabulary):
            initialize_local(stack)
        elif cfg.initialization == "overlap":
            initialize_overlap(stack)
        self._global_until = task.dictionary.special("eos") if has_global and heads.predicts_spans else None
        self._first_is_global = has_global and bool(heads.classes)

    def global_tokens(self, tokens: Tensor) -> Tensor | None:
        """Return how many leading tokens of each sample have global attention, [batch], or None if no token has.

        As in Hugging Face's Longformer, they are the question's tokens in span QA, and the first token in
        classification.
        """
        if self._global_until is not None and tokens.size(1) > 1:
            is_separator = on_host(tokens)[:, 1:] == self._global_until
            return is_separator.byte().argmax(1) + 1
        return torch.ones(len(tokens), dtype=torch.long) if self._first_is_global else None

    @classmethod
    def build_stack(cls, cfg: Any, spec: StackSpec) -> Stack:
        """Return the model's stack. Override it to bring your own attention, feed-forward layer or embeddings.

        The linear layers and embeddings of the stack are initialized afterwards, as the model's family does it.

        Args:
            cfg: The model's options, including those that your config class adds.
            spec: The sizes and options that follow from `cfg`. Change them with `dataclasses.replace`.
        """
        return Stack(spec)
