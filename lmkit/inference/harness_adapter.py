"""lmkit's models as a back end of lm-evaluation-harness. Importing this module registers it there as "lmkit"."""

import functools
import hashlib
import os
import random
from collections.abc import Sequence
from typing import Any

import lm_eval.models  # noqa: F401  # the harness registers its own back ends only while it has no other
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

from lmkit.errors import UserError
from lmkit.generation.options import Search
from lmkit.generation.sampling import Sampling
from lmkit.generation.search import next_tokens
from lmkit.inference.handle import Handle, load
from lmkit.inference.scoring import Scorer, TextScore
from lmkit.messages import notice
from lmkit.progress import progress_bar
from lmkit.tasks.instruction_tuning.template import ChatTemplate

_PROMPTS_AT_ONCE = 16  # in generation, by default
_DECODING_CONTEXT = 8  # the prompt's last tokens, after which new ones are decoded to look for a stop string


@register_model("lmkit")
class HarnessAdapter(LM):
    """Answers the harness's three kinds of request. The arguments are those of `lmkit.harness_model`."""

    def __init__(
        self,
        path: str | os.PathLike[str] | Handle,
        batch_size: int | str | None = None,
        max_length: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if isinstance(path, Handle) and options:
            raise UserError(f"The model is already loaded, so {min(options)} has no effect. Give it to lmkit.load.")
        self._batch_size = None if str(batch_size).startswith("auto") else _positive(batch_size, "batch_size")
        max_length = _positive(max_length, "max_length")
        self._handle = path if isinstance(path, Handle) else load(path, **options)
        self._scorer = Scorer(self._handle, self._batch_size, max_length=max_length)
        self._device = self._handle.device

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        """Return each continuation's log-probability after its context, and whether greedy decoding would give it."""
        pairs = []
        for context, text in (request.args for request in requests):
            kept = context.rstrip()  # the harness scores a context's final line breaks with the continuation
            pairs.append((kept, context[len(kept) :] + text))
        return [(score.log_probability, score.is_greedy) for score in self._score(pairs)]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """Return the log-probability of each whole document."""
        if self._scorer.objective == "seq2seq":
            raise UserError("This task measures perplexity, which an encoder-decoder does not have. Leave it out.")
        return [score.log_probability for score in self._score([("", request.args[0]) for request in requests])]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        """Return each context's continuation, up to the first of its request's stop strings."""
        if self._scorer.objective == "masked":
            raise UserError("This task generates text, which a masked model cannot do. Leave it out.")
        by_options: dict[str, list[int]] = {}
        for number, request in enumerate(requests):
            by_options.setdefault(repr(request.args[1]), []).append(number)
        outputs, size = [""] * len(requests), self._batch_size or _PROMPTS_AT_ONCE
        with progress_bar("Generating", len(requests)) as advance:
            for numbers in by_options.values():
                numbers.sort(key=lambda number: len(requests[number].args[0]))
                options, until = _decoding_options(requests[numbers[0]].args[1])
                for first in range(0, len(numbers), size):
                    batch = numbers[first : first + size]
                    texts = self._generate([requests[number].args[0] for number in batch], options, until)
                    for number, text in zip(batch, texts, strict=True):
                        outputs[number] = text[: min((text.find(stop) for stop in until if stop in text), default=None)]
                    advance(len(batch))
        return outputs

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Return the text of a conversation. Without `add_generation_prompt`, its last answer is left open."""
        if add_generation_prompt:
            return self._template._render(chat_history, asks=True)
        *earlier, answer = chat_history
        return self._template._render(earlier, asks=True) + self._template.lead + answer["content"]

    def chat_template(self, chat_template: bool | str = False) -> str:
        """Return the model's chat template, which the harness records with its results."""
        if isinstance(chat_template, str):
            raise UserError(f"A model has one chat template in lmkit. Drop the name {chat_template!r}.")
        return self._template.source

    @property
    def tokenizer_name(self) -> str:
        """The key under which the harness caches the prompts that it has written with the chat template."""
        return hashlib.sha256(self._template.source.encode()).hexdigest()

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if self._scorer.encoder.is_line_based:
            raise UserError("--apply_chat_template needs a model with a Hugging Face tokenizer. Drop the flag.")
        return ChatTemplate.of(self._handle.task.tokenizer, self._handle.task.assets)

    def _score(self, pairs: Sequence[tuple[str, str]]) -> list[TextScore]:
        with progress_bar("Scoring", len(pairs)) as advance:
            scores = self._scorer.score(pairs, advance)
        self._scorer.report_long_texts(scores)
        return scores

    def _generate(self, contexts: list[str], options: dict[str, Any], until: list[str]) -> list[str]:
        handle = self._handle
        options = options | {"seed": random.getrandbits(32)}  # the harness seeds this generator
        if self._scorer.objective == "seq2seq":
            return list(handle.translate(contexts, **{"beam": 1} | options))
        if self._scorer.encoder.is_line_based and until:
            options["ignore_eos"] = True  # the end token is only a line break, so the stop strings decide
        how = handle._sampling(options)
        prompts = self._prompts(contexts, how.max_new_tokens)
        new = handle.generate_ids(prompts, how) if isinstance(how, Search) else self._until(prompts, how, until)
        return [handle.continuation(prompt, ids) for prompt, ids in zip(prompts, new, strict=True)]

    def _prompts(self, contexts: list[str], new_tokens: int) -> list[list[int]]:
        """Return the contexts' ids, cut at their start so that the new tokens fit, or else to half of the positions."""
        limit = self._scorer.max_length
        room = limit - new_tokens if limit > new_tokens else max(limit // 2, 1)
        prompts = [self._scorer.encoder.prompt(context) for context in contexts]
        if cut := sum(len(prompt) > room for prompt in prompts):
            notice(f"{cut:,} prompts have more than {room} tokens, so the model gets only their ends.")
        return [prompt[-room:] for prompt in prompts]

    def _until(self, prompts: list[list[int]], how: Sampling, until: list[str]) -> list[list[int]]:
        """Generate until every prompt's continuation has ended or has a stop string, and return the new ids."""
        handle = self._handle
        new: list[list[int]] = [[] for _ in prompts]
        stopped: set[int] = set()
        for step in next_tokens(handle.model, handle._device, prompts, how, handle._stops):
            for number in step.keys() - stopped:
                new[number].append(step[number])
                text = handle.continuation(prompts[number][-_DECODING_CONTEXT:], new[number])
                if any(stop in text for stop in until):
                    stopped.add(number)
            if step.keys() <= stopped:
                break
        return new


def _decoding_options(given: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Convert a request's generation arguments to lmkit's options, and return those with the stop strings."""
    options = dict(normalize_gen_kwargs(given))
    until = [stop for stop in options.pop("until") if stop]
    options["max_new_tokens"] = options.pop("max_gen_toks")
    if options.pop("do_sample"):
        return options | {"sampling": True}, until
    unused = ("temperature", "top_k", "top_p")  # transformers, too, reads them only when it samples
    search = {"sampling": False} if options.get("num_beams", 1) > 1 else {"greedy": True}
    return {name: value for name, value in options.items() if name not in unused} | search, until


def _positive(value: Any, name: str) -> int | None:
    """Return a size as a number. The harness's command line gives it as text."""
    if value is None:
        return None
    if not str(value).isdecimal() or int(value) < 1:
        raise UserError(f"{name} is {value!r}, but must be a whole number of at least 1.")
    return int(value)
