"""The activation functions that `--activation-fn` takes, under fairseq's names."""

from typing import TYPE_CHECKING, Literal, cast

if TYPE_CHECKING:
    from lmkit.kernels import Activation

ActivationName = Literal[
    "gelu", "gelu_accurate", "gelu_fast", "relu", "relu_squared", "silu", "swish", "tanh", "linear"
]


def kernel_activation(name: str) -> "Activation":
    """Return the name that `lmkit.kernels` uses for one of fairseq's activation functions."""
    return cast("Activation", {"gelu_accurate": "gelu_tanh", "gelu_fast": "gelu_tanh", "swish": "silu"}.get(name, name))
