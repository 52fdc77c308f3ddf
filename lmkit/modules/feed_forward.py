"""The feed-forward layer as a module of its own, for plugins that change it or use several as experts."""

from torch import Tensor, nn

from lmkit.kernels import Linear, activate, dropout_add
from lmkit.modules.layout import Layout
from lmkit.modules.spec import StackSpec


class FeedForward(nn.Module):
    """The standard feed-forward layer, `down(activation(up(x)))`. Subclass it, or use several as experts.

    `Stack(spec, feed_forward=...)` takes this class, or any other module with the same constructor and
    `forward(x, layout)`. The block applies the norm, the output dropout and the residual connection around it.

    Args:
        spec: The sizes and options of the stack. This layer reads `width`, `ffn_width`, `activation`, `gated`,
            `bias` and `activation_dropout`.
        index: The number of the block, from 0.

    Attributes:
        up: The linear layer from `width` to `ffn_width`, or to twice that if the activation is gated.
        down: The linear layer from `ffn_width` back to `width`.
    """

    def __init__(self, spec: StackSpec, index: int) -> None:
        super().__init__()
        self.spec, self.index = spec, index
        self.up, self.down = feed_forward_layers(spec)

    def forward(self, x: Tensor, layout: Layout, rows: Tensor | None = None) -> Tensor:
        """Return the layer's output, [tokens, width].

        Args:
            x: [tokens, width], the real tokens of all samples, packed.
            layout: Which sample and position each row of `x` belongs to.
            rows: If `x` holds only some of the tokens, as for an expert, their packed row numbers.
        """
        spec = self.spec
        dropout = layout.dropout_state(spec.activation_dropout, first_dropout_site(self.index) + 2, rows)
        if dropout and x.is_cpu and len(dropout.keys) != len(x):
            raise ValueError(f"x has {len(x)} of the batch's {len(dropout.keys)} tokens, so `rows` must say which")
        return self.down(dropout_add(activate(self.up(x), spec.activation, spec.gated), None, dropout))


def feed_forward_layers(spec: StackSpec) -> tuple[Linear, Linear]:
    """Return new linear layers `up` and `down`. If the activation is gated, `up` also computes the gate."""
    up_width = 2 * spec.ffn_width if spec.gated else spec.ffn_width
    return Linear(spec.width, up_width, spec.bias), Linear(spec.ffn_width, spec.width, spec.bias)


def first_dropout_site(index: int) -> int:
    """Return the id of the first of the four dropout layers in transformer block `index`.

    Each dropout layer has its own id, so that it draws its own mask. The embeddings' dropout has the id 0.
    """
    return 1 + 4 * index
