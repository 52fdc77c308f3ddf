"""fairseq's names for the options and the weights of its `roberta` and `transformer_lm` models."""

from lmkit.interop.base import Link, block_links

ENCODER, DECODER = "encoder.sentence_encoder", "decoder"
TOKENS, POSITIONS = "stack.embeddings.tokens.weight", "stack.embeddings.positions.weight"

# Options that have the same name and meaning in fairseq and in lmkit.
_SHARED = ("activation_fn", "dropout", "attention_dropout", "activation_dropout", "layernorm_embedding")
_SIZES = ("layers", "embed_dim", "ffn_embed_dim", "attention_heads", "normalize_before")
ENCODER_OPTIONS = (
    *_SHARED,
    *(f"encoder_{n}" for n in _SIZES),
    "untie_weights_roberta",
    "pooler_activation_fn",
    "pooler_dropout",
)
DECODER_OPTIONS = (
    *_SHARED,
    *(f"decoder_{name}" for name in (*_SIZES, "input_dim", "output_dim", "learned_pos")),
    *(
        "no_decoder_final_norm",
        "no_token_positional_embeddings",
        "no_scale_embedding",
        "share_decoder_input_output_embed",
    ),
)
TASK_OPTIONS = (
    "tokens_per_sample",
    "sample_break_mode",
    "add_bos_token",
    "mask_prob",
    "leave_unmasked_prob",
    "random_token_prob",
)


def links_of(body: str, layers: int) -> list[Link]:
    """Return the `Link`s that map lmkit's module names to fairseq's, for a model with `layers` blocks.

    `body` is the prefix of fairseq's weight names: the constant `ENCODER` or `DECODER`.
    """
    block = [
        Link("attention.qkv", [f"self_attn.{part}_proj" for part in "qkv"]),
        Link("attention.out", "self_attn.out_proj"),
        Link("attention_norm", "self_attn_layer_norm"),
        Link("up", "fc1"),
        Link("down", "fc2"),
        Link("ffn_norm", "final_layer_norm"),
    ]
    return [
        Link("stack.embeddings.tokens", f"{body}.embed_tokens"),
        Link("stack.embeddings.projection", f"{body}.project_in_dim"),
        Link("stack.embeddings.positions", f"{body}.embed_positions"),
        Link("stack.embeddings.norm", f"{body}.layernorm_embedding"),
        *block_links(layers, f"{body}.layers", block),
        Link("stack.norm", f"{body}.layer_norm"),
        Link("stack.projection", f"{body}.project_out_dim"),
        Link("head", "encoder.lm_head" if body == ENCODER else "decoder.output_projection"),
        Link("head.dense", "encoder.lm_head.dense"),
        Link("head.norm", "encoder.lm_head.layer_norm"),
    ]


CLASSIFIER = [
    Link("pooler.dense", "classification_heads.sentence_classification_head.dense"),
    Link("classifier", "classification_heads.sentence_classification_head.out_proj"),
]
