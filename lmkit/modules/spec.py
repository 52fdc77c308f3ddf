"""The sizes and options that tell one family of transformers from another."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from torch import nn

from lmkit.errors import UserError
from lmkit.kernels import Activation
from lmkit.modules.norms import LayerNorm, RMSNorm


@dataclass(frozen=True)
class StackSpec:
    """The sizes and options of a `Stack`. It is frozen, so make variants with `dataclasses.replace`.

    Attributes:
        vocab_size: The number of token ids.
        max_positions: The length of the longest input.
        layers: The number of blocks.
        width: The hidden size.
        heads: The number of attention heads.
        ffn_width: The inner size of the feed-forward layers.
        kv_heads: The number of key and value heads. Fewer than `heads` gives grouped-query attention.
        head_dim: The width of each head. By default it is `width // heads`.
        input_width: The width of the token embeddings, if they are to be projected to `width`.
        output_width: The width to which the final features are projected.
        segments: The number of segment embeddings, as in BERT.
        causal: Whether a token attends only to itself and to earlier tokens.
        source_width: The width of the encoder's output, if this is a decoder whose blocks have cross-attention.
        scales_scores: Whether attention divides its scores by the square root of the head width. T5 does not.
        window: How many positions attention reaches to each side: one number for all layers, or one for each.
            None is no limit.
        global_projections: Whether global tokens have queries, keys and values of their own, as in Longformer.
        global_every: If this is n, the layers 0, n, 2n, ... have no window.
        activation: The activation of the feed-forward layers.
        gated: Whether the activation is gated, as in SwiGLU and GeGLU.
        bias: Whether the linear layers and the norms have a bias.
        qkv_bias: Whether the queries, keys and values have a bias even if `bias` is False, as in Qwen2.
        attention_bias: Whether all linear layers of self-attention have a bias even if `bias` is False.
        qk_norm: Whether each head's query and key pass through an RMSNorm before rotary positions, as in Qwen3.
        positions: The kind of position encoding.
        position_offset: The row of the position table for the first token. fairseq starts at 2.
        sinusoids: Whose frequencies sinusoidal positions have: "fairseq" or "marian".
        relative_buckets: The number of distance ranges of T5's learned attention bias, or 0 for no such bias.
        relative_max_distance: The distance from which on that bias stays the same.
        rotary_theta: The base of the rotary frequencies.
        local_rotary_theta: The base in layers that have a window, if it differs.
        rotary_scaling: The numbers of Hugging Face's `rope_scaling`, for linear or Llama 3 scaling.
        embedding_scale: A factor on the token embeddings.
        logit_scale: A factor on the features that a `VocabularyHead` reads.
        norm: "layer" for LayerNorm, or "rms" for RMSNorm.
        norm_eps: The epsilon of the norms.
        pre_norm: Whether the norms come before each sublayer, and not after the residual sum.
        embedding_norm: Whether a norm follows the embeddings.
        first_norm: Whether the first block has a norm before its attention.
        final_norm: Whether a norm follows the last block.
        embedding_dropout: The dropout after the embeddings.
        attention_dropout: The dropout of the attention weights.
        attention_output_dropout: The dropout after the attention's output projection.
        activation_dropout: The dropout after the feed-forward activation.
        ffn_output_dropout: The dropout after the feed-forward layer.
        final_dropout: The dropout after the final norm, as in T5.
        checkpoint_activations: Whether each block is recomputed in the backward pass, to save memory.
    """

    vocab_size: int
    max_positions: int
    layers: int
    width: int
    heads: int
    ffn_width: int
    _: KW_ONLY
    kv_heads: int | None = None
    head_dim: int | None = None
    input_width: int | None = None
    output_width: int | None = None
    segments: int = 0
    causal: bool = False
    source_width: int | None = None
    scales_scores: bool = True
    window: int | Sequence[int | None] | None = None
    global_projections: bool = False
    global_every: int = 0
    activation: Activation = "gelu"
    gated: bool = False
    bias: bool = True
    qkv_bias: bool = False
    attention_bias: bool = False
    qk_norm: bool = False

    positions: Literal["learned", "sinusoidal", "rotary", "none"] = "learned"
    position_offset: int = 0
    sinusoids: Literal["fairseq", "marian"] = "fairseq"
    relative_buckets: int = 0
    relative_max_distance: int = 128
    rotary_theta: float = 10000.0
    local_rotary_theta: float | None = None
    rotary_scaling: Mapping[str, float] | None = None
    embedding_scale: float = 1.0
    logit_scale: float = 1.0

    norm: Literal["layer", "rms"] = "layer"
    norm_eps: float = 1e-5
    pre_norm: bool = True
    embedding_norm: bool = False
    first_norm: bool = True
    final_norm: bool = True

    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    attention_output_dropout: float = 0.0
    activation_dropout: float = 0.0
    ffn_output_dropout: float = 0.0
    final_dropout: float = 0.0
    checkpoint_activations: bool = False

    def __post_init__(self) -> None:
        if self.width % self.heads and not self.head_dim:
            raise UserError(
                f"The width {self.width} is not a multiple of the {self.heads} attention heads. Change either."
            )
        if self.heads % (self.kv_heads or self.heads):
            raise UserError(f"The {self.heads} heads are not a multiple of the {self.kv_heads} key-value heads.")
        if self.positions == "rotary" and self.head_width % 2:
            raise UserError(
                f"Rotary positions need heads of even width, and {self.width} / {self.heads} is odd. "
                "Change the width or the number of heads."
            )

    @property
    def head_width(self) -> int:
        """The width of each attention head."""
        return self.head_dim or self.width // self.heads

    def window_of(self, layer: int) -> int | None:
        """Return how many positions attention reaches to each side in this layer, or None if it has no window."""
        if isinstance(self.window, Sequence):
            return self.window[layer]
        return None if self.global_every and layer % self.global_every == 0 else self.window

    def theta_of(self, layer: int) -> float:
        """Return the base of the rotary frequencies in this layer."""
        if self.local_rotary_theta and self.window_of(layer) is not None:
            return self.local_rotary_theta
        return self.rotary_theta

    def make_norm(self) -> nn.Module:
        """Return a new norm layer of the stack's kind and width."""
        if self.norm == "rms":
            return RMSNorm(self.width, self.norm_eps)
        return LayerNorm(self.width, self.norm_eps, bias=self.bias)
