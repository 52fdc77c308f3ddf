"""Loading a checkpoint's weights into a model: all of them, or for fine-tuning, those that fit."""

import abc
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from lmkit.checkpoint.format import Checkpoint
from lmkit.data.dictionary import Dictionary, is_filler
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.models.base import hooks_of
from lmkit.models.heads import is_optional
from lmkit.modules.deferred import materialize
from lmkit.tasks.base import Task

_BY_SYMBOL = (
    *(f"{stack}.embeddings.tokens.weight" for stack in ("stack", "encoder", "decoder")),
    "head.weight",
    "head.bias",
)


class LoadsItself(abc.ABC):
    """A model of another toolkit, which has its own rules for loading a checkpoint's weights."""

    @abc.abstractmethod
    def load_checkpoint(self, checkpoint: Checkpoint, exactly: bool) -> None:
        """Load the checkpoint's weights. `exactly` is False if they are to be fine-tuned."""


def load_exactly(module: nn.Module, weights: Mapping[str, Tensor], source: str) -> None:
    """Load all of the module's weights, which must exist and fit. Only the weights of heads may be left over."""
    own = module.state_dict()
    if missing := [name for name in own if name not in weights]:
        raise UserError(f"{source} has no weights for {_listed(missing)}. Use --finetune-from-model to add them.")
    if extra := [name for name in weights if name not in own and not is_optional(name)]:
        raise UserError(f"{source} has weights that the model lacks: {_listed(extra)}. Check --arch.")
    for name, tensor in own.items():
        if isinstance(tensor, Tensor) and tensor.shape != weights[name].shape:
            raise UserError(_misfit(name, weights[name], tensor, source))
    module.load_state_dict({name: weights[name] for name in own})


def load_pretrained(model: nn.Module, checkpoint: Checkpoint, task: Task) -> None:
    """Load every weight that the model has a place for, and report the others.

    The vocabulary may have grown. The model's `fit_weight` resizes other weights, and its `adapt_pretrained` can
    edit the saved weights first.
    """
    own, weights = model.state_dict(), dict(checkpoint.model)
    hooks = hooks_of(model)
    hooks.adapt_pretrained(weights)
    dictionary, borrowed = task.dictionary, task.pretrained_ids(checkpoint.dictionary)
    if borrowed is not None:
        weights |= {name: weights[name][list(borrowed)] for name in _BY_SYMBOL if name in weights}
        notice(f"The {len(dictionary):,} symbols of the data take embeddings of {checkpoint.source}.")
    rows = _rows_in(dictionary, checkpoint) if borrowed is None else torch.arange(len(dictionary))
    spellings = _old_spellings(task, checkpoint) if borrowed is None else {}
    loaded, resized = {}, []
    for name in (name for name in own if name in weights):
        saved, fresh = weights[name], own[name]
        sizes = (saved.shape[:1], fresh.shape[:1], saved.shape[1:])
        has_row_for_each_symbol = sizes == ((len(rows),), (len(dictionary),), fresh.shape[1:])
        if saved.shape == fresh.shape:
            if spellings and has_row_for_each_symbol and name in _BY_SYMBOL:  # new symbols have taken spare rows
                saved = _with_new_rows(saved, rows, len(fresh), spellings)
        else:
            before = len(saved)
            if has_row_for_each_symbol:
                saved = _with_new_rows(saved, rows, len(fresh), spellings)
            else:
                fitted = hooks.fit_weight(name, saved)
                if fitted is None:
                    continue
                saved = fitted
            if saved.shape != fresh.shape:
                raise UserError(_misfit(name, saved, fresh, checkpoint.source))
            resized.append(f"{name} ({before} to {len(fresh)})")
        loaded[name] = saved
    if not loaded:
        raise UserError(f"{checkpoint.source} has no weight that this model could use. Check --arch.")
    model.load_state_dict(loaded, strict=False)
    tensors = model.state_dict(keep_vars=True)  # in which tied weights are one object
    shared = {id(tensors[name]) for name in loaded}
    added = [name for name in own if id(tensors[name]) not in shared]
    renamed = {id(weights[name]) for name in loaded if name not in checkpoint.model}
    left_out = [name for name, saved in checkpoint.model.items() if name not in loaded and id(saved) not in renamed]
    notice(f"Loaded {len(loaded)} weights from {checkpoint.source}.")
    if spellings:
        notice(f"New symbols: {_listed([dictionary[index] for index in spellings], 6)}.")
        if any(spellings.values()):
            notice("A new token's embedding starts as the mean of those of the pieces that it was split into before.")
    for title, names in (("Resized", resized), ("Added, at random", added), ("Left out", left_out)):
        if names:
            notice(f"{title}: {_listed(names, 12)}.")


