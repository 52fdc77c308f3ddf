"""A linear layer. Matrix libraries are built for many rows, and generation has one for each prompt."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkit.kernels import native

_FEW_ROWS = 8


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not torch.is_inference_mode_enabled() or x.ndim != 2 or len(x) > _FEW_ROWS or not native.applies(x):
        return F.linear(x, weight, bias)
    out = x.new_empty(x.size(0), weight.size(0))
    native.call("linear", x, weight, bias, out)
    return out


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
