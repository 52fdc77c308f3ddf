"""A causal model with ALiBi (Press et al., 2022): no position embeddings, and a penalty on distant keys."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

import lmkit


class AlibiAttention(lmkit.Attention):
    """Attention whose scores fall linearly with the distance, at another slope in each head."""

    def score_bias(self, distances: Tensor) -> Tensor:
        heads = torch.arange(1, self.heads + 1, device=distances.device)
        slopes = 2 ** (-8 * heads / self.heads)
        return -slopes[:, None] * distances.abs()  # [heads, distances]


@lmkit.register_model("alibi", base_arch="llama_small")
class AlibiDecoder(lmkit.Decoder):
    """Llama with ALiBi in place of rotary positions."""

    @classmethod
    def build_stack(cls, cfg: Any, spec: lmkit.StackSpec) -> lmkit.Stack:
        return lmkit.Stack(dataclasses.replace(spec, positions="none"), attention=AlibiAttention)
