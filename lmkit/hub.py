"""`lmkit.load`: a trained model with its tokenizer, ready for raw text."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lmkit.config import Config
from lmkit.config.resolve import EVALUATION, resolve
from lmkit.config.settings import settings_from
from lmkit.errors import UserError
from lmkit.plugins import import_user_dir
from lmkit.registry import TASKS
from lmkit.tasks.base import Task
from lmkit.training.checkpoint import Checkpoint
from lmkit.training.compatibility import check_architecture
from lmkit.training.inheritance import for_evaluation
from lmkit.training.objective import build_model
from lmkit.training.weights import load_exactly

Ids = Tensor | Sequence[int]


def open_model(source: str | os.PathLike[str]) -> Checkpoint:
    """Whatever a command's MODEL names."""
    return Checkpoint.read(Path(source).expanduser())


class Filling(NamedTuple):
    """As in fairseq: the text with one mask filled, the filling's probability, and the filling."""

    text: str
    probability: float
    token: str


class Handle:
    """Its methods compute no gradients; `model` is an ordinary module, in evaluation mode."""

    def __init__(self, cfg: Config, task: Task, model: nn.Module) -> None:
        self.cfg, self.task, self.model = cfg, task, model
        self.dictionary = task.dictionary

    def encode(self, text: str) -> Tensor:
        """The ids as the model takes them, special tokens included."""
        return torch.tensor(self.task.encode(text), dtype=torch.long)

    def decode(self, ids: Ids) -> str:
        """The text of the ids. Special tokens are left out, but for masks and the ends of inner lines."""
        if (checked := self._checked(ids)).ndim != 1:
            raise UserError("decode takes the ids of one text.")
        return self.task.decode(checked.tolist())

    def log_probs(self, ids: Ids | str) -> Tensor:
        """[T, V] for T ids, or [B, T, V] for B rows of equal length: the model's output at each position."""
        return self._run(ids)[0].float().log_softmax(-1)

    def extract_features(self, ids: Ids | str, return_all_hiddens: bool = False) -> Any:
        """The last layer's [T, width], or a list of that for the embeddings and for each layer."""
        if return_all_hiddens:
            return self._run(ids, features_only=True, return_all_hiddens=True)[1]
        return self._run(ids, features_only=True)[0]

    def fill_mask(self, text: str, topk: int = 5) -> list[Any]:
        """The likeliest `Filling`s of the `<mask>` in the text. With several masks, a list for each."""
        ids, mask = self.encode(text), self.dictionary.specials.get("mask")
        if self.task.objective == "causal" or mask is None:
            raise UserError(f"fill_mask needs a masked model, and this one is for {self.cfg.names['task']}.")
        places = (ids == mask).nonzero()[:, 0].tolist()
        if not places or topk < 1:
            raise UserError("fill_mask needs a text with <mask> in it, and a topk of at least 1.")
        probabilities = self.log_probs(ids)[places].exp().cpu()
        specials = set(self.dictionary.specials.values())
        probabilities[:, sorted(specials)] = -1
        best = probabilities.topk(min(topk, len(self.dictionary) - len(specials)))
        fillings = [
            [self._filling(ids, place, *choice) for choice in zip(tokens, chances, strict=True)]
            for place, tokens, chances in zip(places, best.indices.tolist(), best.values.tolist(), strict=True)
        ]
        return fillings[0] if len(places) == 1 else list(fillings)

    def _filling(self, ids: Tensor, place: int, token: int, probability: float) -> Filling:
        filled = ids.clone()
        filled[place] = token
        return Filling(self.decode(filled), probability, self.task.tokenizer.decode([token]).strip())

    def _checked(self, ids: Ids | str) -> Tensor:
        ids = self.encode(ids) if isinstance(ids, str) else torch.as_tensor(ids)
        if ids.ndim not in (1, 2) or (ids.is_floating_point() and ids.numel()):
            raise UserError(f"Ids are whole numbers of shape [T] or [B, T], not {ids.dtype} {list(ids.shape)}.")
        ids = ids.long()
        if ((ids < 0) | (ids >= len(self.dictionary))).any():
            raise UserError(f"The ids of this model run from 0 to {len(self.dictionary) - 1}. Use its encode().")
        return ids

    @torch.no_grad()
    def _run(self, ids: Ids | str, **how: bool) -> tuple[Tensor, list[Tensor]]:
        ids = self._checked(ids)
        if not ids.numel():
            raise UserError("There are no ids to run the model on.")
        tokens = ids.reshape(-1, ids.size(-1)).to(next(self.model.parameters()).device)
        lengths = tokens.new_full((len(tokens),), tokens.size(1))
        output, extra = self.model(src_tokens=tokens, src_lengths=lengths, **how)
        states = (extra or {}).get("inner_states", [])
        return (output, states) if ids.ndim == 2 else (output[0], [state[0] for state in states])


def load(
    model: str | os.PathLike[str],
    user_dir: str | os.PathLike[str] | Sequence[str] | None = None,
    device: str | torch.device | None = None,
    **overrides: Any,
) -> Handle:
    """Open a model, on the CPU unless `device` is given. `overrides` are options, as in `dropout=0.0`."""
    for path in [user_dir] if isinstance(user_dir, str | os.PathLike) else user_dir or []:
        import_user_dir(path)
    checkpoint = open_model(model)
    user = settings_from(overrides, "lmkit.load")
    cfg = resolve(EVALUATION, user, for_evaluation(checkpoint, user)).config()
    check_architecture(checkpoint, cfg)
    task = TASKS[cfg.names["task"]].target(cfg.task, checkpoint.tokenizer(), checkpoint.assets)
    module = build_model(cfg, task)
    load_exactly(module, checkpoint.model, checkpoint.source)
    return Handle(cfg, task, module.to(device).eval())
