"""The options of the built-in bidirectional (encoder-only) model."""

from dataclasses import dataclass
from typing import Literal

from lmkit.config import option
from lmkit.errors import UserError
from lmkit.models.activations import ActivationName


@dataclass
class EncoderConfig:
    """The options of `Encoder`, the built-in bidirectional model. `--arch` replaces these defaults of RoBERTa's."""

    family: Literal["roberta", "bert", "distilbert", "modernbert"] = option(
        "roberta",
        "the model design, which --arch sets: roberta, bert and distilbert follow those models, with learned "
        "positions; modernbert has rotary positions, a gated feed-forward layer and no biases",
    )
    encoder_layers: int = option(12, "the number of transformer layers", min=1, max=4096)
    encoder_embed_dim: int = option(768, "the hidden size of the model", min=2)
    encoder_ffn_embed_dim: int = option(3072, "the inner size of the feed-forward layers", min=1)
    encoder_attention_heads: int = option(12, "the number of attention heads", min=1)
    max_positions: int | None = option(
        None,
        "the maximum input length in tokens (default: --tokens-per-sample)",
        min=1,
        tunable=True,
        aliases=("max_source_positions",),
    )
    activation_fn: ActivationName = option(
        "gelu",
        "the activation function of the feed-forward layers; gelu_accurate and gelu_fast are GELU's tanh "
        "approximation, swish is silu, and linear is no activation",
    )
    head_activation_fn: ActivationName | None = option(
        None, "the activation function of the head that predicts masked tokens (default: --activation-fn)"
    )
    encoder_normalize_before: bool = option(
        False, "normalise before each sub-layer (pre-norm) instead of after it, and once more after the last layer"
    )
    layernorm_embedding: bool = option(True, "apply a normalisation layer to the embeddings")
    num_segments: int = option(0, "the number of segment (token type) embeddings; BERT has 2", min=0)
    untie_weights_roberta: bool = option(False, "do not tie the weights of the output layer to the token embeddings")
    norm_eps: float = option(1e-5, "the epsilon of the normalisation layers", min=0, aliases=("layernorm_epsilon",))
    rotary_theta: float = option(
        10000.0, "the base (theta) of the rotary position embeddings, in models that have them", min=1
    )
    attention_window: int | None = option(
        None,
        "use sliding-window attention, in which a token attends to N tokens on each side (default: full attention)",
        min=0,
        tunable=True,
    )
    attention_windows: list[int] = option([], "one --attention-window for each layer, separated by commas", min=0)
    global_tokens: bool = option(
        False,
        "with sliding-window attention, give some tokens global attention, as Longformer does: the question in "
        "span QA, and the first token in classification",
        tunable=True,
    )
    global_attention_every: int = option(
        0, "with sliding-window attention, use full attention in every N-th layer; 0 means in none", min=0
    )
    local_rotary_theta: float | None = option(
        None, "the base of the rotary positions in sliding-window attention layers (default: --rotary-theta)", min=1
    )
    initialization: Literal["normal", "local", "auto", "overlap", "scaled"] = option(
        "normal",
        "how to initialise the weights: normal is BERT's random initialisation; local also makes the first layer "
        "attend to neighbouring tokens, which speeds up early training; auto is local when the model predicts "
        "masked tokens, and normal otherwise; overlap is like local, but one head starts out finding the tokens that "
        "two segments share, which next-sentence prediction needs (it is local for a model without segment "
        "embeddings or learned positions, with one layer or one head, or narrower than 16); scaled draws the "
        "weights in proportion to the width, and for masked tokens aims the first layer at the two neighbours",
        tunable=True,
    )
    pooling: Literal["first", "mean"] = option(
        "first",
        "the features that a classifier reads: first takes the first token's, and mean averages all tokens'; "
        "sentence_embedding has --embedding-pooling instead",
        tunable=True,
    )
    pooler_activation_fn: ActivationName = option(
        "tanh", "the activation function of the layer before a classifier", tunable=True
    )
    pooler_dropout: float = option(0.0, "the dropout probability before a classifier", min=0, max=1, tunable=True)
    dropout: float = option(
        0.1, "the dropout probability after the embeddings and after each sub-layer", min=0, max=1, tunable=True
    )
    attention_dropout: float = option(
        0.1, "the dropout probability of the attention weights", min=0, max=1, tunable=True
    )
    activation_dropout: float = option(
        0.0, "the dropout probability after the activation in the feed-forward layers", min=0, max=1, tunable=True
    )
    checkpoint_activations: bool = option(
        False, "save memory by recomputing each layer's activations in the backward pass", tunable=True
    )
    embedding_dropout: float | None = option(
        None, "the dropout probability after the embeddings (default: --dropout)", min=0, max=1, tunable=True
    )
    attention_bias: bool = option(
        False, "give the attention's linear layers a bias in the modernbert family too, which has no other biases"
    )

    def __post_init__(self) -> None:
        if self.attention_windows and len(self.attention_windows) != self.encoder_layers:
            raise UserError(f"--attention-windows needs a value for each of the {self.encoder_layers} layers.")
