"""Embeddings, blocks and a last norm."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lmkit.errors import UserError
from lmkit.kernels import rotary_angles
from lmkit.modules.allocation import require_memory
from lmkit.modules.block import Block, SelfAttention
from lmkit.modules.embeddings import Embeddings
from lmkit.modules.flops import count_flops, stack_flops
from lmkit.modules.layout import Layout
from lmkit.modules.spec import StackSpec


def _matrix_parameters(spec: StackSpec) -> int:
    """Count the parameters of the embeddings and of the blocks' matrices, which are nearly all of a stack's."""
    attention = 2 * (spec.heads + (spec.kv_heads or spec.heads)) * spec.head_width
    feed_forward = (3 if spec.gated else 2) * spec.ffn_width
    positions = spec.max_positions if spec.positions == "learned" else 0
    tokens = spec.vocab_size * (spec.input_width or spec.width)
    return tokens + spec.width * (positions + spec.segments + spec.layers * (attention + feed_forward))


class Stack(nn.Module):
    """The transformer that every built-in model is made of."""

    def __init__(
        self, spec: StackSpec, embeddings: Embeddings | None = None, attention: type[SelfAttention] = SelfAttention
    ) -> None:
        super().__init__()
        if torch.get_default_device().type == "cpu":
            count = _matrix_parameters(spec)
            require_memory(count * torch.get_default_dtype().itemsize, f"The model's {count:,} parameters")
        self.spec = spec
        self.embeddings = embeddings or Embeddings(spec)
        self.blocks = nn.ModuleList(Block(spec, index, attention) for index in range(spec.layers))
        self.norm = spec.make_norm() if spec.final_norm else nn.Identity()
        projects = spec.output_width not in (None, spec.width)
        self.projection = nn.Linear(spec.width, spec.output_width or 0, bias=False) if projects else nn.Identity()

    def forward(
        self,
        tokens: Tensor,
        layout: Layout,
        rows: Tensor | None = None,
        states: list[Tensor] | None = None,
        **inputs: Tensor,
    ) -> Tensor:
        """The packed features, [tokens, width], of [batch, length] ids and of other inputs of that shape.

        With `rows`, only those packed rows are returned, and the last block computes no others.
        `states` collects the output of the embeddings and of each block.
        """
        spec = self.spec
        if layout.longest > spec.max_positions:
            raise UserError(
                f"The input has {layout.longest} tokens, and the model takes at most {spec.max_positions}. "
                "Split or shorten it."
            )
        count_flops(lambda: stack_flops(spec, layout))
        x = self.embeddings(layout.pack(tokens), layout, **{name: layout.pack(v) for name, v in inputs.items()})
        thetas = {spec.theta_of(index) for index in range(spec.layers)} if spec.positions == "rotary" else ()
        by_theta = {
            theta: rotary_angles(layout.positions, spec.head_width, theta, spec.rotary_scaling) for theta in thetas
        }
        for index, block in enumerate(self.blocks):
            angles = by_theta.get(spec.theta_of(index))
            if states is not None:
                states.append(x)
            wanted = rows if block is self.blocks[-1] else None
            if spec.checkpoint_activations and torch.is_grad_enabled():
                x = checkpoint(block, x, layout, angles, wanted, use_reentrant=False)
            else:
                x = block(x, layout, angles, wanted)
        if states is not None:
            states.append(x)
        if layout.cache is not None:
            layout.cache.lengths = layout.cache.lengths + layout.lengths
        return self.projection(self.norm(x))
