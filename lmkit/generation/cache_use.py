"""Deciding whether a model may generate from a key-value cache, or must make a full pass for each token."""

import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from lmkit.distributed.device import Device
from lmkit.generation.next_logits import NextLogits, most_positions
from lmkit.messages import notice
from lmkit.models.base import defines_shortcut
from lmkit.models.language_model import LanguageModel
from lmkit.modules.attention import handles_cache
from lmkit.modules.block import Block

_TRIAL_LENGTH, _TRIAL_STEPS = 12, 3
_known_to_be_slow: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the models that have had their notice


def can_use_cache(model: nn.Module, device: Device, ids: Sequence[int], has_encoder: bool = False) -> bool:
    """Return whether the model can use a cache. If one that is built on lmkit's cannot, a notice says why, once."""
    reason = reason_against_cache(model, device, ids, has_encoder)
    was_meant_to = isinstance(model, LanguageModel) or hasattr(model, "start_decoding")
    if reason and was_meant_to and model not in _known_to_be_slow:
        _known_to_be_slow.add(model)
        notice(f"Generation makes a full pass for each token, which is slow, because {reason}.")
    return reason is None


def reason_against_cache(model: nn.Module, device: Device, ids: Sequence[int], has_encoder: bool = False) -> str | None:
    """Return why the model cannot use a cache, as a clause, or None if it can.

    A model with a plugin's modules in it is tried on a few tokens, since such a module may need earlier tokens that
    the cache does not give it. The answer holds for the present weights only, because a weight of zero hides the
    layer before it. `ids` are any valid ids of a prompt or a source.
    """
    for method in ("next_logits", "start_decoding") if has_encoder else ("next_logits",):
        if not defines_shortcut(model, method):
            return f"{type(model).__name__} has a `forward` of its own and no `{method}`"
    for block in model.modules():
        if isinstance(block, Block) and not handles_cache(block.attention):
            return f"{type(block.attention).__name__} has a `forward` of its own, or does not support the cache"
    packages = {type(module).__module__.partition(".")[0] for module in model.modules()}
    if packages <= {"lmkit", "torch"} or _cache_gives_the_same(model, device, max(ids), has_encoder):
        return None
    return f"{type(model).__name__} gives other logits from a cache than from a full pass"


def _cache_gives_the_same(model: nn.Module, device: Device, highest_id: int, has_encoder: bool) -> bool:
    longest = min(most_positions(model, "target"), _TRIAL_LENGTH)
    steps = min(_TRIAL_STEPS, longest - 1)
    rng = np.random.default_rng(0)
    texts = [rng.integers(highest_id + 1, size=length).tolist() for length in (longest, max(longest - 4, steps + 1))]
    sources = None
    if has_encoder:
        # `highest_id` is a source's, and the target's dictionary may be smaller. Every dictionary has four symbols.
        sources = [text[: most_positions(model, "source")] for text in texts]
        texts = [[token % 4 for token in text] for text in texts]
    rows = [0, 0, 1]  # as in beam search, where a hypothesis may get several continuations

    full_pass = NextLogits(model, device, longest, False, sources)
    full_pass.keep(rows)
    expected = full_pass([texts[row] for row in rows])
    try:
        from_cache = NextLogits(model, device, longest, True, sources)
        for left in range(steps, 0, -1):
            from_cache([text[: len(text) - left] for text in texts])
        from_cache.keep(rows)
        found = from_cache([texts[row] for row in rows])
    except (RuntimeError, ValueError, IndexError):  # the shapes of a one-token step have surprised the plugin
        return False
    is_finite = expected.isfinite()  # a model may forbid some tokens
    tolerance = (1e-3 if device.dtype == torch.float32 else 0.2) * expected[is_finite].std()  # 0 if the head is zero
    return bool(((found - expected)[is_finite].abs() <= tolerance).all())
