"""fairseq's names for the options and the weights of its `roberta`, `transformer_lm`, `transformer` and `bart`."""

from lmkit.interop.base import Link, block_links

ENCODER, DECODER = "encoder.sentence_encoder", "decoder"
SIDES = ("encoder", "decoder")
TOKENS, POSITIONS = "stack.embeddings.tokens.weight", "stack.embeddings.positions.weight"

# Options that have the same name and meaning in fairseq and in lmkit.
_SHARED = ("activation_fn", "dropout", "attention_dropout", "activation_dropout", "layernorm_embedding")
_SIZES = ("layers", "embed_dim", "ffn_embed_dim", "attention_heads", "normalize_before")
ENCODER_OPTIONS = (
    *_SHARED,
    *(f"encoder_{name}" for name in _SIZES),
    "untie_weights_roberta",
    "pooler_activation_fn",
    "pooler_dropout",
)
DECODER_OPTIONS = (
    *_SHARED,
    *(f"decoder_{name}" for name in (*_SIZES, "input_dim", "output_dim", "learned_pos")),
    "no_decoder_final_norm",
    "no_token_positional_embeddings",
    "no_scale_embedding",
    "share_decoder_input_output_embed",
)
ENCODER_DECODER_OPTIONS = (
    *_SHARED,
    *(f"{side}_{name}" for side in SIDES for name in (*_SIZES, "learned_pos")),
    "no_decoder_final_norm",
    "no_token_positional_embeddings",
    "no_scale_embedding",
    "share_decoder_input_output_embed",
    "share_all_embeddings",
)
TASK_OPTIONS = (
    "tokens_per_sample",
    "sample_break_mode",
    "add_bos_token",
    "mask_prob",
    "leave_unmasked_prob",
    "random_token_prob",
)

_BLOCK = [
    Link("attention.qkv", [f"self_attn.{part}_proj" for part in "qkv"]),
    Link("attention.out", "self_attn.out_proj"),
    Link("attention_norm", "self_attn_layer_norm"),
    Link("cross_attention.q", "encoder_attn.q_proj"),
    Link("cross_attention.kv", [f"encoder_attn.{part}_proj" for part in "kv"]),
    Link("cross_attention.out", "encoder_attn.out_proj"),
    Link("cross_attention_norm", "encoder_attn_layer_norm"),
    Link("up", "fc1"),
    Link("down", "fc2"),
    Link("ffn_norm", "final_layer_norm"),
]


def links_of(body: str, layers: int) -> list[Link]:
    """Return the `Link`s that map lmkit's module names to fairseq's, for a model with `layers` blocks.

    `body` is the prefix of fairseq's weight names: the constant `ENCODER` or `DECODER`.
    """
    return [
        *stack_links("stack", body, layers),
        Link("stack.embeddings.projection", f"{body}.project_in_dim"),
        Link("stack.projection", f"{body}.project_out_dim"),
        Link("head", "encoder.lm_head" if body == ENCODER else "decoder.output_projection"),
        Link("head.dense", "encoder.lm_head.dense"),
        Link("head.norm", "encoder.lm_head.layer_norm"),
    ]


def encoder_decoder_links(encoder_layers: int, decoder_layers: int) -> list[Link]:
    """Return the `Link`s that map the module names of lmkit's encoder-decoder to fairseq's."""
    return [
        *stack_links("encoder", "encoder", encoder_layers),
        *stack_links("decoder", "decoder", decoder_layers),
        Link("head", "decoder.output_projection"),
    ]


def stack_links(ours: str, theirs: str, layers: int) -> list[Link]:
    """Return the links of one stack, given the prefixes of its weights' names in lmkit and in fairseq."""
    return [
        Link(f"{ours}.embeddings.tokens", f"{theirs}.embed_tokens"),
        Link(f"{ours}.embeddings.positions", f"{theirs}.embed_positions"),
        Link(f"{ours}.embeddings.norm", f"{theirs}.layernorm_embedding"),
        *block_links(layers, f"{theirs}.layers", _BLOCK, stack=ours),
        Link(f"{ours}.norm", f"{theirs}.layer_norm"),
    ]


CLASSIFIER = [
    Link("pooler.dense", "classification_heads.sentence_classification_head.dense"),
    Link("classifier", "classification_heads.sentence_classification_head.out_proj"),
]
