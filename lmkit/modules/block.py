"""The transformer block."""

import torch
from torch import Tensor, nn

from lmkit.kernels import (
    AttentionMask,
    DropoutState,
    Linear,
    activate,
    attend,
    attend_globally,
    dropout_add,
    fusable,
    linear,
    rotate,
)
from lmkit.modules.layout import Layout
from lmkit.modules.spec import StackSpec


class SelfAttention(nn.Module):
    """Everything up to the output projection. Another attention pattern overrides `forward`."""

    def __init__(self, spec: StackSpec, index: int) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.causal = spec.heads, spec.kv_heads or spec.heads, spec.causal
        self.window = spec.window_of(index)
        self.qkv = Linear(spec.width, (self.heads + 2 * self.kv_heads) * spec.head_width, spec.bias)
        self.out = Linear(self.heads * spec.head_width, spec.width, spec.bias)
        self.global_qkv = Linear(spec.width, self.qkv.out_features, spec.bias) if spec.global_projections else None

    def forward(self, x: Tensor, layout: Layout, angles: Tensor | None, noise: DropoutState | None) -> Tensor:
        qkv = self.qkv(x)
        if angles is not None:
            qkv = rotate(qkv, angles, self.heads + self.kv_heads)
        if layout.cache is not None:
            layout.cache.store(self, qkv, layout.places_in_cache, self.heads, self.kv_heads)
            if layout.cache.lengths.any():
                return layout.cache.attend(self, qkv, self.heads, self.window)
        pattern = AttentionMask(
            layout.offsets, self.heads, self.kv_heads, self.causal, self.window, layout.global_counts
        )
        out = attend(qkv, pattern, noise)
        if layout.global_counts is None:
            return out
        rows, projection = layout.global_rows, self.global_qkv or self.qkv
        parts = [slice(out.size(1)), slice(out.size(1), None)]
        q, kv = (
            linear(tokens, projection.weight[part], None if projection.bias is None else projection.bias[part])
            for tokens, part in zip((x[rows], x), parts, strict=True)
        )
        if angles is not None:
            q, kv = rotate(q, angles[rows], self.heads), rotate(kv, angles, self.heads)
        noise = noise and layout.noise(noise.p, noise.site, rows)
        return out.index_copy(0, rows, attend_globally(q, kv, pattern, noise))


class Block(nn.Module):
    def __init__(self, spec: StackSpec, index: int, attention: type[SelfAttention] = SelfAttention) -> None:
        super().__init__()
        self.spec = spec
        self.first_site = 1 + 4 * index  # of its four dropouts; the embeddings have site 0
        self.attention_norm = spec.make_norm() if index or spec.first_norm else nn.Identity()
        self.attention = attention(spec, index)
        self.ffn_norm = spec.make_norm()
        self.up = Linear(spec.width, spec.ffn_width * (1 + spec.gated), spec.bias)
        self.down = Linear(spec.ffn_width, spec.width, spec.bias)

    def forward(self, x: Tensor, layout: Layout, angles: Tensor | None, rows: Tensor | None = None) -> Tensor:
        """[tokens, width] to the same, or to `rows` of it: nothing after attention mixes tokens."""
        spec, site = self.spec, self.first_site

        y = _normed(self.attention_norm, x) if spec.pre_norm else x
        y = self.attention(y, layout, angles, layout.noise(spec.attention_dropout, site))
        if rows is not None:
            x, y = x.index_select(0, rows), y.index_select(0, rows)
        rates = (spec.attention_output_dropout, spec.activation_dropout, spec.ffn_output_dropout)
        return self._after_attention(x, y, *(layout.noise(p, site + n, rows) for n, p in enumerate(rates, 1)))

    @fusable
    def _after_attention(self, x: Tensor, y: Tensor, *noises: DropoutState | None) -> Tensor:
        spec = self.spec
        x = dropout_add(self.attention.out(y), x, noises[0])
        x = x if spec.pre_norm else self.attention_norm(x)

        y = self.ffn_norm(x) if spec.pre_norm else x
        y = dropout_add(activate(self.up(y), spec.activation, spec.gated), None, noises[1])
        x = dropout_add(self.down(y), x, noises[2])
        return x if spec.pre_norm else self.ffn_norm(x)


@fusable
def _normed(norm: nn.Module, x: Tensor) -> Tensor:
    """With the cast that the next layer would make, so that a compiler can fuse the two."""
    y: Tensor = norm(x)
    return y.to(torch.get_autocast_dtype("cuda")) if x.is_cuda and torch.is_autocast_enabled("cuda") else y