def new_token_ids(dictionary: Dictionary, checkpoint: Checkpoint) -> list[int]:
    """Return the ids of the data's symbols that a pretrained model lacks, be they appended or in its spare rows."""
    saved = checkpoint.dictionary
    if not checkpoint.knows_symbols or not len(saved):
        return []
    return [index for index, symbol in enumerate(dictionary.symbols) if symbol not in saved]


def _old_spellings(task: Task, checkpoint: Checkpoint) -> dict[int, list[int]]:
    """Return, for the id of each new symbol, the ids that the checkpoint's tokenizer splits its text into.

    The list is empty for a special token or a filler, and leaves out unknown tokens.
    """
    dictionary = task.dictionary
    spellings: dict[int, list[int]] = {index: [] for index in new_token_ids(dictionary, checkpoint)}
    specials = set(dictionary.specials.values())
    if ordinary := [index for index in spellings if index not in specials and not is_filler(dictionary[index])]:
        old, unk = checkpoint.tokenizer(), checkpoint.dictionary.specials.get("unk")
        for index in ordinary:
            spellings[index] = [piece for piece in old.encode(dictionary[index]) if piece != unk]
    return spellings


def _with_new_rows(saved: Tensor, rows: Tensor, size: int, spellings: Mapping[int, list[int]]) -> Tensor:
    """Return a weight with `size` rows, in which those of `saved` stand at `rows`. See `_old_spellings`.

    A new symbol starts as the mean of its old pieces, or else of all symbols. So its logit is never above the largest
    of the old ones, and the other predictions change little.
    """
    saved = materialize(saved)
    average = saved.mean(0)
    grown = average.expand(size, *saved.shape[1:]).index_copy(0, rows, saved)
    for index, pieces in spellings.items():
        grown[index] = saved[pieces].mean(0) if pieces else average
    return grown


def _rows_in(dictionary: Dictionary, checkpoint: Checkpoint) -> Tensor:
    """Return the new id of each of the checkpoint's symbols. Only special symbols that a task appended may move.

    A filler's row may go to a new symbol.
    """
    saved = checkpoint.dictionary if len(checkpoint.dictionary) else dictionary
    rows = list(range(len(saved)))
    if not checkpoint.knows_symbols and len(saved) != len(dictionary):
        raise UserError(
            f"{checkpoint.source} has {len(saved):,} symbols, and the data {len(dictionary):,}. Use its own data."
        )
    for index, symbol in enumerate(saved.symbols if checkpoint.knows_symbols else ()):
        is_spare = is_filler(symbol) and index < len(dictionary) and dictionary[index] not in saved
        if not is_spare and dictionary.symbols[index : index + 1] != [symbol]:
            appended = set(range(index, len(saved))) <= set(saved.specials.values())
            if not appended or symbol not in dictionary or len(saved) == len(dictionary):
                raise UserError(
                    f"{checkpoint.source} was trained with another dictionary than the data's: "
                    f"{saved.difference(dictionary)}. Preprocess with its tokenizer: "
                    f"lmkit-preprocess --tokenizer {checkpoint.source}"
                )
            rows[index] = dictionary.index(symbol)
    return torch.tensor(rows)


def _misfit(name: str, saved: Tensor, own: Tensor, source: str) -> str:
    return f"{name} has the shape {list(saved.shape)} in {source}, and {list(own.shape)} here. Check the sizes."


def _listed(names: Iterable[str], most: int = 4) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
