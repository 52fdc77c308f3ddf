"""`lmkit-generate --chat`: a model answers prompts, or holds one conversation on standard input."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from lmkit.api.decoding import Output
from lmkit.api.lines import arriving_lines, read_lines, require_utf8, typed_lines, with_places
from lmkit.api.prompts import Prompt, PromptConfig
from lmkit.config.resolve import Resolved
from lmkit.errors import UserError
from lmkit.messages import emit, notice, printable
from lmkit.tasks.instruction_tuning.messages import Message

if TYPE_CHECKING:
    from lmkit.inference.handle import Handle


def chat_with(handle: "Handle", resolved: Resolved, output: Output) -> None:
    """Answer each prompt of `--prompt` and `--input` on its own. Without any, talk on standard input."""
    cfg: PromptConfig = resolved.sections["prompts"]
    talk = _Talk(handle, resolved, output)
    prompts = [(f"--prompt {number}", text) for number, text in enumerate(cfg.prompt, 1)]
    if cfg.input is not None:
        prompts += with_places(cfg.input, read_lines(cfg.input))
    converses = cfg.interactive or not (cfg.prompt or cfg.input)
    if (converses or cfg.input == "-") and output.print_line is None:
        raise UserError("lmkit.generate does not read standard input. Give prompt=[...] or input=FILE.")
    if converses:
        talk.converse(prompts)
    else:
        talk.answer_each(prompts, streams=cfg.stream or (len(prompts) == 1 and sys.stderr.isatty()))


class _Talk:
    """Writes a chat model's answers."""

    def __init__(self, handle: "Handle", resolved: Resolved, output: Output) -> None:
        from lmkit.inference.chat import Chat

        cfg: PromptConfig = resolved.sections["prompts"]
        self._chat, self._output, self._samples = Chat(handle, resolved), output, cfg.num_samples
        self._batch_size = resolved.sections["generate"].batch_size
        self._opening: list[Message] = []
        if cfg.system_prompt is not None:
            self._opening.append(_message("system", cfg.system_prompt, "--system-prompt"))
        self._can_stream = output.print_line is not None and not output.as_json and self._chat.nbest == 1

    def answer_each(self, prompts: Sequence[Prompt], streams: bool) -> None:
        """Answer each prompt as a conversation of its own. All are checked before any is answered."""
        encoded = [
            (text, self._chat.prompt_ids([*self._opening, _message("user", text, place)], place))
            for place, text in prompts
            for _ in range(self._samples)
        ]
        if streams and self._can_stream:
            for number, (_, ids) in enumerate(encoded):
                self._stream(ids, number)
            return
        found = self._chat.answers((ids for _, ids in encoded), batch_size=self._batch_size)
        for (text, _), answers in zip(encoded, found, strict=True):
            for answer in answers:
                self._output.write({"prompt": text, "text": answer}, [answer])

    def converse(self, first_turns: Sequence[Prompt]) -> None:
        """Hold one conversation, whose turns are `first_turns` and then the lines of standard input."""
        if self._samples > 1 or self._chat.nbest > 1:
            raise UserError("A conversation goes on from one answer. Drop --num-samples and --nbest, or give --prompt.")
        is_typed, history = sys.stdin.isatty(), list(self._opening)
        for number, (place, text) in enumerate(itertools.chain(first_turns, _turns(is_typed))):
            if not text.strip():
                history = list(self._opening)
                continue
            try:
                question = _message("user", text, place)
                ids = self._chat.prompt_ids([*history, question], f"{place}: the conversation")
            except UserError as error:
                if not is_typed:
                    raise UserError(f"{error} An empty line starts a new conversation.") from None
                notice(f"{error} An empty line starts a new conversation.")
                continue
            if self._can_stream:
                answer = self._stream(ids, number)
            else:
                ((answer,),) = self._chat.answers([ids], number)
                self._output.write({"prompt": text, "text": answer}, [answer])
            history += [question, {"role": "assistant", "content": answer}]

    def _stream(self, ids: list[int], number: int) -> str:
        """Print an answer while it is being generated, and return it."""
        pieces = []
        for piece in self._chat.stream(ids, number):
            emit(printable(piece), end="")
            pieces.append(piece)
        emit("")
        return "".join(pieces)


def _message(role: str, text: str, place: str) -> Message:
    require_utf8(place, text)
    return {"role": role, "content": text}


def _turns(is_typed: bool) -> Iterator[Prompt]:
    """Yield each line of standard input as soon as it has arrived."""
    if is_typed:
        notice("Type a message. An empty line starts a new conversation, and Ctrl-D ends.")
        yield from (("The message", text) for text in typed_lines())
    else:
        yield from with_places("-", itertools.chain.from_iterable(arriving_lines()))
