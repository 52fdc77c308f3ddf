"""The check that generation computes the same logits as ordinary forward passes."""

import numpy as np
import torch
from torch import nn

from lmkit.checks.subject import Failed, NotApplicable, Subject
from lmkit.distributed.device import HOST
from lmkit.generation.cache_use import reason_against_cache
from lmkit.generation.next_logits import NextLogits, is_encoder_decoder, most_positions
from lmkit.tasks.base import Task
from lmkit.tasks.common.seq2seq import Seq2SeqTask

_LONGEST, _STEPS = 64, 8


@torch.no_grad()
def generation_equals_full_passes(subject: Subject) -> str:
    """Check that each step of batched generation gives the logits of a plain forward pass over each text alone."""
    model = subject.replica(HOST).objective.model
    subject.require_causal(model)
    task, rng = subject.task, np.random.default_rng(subject.seed)
    vocabulary = len(task.dictionary)
    longest = min(most_positions(model, "target"), _LONGEST)
    steps = min(_STEPS, longest)
    texts = [rng.integers(vocabulary, size=length).tolist() for length in (longest - steps + 1, 1)]
    has_encoder = is_encoder_decoder(model, task.objective)
    sources = random_sources(model, task, rng) if has_encoder else None
    _require_token_logits(model, vocabulary, [0] if has_encoder else None)

    reason = reason_against_cache(model, HOST, (sources or texts)[0], has_encoder)
    next_logits = NextLogits(model, HOST, longest, reason is None, sources)
    origins = [0, 1]  # the index of each text's source
    for step in range(steps):
        for text, origin, found in zip(texts, origins, next_logits(texts), strict=True):
            expected = _full_pass(model, text, sources[origin] if sources else None)[0, -1].float()
            if not torch.allclose(found, expected, atol=1e-3 * float(expected[expected.isfinite()].std())):
                raise Failed(_explanation(len(text), uses_cache=reason is None))
        if step == steps // 2:  # as in beam search, a text gets two continuations
            origins = [0, 1, 1]
            next_logits.keep(origins)
            texts = [texts[origin] for origin in origins]
        texts = [[*text, int(rng.integers(vocabulary))] for text in texts]
    return "" if reason is None else f"It makes a full pass for each token, which is slow, because {reason}."


def random_sources(model: nn.Module, task: Task, rng: np.random.Generator) -> list[list[int]]:
    """Return the ids of two sources of different lengths for an encoder-decoder."""
    dictionary = task.source_dictionary if isinstance(task, Seq2SeqTask) else task.dictionary
    longest = min(most_positions(model, "source"), _LONGEST)
    return [rng.integers(len(dictionary), size=length).tolist() for length in (min(3, longest), longest)]


def _full_pass(model: nn.Module, text: list[int], source: list[int] | None) -> torch.Tensor:
    first = text if source is None else source
    inputs = {"src_tokens": [first], "src_lengths": [len(first)]}
    if source is not None:
        inputs |= {"prev_output_tokens": [text], "prev_output_lengths": [len(text)]}
    output: torch.Tensor = model(**{name: torch.tensor(value) for name, value in inputs.items()})[0]
    return output


def _require_token_logits(model: nn.Module, vocabulary: int, source: list[int] | None) -> None:
    try:
        output = _full_pass(model, [0], source)
    except TypeError as error:
        given = "src_tokens and src_lengths" if source is None else "those of a source and a target"
        raise NotApplicable(f"the model needs more inputs than {given} ({error})") from None
    if output.ndim != 3 or output.size(2) < vocabulary:
        raise NotApplicable("the model gives no logits over the vocabulary")


def _explanation(length: int, uses_cache: bool) -> str:
    found = f"After {length} tokens, generation gets other logits than a forward pass over that text alone."
    if not uses_cache:
        return f"{found} It pads its prompts on the right, so keep the padding and the other rows out of each output."
    return (
        f"{found} With the cache, a layer gets only the newest token. Take positions from `context.distances` or "
        "`layout.positions`, not from shapes. If a layer needs earlier tokens, set `supports_cache = False` on the "
        "attention class."
    )
