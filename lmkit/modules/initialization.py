"""The initial weights of a stack."""

from typing import Any

import torch
from torch import Tensor, nn

from lmkit.kernels import rotary_angles
from lmkit.modules.heads import VocabularyHead
from lmkit.modules.spec import StackSpec
from lmkit.modules.stack import Stack

_SHARPNESS = 9  # by how much a head first prefers its neighbour to a far token, in logits
_SHARPNESS_OF_A_BIAS = 25
_CAUSAL_EMBEDDING_NORM, _MASKED_EMBEDDING_NORM = 0.6, 0.34  # of a token's vector, in `initialize_scaled`


def initialize_normal(module: nn.Module, std: float = 0.02) -> None:
    """Draw the weights of every linear layer and embedding in `module` from N(0, std²), and zero the biases."""
    for part in module.modules():
        if isinstance(part, nn.Linear | nn.Embedding):
            nn.init.normal_(part.weight, std=std)
        if isinstance(part, nn.Linear) and part.bias is not None:
            nn.init.zeros_(part.bias)


@torch.no_grad()
def initialize_local(stack: Stack) -> None:
    """Change the weights from `initialize_normal` so that attention starts out looking at nearby tokens.

    From random weights a masked model learns little but word frequencies until it has found out what "next" means.
    """
    if stack.spec.positions == "rotary":
        _aim_at_neighbours(stack)
    else:
        _attend_to_similar_positions(stack)


