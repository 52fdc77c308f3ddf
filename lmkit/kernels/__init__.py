"""The operations that decide speed. Each has a plain reference implementation, with the fast kernels beside it.

Tensors are packed: they have a row for each real token, and no padding.
"""

from lmkit.kernels.activation import Activation, activate
from lmkit.kernels.attention.cross import CrossMask, attend_globally, cross_attend
from lmkit.kernels.attention.dispatch import attend
from lmkit.kernels.attention.mask import AttentionMask
from lmkit.kernels.attention.padded import torch_attention
from lmkit.kernels.compiling import fusable, use_compiler
from lmkit.kernels.dropout import DropoutState, dropout_add
from lmkit.kernels.linear import Linear, linear
from lmkit.kernels.norm import rms_norm, rms_norm_heads
from lmkit.kernels.rotary import rotary_angles, rotate
from lmkit.kernels.transfer import on_host, to_device
from lmkit.kernels.vocabulary_loss import vocabulary_loss

__all__ = [
    "Activation",
    "AttentionMask",
    "CrossMask",
    "DropoutState",
    "Linear",
    "activate",
    "attend",
    "attend_globally",
    "cross_attend",
    "dropout_add",
    "fusable",
    "linear",
    "on_host",
    "rms_norm",
    "rms_norm_heads",
    "rotary_angles",
    "rotate",
    "to_device",
    "torch_attention",
    "use_compiler",
    "vocabulary_loss",
]
