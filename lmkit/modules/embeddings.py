"""From token ids to the first layer's input."""

import math

import torch
from torch import Tensor, nn

from lmkit.kernels import dropout_add
from lmkit.modules.layout import Layout
from lmkit.modules.spec import StackSpec


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """fairseq's table: all sines, then all cosines, then a zero if the width is odd."""
    half = width // 2
    frequencies = torch.exp(torch.arange(half, device=positions.device) * (-math.log(10000) / max(half - 1, 1)))
    angles = positions[:, None] * frequencies
    return nn.functional.pad(torch.cat([angles.sin(), angles.cos()], dim=1), (0, width % 2))


class Embeddings(nn.Module):
    """Tokens and positions. To add other kinds of input, override `embed` and give the result to `Stack`."""

    def __init__(self, spec: StackSpec) -> None:
        super().__init__()
        self.spec = spec
        self.tokens = nn.Embedding(spec.vocab_size, spec.input_width or spec.width)
        projects = spec.input_width not in (None, spec.width)
        self.projection = nn.Linear(self.tokens.embedding_dim, spec.width, bias=False) if projects else nn.Identity()
        self.segments = nn.Embedding(spec.segments, spec.width) if spec.segments else None
        if spec.positions == "learned":
            self.positions = nn.Embedding(spec.max_positions + spec.position_offset, spec.width)
        self.norm = spec.make_norm() if spec.embedding_norm else nn.Identity()

    def embed(self, tokens: Tensor, layout: Layout, src_segments: Tensor | None = None, **inputs: Tensor) -> Tensor:
        """[tokens, width] from the packed ids and any other packed inputs. `src_positions` replace the usual ones."""
        positions = inputs.pop("src_positions", layout.positions) + self.spec.position_offset
        if inputs:
            raise TypeError(f"these embeddings have no use for {', '.join(inputs)}")
        x = self.tokens(tokens)
        x = self.projection(x if self.spec.embedding_scale == 1 else x * self.spec.embedding_scale)
        if self.segments is not None:  # with one kind, as in RoBERTa, segments are not told apart
            x = x + (
                self.segments(src_segments)
                if src_segments is not None and self.spec.segments > 1
                else self.segments.weight[0]
            )
        if self.spec.positions == "learned":
            x = x + self.positions(positions)
        elif self.spec.positions == "sinusoidal":
            x = x + sinusoids(positions, self.spec.width).to(x.dtype)
        return x

    def forward(self, tokens: Tensor, layout: Layout, **inputs: Tensor) -> Tensor:
        x = self.norm(self.embed(tokens, layout, **inputs))
        return dropout_add(x, None, layout.noise(self.spec.embedding_dropout, site=0))
