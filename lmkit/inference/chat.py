"""Talking to a causal model through its chat template. This is the work of `Handle.chat`."""

import copy
import dataclasses
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lmkit.config.resolve import Resolved
from lmkit.data.readers.findings import Findings
from lmkit.errors import UserError
from lmkit.generation.config import with_model_defaults
from lmkit.generation.options import Search
from lmkit.generation.search import next_tokens
from lmkit.generation.streaming import stream_text
from lmkit.messages import notice
from lmkit.models.base import hooks_of
from lmkit.models.inherited import STOP_TOKENS, generation_config
from lmkit.tasks.instruction_tuning.messages import Message, checked_messages
from lmkit.tasks.instruction_tuning.template import ChatTemplate

if TYPE_CHECKING:
    from lmkit.inference.handle import Handle

MAX_NEW_TOKENS = 512  # unless the user or the model's generation config gives another limit
_BATCH_SIZE = 16


class Chat:
    """A model with its chat template and the options for generating.

    Args:
        handle: The model.
        resolved: The user's options, of which the section "generation" is used.
    """

    def __init__(self, handle: "Handle", resolved: Resolved) -> None:
        if handle._has_encoder or not handle._predicts_tokens("causal"):
            raise UserError("Only a causal language model can chat, and this model is none.")
        self._template = ChatTemplate.of(handle.task.tokenizer, handle.task.assets)
        self._stops = self._template.stop_tokens(handle.task.assets)
        # A model's own stop tokens may lack the one that its template ends an answer with.
        task = copy.copy(handle.task)
        task.assets = task.assets | {STOP_TOKENS: json.dumps(self._stops).encode()}
        self._handle = type(handle)(handle.cfg, task, handle.model)
        self._handle._other_models = handle._other_models

        options: Search = resolved.sections["generation"]
        config = {} if options.ignore_generation_config else generation_config(task.assets)
        if options.max_new_tokens is None and config.get("max_new_tokens") is None:
            options = dataclasses.replace(options, max_new_tokens=MAX_NEW_TOKENS)
        self._how = with_model_defaults(dataclasses.replace(resolved, sections={"generation": options}), config)
        self._searches = isinstance(self._how, Search) or bool(handle._other_models)
        self.nbest = options.nbest

    def reply(self, messages: Any) -> Any:
        """Return the answer to a text or to a list of messages. For a list of those, return a list of answers."""
        is_list = isinstance(messages, Sequence) and not isinstance(messages, str)
        is_batch = is_list and not any(isinstance(each, Mapping) for each in messages)
        unused, prompts = Findings(), []
        for number, given in enumerate(messages if is_batch else [messages], 1):
            where = f"chat, conversation {number}" if is_batch else "chat"
            listed = [{"role": "user", "content": given}] if isinstance(given, str) else given
            prompts.append(self.prompt_ids(checked_messages(listed, where, unused), where))
        unused.report(notice, "chat")
        results = [texts if self.nbest > 1 else texts[0] for texts in self.answers(prompts)]
        return results if is_batch else results[0]

    def prompt_ids(self, messages: Sequence[Message], where: str) -> list[int]:
        """Return the ids that the answer follows. `where` is the location of the messages, for an error."""
        if not messages or messages[-1]["role"] != "user":
            raise UserError(f"{where}: there is nothing to answer. End the conversation with a message of the user.")
        try:
            ids = self._template.prompt_ids(messages)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        if not ids:
            raise UserError(f"{where}: the prompt has no tokens. Write a message.")
        if (limit := hooks_of(self._handle.model).max_positions) and len(ids) > limit:
            raise UserError(f"{where} has {len(ids)} tokens, and the model takes at most {limit}. Shorten it.")
        return ids

    def answers(
        self, prompts: Iterable[list[int]], first: int = 0, batch_size: int | None = None
    ) -> Iterator[list[str]]:
        """Yield the `nbest` answers to each prompt. `first` is the first prompt's number, on which the draws depend."""
        remaining, unfinished = iter(prompts), 0
        while batch := list(itertools.islice(remaining, batch_size or _BATCH_SIZE)):
            for prompt, found in zip(batch, self._handle._continuations(batch, self._how, first), strict=True):
                unfinished += sum(not self._has_ended(new) for new in found)
                yield ["".join(self._without_lead([self._added_text(prompt, new)])) for new in found]
            first += len(batch)
        self._report_unfinished(unfinished)

    def stream(self, prompt: list[int], number: int) -> Iterator[str]:
        """Yield the answer to a prompt in pieces of text, as they are made. `number` is the prompt's number."""
        handle = self._handle
        if self._searches:  # the best text is known only at the end
            (texts,) = self.answers([prompt], number)
            yield texts[0]
            return
        steps = next_tokens(handle.model, handle._device, [prompt], self._how, self._stops, number)
        tokens, kept = itertools.tee(step[0] for step in steps)
        yield from self._without_lead(stream_text(tokens, prompt, self._added_text, self._stops))
        self._report_unfinished(0 if self._has_ended(list(kept)) else 1)

    def _has_ended(self, new: list[int]) -> bool:
        return bool(new) and new[-1] in self._stops

    def _added_text(self, prompt: list[int], new: list[int]) -> str:
        """Return the text that the ids `new` add to the ids `prompt`, without a final stop token."""
        decode = self._template.encoder.decode
        before, whole = decode(prompt), decode(prompt + (new[:-1] if self._has_ended(new) else new))
        return whole[len(os.path.commonprefix([before, whole])) :]  # noqa: RUF071

    def _without_lead(self, pieces: Iterable[str]) -> Iterator[str]:
        """Yield an answer's pieces, less what the template writes before each answer and the white space at its end."""
        lead, held, has_started = self._template.lead, "", False
        for piece in pieces:
            held += piece
            if not has_started:
                if lead.startswith(held):
                    continue
                held, has_started = held.removeprefix(lead), True
            if text := held.rstrip():
                yield text
                held = held[len(text) :]
        if not has_started and held != lead:
            yield held.rstrip()

    def _report_unfinished(self, count: int) -> None:
        if count and not self._how.ignore_eos and not self._searches:  # a search has a warning of its own
            subject = "An answer was" if count == 1 else f"{count:,} answers were"
            notice(f"{subject} cut off before the model had ended. --max-new-tokens allows longer ones.")
