"""Rules by which architectures derive default sizes and a learning rate from a model's width and depth."""

import math


def heads_for(width: int, head_width: int) -> int:
    """Return the number of attention heads that splits `width` into even head sizes closest to `head_width`."""
    fitting = [heads for heads in range(1, min(width, 1024) + 1) if width % (2 * heads) == 0]
    return min(fitting, key=lambda heads: abs(math.log(width / heads / head_width)), default=1)


def gated_ffn_for(width: int) -> int:
    """Return the hidden size of a gated feed-forward layer with about the parameters of a plain one of 4 * `width`."""
    return math.ceil(width * 8 / 3 / 32) * 32


def rate_for(width: int, layers: int, pre_norm: bool) -> float:
    """Return a peak learning rate for AdamW. It is lower for wider and deeper models, and much lower with post-norm."""
    rate = 3e-3 * min(128 / width, 1) ** 0.5 * min(4 / layers, 1) ** 0.5
    return float(f"{rate if pre_norm else rate / 4:.1e}")
