"""The transformer block."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lmkit.errors import UserError
from lmkit.kernels import DropoutState, activate, dropout_add, fusable
from lmkit.modules.attention import Attention
from lmkit.modules.cross_attention import CrossAttention, Source
from lmkit.modules.feed_forward import feed_forward_layers, first_dropout_site
from lmkit.modules.layout import Layout
from lmkit.modules.spec import StackSpec

AttentionFactory = Callable[[StackSpec, int], Attention]
FeedForwardFactory = Callable[[StackSpec, int], nn.Module]
SelfAttention = Attention  # the only way to this class in the first release, so plugins import it from here
_FIRST_CROSS_SITE = 2**20  # cross-attention numbers its dropout layers from here, far from those of the other layers


class Block(nn.Module):
    """Self-attention and a feed-forward layer, each with its norm, dropout and residual connection.

    In the decoder of an encoder-decoder, cross-attention to the source comes between the two.
    The built-in feed-forward layer is `up` and `down` of the block itself. A plugin's is `feed_forward`.
    """

    def __init__(
        self,
        spec: StackSpec,
        index: int,
        attention: AttentionFactory = Attention,
        feed_forward: FeedForwardFactory | None = None,
    ) -> None:
        super().__init__()
        self.spec = spec
        self.first_site = first_dropout_site(index)
        self.attention_norm = spec.make_norm() if index or spec.first_norm else nn.Identity()
        self.attention = attention(spec, index)
        self.cross_attention = CrossAttention(spec) if spec.source_width else None
        if self.cross_attention is not None:
            self.cross_attention_norm = spec.make_norm()
        self.ffn_norm = spec.make_norm()
        self.feed_forward = feed_forward(spec, index) if feed_forward else None
        if self.feed_forward is None:
            self.up, self.down = feed_forward_layers(spec)

    def forward(
        self,
        x: Tensor,
        layout: Layout,
        angles: Tensor | None,
        rows: Tensor | None = None,
        source: Source | None = None,
    ) -> Tensor:
        """Apply the transformer block to `x`, [tokens, width]: the tokens of all samples, without padding.

        `layout` says which sample each token belongs to, and `angles` are the rotary cosines and sines, or None. If
        `rows` is given, only the tokens at those indices of `x` are returned. `source` is the encoder's output.
        """
        spec, site = self.spec, self.first_site
        y = _normed(self.attention_norm, x) if spec.pre_norm else x
        dropout = layout.dropout_state(spec.attention_dropout, site)
        if rows is not None and self._can_skip_queries(y, layout):
            y = self.attention._forward_at(rows, y, layout, angles, dropout)
            return self._finish(x.index_select(0, rows), y, layout, rows)
        y = self.attention(y, layout, angles, dropout)
        if self.cross_attention is not None:
            assert source is not None
            cross_site = _FIRST_CROSS_SITE + site
            x, y = self._before_cross_attention(x, y, layout.dropout_state(spec.attention_output_dropout, cross_site))
            y = self.cross_attention(y, layout, source, layout.dropout_state(spec.attention_dropout, cross_site + 1))
        if self.feed_forward is not None:  # it may mix tokens or report a loss on them, so it gets them all
            x = self._with_custom_feed_forward(x, y, layout, self.feed_forward)
            return x if rows is None else x.index_select(0, rows)
        if rows is not None:  # nothing after attention mixes tokens
            x, y = x.index_select(0, rows), y.index_select(0, rows)
        return self._finish(x, y, layout, rows)

    def _can_skip_queries(self, y: Tensor, layout: Layout) -> bool:
        """Return whether attention may run for only the tokens that are wanted, since no later layer reads others."""
        is_last_to_mix = self.cross_attention is None and self.feed_forward is None
        return is_last_to_mix and isinstance(self.attention, Attention) and self.attention._can_skip_queries(y, layout)

    def _finish(self, x: Tensor, attended: Tensor, layout: Layout, rows: Tensor | None) -> Tensor:
        """Apply all that follows attention. `x` and `attended` have only the tokens in `rows`, if that is given."""
        spec, site = self.spec, self.first_site
        return self._after_attention(
            x,
            attended,
            layout.dropout_state(spec.attention_output_dropout, site + 1, rows),
            layout.dropout_state(spec.activation_dropout, site + 2, rows),
            layout.dropout_state(spec.ffn_output_dropout, site + 3, rows),
        )

    @fusable
    def _before_cross_attention(
        self, x: Tensor, attended: Tensor, dropout: DropoutState | None
    ) -> tuple[Tensor, Tensor]:
        """Return the residual stream after self-attention, and the input of cross-attention."""
        x = dropout_add(self.attention.out(attended), x, dropout)
        return self._between_sublayers(x, self.attention_norm, self.cross_attention_norm)

    @fusable
    def _after_attention(self, x: Tensor, attended: Tensor, *dropouts: DropoutState | None) -> Tensor:
        spec = self.spec
        x, y = self._add_attention(x, attended, dropouts[0])
        y = dropout_add(activate(self.up(y), spec.activation, spec.gated), None, dropouts[1])
        return self._add_feed_forward(x, self.down(y), dropouts[2])

    def _with_custom_feed_forward(self, x: Tensor, attended: Tensor, layout: Layout, layer: nn.Module) -> Tensor:
        spec, site = self.spec, self.first_site
        x, y = self._add_attention(x, attended, layout.dropout_state(spec.attention_output_dropout, site + 1))
        y = layer(y, layout)
        if not isinstance(y, Tensor) or y.shape != x.shape:
            raise UserError(
                f"{type(layer).__name__}.forward must return one tensor of the shape of its input, {list(x.shape)}. "
                "To report a loss as well, use lmkit.AuxiliaryLoss."
            )
        return self._add_feed_forward(x, y, layout.dropout_state(spec.ffn_output_dropout, site + 3))

    def _add_attention(self, x: Tensor, attended: Tensor, dropout: DropoutState | None) -> tuple[Tensor, Tensor]:
        """Return the residual stream after the block's last attention, and the input of the feed-forward layer."""
        if self.cross_attention is None:
            out, norm = self.attention.out, self.attention_norm
        else:
            out, norm = self.cross_attention.out, self.cross_attention_norm
        return self._between_sublayers(dropout_add(out(attended), x, dropout), norm, self.ffn_norm)

    def _between_sublayers(self, x: Tensor, last_norm: nn.Module, next_norm: nn.Module) -> tuple[Tensor, Tensor]:
        """Return the residual stream and the next sublayer's input. Post-norm ends a sublayer, pre-norm starts one."""
        if self.spec.pre_norm:
            return x, next_norm(x)
        x = last_norm(x)
        return x, x

    def _add_feed_forward(self, x: Tensor, y: Tensor, dropout: DropoutState | None) -> Tensor:
        x = dropout_add(y, x, dropout)
        return x if self.spec.pre_norm else self.ffn_norm(x)


@fusable
def _normed(norm: nn.Module, x: Tensor) -> Tensor:
    """Apply the norm, and then the cast that autocast would make next, so that a compiler can fuse the two."""
    y: Tensor = norm(x)
    return y.to(torch.get_autocast_dtype("cuda")) if x.is_cuda and torch.is_autocast_enabled("cuda") else y
