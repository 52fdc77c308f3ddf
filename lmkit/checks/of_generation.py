"""The check that generation computes the same logits as ordinary forward passes."""

import numpy as np
import torch
from torch import nn

from lmkit.checks.subject import Failed, NotApplicable, Subject
from lmkit.distributed.device import HOST
from lmkit.generation.cache_use import reason_against_cache
from lmkit.generation.next_logits import NextLogits
from lmkit.models.base import hooks_of

_LONGEST, _STEPS = 64, 8


@torch.no_grad()
def generation_equals_full_passes(subject: Subject) -> str:
    """Check that each step of batched generation gives the logits of a plain forward pass over each text alone."""
    model = subject.replica(HOST).objective.model
    subject.require_causal(model)
    _replace_zeros(model)
    vocabulary = len(subject.task.dictionary)
    longest = min(hooks_of(model).max_positions or _LONGEST, _LONGEST)
    steps = min(_STEPS, longest)
    rng = np.random.default_rng(subject.seed)
    texts = [rng.integers(vocabulary, size=length).tolist() for length in (longest - steps + 1, 1)]
    _require_token_logits(model, vocabulary)

    reason = reason_against_cache(model, HOST, texts[0])
    next_logits = NextLogits(model, HOST, longest, uses_cache=reason is None)
    for _ in range(steps):
        for text, found in zip(texts, next_logits(texts), strict=True):
            expected = _full_pass(model, text)[0, -1].float()
            if not torch.allclose(found, expected, atol=1e-3 * float(expected[expected.isfinite()].std())):
                raise Failed(_explanation(len(text), uses_cache=reason is None))
            text.append(int(rng.integers(vocabulary)))
    return "" if reason is None else f"It makes a full pass for each token, which is slow, because {reason}."


def _full_pass(model: nn.Module, text: list[int]) -> torch.Tensor:
    output: torch.Tensor = model(src_tokens=torch.tensor([text]), src_lengths=torch.tensor([len(text)]))[0]
    return output


def _require_token_logits(model: nn.Module, vocabulary: int) -> None:
    try:
        output = _full_pass(model, [0])
    except TypeError as error:
        raise NotApplicable(f"the model needs more inputs than src_tokens and src_lengths ({error})") from None
    if output.ndim != 3 or output.size(2) < vocabulary:
        raise NotApplicable("the model gives no logits over the vocabulary")


def _replace_zeros(model: nn.Module) -> None:
    """Give random values to parameters that start at zero, since a closed gate would hide the layer behind it."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if not parameter.any():
            parameter.normal_(std=0.1, generator=generator)


def _explanation(length: int, uses_cache: bool) -> str:
    found = f"After {length} tokens, generation gets other logits than a forward pass over that text alone."
    if not uses_cache:
        return f"{found} It pads its prompts on the right, so keep the padding and the other rows out of each output."
    return (
        f"{found} With the cache, a layer gets only the newest token. Take positions from `context.distances` or "
        "`layout.positions`, not from shapes. If a layer needs earlier tokens, set `supports_cache = False` on the "
        "attention class."
    )