def _short_sinusoids(positions: int, width: int) -> Tensor:
    """Return [positions, width] sines and cosines with short wavelengths, so that only near positions are similar."""
    angles = torch.arange(positions)[:, None] * 1.5 * 30 ** -(torch.arange(width) // 2 / (width / 2))
    return (angles + torch.arange(width) % 2 * torch.pi / 2).sin()


def _attend_to_similar_positions(stack: Stack) -> None:
    """Make learned positions sinusoids, and key weights copies of the query weights (Trockman and Kolter, 2023)."""
    scale, width = 0.2, stack.spec.width
    stack.embeddings.tokens.weight.normal_(std=scale)
    if stack.spec.positions == "learned":
        table = stack.embeddings.positions.weight
        table.copy_(_short_sinusoids(len(table), width) * scale * 2**0.5)
    for name, weight in stack.named_parameters():
        if name.endswith("qkv.weight"):
            weight[width : 2 * width] = weight[:width].normal_(std=0.7 / width**0.5)


def _aim_at_neighbours(stack: Stack) -> None:
    """Make the first layer's heads attend to the offsets -1, +1, -2, +2 and so on, under rotary positions."""
    heads = torch.arange(stack.spec.heads)
    _aim_by_shared_vector(stack, (heads // 2 + 1) * (heads % 2 * 2 - 1))


def _aim_by_shared_vector(stack: Stack, offsets: Tensor) -> None:
    """Aim the first layer's heads at these offsets, by way of one vector that is added to every embedding."""
    spec, table = stack.spec, stack.embeddings.tokens.weight
    drawn = torch.randn(spec.width)
    shared = nn.functional.normalize(drawn - drawn.mean(), dim=0)
    table += shared * table.norm(dim=1).mean()
    reading = shared / (spec.width / 2) ** 0.5  # gives about 1 on any normalised embedding
    aimed = _aimed_queries_and_keys(spec, offsets, _SHARPNESS)
    for name, weight in stack.blocks[0].named_parameters():
        if name.endswith(".qkv.weight"):
            weight[: len(aimed)] += aimed[:, None] * reading


def _aimed_queries_and_keys(spec: StackSpec, offsets: Tensor, sharpness: float) -> Tensor:
    """Return the queries and then the keys with which each head prefers the token at its offset by `sharpness` logits.

    They lie in the dimensions that rotate fastest, and a head's query is its key rotated by the head's offset.
    """
    dim, pairs = spec.head_width, max(spec.head_width // 8, 1)
    fast = (torch.arange(dim) % (dim // 2) < pairs) * (sharpness * dim**0.5 / pairs) ** 0.5
    places = torch.cat([offsets, offsets.new_zeros(spec.kv_heads or spec.heads)])
    return (rotary_angles(places, dim, spec.theta_of(0)) * fast).flatten()


@torch.no_grad()
def initialize_scaled(model: nn.Module, stack: Stack, head: VocabularyHead | None) -> None:
    """Initialize a model in proportion to its width, so that it learns from its first update on at a high rate.

    Each linear layer keeps the size of its input, and those that write to the residual stream shrink with the depth.
    A model that predicts tokens also starts out reading its nearest neighbours, if it has rotary positions.
    """
    spec, tokens = stack.spec, stack.embeddings.tokens.weight
    initialize_normal(model, std=spec.width**-0.5)
    for name, weight in stack.blocks.named_parameters():
        if name.endswith(("out.weight", "down.weight")):
            weight.div_((2 * spec.layers) ** 0.5)
    tokens.mul_(_CAUSAL_EMBEDDING_NORM if spec.causal else _MASKED_EMBEDDING_NORM)
    if head is None:
        return
    if head.weight is not tokens:  # nearly zero, so that all tokens start out equally likely
        head.weight.normal_(std=0.02 * spec.width**-0.5)
    if head.dense is not None:  # with tied weights, the model then starts out predicting a token that is left unmasked
        head.dense.weight.copy_(torch.eye(spec.width))
    if spec.positions == "rotary" and spec.input_width is None:
        _aim_at_nearest(stack)


def _aim_at_nearest(stack: Stack) -> None:
    """Aim half of the first layer's heads at the previous token, and the others at the next or at earlier ones.

    The layer's bias does that if it has one, since a high learning rate wears a shared vector down sooner.
    """
    spec, heads = stack.spec, torch.arange(stack.spec.heads)
    offsets = torch.where(heads % 2 == 0, -1, -2 - heads // 2) if spec.causal else heads % 2 * 2 - 1
    biases = [bias for name, bias in stack.blocks[0].named_parameters() if name.endswith(".qkv.bias")]
    if not biases:
        _aim_by_shared_vector(stack, offsets)
    for bias in biases:
        aimed = _aimed_queries_and_keys(spec, offsets, _SHARPNESS_OF_A_BIAS)
        bias[: len(aimed)] += aimed


@torch.no_grad()
def initialize_overlap(stack: Stack) -> None:
    """Change the weights from `initialize_normal` so that the first token sees how many tokens two segments share.

    No single token says whether two segments belong together, so from random weights the gradient of BERT's sentence
    head is mostly noise. Here one head of the first layer marks the tokens that recur in the other segment, and one
    head of the second layer averages these marks over a segment. The first layer's other heads attend to near tokens.

    A stack that is too small for this, or lacks learned positions or segments, gets `initialize_local`.
    """
    spec, embeddings = stack.spec, stack.embeddings
    is_too_small = spec.layers < 2 or spec.heads < 2 or spec.width < 16
    if is_too_small or spec.positions != "learned" or spec.segments < 2 or embeddings.segments is None:
        initialize_local(stack)
        return

    # Positions, segments and tokens start in columns of their own, so that a head can read one of them alone.
    scale = 0.1
    positions = slice(0, spec.width // 4)
    segments = slice(positions.stop, positions.stop + min(spec.width // 16, spec.head_width))
    tokens = slice(segments.stop, spec.width)
    table = embeddings.positions.weight.zero_()
    table[:, positions] = _short_sinusoids(len(table), positions.stop) * scale * 2**0.5
    signs = torch.arange(segments.stop - segments.start) % 2 * 2.0 - 1
    embeddings.segments.weight.zero_()[:2, segments] = torch.stack([signs, -signs]) * scale
    embeddings.tokens.weight.normal_(std=scale)[:, : tokens.start] = 0

    first, second = stack.blocks[0].attention, stack.blocks[1].attention
    for head in range(spec.heads - 1):
        _attend_to_similar(first, spec, head, positions, sharpness=6)
    last = spec.heads - 1
    _attend_to_similar(first, spec, last, tokens, sharpness=10)
    # A token's segment is +1 or -1. This flips it, unless copies of the token in the other segment cancel the change.
    _add_attended(first, spec, last, segments, gain=-2)
    _attend_to_similar(second, spec, last, segments, sharpness=3)
    _add_attended(second, spec, last, segments, gain=2)


def _first_row(spec: StackSpec, head: int, part: int) -> int:
    """Return the row of the joint QKV weight at which a head's queries (part 0), keys (1) or values (2) start."""
    return (part * spec.heads + head) * spec.head_width


def _attend_to_similar(attention: Any, spec: StackSpec, head: int, columns: slice, sharpness: float) -> None:
    """Make a head prefer the tokens that equal the query's token in `columns`, by about `sharpness` logits."""
    dim, count = spec.head_width, columns.stop - columns.start
    rank = min(dim, count)
    orthogonal = torch.linalg.qr(torch.randn(max(dim, count), rank))[0]  # `nn.init.orthogonal_` cannot be deferred
    projection = torch.zeros(dim, spec.width)
    projection[:, columns] = (orthogonal if dim > count else orthogonal.T) * (sharpness * dim**0.5 / rank) ** 0.5
    for part in (0, 1):
        row = _first_row(spec, head, part)
        attention.qkv.weight[row : row + dim] = projection


def _add_attended(attention: Any, spec: StackSpec, head: int, columns: slice, gain: float) -> None:
    """Make a head add `gain` times the `columns` of the tokens that it attends to, to the same columns."""
    count = columns.stop - columns.start
    reading = torch.zeros(count, spec.width)
    reading[:, columns] = torch.eye(count)
    row, column = _first_row(spec, head, 2), head * spec.head_width
    attention.qkv.weight[row : row + count] = reading
    attention.out.weight[columns, column : column + count] = gain * torch.eye(count)
