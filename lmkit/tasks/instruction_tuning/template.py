"""Chat templates: writing a conversation as the model reads it, and finding the answers in the result.

A template is one of the tokenizer's files, as on the Hugging Face hub, so it goes wherever the tokenizer goes.
"""

import contextlib
import functools
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lmkit.data.tokenizers import Tokenizer
from lmkit.errors import UserError
from lmkit.models.inherited import CHAT_TEMPLATE, HUGGINGFACE_ORIGIN, stop_tokens
from lmkit.tasks.instruction_tuning.encoding import MARK, any_of, encoder_for
from lmkit.tasks.instruction_tuning.messages import Message
from lmkit.tasks.instruction_tuning.sandbox import SandboxedTemplate

_PLACEHOLDER = "\ufdd1placeholder\ufdd1"  # stands for a message's text, to see where the template puts that
_PLAIN = """\
{{- OPENING }}
{%- for message in messages %}
    {{- message['role'] | capitalize + ': ' + message['content'] }}
    {{- END if message['role'] == 'assistant' else '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'Assistant:' }}
{%- endif %}
"""


class Conversation(NamedTuple):
    """An encoded conversation."""

    ids: list[int]
    answers: list[tuple[int, int]]  # for each answer, its first token and the token after its end token
    spells_special: bool  # whether a message holds the spelling of a special token


def plain_template(tokenizer: Tokenizer, has_multiline_answers: bool) -> str:
    """Return the template for a model without one: "User: ...", a line break, "Assistant: ..." and an end token.

    A conversation starts as the model's prompts do. If the tokenizer ends each line with the end-of-sentence token,
    that token cannot also end an answer of several lines, so the beginning-of-sentence token does.
    """
    dictionary = tokenizer.dictionary
    if encoder_for(tokenizer).line_break is not None:
        opening, end = "\n", dictionary[dictionary.special("bos")] if has_multiline_answers else "\n"
    else:
        before, _ = tokenizer.special_tokens_around or ([], [])
        opening, end = "".join(dictionary[index] for index in before), dictionary[dictionary.special("eos")]
    texts = {"OPENING": opening, "END": end}
    return re.sub("OPENING|END", lambda name: json.dumps(texts[name.group()], ensure_ascii=False), _PLAIN)


def stored_template(files: Mapping[str, bytes], assets: Mapping[str, bytes]) -> str:
    """Return the template among a tokenizer's `files`, or else the one that a model's `assets` record, or else ""."""
    if CHAT_TEMPLATE in files:
        return files[CHAT_TEMPLATE].decode()
    return str(json.loads(assets.get(HUGGINGFACE_ORIGIN, b"{}")).get("chat_template", ""))


