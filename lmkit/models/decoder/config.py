"""The options of the causal model. The defaults are those of fairseq's transformer_lm."""

from dataclasses import dataclass
from typing import Any, Literal

from lmkit.config import option
from lmkit.errors import UserError
from lmkit.models.activations import ActivationName

_SCALINGS: tuple[set[str], ...] = (
    set(),
    {"factor"},
    {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
)


@dataclass
class DecoderConfig:
    family: Literal["transformer_lm", "gpt2", "llama"] = option("transformer_lm", "the kind of block; --arch sets it")
    decoder_layers: int = option(6, "the number of blocks", min=1, max=4096)
    decoder_embed_dim: int = option(512, "the width", min=2)
    decoder_ffn_embed_dim: int = option(2048, "the width of the feed-forward layer", min=1)
    decoder_attention_heads: int = option(8, "the number of heads", min=1)
    decoder_kv_heads: int | None = option(None, "fewer heads for keys and values, each shared by a group", min=1)
    decoder_head_dim: int | None = option(None, "the width of a head (default: the width / the heads)", min=1)
    decoder_input_dim: int | None = option(None, "the width of the embeddings (default: the width)", min=1)
    decoder_output_dim: int | None = option(None, "the width before the vocabulary (default: the width)", min=1)
    max_target_positions: int | None = option(
        None, "the longest input (default: --tokens-per-sample)", min=1, tunable=True, aliases=("max_positions",)
    )
    activation_fn: ActivationName = option("relu", "gelu_accurate and gelu_fast are the tanh approximation")
    decoder_normalize_before: bool = option(False, "pre-norm, with a last norm after the blocks")
    no_decoder_final_norm: bool = option(False, "leave out that last norm")
    decoder_learned_pos: bool = option(False, "learn the positions instead of using sinusoids")
    no_token_positional_embeddings: bool = option(False, "give the model no positions at all")
    no_scale_embedding: bool = option(False, "do not multiply the embeddings by the root of the width")
    layernorm_embedding: bool = option(False, "normalise the embeddings")
    share_decoder_input_output_embed: bool = option(False, "tie the output projection to the embeddings")
    norm_eps: float = option(1e-5, "the epsilon of the norms", min=0, aliases=("layernorm_epsilon",))
    rotary_theta: float = option(10000.0, "the base of rotary positions", min=1)
    rotary_scaling: dict[str, Any] = option({}, "Hugging Face's linear or llama3 rope parameters, as a dict")
    dropout: float = option(0.1, "after the embeddings and each sub-layer", min=0, max=1, tunable=True)
    attention_dropout: float = option(0.0, "of the attention weights", min=0, max=1, tunable=True)
    activation_dropout: float = option(
        0.0, "after the activation", min=0, max=1, tunable=True, aliases=("relu_dropout",)
    )
    checkpoint_activations: bool = option(False, "recompute each block in the backward pass", tunable=True)
    embedding_dropout: float | None = option(
        None, "after the embeddings (default: --dropout)", min=0, max=1, tunable=True
    )

    def __post_init__(self) -> None:
        width = self.decoder_embed_dim
        # One spelling for "as by default", so that equal architectures compare equal.
        self.decoder_input_dim = None if self.decoder_input_dim == width else self.decoder_input_dim
        self.decoder_output_dim = None if self.decoder_output_dim == width else self.decoder_output_dim
        if self.share_decoder_input_output_embed and self.decoder_input_dim != self.decoder_output_dim:
            raise UserError("Tied embeddings need equal --decoder-input-dim and --decoder-output-dim.")
        if set(self.rotary_scaling) not in _SCALINGS:
            raise UserError(f"--rotary-scaling takes `factor` alone, or all of {', '.join(sorted(_SCALINGS[-1]))}.")
