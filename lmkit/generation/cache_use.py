"""Deciding whether a model may generate from a key-value cache, or must make a full pass for each token."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from lmkit.distributed.device import Device
from lmkit.generation.next_logits import NextLogits
from lmkit.models.base import defines_shortcut, hooks_of
from lmkit.modules.attention import handles_cache
from lmkit.modules.block import Block

_TRIAL_LENGTH, _TRIAL_STEPS = 12, 3


def reason_against_cache(model: nn.Module, device: Device, ids: Sequence[int]) -> str | None:
    """Return why the model cannot use a cache, as a clause, or None if it can.

    A model with a plugin's modules in it is tried on a few tokens, since such a module may need earlier tokens that
    the cache does not give it. `ids` are any valid token ids.
    """
    if not defines_shortcut(model, "next_logits"):
        return f"{type(model).__name__} has a `forward` of its own and no `next_logits`"
    for block in model.modules():
        if isinstance(block, Block) and not handles_cache(block.attention):
            return f"{type(block.attention).__name__} has a `forward` of its own, or does not support the cache"
    packages = {type(module).__module__.partition(".")[0] for module in model.modules()}
    if packages <= {"lmkit", "torch"} or _cache_gives_the_same(model, device, max(ids)):
        return None
    return f"{type(model).__name__} gives other logits from a cache than from a full pass"


def _cache_gives_the_same(model: nn.Module, device: Device, highest_id: int) -> bool:
    longest = min(hooks_of(model).max_positions or _TRIAL_LENGTH, _TRIAL_LENGTH)
    steps = min(_TRIAL_STEPS, longest - 1)
    rng = np.random.default_rng(0)
    texts = [rng.integers(highest_id + 1, size=length).tolist() for length in (longest, max(longest - 4, steps + 1))]

    expected = NextLogits(model, device, longest, uses_cache=False)(texts)
    from_cache = NextLogits(model, device, longest, uses_cache=True)
    try:
        for left in range(steps, -1, -1):
            found = from_cache([text[: len(text) - left] for text in texts])
    except (RuntimeError, ValueError, IndexError):  # the shapes of a one-token step have surprised the plugin
        return False
    is_finite = expected.isfinite()  # a model may forbid some tokens
    error = (found - expected)[is_finite].abs().max() / expected[is_finite].std()
    return bool(error <= (1e-3 if device.dtype == torch.float32 else 0.2))