class ChatTemplate:
    """A chat template with its tokenizer. Its methods raise a `UserError` whose text is to follow a location.

    Args:
        source: The template's Jinja text.
        tokenizer: The model's tokenizer.
        name: What messages call the template.

    Attributes:
        encoder: Converts between the template's text and token ids.
        example: The shortest conversation that the template takes, without an answer.
        writes_answers: Whether an answer's text appears in the template's.
        end_token: The id of the token that the template puts after an answer, or None if it puts none there.
        lead: What the template writes between the prompt for an answer and the answer itself, such as a space.
    """

    def __init__(self, source: str, tokenizer: Tokenizer, name: str = "the chat template") -> None:
        self.source, self.name = source, name
        self._template, self._variables = SandboxedTemplate(source, name), _token_variables(tokenizer)
        short, long = self._sample_conversations()
        self.encoder = encoder_for(tokenizer, source + long)  # a template may put a tag together, as in <|{{ role }}|>
        self._ending = re.compile(rf"\s*({any_of(self.encoder.tokens)})")
        if self.encoder.line_break is not None:
            self._ending = re.compile(rf" *({any_of(self.encoder.tokens)}|\n)")

        self.example = [{"role": "user", "content": "Hello"}]
        try:
            prompt = self._render(self.example, asks=True)
        except UserError:  # some templates insist on a system message
            self.example.insert(0, {"role": "system", "content": "Be brief."})
            prompt = self._render(self.example, asks=True)
        answered = self._render([*self.example, {"role": "assistant", "content": _PLACEHOLDER}])
        before, found, after = answered.partition(_PLACEHOLDER)
        self.writes_answers = bool(found)
        self.lead = before[len(prompt) :] if before.startswith(prompt) else ""
        self.end_token = self._end_token_at(after, 0)
        self.encoder.special |= {text for text, index in self.encoder.tokens.items() if index == self.end_token}
        self.encoder.special |= self._turn_tokens(short, long or answered)

    def _sample_conversations(self) -> tuple[str, str]:
        """Return the texts of a conversation with one question and of one with two, or "" if they are refused."""
        for opening in (["system"], []):
            messages = [{"role": role, "content": _PLACEHOLDER} for role in [*opening, "user", "assistant", "user"]]
            with contextlib.suppress(UserError):  # the template may take no system message
                return self._render(messages[:-2]), self._render(messages)
        return "", ""

    def _turn_tokens(self, short: str, long: str) -> set[str]:
        """Return the spellings of the tokens that mark the turns, such as `<|user|>`, even if they are not special.

        They occur more often in the `long` conversation, or stand next to a message. Words, white space, and a pair of
        tags that encloses no message, such as `<think>` and `</think>`, are ordinary content.
        """
        tags = any_of(text for text in self.encoder.tokens if re.search(r"\w", text) and re.search(r"[^\w\s]", text))
        found = set(Counter(re.findall(tags, long)) - Counter(re.findall(tags, short)))
        found.update(re.findall(rf"({tags})\s*{_PLACEHOLDER}", long))
        found.update(re.findall(rf"{_PLACEHOLDER}\s*({tags})", long))
        return {tag for tag in found if not self._is_content_tag(tag, long)}

    def _is_content_tag(self, tag: str, conversation: str) -> bool:
        """Return whether the tag is one of a pair, `<x>` and `</x>`, that encloses no message of the conversation."""
        name = tag.removeprefix("<").removeprefix("/")
        start, end = f"<{name}", f"</{name}"
        enclosed = re.findall(f"{re.escape(start)}(.*?){re.escape(end)}", conversation, re.DOTALL)
        is_pair = start in self.encoder.tokens and end in self.encoder.tokens
        return is_pair and not any(_PLACEHOLDER in text for text in enclosed)

    @classmethod
    def of(cls, tokenizer: Tokenizer, assets: Mapping[str, bytes]) -> "ChatTemplate":
        """Return a model's template, or raise a `UserError` if it has none."""
        if source := stored_template(tokenizer.files(), assets):
            return cls(source, tokenizer)
        raise UserError(
            "This model has no chat template, so it can only continue a text. Use it without chat, or train it with "
            "--task instruction_tuning."
        )

    def stop_tokens(self, assets: Mapping[str, bytes]) -> list[int]:
        """Return the ids at which an answer ends: the template's end token, and those of the model's `assets`."""
        own = stop_tokens(assets, self.encoder.tokenizer.dictionary)
        if self.end_token is None:
            return own
        return list(dict.fromkeys([self.end_token, *(index for index in own if index != self.encoder.line_break)]))

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        """Return the ids after which the model writes its answer to these messages."""
        return self.encoder.encode(self._render(self._protected(messages), asks=True))[0]

    def encode(self, messages: Sequence[Message]) -> Conversation:
        """Return the ids of a whole conversation, and where its answers are among them."""
        messages = self._protected(messages)
        text = self._render(messages)
        turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        located = [self._locate(messages, turn, text) for turn in turns]
        ids, places = self.encoder.encode(text, [place for start, end, _ in located for place in (start, end)])
        answers = []
        for turn, first, near_end, (_, _, end_token) in zip(turns, places[::2], places[1::2], located, strict=True):
            if end_token not in ids[near_end:]:
                raise self._not_located(turn, "the tokenizer does not find its end token")
            end = ids.index(end_token, near_end)
            if end_token == self.encoder.line_break and end_token in ids[first:end]:
                raise UserError(
                    f"message {turn + 1} has several lines, and this tokenizer ends each line with the token that "
                    f"{self.name} ends an answer with. Join the lines, or give a --chat-template that ends an answer "
                    "with bos_token."
                )
            answers.append((first, end + 1))
        return Conversation(ids, answers, MARK in text)

    def _locate(self, messages: list[Message], turn: int, text: str) -> tuple[int, int, int]:
        """Return where an answer starts and ends among the characters of the conversation's `text`, and its end token.

        The conversation is written again with a placeholder for that answer. Nothing is searched for, so the answer's
        words may also occur elsewhere, and the template may trim them or rewrite the other turns.
        """
        replaced = [*messages[:turn], {"role": "assistant", "content": _PLACEHOLDER}, *messages[turn + 1 :]]
        before, *rest = self._render(replaced).split(_PLACEHOLDER)
        if len(rest) != 1:
            raise self._not_located(turn, f"the template writes it {len(rest)} times")
        end = len(text) - len(rest[0])
        # The model must write all that follows the prompt, which may be more than the answer, such as its reasoning.
        prefixes = [each for each in (before, self._prompt_within(messages[:turn])) if each is not None]
        starts = [len(prefix) for prefix in prefixes if text.startswith(prefix, 0, max(end, 0))]
        if not starts or not text.endswith(rest[0]):
            raise self._not_located(turn, "the text around it depends on the answer")
        if (end_token := self._end_token_at(text, end)) is None:
            raise self._not_located(turn, "no end token follows it")
        return min(starts), end, end_token

    def _prompt_within(self, messages: list[Message]) -> str | None:
        """Return the prompt for an answer to the first messages of a conversation, or None if they make no prompt."""
        if not messages or messages[-1]["role"] != "user":
            return None
        return self._render(messages, asks=True)

    def _not_located(self, turn: int, reason: str) -> UserError:
        return UserError(
            f"message {turn + 1}, an answer, cannot be located in the text of {self.name}, because {reason}. "
            "Give another --chat-template."
        )

    def _end_token_at(self, text: str, place: int) -> int | None:
        """Return the id of the special token that stands at this place of the text, after any white space."""
        match = self._ending.match(text, place)
        return None if match is None else self.encoder.tokens.get(match[1], self.encoder.line_break)

    def _protected(self, messages: Sequence[Message]) -> list[Message]:
        if any(message["role"] == "system" for message in messages) and self._drops_system:
            raise UserError(f"{self.name} leaves out system messages. Put their text into the user's message.")
        return [message | {"content": self.encoder.protect(message["content"])} for message in messages]

    @functools.cached_property
    def _drops_system(self) -> bool:
        messages = [{"role": "system", "content": _PLACEHOLDER}, self.example[-1]]
        return _PLACEHOLDER not in self._render(messages, asks=True)

    def _render(self, messages: Sequence[Message], asks: bool = False) -> str:
        """Return the text of the messages. With `asks`, it ends with the prompt for an answer."""
        return self._template.render(
            **self._variables, messages=messages, add_generation_prompt=asks, tools=None, documents=None
        )


def _token_variables(tokenizer: Tokenizer) -> dict[str, str]:
    """Return the spellings of the special tokens, under the names that templates use, such as `eos_token`."""
    dictionary = tokenizer.dictionary
    if config := tokenizer.files().get("tokenizer_config.json"):
        options = json.loads(config).items()
        return {name: value for name, value in options if name.endswith("_token") and isinstance(value, str)}
    return {f"{role}_token": dictionary[index] for role, index in dictionary.specials.items()}
