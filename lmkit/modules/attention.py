"""The self-attention layer, and the hooks through which a plugin changes it."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from lmkit.errors import UserError
from lmkit.kernels import (
    AttentionMask,
    CrossMask,
    DropoutState,
    Linear,
    attend,
    attend_globally,
    cross_attend,
    fusable,
    linear,
    native,
    rms_norm_heads,
    rotate,
)
from lmkit.kernels.attention.mask import bias_at
from lmkit.kernels.attention.padded import distances_and_visibility, split_heads
from lmkit.kernels.dropout import drop_attention_weights
from lmkit.kernels.padding import Padding
from lmkit.modules.cache import KeyValueCache
from lmkit.modules.layout import Layout
from lmkit.modules.norms import RMSNorm
from lmkit.modules.spec import StackSpec
from lmkit.modules.unchanged import is_unchanged


class AttentionContext:
    """What `Attention.attend` needs beside the queries, keys and values. Its tensors broadcast against the scores.

    Attributes:
        inputs: [batch, queries, width], the layer's input at each query, for gates and other values that depend on
            the token. With the cache, it holds only the newest token. So if you need it at the keys, set
            `supports_cache = False`; queries and keys are then always the same tokens.
        visible: [batch or 1, 1, queries, keys], true where a query may attend to a key. It accounts for padding,
            causality and the window.
        distances: [batch or 1, 1, queries, keys], the position of each key minus the position of the query.
        bias: [batch or 1, heads, queries, keys], the result of `Attention.score_bias`, or None.
        scale: The result of `Attention.score_scale`: a number, or a tensor of shape [heads, 1, 1].
    """

    def __init__(
        self,
        inputs: Callable[[], Tensor],
        visible: Tensor,
        distances: Tensor,
        bias: Tensor | None,
        scale: float | Tensor,
        dropout: tuple[DropoutState, Padding] | None = None,
    ) -> None:
        self.visible, self.distances, self.bias, self.scale = visible, distances, bias, scale
        self._inputs, self._dropout = inputs, dropout
        self._has_dropped = False

    @functools.cached_property
    def inputs(self) -> Tensor:
        """[batch, queries, width]: the layer's input at each query, padded with zeros."""
        return self._inputs()

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return the scaled and biased dot products, [batch, heads, queries, keys], with -inf for invisible keys."""
        scores = (queries @ keys.mT).to(torch.promote_types(queries.dtype, torch.float32)) * self.scale
        if self.bias is not None:
            scores = scores + self.bias
        return scores.masked_fill(~self.visible, -torch.inf)

    def dropout(self, weights: Tensor) -> Tensor:
        """Apply `--attention-dropout` to weights of shape [batch, heads, queries, keys]. Only training drops any."""
        self._has_dropped = True
        return weights if self._dropout is None else drop_attention_weights(weights, *self._dropout)


class Attention(nn.Module):
    """The self-attention of a block. Subclass it, and give the class to `Stack(spec, attention=...)`.

    Override the first of these that can express your idea. With the first three, the fused kernel still runs.

    - `score_scale`, for another factor on the scores.
    - `score_bias`, for a bias by head and relative position, as in ALiBi and T5.
    - `project`, for other queries, keys or values, as with QK-norm.
    - `attend`, for any other way from queries, keys and values to the output.

    Padding, rotary positions, dropout and the key-value cache are handled around these hooks.

    Args:
        spec: The sizes and options of the stack.
        index: The number of this block, from 0.

    Attributes:
        heads: The number of query heads.
        kv_heads: The number of key and value heads.
        head_width: The width of each head.
        causal: Whether a token attends only to itself and to earlier tokens.
        window: How many positions this layer's attention reaches to each side, or None if there is no limit.
        qkv: The joint linear layer for queries, keys and values.
        out: The output projection, which the block applies to the result of `forward`.
        supports_cache: Set it to False if a hook needs earlier tokens' inputs or queries, which the cache does not
            keep. Generation then makes a full pass for each token, as it does if you override `forward`.
    """

    supports_cache: bool = True

    def __init__(self, spec: StackSpec, index: int) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head_width = spec.heads, spec.kv_heads or spec.heads, spec.head_width
        self.causal, self.window = spec.causal, spec.window_of(index)
        self._scales_scores, self._has_qk_norm = spec.scales_scores, spec.qk_norm
        bias = spec.bias or spec.attention_bias
        self.qkv = Linear(spec.width, (self.heads + 2 * self.kv_heads) * spec.head_width, bias or spec.qkv_bias)
        self.out = Linear(self.heads * spec.head_width, spec.width, bias)
        self.global_qkv = Linear(spec.width, self.qkv.out_features, bias) if spec.global_projections else None
        if spec.qk_norm:
            self.query_norm = RMSNorm(spec.head_width, spec.norm_eps)
            self.key_norm = RMSNorm(spec.head_width, spec.norm_eps)

    def score_scale(self) -> float | Tensor:
        """Return the factor for the dot products of queries and keys: a number, or a tensor of shape [heads]."""
        return self.head_width**-0.5 if self._scales_scores else 1.0

    def score_bias(self, distances: Tensor) -> Tensor | None:
        """Return the bias that is added to the scaled scores, as [heads, n], or None for no bias.

        Args:
            distances: [n] integers, each the position of a key minus that of the query. Earlier keys are negative.
        """
        return None

    def project(self, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values, before rotary positions are applied.

        Args:
            x: [tokens, width], the real tokens of all samples, packed.
            layout: Which sample and position each row of `x` belongs to.

        Returns:
            Queries of shape [tokens, heads, head_width], and keys and values of shape [tokens, kv_heads, head_width].
        """
        by_head = self.qkv(x).unflatten(1, (-1, self.head_width))
        queries, keys, values = by_head.split([self.heads, self.kv_heads, self.kv_heads], dim=1)
        if self._has_qk_norm:
            queries, keys = _norm_each_head(self.query_norm, queries), _norm_each_head(self.key_norm, keys)
        return queries, keys, values

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, context: AttentionContext) -> Tensor:
        """Return the output of each head, [batch, heads, queries, head_width]. The default is softmax attention.

        In generation there is one query, and the keys and values include the cached ones. So take positions from
        `context.distances` and the mask from `context.visible`, never from the shapes. With `--isolate`, each
        document of a sample is a row of its own here.

        Args:
            queries: [batch, heads, queries, head_width], padded with zeros.
            keys: [batch, heads, keys, head_width]. With grouped-query attention, they are repeated for each head.
            values: [batch, heads, keys, head_width].
            context: The layer's input, the mask, the relative positions, the scale, the bias and the dropout.
        """
        weights = context.dropout(context.scores(queries, keys).softmax(-1))
        return weights.to(values.dtype) @ values

    def forward(self, x: Tensor, layout: Layout, angles: Tensor | None, dropout: DropoutState | None) -> Tensor:
        """Return the heads' outputs for packed tokens, [tokens, heads * head_width], before the output projection.

        Args:
            x: [tokens, width].
            layout: Which sample and position each row of `x` belongs to, and the cache.
            angles: [tokens, head_width], the cosines and sines of the rotary positions, or None.
            dropout: The state of the attention dropout, or None if it is off.
        """
        qkv = self._joint_projection(x, layout)
        if angles is not None:
            qkv = rotate(qkv, angles, self.heads + self.kv_heads)
        bias = self._bias_table(layout)
        mask = AttentionMask(layout.offsets, self.heads, self.kv_heads, self.causal, self.window, layout.global_counts)
        if layout.global_counts is not None:
            self._require_plain()
            return self._with_global_rows(attend(qkv, mask, dropout), x, layout, mask, angles, dropout)
        if layout.cache is not None:
            is_step = layout.cache.lengths.any()
            if is_step and not self._overrides("attend"):
                return layout.cache.attend(self, self._rescaled(qkv), self.heads, self.kv_heads, self.window, bias)
            layout.cache.store(self, qkv, layout.places_in_cache, self.heads, self.kv_heads)
            if is_step:
                return self._attend_to_cache(x, qkv, layout.cache, bias)
        if self._overrides("attend"):
            return self._attend_padded(x, qkv, mask, dropout, bias)
        return attend(self._rescaled(qkv), mask, dropout, bias)

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Attention, method)

    def _joint_projection(self, x: Tensor, layout: Layout) -> Tensor:
        if not self._overrides("project"):
            if not self._has_qk_norm:
                return self.qkv(x)
            if is_unchanged(self.query_norm, RMSNorm) and is_unchanged(self.key_norm, RMSNorm):
                return rms_norm_heads(self.qkv(x), self._head_gains(), self.query_norm.eps or 0.0)
        parts = self.project(x, layout)
        expected = [[len(x), heads, self.head_width] for heads in (self.heads, self.kv_heads, self.kv_heads)]
        if (shapes := [list(part.shape) for part in parts]) != expected:
            raise UserError(
                f"{type(self).__name__}.project returns the shapes {shapes}. They must be {expected}. "
                "For other values that depend on the token, such as gates, use `context.inputs` in `attend`."
            )
        return torch.cat([part.to(parts[2].dtype) for part in parts], dim=1).flatten(1)

    def _head_gains(self) -> Tensor:
        """Return the weights of the query and key norms with a row for each head, [heads + kv_heads, head_width]."""
        queries, keys = self.query_norm.weight.expand(self.heads, -1), self.key_norm.weight.expand(self.kv_heads, -1)
        return torch.cat([queries, keys])

    def _bias_table(self, layout: Layout) -> Tensor | None:
        """Return `score_bias` plus the stack's own bias for every distance in the batch, [heads, 2 * reach + 1]."""
        if not self._overrides("score_bias"):
            return layout.relative_bias
        distances = torch.arange(1 - layout.longest, layout.longest, device=layout.device)
        table = self.score_bias(distances)
        if table is None:
            return layout.relative_bias
        if table.shape not in ((self.heads, len(distances)), (1, len(distances)), (len(distances),)):
            raise UserError(
                f"{type(self).__name__}.score_bias returns the shape {list(table.shape)}. "
                f"It must be [heads, distances], here [{self.heads}, {len(distances)}]."
            )
        return table.expand(self.heads, -1) if layout.relative_bias is None else table + layout.relative_bias

    def _rescaled(self, qkv: Tensor) -> Tensor:
        """Multiply the queries so that a kernel's usual scale of `head_width ** -0.5` comes to `score_scale()`."""
        if self._scales_scores and not self._overrides("score_scale"):
            return qkv
        by_head = qkv.unflatten(1, (-1, 1, self.head_width))
        queries = by_head[:, : self.heads] * (self._scale() * self.head_width**0.5)
        return torch.cat([queries.to(qkv.dtype), by_head[:, self.heads :]], dim=1).flatten(1)

    def _scale(self) -> float | Tensor:
        scale = self.score_scale()
        return scale.reshape(-1, 1, 1) if isinstance(scale, Tensor) else scale

    def _attend_padded(
        self, x: Tensor, qkv: Tensor, mask: AttentionMask, dropout: DropoutState | None, bias: Tensor | None
    ) -> Tensor:
        """Call a subclass's `attend` on whole sequences."""
        lengths = np.diff(mask.offsets)
        padding = Padding(lengths[lengths > 0], qkv.device)
        distances, visible = distances_and_visibility(mask, padding)
        context = self._context(
            lambda: padding.pad(x), visible, distances, bias, (dropout, padding) if dropout else None
        )
        queries, keys, values = split_heads(padding.pad(qkv), mask)
        out = self._call_attend(queries, keys, values, context)
        if dropout and not context._has_dropped:
            raise UserError(
                f"The attention dropout is {dropout.p:g}, but {type(self).__name__}.attend does not apply it. "
                "Pass the attention weights through context.dropout(weights), or add --attention-dropout 0."
            )
        return padding.pack_heads(out)

    def _attend_to_cache(self, x: Tensor, qkv: Tensor, cache: KeyValueCache, bias: Tensor | None) -> Tensor:
        """Call a subclass's `attend` for one generation step, in which each row's newest token sees the cached ones."""
        keys, values = cache.read(self, len(qkv))
        distances, visible = cache.distances_and_visibility(self.window, qkv.device)
        queries = qkv[:, : self.heads * self.head_width].reshape(len(qkv), self.heads, 1, self.head_width)
        context = self._context(lambda: x[:, None], visible, distances, bias, None)
        return self._call_attend(queries, keys, values, context).flatten(1)

    def _context(
        self,
        inputs: Callable[[], Tensor],
        visible: Tensor,
        distances: Tensor,
        table: Tensor | None,
        dropout: tuple[DropoutState, Padding] | None,
    ) -> AttentionContext:
        bias = None if table is None else bias_at(table, distances)
        return AttentionContext(inputs, visible, distances[:, None], bias, self._scale(), dropout)

    def _call_attend(self, queries: Tensor, keys: Tensor, values: Tensor, context: AttentionContext) -> Tensor:
        if (group := self.heads // self.kv_heads) > 1:
            keys, values = keys.repeat_interleave(group, dim=1), values.repeat_interleave(group, dim=1)
        out = self.attend(queries, keys, values, context)
        if out.ndim != 4 or (len(out), out.size(2)) != (len(queries), queries.size(2)):
            raise UserError(
                f"{type(self).__name__}.attend returns the shape {list(out.shape)}. "
                f"It must be [batch, heads, queries, head_width], here {list(queries.shape)}."
            )
        return out

    def _require_plain(self) -> None:
        hooks = ("score_scale", "score_bias", "project", "attend")
        if self._has_qk_norm or any(self._overrides(hook) for hook in hooks):
            raise UserError(
                f"{type(self).__name__} changes the attention, which Longformer's global tokens would bypass. "
                "Add --no-global-tokens, and leave `src_global` out of the batch."
            )

    def _with_global_rows(
        self,
        out: Tensor,
        x: Tensor,
        layout: Layout,
        mask: AttentionMask,
        angles: Tensor | None,
        dropout: DropoutState | None,
    ) -> Tensor:
        """Replace the rows of the global tokens in `out` by their attention to the whole sequence."""
        rows = layout.global_rows
        q, kv = self._project_apart(self.global_qkv or self.qkv, x, rows, angles)
        if dropout:
            dropout = layout.dropout_state(dropout.p, dropout.site, rows)
        return out.index_copy(0, rows, attend_globally(q, kv, mask, dropout))

    def _project_apart(self, qkv: Linear, x: Tensor, rows: Tensor, angles: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the queries of the tokens in `rows`, and the keys and values of all tokens, with rotary positions."""
        sizes = [self.heads * self.head_width, 2 * self.kv_heads * self.head_width]
        weights, biases = qkv.weight.split(sizes), (None, None) if qkv.bias is None else qkv.bias.split(sizes)
        q, kv = linear(x.index_select(0, rows), weights[0], biases[0]), linear(x, weights[1], biases[1])
        if angles is None:
            return q, kv
        return rotate(q, angles[rows], self.heads), rotate(kv, angles, self.kv_heads)

    def _can_skip_queries(self, x: Tensor, layout: Layout) -> bool:
        """Return whether `_forward_at` applies: this is lmkit's own layer on a CPU, and each token sees all others."""
        if not (is_unchanged(self, Attention) and is_unchanged(self.qkv, Linear) and native.applies(x)):
            return False
        sees_all = not self.causal and self.window is None and layout.global_counts is None and layout.cache is None
        has_plain_scores = self._scales_scores and not self._has_qk_norm and layout.relative_bias is None
        return sees_all and has_plain_scores and self.heads == self.kv_heads

    def _forward_at(
        self, rows: Tensor, x: Tensor, layout: Layout, angles: Tensor | None, dropout: DropoutState | None
    ) -> Tensor:
        """Return `forward(x, layout, angles, dropout)[rows]`, without computing the other tokens' queries."""
        ascending, order = rows.sort()
        q, kv = self._project_apart(self.qkv, x, ascending, angles)
        if dropout:
            dropout = layout.dropout_state(dropout.p, dropout.site, ascending)
        mask = CrossMask(np.searchsorted(ascending.numpy(), layout.offsets), layout.offsets, self.heads)
        out = cross_attend(q, kv, mask, dropout)
        return out if torch.equal(ascending, rows) else out.index_select(0, order.argsort())


@fusable
def _norm_each_head(norm: nn.Module, x: Tensor) -> Tensor:
    """Apply the norm to each head of `x`, [tokens, heads, head_width], in at least float32."""
    rows = x.flatten(0, 1).to(torch.promote_types(x.dtype, torch.float32))
    normed: Tensor = norm(rows)
    return normed.view(x.shape).to(x.dtype)


def handles_cache(attention: nn.Module) -> bool:
    """Return whether this layer can generate from a key-value cache. One with a `forward` of its own cannot."""
    if not isinstance(attention, Attention) or "forward" in vars(attention):
        return False
    return attention.supports_cache and type(attention).forward is Attention.forward
