"""What a family of transformers decides. Every built-in model is one of these specs and a head."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from torch import nn

from lmkit.errors import UserError
from lmkit.kernels import Activation
from lmkit.modules.norms import LayerNorm, RMSNorm


@dataclass(frozen=True)
class StackSpec:
    """The sizes and kinds of a `Stack`'s parts."""

    vocab_size: int
    max_positions: int
    layers: int
    width: int
    heads: int
    ffn_width: int
    _: KW_ONLY
    kv_heads: int | None = None  # fewer than `heads` is grouped-query attention
    head_dim: int | None = None  # by default the heads share the width
    input_width: int | None = None  # of the token embeddings, which are then projected
    output_width: int | None = None  # the features are projected to this
    segments: int = 0  # kinds of segment that have an embedding, as in BERT
    causal: bool = False
    window: int | Sequence[int] | None = None  # how far attention reaches in the local layers, or in each layer
    global_projections: bool = False  # global tokens have queries, keys and values of their own, as in Longformer
    global_every: int = 0  # with a window, every n-th layer from the first on has none
    activation: Activation = "gelu"
    gated: bool = False
    bias: bool = True  # in the linear layers and the norms

    positions: Literal["learned", "sinusoidal", "rotary", "none"] = "learned"
    position_offset: int = 0  # the row of the first token's position; fairseq starts at 2
    rotary_theta: float = 10000.0
    local_rotary_theta: float | None = None
    rotary_scaling: Mapping[str, float] | None = None
    embedding_scale: float = 1.0

    norm: Literal["layer", "rms"] = "layer"
    norm_eps: float = 1e-5
    pre_norm: bool = True
    embedding_norm: bool = False
    first_norm: bool = True  # False: the embedding's norm also serves the first attention
    final_norm: bool = True

    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0  # of the attention weights
    attention_output_dropout: float = 0.0
    activation_dropout: float = 0.0
    ffn_output_dropout: float = 0.0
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
        return self.head_dim or self.width // self.heads

    def window_of(self, layer: int) -> int | None:
        if isinstance(self.window, Sequence):
            return self.window[layer]
        return None if self.global_every and layer % self.global_every == 0 else self.window

    def theta_of(self, layer: int) -> float:
        return (self.window_of(layer) is not None and self.local_rotary_theta) or self.rotary_theta

    def make_norm(self) -> nn.Module:
        if self.norm == "rms":
            return RMSNorm(self.width, self.norm_eps)
        return LayerNorm(self.width, self.norm_eps, bias=self.bias)
