"""`lmkit.load`: a trained model with its tokenizer, ready for raw text."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lmkit.config import Config
from lmkit.config.settings import settings_from
from lmkit.distributed.device import Device
from lmkit.errors import UserError
from lmkit.generation.config import sampling_for
from lmkit.generation.sampling import Sampling
from lmkit.generation.search import next_tokens
from lmkit.generation.streaming import stream_text
from lmkit.interop import open_model
from lmkit.models.base import LanguageModel, hooks_of
from lmkit.models.inherited import MULTI_LABEL, REGRESSION, generation_config, problem_type, stop_tokens
from lmkit.plugins import import_user_dir
from lmkit.tasks.base import Task
from lmkit.training.loaded import LoadedModel

Ids = Tensor | Sequence[int]


class Filling(NamedTuple):
    """As in fairseq: the text with one mask filled, the filling's probability, and the filling."""

    text: str
    probability: float
    token: str


class Handle:
    """A loaded model with its tokenizer, for inference. Returned by `lmkit.load`.

    Its methods compute no gradients. `model` is an ordinary module, in evaluation mode. On a GPU, the methods
    compute in bf16 if the model was trained so, and else in fp32, unless `lmkit.load` was given `bf16` or `fp16`.
    """

    def __init__(self, cfg: Config, task: Task, model: nn.Module) -> None:
        self.cfg, self.task, self.model = cfg, task, model
        self.dictionary = task.dictionary
        self._stops = frozenset(stop_tokens(task.assets, task.dictionary))

    @property
    def device(self) -> torch.device:
        """Where the model is. The methods take ids from anywhere, but `model` itself needs its inputs there."""
        return next(self.model.parameters()).device

    @property
    def _device(self) -> Device:
        return Device.at(self.device, self.cfg.common)

    def encode(self, text: str) -> Tensor:
        """The ids as the model takes them, special tokens included."""
        if not isinstance(text, str):
            raise UserError(f"encode takes one text, not a {type(text).__name__}. Call it for each text.")
        return torch.tensor(self.task.encode(text), dtype=torch.long)

    def decode(self, ids: Ids) -> str:
        """The text of the ids. Special tokens are left out, but for masks and the ends of inner lines."""
        if (checked := self._checked(ids)).ndim != 1:
            raise UserError("decode takes the ids of one text.")
        return self.task.decode(checked.tolist())

    def log_probs(self, ids: Ids | str) -> Tensor:
        """[T, V] for T ids, or [B, T, V] for B rows of equal length: the model's output at each position.

        With a classifier, classes take the place of the vocabulary; those of a whole text have no T.
        Each label of a multi-label classifier has a probability of its own, so theirs need not sum to 1.
        """
        heads = self.task.heads
        if isinstance(self.model, LanguageModel) and not (heads.vocabulary or heads.classes or heads.token_classes):
            raise UserError("This model has no head, and so no probabilities. Use extract_features, or fine-tune it.")
        problem = problem_type(self.task.assets, heads.classes)
        if problem == REGRESSION and heads.classes > 1:
            raise UserError("This model predicts numbers, not probabilities. Use lmkit-predict, or call its `model`.")
        logits = self._run(ids)[0].float()
        return nn.functional.logsigmoid(logits) if problem == MULTI_LABEL else logits.log_softmax(-1)

    def extract_features(self, ids: Ids | str, return_all_hiddens: bool = False) -> Any:
        """The last layer's [T, width], or a list of that for the embeddings and for each layer."""
        if return_all_hiddens:
            return self._run(ids, features_only=True, return_all_hiddens=True)[1]
        return self._run(ids, features_only=True)[0]

    def fill_mask(self, text: str | Sequence[str], topk: int = 5) -> list[Any]:
        """The likeliest `Filling`s of the `<mask>` in the text. With several masks, a list for each.

        For a list of texts, the result is a list of what each text gives alone.
        """
        if not isinstance(text, str):
            if not isinstance(text, Sequence) or not all(isinstance(each, str) for each in text):
                raise UserError("fill_mask takes a text, or a list of texts.")
            return [self.fill_mask(each, topk) for each in text]
        ids, mask = self.encode(text), self.dictionary.specials.get("mask")
        if mask is None or not self._predicts_tokens("masked"):
            raise UserError("fill_mask needs a masked language model, with its vocabulary head.")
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

    def generate(self, prompt: Any = "", **options: Any) -> Any:
        """The prompt with its continuation; for a list of prompts, a list. See `Sampling` for the options.

        A prompt is a text or ids, and the result is of the same kind.
        """
        is_batch = not isinstance(prompt, str | Tensor) and not (len(prompt) and isinstance(prompt[0], int))
        prompts = list(prompt) if is_batch or getattr(prompt, "ndim", 1) == 2 else [prompt]
        ids = [self.prompt_ids(each) for each in prompts]
        results = [
            each + self.continuation(before, new) if isinstance(each, str) else torch.tensor(before + new)
            for each, before, new in zip(prompts, ids, self.generate_ids(ids, self._sampling(options)), strict=True)
        ]
        return results if is_batch or getattr(prompt, "ndim", 1) == 2 else results[0]

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """The continuation, in pieces of text as they are made."""
        return self.stream_ids(self.prompt_ids(prompt), self._sampling(options))

    def prompt_ids(self, prompt: Ids | str) -> list[int]:
        if not self._predicts_tokens("causal"):
            raise UserError("Only a causal language model can generate. For a masked one, use fill_mask.")
        return self._checked(prompt).tolist() or [self.dictionary.special("eos")]

    def generate_ids(self, prompts: list[list[int]], how: Sampling, first_number: int = 0) -> list[list[int]]:
        """The new ids of each prompt, with the stop token if one was reached."""
        new: list[list[int]] = [[] for _ in prompts]
        for step in next_tokens(self.model, self._device, prompts, how, self._stops, first_number) if prompts else ():
            for number, token in step.items():
                new[number].append(token)
        return new

    def stream_ids(self, prompt: list[int], how: Sampling, number: int = 0) -> Iterator[str]:
        """The continuation of a prompt's ids, in pieces of text as they are made."""
        tokens = (step[0] for step in next_tokens(self.model, self._device, [prompt], how, self._stops, number))
        yield from stream_text(tokens, prompt, self.continuation, self._stops)

    def continuation(self, prompt: list[int], new: list[int]) -> str:
        """The text that `new` adds, without a final stop token. The prompt decides on a space between the two."""
        eos = self.dictionary.special("eos")
        if new and new[-1] in self._stops:
            new = new[:-1]
        before, whole = self.task.decode([*prompt, eos]), self.task.decode([*prompt, *new, eos])
        return whole[len(os.path.commonprefix([before, whole])) :]  # noqa: RUF071

    def _sampling(self, options: dict[str, Any]) -> Sampling:
        """Check the options as the flags of lmkit-generate are checked, and add the model's own defaults."""
        return sampling_for(generation_config(self.task.assets), settings_from(options, "generate"))

    def _predicts_tokens(self, objective: str) -> bool:
        heads = self.task.heads
        suits = (hooks_of(self.model).objective or self.task.objective or objective) == objective
        return suits and not (
            isinstance(self.model, LanguageModel) and (heads.classes or heads.token_classes or not heads.vocabulary)
        )

    def _filling(self, ids: Tensor, place: int, token: int, probability: float) -> Filling:
        filled = ids.clone()
        filled[place] = token
        return Filling(self.decode(filled), probability, self.task.tokenizer.decode([token]).strip())

    def _checked(self, ids: Ids | str) -> Tensor:
        try:
            ids = self.encode(ids) if isinstance(ids, str) else torch.as_tensor(ids)
        except UserError:
            raise
        except (TypeError, ValueError, RuntimeError):
            raise UserError("Give one text, its ids, or rows of ids that are all of one length.") from None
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
        device, tokens = self._device, ids.reshape(-1, ids.size(-1))
        inputs = device.put({"src_tokens": tokens, "src_lengths": torch.full((len(tokens),), tokens.size(1))})
        with device.precision():
            output, extra = self.model(**inputs, **how)
        states = (extra or {}).get("inner_states", [])
        return (output, states) if ids.ndim == 2 else (output[0], [state[0] for state in states])


def _check_device(device: str | torch.device) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:  # each backend fails in its own way
        reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise UserError(
            f"The device {str(device)!r} cannot be used: {reason}. Name one that this machine has, such as 'cpu'."
        ) from None


def load(
    model: str | os.PathLike[str],
    user_dir: str | os.PathLike[str] | Sequence[str] | None = None,
    device: str | torch.device | None = None,
    data: str | os.PathLike[str] | None = None,
    **overrides: Any,
) -> Handle:
    """Open a model, on the CPU unless `device` is given. `overrides` are options, as in `dropout=0.0`.

    `data` is the folder with the dictionary of a fairseq checkpoint, which has none inside it.
    """
    if device is not None:
        _check_device(device)
    for path in [user_dir] if isinstance(user_dir, str | os.PathLike) else user_dir or []:
        import_user_dir(path)
    loaded = LoadedModel.of(open_model(model, data), settings_from(overrides, "lmkit.load"))
    return Handle(loaded.cfg, loaded.task, loaded.model.to(device))
