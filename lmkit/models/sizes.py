"""Defaults that follow from a model's sizes, for presets."""

import math


def heads_for(width: int, head_width: int) -> int:
    """The number of heads whose even width comes nearest to `head_width`."""
    fitting = [heads for heads in range(1, min(width, 1024) + 1) if width % (2 * heads) == 0]
    return min(fitting, key=lambda heads: abs(math.log(width / heads / head_width)), default=1)


def gated_ffn_for(width: int) -> int:
    """About the parameters of a plain feed-forward layer four times as wide."""
    return math.ceil(width * 8 / 3 / 32) * 32


def rate_for(width: int, layers: int, pre_norm: bool) -> float:
    """A peak rate for AdamW. Wider and deeper models need less, and post-norm ones much less."""
    rate = 3e-3 * min(128 / width, 1) ** 0.5 * min(4 / layers, 1) ** 0.5
    return float(f"{rate if pre_norm else rate / 4:.1e}")
