"""`lmkit.load`: a trained model with its tokenizer, ready for raw text."""

import os
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lmkit.config import Config
from lmkit.config.settings import settings_from
from lmkit.distributed.device import Device
from lmkit.errors import UserError
from lmkit.generation.beam import Hypothesis, search
from lmkit.generation.config import resolve_search, with_model_defaults
from lmkit.generation.next_logits import is_encoder_decoder
from lmkit.generation.options import Search
from lmkit.generation.rules import is_from_transformers
from lmkit.generation.sampling import Sampling
from lmkit.generation.search import next_tokens
from lmkit.generation.streaming import stream_text
from lmkit.inference.chat import Chat
from lmkit.inference.embedding import embed_texts
from lmkit.inference.ensemble import check_same_tokens, members_of
from lmkit.inference.scoring import score_texts
from lmkit.inference.text_lists import refuse_table
from lmkit.inference.translation import translate_texts
from lmkit.interop import open_model
from lmkit.interop.fairseq.reading import as_native
from lmkit.models.base import hooks_of
from lmkit.models.inherited import MULTI_LABEL, REGRESSION, generation_config, problem_type, stop_tokens
from lmkit.models.language_model import LanguageModel
from lmkit.plugins import import_user_dir
from lmkit.tasks.base import Task
from lmkit.training.loaded import LoadedModel, without_unknown_criterion

Ids = Tensor | Sequence[int]


class Filling(NamedTuple):
    """One guess of `Handle.fill_mask`: the text with the mask filled in, the guess's probability, and its token."""

    text: str
    probability: float
    token: str


