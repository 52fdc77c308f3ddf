"""The options of the bidirectional model. The defaults are those of fairseq's RoBERTa."""

from dataclasses import dataclass
from typing import Literal

from lmkit.config import option
from lmkit.errors import UserError
from lmkit.models.activations import ActivationName


@dataclass
class EncoderConfig:
    family: Literal["roberta", "bert", "distilbert", "modernbert"] = option(
        "roberta", "the kind of block; --arch sets it"
    )
    encoder_layers: int = option(12, "the number of blocks", min=1, max=4096)
    encoder_embed_dim: int = option(768, "the width", min=2)
    encoder_ffn_embed_dim: int = option(3072, "the width of the feed-forward layer", min=1)
    encoder_attention_heads: int = option(12, "the number of heads", min=1)
    max_positions: int | None = option(
        None, "the longest input (default: --tokens-per-sample)", min=1, tunable=True, aliases=("max_source_positions",)
    )
    activation_fn: ActivationName = option("gelu", "gelu_accurate and gelu_fast are the tanh approximation")
    head_activation_fn: ActivationName | None = option(None, "in the vocabulary head (default: --activation-fn)")
    encoder_normalize_before: bool = option(False, "pre-norm, with a last norm after the blocks")
    layernorm_embedding: bool = option(True, "normalise the embeddings")
    num_segments: int = option(0, "kinds of segment that have an embedding", min=0)
    untie_weights_roberta: bool = option(False, "give the output projection its own weights")
    norm_eps: float = option(1e-5, "the epsilon of the norms", min=0, aliases=("layernorm_epsilon",))
    rotary_theta: float = option(10000.0, "the base of rotary positions", min=1)
    attention_window: int | None = option(None, "in local layers, attend to N tokens on each side", min=0, tunable=True)
    attention_windows: list[int] = option([], "or one such N for each layer", min=0)
    global_tokens: bool = option(
        False, "as in Longformer, a question, or a classifier's first token, sees and is seen by all", tunable=True
    )
    global_attention_every: int = option(0, "with a window, every N-th layer still sees everything", min=0)
    local_rotary_theta: float | None = option(None, "--rotary-theta of the local layers", min=1)
    initialization: Literal["normal", "local", "auto"] = option(
        "normal", "BERT's; attention that starts out on near tokens; or that only for masked tokens", tunable=True
    )
    pooling: Literal["first", "mean"] = option("first", "the features that a text is classified by", tunable=True)
    pooler_activation_fn: ActivationName = option("tanh", "before a classifier", tunable=True)
    pooler_dropout: float = option(0.0, "before a classifier", min=0, max=1, tunable=True)
    dropout: float = option(0.1, "after the embeddings and each sub-layer", min=0, max=1, tunable=True)
    attention_dropout: float = option(0.1, "of the attention weights", min=0, max=1, tunable=True)
    activation_dropout: float = option(0.0, "after the activation", min=0, max=1, tunable=True)
    checkpoint_activations: bool = option(False, "recompute each block in the backward pass", tunable=True)
    embedding_dropout: float | None = option(
        None, "after the embeddings (default: --dropout)", min=0, max=1, tunable=True
    )

    def __post_init__(self) -> None:
        if self.attention_windows and len(self.attention_windows) != self.encoder_layers:
            raise UserError(f"--attention-windows needs a value for each of the {self.encoder_layers} layers.")
