"""Checking a written model against the original: the same ids for raw text, and the same outputs for those."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lmkit.errors import RunError
from lmkit.messages import excerpt, notice, warn
from lmkit.models.base import hooks_of
from lmkit.models.inherited import problem_type, stop_tokens
from lmkit.training.loaded import LoadedModel

TOLERANCE = 1e-3  # of an output, and as much again for each unit of its size


def compare_read_back(loaded: LoadedModel, again: LoadedModel) -> None:
    """Raise unless the model that lmkit reads back from an export behaves like the original."""
    bare = _output_head(again) != _output_head(loaded)  # the format had no place for it
    compare(loaded, again.task.encode, lambda ids: outputs(again, ids, bare), "read back by lmkit", bare)
    if (classes := loaded.task.heads.classes) and not bare:
        before, after = (problem_type(each.task.assets, classes) for each in (loaded, again))
        if before != after:
            raise RunError(f"The model's problem_type is {before}, and the result's {after}. Nothing was written.")
    if loaded.task.objective == "causal" and loaded.checkpoint.knows_symbols:
        stops, kept = (stop_tokens(each.task.assets, each.task.dictionary) for each in (loaded, again))
        if set(stops) != set(kept):
            warn(f"The model stops generating at the ids {stops}, and this format can only say {kept}.")


def _output_head(loaded: LoadedModel) -> tuple[int, ...]:
    heads = loaded.task.heads
    return heads.classes, heads.token_classes


@torch.no_grad()
def outputs(loaded: LoadedModel, ids: Tensor, bare: bool = False) -> Tensor:
    how = {"features_only": True} if bare else {}
    output: Tensor = loaded.model(src_tokens=ids, src_lengths=torch.tensor([ids.size(1)]), **how)[0]
    return output


def compare(
    loaded: LoadedModel,
    encode: Callable[[str], Sequence[int]],
    run: Callable[[Tensor], Tensor],
    reader: str,
    bare: bool = False,
) -> None:
    """Raise unless a written model turns raw text into the same ids, and those into the same outputs.

    The outputs of a `bare` model are its features.
    """
    worst = 0.0
    for text in probe_texts(loaded):
        ids = loaded.task.encode(text)
        if loaded.checkpoint.knows_symbols and _fused(encode(text), loaded) != _fused(ids, loaded):
            raise RunError(f"The result, {reader}, gives other ids for {excerpt(text)}. Nothing was written.")
        tokens = torch.tensor([_as_input(ids, loaded)])
        ours, theirs = outputs(loaded, tokens, bare), run(tokens)
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, TOLERANCE, TOLERANCE):
            raise RunError(f"The result, {reader}, gives other outputs for {excerpt(text)}. Nothing was written.")
        worst = max(worst, float((ours - theirs).abs().max()))
    notice(f"Checked the result, {reader}: the same ids, and outputs within {worst:.0e}.")


def _as_input(ids: list[int], loaded: LoadedModel) -> list[int]:
    """A model that answers questions gets the text as both the question and the passage."""
    task, limit = loaded.task, hooks_of(loaded.model).max_positions or 2**62
    if task.heads.token_classes != 2:
        return ids[:limit]
    specials = set(task.dictionary.specials.values())
    words = [token for token in ids if token not in specials][: max(limit // 2 - 2, 0)]
    return [*task.special_tokens_around[0], *words, *task.separator, *words, *task.special_tokens_around[1]][:limit]


def _fused(ids: Sequence[int], loaded: LoadedModel) -> list[int]:
    """Tokenizers differ in whether unknown pieces side by side are one unknown token or several."""
    unk = loaded.task.dictionary.specials.get("unk")
    return [
        token for before, token in itertools.pairwise([None, *ids]) if token is not None and not before == token == unk
    ]


def probe_texts(loaded: LoadedModel) -> list[str]:
    """Return texts to compare on: the model's own symbols, then unusual characters and white space."""
    dictionary, tokenizer = loaded.task.dictionary, loaded.task.tokenizer
    ordinary = [index for index in range(len(dictionary)) if index not in dictionary.specials.values()]
    known = tokenizer.decode(ordinary[:: max(len(ordinary) // 24, 1)])
    mask = dictionary[dictionary.specials["mask"]] if loaded.task.objective == "masked" else "a"
    return [known, f"The naïve {mask}, of 1999.", " two  spaces\tand\n\nlines \U0001f600 "]
