"""The transformer stack: embeddings, blocks and a final norm."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lmkit.errors import UserError
from lmkit.kernels import dropout_add, rotary_angles
from lmkit.modules.allocation import require_memory
from lmkit.modules.attention import Attention
from lmkit.modules.block import AttentionFactory, Block, FeedForwardFactory
from lmkit.modules.block_step import fused_steps
from lmkit.modules.cross_attention import Source, query_offsets
from lmkit.modules.embeddings import Embeddings
from lmkit.modules.feed_forward import first_dropout_site
from lmkit.modules.flops import count_flops, cross_attention_flops, stack_flops
from lmkit.modules.layout import Layout
from lmkit.modules.relative_bias import RelativeBias
from lmkit.modules.spec import StackSpec

_REPLACEABLE_LAYERS = ("attention", "cross_attention", "feed_forward")


def _matrix_parameters(spec: StackSpec) -> int:
    """Count the parameters of the embeddings and of the blocks' matrices, which are nearly all of a stack's."""
    attention = 2 * (spec.heads + (spec.kv_heads or spec.heads)) * spec.head_width
    if spec.source_width:
        attention += 4 * spec.heads * spec.head_width
    feed_forward = (3 if spec.gated else 2) * spec.ffn_width
    positions = spec.max_positions if spec.positions == "learned" else 0
    tokens = spec.vocab_size * (spec.input_width or spec.width)
    return tokens + spec.width * (positions + spec.segments + spec.layers * (attention + feed_forward))


class Stack(nn.Module):
    """The transformer that every built-in model is made of: embeddings, blocks and a final norm.

    Args:
        spec: The sizes and options.
        embeddings: The module that embeds the inputs. By default it is `Embeddings(spec)`.
        attention: A subclass of `Attention`, or a function that returns an instance. Each block calls it with
            `(spec, index)`. Use `functools.partial` to pass options of your own.
        feed_forward: The same for the feed-forward layer, such as a subclass of `FeedForward`.

    Attributes:
        spec: The sizes and options.
        embeddings: The `Embeddings`.
        blocks: An `nn.ModuleList` of the transformer blocks. Each has its `Attention` as `attention`, and either the
            linear layers `up` and `down`, or your own layer as `feed_forward`. With `spec.source_width`, each also
            has a `cross_attention`.
    """

    def __init__(
        self,
        spec: StackSpec,
        embeddings: Embeddings | None = None,
        attention: AttentionFactory = Attention,
        feed_forward: FeedForwardFactory | None = None,
    ) -> None:
        super().__init__()
        if torch.get_default_device().type == "cpu":
            count = _matrix_parameters(spec)
            require_memory(count * torch.get_default_dtype().itemsize, f"The model's {count:,} parameters")
        self.spec = spec
        self.embeddings = embeddings or Embeddings(spec)
        self.relative_bias = RelativeBias(spec) if spec.relative_buckets else None
        self.blocks = nn.ModuleList(Block(spec, index, attention, feed_forward) for index in range(spec.layers))
        self.norm = spec.make_norm() if spec.final_norm else nn.Identity()
        projects = spec.output_width not in (None, spec.width)
        self.projection = nn.Linear(spec.width, spec.output_width or 0, bias=False) if projects else nn.Identity()

    def forward(
        self,
        tokens: Tensor,
        layout: Layout,
        rows: Tensor | None = None,
        states: list[Tensor] | None = None,
        *,
        source: Source | None = None,
        **inputs: Tensor,
    ) -> Tensor:
        """Return the packed features, [tokens, width]. `layout.unpack` makes them [batch, length, width].

        Args:
            tokens: [batch, length], the right-padded ids.
            layout: The batch's layout, from `Layout.of`.
            rows: The packed rows to return. The last block then skips the others. By default all are returned.
            states: A list to which the packed output of the embeddings and of each block is appended.
            source: The encoder's output, if this is a decoder with cross-attention.
            **inputs: Other [batch, length] inputs of the embeddings, such as `src_segments`.
        """
        spec = self.spec
        if layout.longest > spec.max_positions:
            raise UserError(
                f"The input has {layout.longest} tokens, and the model takes at most {spec.max_positions}. "
                "Split or shorten it."
            )
        count_flops(lambda: stack_flops(spec, layout))
        if spec.source_width:
            if source is None:
                raise TypeError("this stack has cross-attention, so it needs the encoder's output as `source`")
            count_flops(lambda: cross_attention_flops(spec, query_offsets(layout, source), source.layout))
        elif source is not None:
            inputs["source"] = source  # type: ignore[assignment]  # a plugin's embeddings may have an input of this name
        to_source: dict[str, Any] = {"source": source} if spec.source_width else {}
        if self.relative_bias is not None:
            layout = dataclasses.replace(layout, relative_bias=self.relative_bias(layout.longest))
        x = self.embeddings(layout.pack(tokens), layout, **{name: layout.pack(v) for name, v in inputs.items()})
        thetas = {spec.theta_of(index) for index in range(spec.layers)} if spec.positions == "rotary" else ()
        by_theta = {
            theta: rotary_angles(layout.positions, spec.head_width, theta, spec.rotary_scaling) for theta in thetas
        }
        steps = fused_steps(self.blocks, x, layout)
        for index, (block, step) in enumerate(zip(self.blocks, steps, strict=True)):
            angles = by_theta.get(spec.theta_of(index))
            if states is not None:
                states.append(x)
            wanted = rows if index == len(steps) - 1 else None
            if step and layout.cache and wanted is None:
                x = step(x, layout.cache, angles)
            elif spec.checkpoint_activations and torch.is_grad_enabled():
                x = checkpoint(block, x, layout, angles, wanted, use_reentrant=False, **to_source)
            else:
                x = block(x, layout, angles, wanted, **to_source)
        if states is not None:
            states.append(x)
        if layout.cache is not None:
            layout.cache.lengths = layout.cache.lengths + layout.lengths
        final_dropout = layout.dropout_state(spec.final_dropout, first_dropout_site(spec.layers) + 1, rows)
        return self.projection(dropout_add(self.norm(x), None, final_dropout))


def plugin_layers(model: nn.Module) -> list[str]:
    """Return the names of the plugins' classes among the model's blocks, attentions and feed-forward layers."""
    stacks = [child for child in model.children() if isinstance(child, Stack)]
    classes = set()
    for block in (block for stack in stacks for block in stack.blocks):
        layers = [child for name, child in block.named_children() if name in _REPLACEABLE_LAYERS]
        classes |= {type(layer) for layer in (block, *layers)}
    return sorted({each.__name__ for each in classes if not each.__module__.startswith("lmkit.")})
