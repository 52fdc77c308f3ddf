"""The options of the bidirectional model. The defaults are those of fairseq's RoBERTa."""

from dataclasses import dataclass
from typing import Literal

from lmkit.config import option

ActivationName = Literal["gelu", "gelu_accurate", "gelu_fast", "relu", "silu", "swish"]
KERNEL_ACTIVATIONS = {"gelu_accurate": "gelu_tanh", "gelu_fast": "gelu_tanh", "swish": "silu"}


@dataclass
class EncoderConfig:
    family: Literal["roberta", "modernbert"] = option("roberta", "the kind of block; --arch sets it")
    encoder_layers: int = option(12, "the number of blocks", min=1, max=4096)
    encoder_embed_dim: int = option(768, "the width", min=2)
    encoder_ffn_embed_dim: int = option(3072, "the width of the feed-forward layer", min=1)
    encoder_attention_heads: int = option(12, "the number of heads", min=1)
    max_positions: int | None = option(
        None, "the longest input (default: --tokens-per-sample)", min=1, tunable=True, aliases=("max_source_positions",)
    )
    activation_fn: ActivationName = option("gelu", "gelu_accurate and gelu_fast are the tanh approximation")
    encoder_normalize_before: bool = option(False, "pre-norm, with a last norm after the blocks")
    layernorm_embedding: bool = option(True, "normalise the embeddings")
    untie_weights_roberta: bool = option(False, "give the output projection its own weights")
    norm_eps: float = option(1e-5, "the epsilon of the norms", min=0)
    rotary_theta: float = option(10000.0, "the base of rotary positions", min=1)
    dropout: float = option(0.1, "after the embeddings and each sub-layer", min=0, max=1, tunable=True)
    attention_dropout: float = option(0.1, "of the attention weights", min=0, max=1, tunable=True)
    activation_dropout: float = option(0.0, "after the activation", min=0, max=1, tunable=True)
    checkpoint_activations: bool = option(False, "recompute each block in the backward pass", tunable=True)