class Handle:
    """A loaded model with its tokenizer, for inference. Returned by `lmkit.load`.

    Its methods compute no gradients. `model` is an ordinary module, in evaluation mode. On a GPU, the methods
    compute in bf16 if the model was trained so, and else in fp32, unless `lmkit.load` was given `bf16` or `fp16`.

    Attributes:
        model: The model, an `nn.Module`.
        task: The model's `Task`, which has the tokenizer and no data.
        dictionary: The `Dictionary` of the model's tokens.
        cfg: The options that the model was built with, by section, as in `cfg.model` and `cfg.task`.
    """

    def __init__(self, cfg: Config, task: Task, model: nn.Module) -> None:
        self.cfg, self.task, self.model = cfg, task, model
        self.dictionary = task.dictionary
        self._stops = frozenset(stop_tokens(task.assets, task.dictionary))
        self._other_models: list[nn.Module] = []

    @property
    def models(self) -> list[nn.Module]:
        """All the models of an ensemble, of which `model` is the first. `generate` and `translate` use them all."""
        return [self.model, *self._other_models]

    @property
    def device(self) -> torch.device:
        """The model's device. The handle's methods move their inputs there, but `model` itself does not."""
        return next(self.model.parameters()).device

    @property
    def _device(self) -> Device:
        return Device.at(self.device, self.cfg.common)

    def encode(self, text: str) -> Tensor:
        """Return the token ids of a text, [T], with the special tokens that the model expects."""
        if not isinstance(text, str):
            raise UserError(f"encode takes one text, not a {type(text).__name__}. Call it for each text.")
        return torch.tensor(self.task.encode(text), dtype=torch.long)

    def decode(self, ids: Ids) -> str:
        """Return the text of token ids, without the beginning, padding and final end-of-sentence tokens.

        Any other end-of-sentence token becomes a newline. Mask tokens are kept. For an encoder-decoder, `decode` takes
        a target's ids and `encode` gives a source's, so with two dictionaries neither is the inverse of the other.
        """
        if (checked := self._checked(ids)).ndim != 1:
            raise UserError("decode takes the ids of one text.")
        return self.task.decode(checked.tolist())

    def log_probs(self, ids: Ids | str) -> Tensor:
        """Return the model's log-probabilities at each position: [T, V] for a text or T ids, [B, T, V] for [B, T] ids.

        A token classifier has classes in place of the vocabulary V, and a text classifier also lacks the dimension T.
        The labels of a multi-label classifier are independent, so their probabilities need not sum to 1.
        """
        heads = self.task.heads
        if isinstance(self.model, LanguageModel) and not (heads.vocabulary or heads.classes or heads.token_classes):
            raise UserError("This model has no head, and so no probabilities. Use extract_features, or fine-tune it.")
        problem = problem_type(self.task.assets, heads.classes)
        if problem == REGRESSION and heads.classes > 1:
            raise UserError("This model predicts numbers, not probabilities. Use lmkit-predict, or call its `model`.")
        logits = self._run(ids)[0].float()
        return nn.functional.logsigmoid(logits) if problem == MULTI_LABEL else logits.log_softmax(-1)

    def score(
        self, texts: str | Sequence[str], contexts: str | Sequence[str] | None = None, batch_size: int | None = None
    ) -> Any:
        """Return a text's log-probability in nats. For a list of texts, return a list.

        A causal model gives the probability that the text continues its context, with no end token after it. A masked
        model gives the pseudo-log-likelihood: each token of the text is masked in turn. An encoder-decoder gives the
        probability of the text as the whole target of its context. A text that is too long is scored in windows.

        Args:
            texts: One text, or a list of texts.
            contexts: What comes before each text and is not scored, or one such string for all texts. Nothing is put
                between the two, so a text usually starts with a space.
            batch_size: The most sequences to run at once. It changes only the speed and the memory.
        """
        return score_texts(self, texts, contexts, batch_size)

    def extract_features(self, ids: Ids | str, return_all_hiddens: bool = False) -> Any:
        """Return the last layer's features for a text or T ids, as [T, width].

        With `return_all_hiddens`, return a list: the output of the embeddings, and then that of each block.
        """
        if return_all_hiddens:
            return self._run(ids, features_only=True, return_all_hiddens=True)[1]
        return self._run(ids, features_only=True)[0]

    def embed(self, texts: str | Iterable[str], prompt: str | None = None) -> Tensor:
        """Return the embeddings of texts, as float32 on the CPU: [size] for one text, and [texts, size] for a list.

        A model that was not made for embeddings gives the mean of its tokens' features. A text that is too long is
        truncated, with a warning.

        Args:
            texts: One text, or a list of texts. They are run in batches of similar length.
            prompt: The text to put before each, such as "query: ". By default it is the model's own, if it has one.
        """
        return embed_texts(self.models, self.task, self._device, texts, prompt)

    def fill_mask(self, text: str | Sequence[str], topk: int = 5) -> list[Any]:
        """Return the `topk` likeliest tokens for the `<mask>` in a text, each as `(text, probability, token)`.

        With several masks, return such a list for each mask. For a list of texts, return a list of their results.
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
        """Continue a prompt, and return it together with its continuation. For a list of prompts, return a list.

        Args:
            prompt: A text or token ids. The result is of the same kind.
            **options: The flags of `lmkit-generate`, such as `max_new_tokens`, `temperature`, `top_p`, `seed` and
                `beam`. With `nbest` above 1, each prompt's result is a list, the best first.
        """
        refuse_table(prompt, "generate")
        if isinstance(prompt, str | Tensor):
            is_batch = getattr(prompt, "ndim", 1) == 2
        else:
            is_batch = not len(prompt) or not isinstance(prompt[0], Integral)
        prompts = list(prompt) if is_batch else [prompt]
        ids = [self.prompt_ids(each) for each in prompts]
        how, results = self._sampling(options), []
        for each, before, found in zip(prompts, ids, self._continuations(ids, how), strict=True):
            wholes = [
                each + self.continuation(before, new) if isinstance(each, str) else torch.tensor(before + new)
                for new in found
            ]
            results.append(wholes if isinstance(how, Search) and how.nbest > 1 else wholes[0])
        return results if is_batch else results[0]

    def chat(self, messages: str | Sequence[Any], **options: Any) -> Any:
        """Return the text of the model's answer in a conversation. For a list of conversations, return a list.

        Args:
            messages: A list of dicts with "role" ("system", "user" or "assistant") and "content", of which the last is
                the user's. A text stands for one message of the user.
            **options: Those of `generate`. By default, an answer has at most 512 tokens.
        """
        return self._chat(options).reply(messages)

    def translate(self, texts: str | Sequence[str], batch_size: int | None = None, **options: Any) -> Any:
        """Return an encoder-decoder's output for a text, such as its translation or summary. For a list, return a list.

        Args:
            texts: One text, or a list of texts. A blank text gives an empty output.
            batch_size: The most texts to decode at once. It changes only the speed and the memory.
            **options: The flags of `lmkit-generate` for the search, such as `beam`, `max_new_tokens`, `lenpen` and
                `sampling`, and also `truncate_source` and `source_prefix`. With `nbest` above 1, each text's result is
                a list, the best first. For data that was tokenised outside lmkit, `tokenizer="moses"`,
                `bpe="subword_nmt"` and `bpe_codes` take raw text and give raw text.
        """
        if not self._has_encoder:
            raise UserError("translate needs an encoder-decoder. For a causal model use generate, else fill_mask.")
        if isinstance(texts, str):
            return self.translate([texts], batch_size, **options)[0]
        refuse_table(texts, "translate")
        texts = list(texts) if isinstance(texts, Iterable) else [texts]
        if not all(isinstance(text, str) for text in texts):
            raise UserError("translate takes a text, or a list of texts.")
        if batch_size is not None and (not isinstance(batch_size, int) or batch_size < 1):
            raise UserError(f"translate: batch_size is {batch_size!r}, but must be a whole number of at least 1.")
        return translate_texts(self.models, self.task, self._device, texts, batch_size, options)

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """Yield the continuation of a prompt in pieces of text, as they are made. It takes `generate`'s options."""
        return self.stream_ids(self.prompt_ids(prompt), self._sampling(options))

    def prompt_ids(self, prompt: Ids | str) -> list[int]:
        """Return the token ids from which generation starts, for a prompt that is a text or ids."""
        if self._has_encoder:
            raise UserError("This model is an encoder-decoder, which does not continue a prompt. Use translate.")
        if not self._predicts_tokens("causal"):
            raise UserError("Only a causal language model can generate. For a masked one, use fill_mask.")
        return self._checked(prompt).tolist() or [self.dictionary.special("eos")]

    def generate_ids(self, prompts: list[list[int]], how: Sampling, first_number: int = 0) -> list[list[int]]:
        """Return the generated ids for each prompt's ids, including the stop token if one was reached.

        Args:
            prompts: The token ids of each prompt.
            how: The sampling options.
            first_number: The number of the first prompt among all prompts. A prompt's draws depend on its number.
        """
        return [found[0] for found in self._continuations(prompts, how, first_number)]

    def stream_ids(self, prompt: list[int], how: Sampling, number: int = 0) -> Iterator[str]:
        """Yield the continuation of a prompt's token ids in pieces of text, with the sampling options `how`.

        `number` is the prompt's index among all prompts. Together with the seed, it determines the random numbers.
        """
        if isinstance(how, Search) and how.nbest > 1:
            raise UserError("Only one text can be streamed. Drop nbest, or use generate.")
        if isinstance(how, Search) or self._other_models:  # the best text is known only when the search has ended
            yield self.continuation(prompt, self.generate_ids([prompt], how, number)[0])
            return
        tokens = (step[0] for step in next_tokens(self.model, self._device, [prompt], how, self._stops, number))
        yield from stream_text(tokens, prompt, self.continuation, self._stops)

    def continuation(self, prompt: list[int], new: list[int]) -> str:
        """Return the text that the ids `new` add to the ids `prompt`, with any leading space and no stop token."""
        eos = self.dictionary.special("eos")
        if new and new[-1] in self._stops:
            new = new[:-1]
        before, whole = self.task.decode([*prompt, eos]), self.task.decode([*prompt, *new, eos])
        return whole[len(os.path.commonprefix([before, whole])) :]  # noqa: RUF071

    def _chat(self, options: dict[str, Any]) -> Chat:
        return Chat(self, resolve_search(settings_from(options, "chat")))

    def _sampling(self, options: dict[str, Any]) -> Sampling:
        """Check the options as the flags of lmkit-generate are checked, and add the model's own defaults."""
        resolved = resolve_search(settings_from(options, "generate"))
        return with_model_defaults(resolved, generation_config(self.task.assets))

    def _continuations(self, prompts: list[list[int]], how: Sampling, first_number: int = 0) -> list[list[list[int]]]:
        """Return the new ids of each prompt's continuations, of which only `nbest` gives more than one."""
        if isinstance(how, Search) or self._other_models:
            numbers = range(first_number, first_number + len(prompts))
            found = search(self.models, self.task, self._device, prompts, Search(**vars(how)), numbers=numbers)
            return [[self._without_forced_end(each) for each in hypotheses] for hypotheses in found]
        new: list[list[int]] = [[] for _ in prompts]
        if prompts:
            for step in next_tokens(self.model, self._device, prompts, how, self._stops, first_number):
                for number, token in step.items():
                    new[number].append(token)
        return [[ids] for ids in new]

    def _without_forced_end(self, hypothesis: Hypothesis) -> list[int]:
        """Return the ids, less the end token that fairseq's rules add after the last one that the limit allows."""
        tokens = hypothesis.tokens
        is_added = hypothesis.is_cut and not is_from_transformers(self.task.assets)
        return tokens[:-1] if is_added and tokens and tokens[-1] in self._stops else tokens

    @property
    def _has_encoder(self) -> bool:
        return is_encoder_decoder(self.model, self.task.objective)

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
            if getattr(self.task, "source_dictionary", self.dictionary) is not self.dictionary:
                raise UserError(
                    f"This model has two dictionaries, and a target's ids run from 0 to {len(self.dictionary) - 1}. "
                    "encode gives those of a source, which task.source_tokenizer.decode turns back into text."
                )
            raise UserError(f"The ids of this model run from 0 to {len(self.dictionary) - 1}. Use its encode().")
        return ids

    @torch.no_grad()
    def _run(self, ids: Ids | str, **how: bool) -> tuple[Tensor, list[Tensor]]:
        if self._has_encoder:
            raise UserError(
                "This model is an encoder-decoder, which needs a target too. Use translate, or its `model`."
            )
        if self._other_models:
            raise UserError("An ensemble can only generate and translate. Load one of its models for this.")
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
    model: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    user_dir: str | os.PathLike[str] | Sequence[str] | None = None,
    device: str | torch.device | None = None,
    data: str | os.PathLike[str] | None = None,
    **overrides: Any,
) -> Handle:
    """Load a model with its tokenizer, for inference, and return it as a `Handle`.

    Args:
        model: An lmkit or fairseq checkpoint, a Hugging Face folder, or `hf:NAME` for a model of the hub. An
            ensemble is a list of these, or a text such as "a.pt:b.pt".
        user_dir: The plugin, or a list of the plugins, that the model needs.
        device: Where to put the model. By default it is on the CPU.
        data: The folder with the dictionary of a fairseq checkpoint, which does not contain it.
        **overrides: Options that replace the checkpoint's, as in `dropout=0.0`.
    """
    if device is not None:
        _check_device(device)
    for path in [user_dir] if isinstance(user_dir, str | os.PathLike) else user_dir or []:
        import_user_dir(path)
    names, settings = members_of(model), settings_from(overrides, "lmkit.load")
    checkpoints = (as_native(open_model(name, data), os.fspath(data) if data else None, "lmkit.load") for name in names)
    members = (LoadedModel.of(without_unknown_criterion(checkpoint), settings) for checkpoint in checkpoints)
    first = next(members)
    handle = Handle(first.cfg, first.task, first.model.to(device))
    for name, other in zip(names[1:], members, strict=True):
        check_same_tokens(names[0], first.task, name, other.task)
        handle._other_models.append(other.model.to(device))
    return handle
