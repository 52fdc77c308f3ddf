"""The options of the built-in causal (decoder-only) model."""

from dataclasses import dataclass
from typing import Any, Literal

from lmkit.config import option
from lmkit.errors import UserError
from lmkit.models.activations import ActivationName

# The sets of keys that --rotary-scaling may have: none, linear scaling, and Llama 3's.
_SCALINGS: tuple[set[str], ...] = (
    set(),
    {"factor"},
    {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
)
LLAMA_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")  # the designs that are Llama's, or differ only in attention


@dataclass
class DecoderConfig:
    """The options of `Decoder`, the built-in causal model. `--arch` replaces these defaults, which are fairseq's."""

    family: Literal["transformer_lm", "gpt2", "llama", "mistral", "qwen2", "qwen3"] = option(
        "transformer_lm",
        "the model design, which --arch sets: transformer_lm is fairseq's, gpt2 has GPT-2's initialisation and "
        "position numbering, and llama has RMSNorm, rotary positions, a gated feed-forward layer and no biases; "
        "mistral is llama under another name, qwen2 is llama with a bias on queries, keys and values, and qwen3 is "
        "llama with an RMSNorm on queries and keys",
    )
    decoder_layers: int = option(6, "the number of transformer layers", min=1, max=4096)
    decoder_embed_dim: int = option(512, "the hidden size of the model", min=2)
    decoder_ffn_embed_dim: int = option(2048, "the inner size of the feed-forward layers", min=1)
    decoder_attention_heads: int = option(8, "the number of attention heads", min=1)
    decoder_kv_heads: int | None = option(
        None, "the number of key and value heads, for grouped-query attention (default: one for each query head)", min=1
    )
    decoder_head_dim: int | None = option(
        None, "the size of each attention head (default: the hidden size / the number of heads)", min=1
    )
    decoder_input_dim: int | None = option(None, "the size of the token embeddings (default: the hidden size)", min=1)
    decoder_output_dim: int | None = option(
        None, "the size of the features that the output layer reads (default: the hidden size)", min=1
    )
    max_target_positions: int | None = option(
        None,
        "the maximum input length in tokens (default: --tokens-per-sample)",
        min=1,
        tunable=True,
        aliases=("max_positions",),
    )
    activation_fn: ActivationName = option(
        "relu",
        "the activation function of the feed-forward layers; gelu_accurate and gelu_fast are GELU's tanh "
        "approximation, swish is silu, and linear is no activation",
    )
    decoder_normalize_before: bool = option(
        False, "normalise before each sub-layer (pre-norm) instead of after it, and once more after the last layer"
    )
    no_decoder_final_norm: bool = option(
        False, "with --decoder-normalize-before, leave out the normalisation after the last layer"
    )
    decoder_learned_pos: bool = option(False, "use learned position embeddings instead of sinusoidal or rotary ones")
    no_token_positional_embeddings: bool = option(False, "use no position embeddings of any kind")
    no_scale_embedding: bool = option(
        False, "do not multiply the token embeddings by the square root of the hidden size"
    )
    layernorm_embedding: bool = option(False, "apply a normalisation layer to the embeddings")
    share_decoder_input_output_embed: bool = option(
        False, "tie the weights of the output layer to the token embeddings"
    )
    norm_eps: float = option(1e-5, "the epsilon of the normalisation layers", min=0, aliases=("layernorm_epsilon",))
    rotary_theta: float = option(
        10000.0, "the base (theta) of the rotary position embeddings, in models that have them", min=1
    )
    rotary_scaling: dict[str, Any] = option(
        {},
        "scale the rotary positions for longer inputs: a dict of Hugging Face's linear or llama3 rope_scaling "
        "parameters, such as {'factor': 2}",
    )
    dropout: float = option(
        0.1, "the dropout probability after the embeddings and after each sub-layer", min=0, max=1, tunable=True
    )
    attention_dropout: float = option(
        0.0, "the dropout probability of the attention weights", min=0, max=1, tunable=True
    )
    activation_dropout: float = option(
        0.0,
        "the dropout probability after the activation in the feed-forward layers",
        min=0,
        max=1,
        tunable=True,
        aliases=("relu_dropout",),
    )
    checkpoint_activations: bool = option(
        False, "save memory by recomputing each layer's activations in the backward pass", tunable=True
    )
    embedding_dropout: float | None = option(
        None, "the dropout probability after the embeddings (default: --dropout)", min=0, max=1, tunable=True
    )
    sliding_window: int | None = option(
        None,
        "use sliding-window attention, in which a token attends to the last N tokens, itself included "
        "(default: to all earlier tokens)",
        min=1,
        tunable=True,
    )
    full_attention_layers: list[int] = option(
        [],
        "with --sliding-window, the layers that have no window, counted from 0 and separated by commas",
        min=0,
        tunable=True,
    )
    decoder_initialization: Literal["family", "scaled"] = option(
        "family",
        "how to initialise the weights: family does it as GPT-2 does, or as fairseq does for transformer_lm; scaled "
        "draws them in proportion to the width, and aims the first layer's attention at the last few tokens",
        tunable=True,
    )

    def __post_init__(self) -> None:
        width = self.decoder_embed_dim
        # A size equal to the hidden size is stored as None, so that equal architectures have equal configs.
        self.decoder_input_dim = None if self.decoder_input_dim == width else self.decoder_input_dim
        self.decoder_output_dim = None if self.decoder_output_dim == width else self.decoder_output_dim
        if self.share_decoder_input_output_embed and self.decoder_input_dim != self.decoder_output_dim:
            raise UserError("Tied embeddings need equal --decoder-input-dim and --decoder-output-dim.")
        if set(self.rotary_scaling) not in _SCALINGS:
            raise UserError(f"--rotary-scaling takes `factor` alone, or all of {', '.join(sorted(_SCALINGS[-1]))}.")
        if self.full_attention_layers and self.sliding_window is None:
            raise UserError("--full-attention-layers needs --sliding-window. Add that, or drop the flag.")
        if max(self.full_attention_layers, default=0) >= self.decoder_layers:
            raise UserError(
                f"--full-attention-layers names layer {max(self.full_attention_layers)}, and the model's layers are "
                f"0 to {self.decoder_layers - 1}."
            )
