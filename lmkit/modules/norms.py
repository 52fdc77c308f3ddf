"""The norms of a stack. Under FSDP2 their weights arrive in half precision, while their input stays in fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkit.kernels.norm import rms_norm


class LayerNorm(nn.LayerNorm):
    """An `nn.LayerNorm` that also takes float32 input when its weights are in half precision."""

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else _as_wide_as(x, self.bias)
        return F.layer_norm(x, self.normalized_shape, _as_wide_as(x, self.weight), bias, self.eps)


class RMSNorm(nn.RMSNorm):
    """An `nn.RMSNorm` that uses lmkit's fused CPU kernel."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, _as_wide_as(x, self.weight), self.eps or 0.0)


def _as_wide_as(x: Tensor, weight: Tensor) -> Tensor:
    return weight.float() if x.dtype == torch.float32 and weight.dtype != torch.float32 else weight
