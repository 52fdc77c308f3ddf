"""The initial weights of a stack."""

import torch
from torch import nn

from lmkit.kernels import rotary_angles
from lmkit.modules.stack import Stack

_SHARPNESS = 9  # by how much a head first prefers its neighbour to a far token, in logits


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


def _attend_to_similar_positions(stack: Stack) -> None:
    """Make learned positions sinusoids, and key weights copies of the query weights (Trockman and Kolter, 2023)."""
    scale, width = 0.2, stack.spec.width
    stack.embeddings.tokens.weight.normal_(std=scale)
    if stack.spec.positions == "learned":
        table = stack.embeddings.positions.weight
        angles = torch.arange(len(table))[:, None] * 1.5 * 30 ** -(torch.arange(width) // 2 / (width / 2))
        table.copy_((angles + torch.arange(width) % 2 * torch.pi / 2).sin() * scale * 2**0.5)
    for name, weight in stack.named_parameters():
        if name.endswith("qkv.weight"):
            weight[width : 2 * width] = weight[:width].normal_(std=0.7 / width**0.5)


def _aim_at_neighbours(stack: Stack) -> None:
    """Make the first layer's heads attend to the offsets -1, +1, -2, +2 and so on, under rotary positions.

    One shared vector is added to every embedding. The query and key weights map it into the dimensions that rotate
    fastest, so that a head's query equals its key rotated by the head's offset.
    """
    spec, table = stack.spec, stack.embeddings.tokens.weight
    drawn = torch.randn(spec.width)
    shared = nn.functional.normalize(drawn - drawn.mean(), dim=0)
    table += shared * table.norm(dim=1).mean()
    reading = shared / (spec.width / 2) ** 0.5  # gives about 1 on any normalised embedding
    dim, heads = spec.head_width, torch.arange(spec.heads)
    pairs, offsets = max(dim // 8, 1), (heads // 2 + 1) * (heads % 2 * 2 - 1)
    fast = (torch.arange(dim) % (dim // 2) < pairs) * (_SHARPNESS * dim**0.5 / pairs) ** 0.5
    queries_and_keys = rotary_angles(torch.cat([offsets, 0 * offsets]), dim, spec.theta_of(0)) * fast
    for name, weight in stack.blocks[0].named_parameters():
        if name.endswith(".qkv.weight"):
            weight[: queries_and_keys.numel()] += queries_and_keys.reshape(-1, 1) * reading
