"""The prompts of `lmkit-generate`. A causal model continues them, and an encoder-decoder translates them."""

import dataclasses
import itertools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lmkit.api.decoding import Output, Row, Translator, one_line
from lmkit.api.lines import read_lines, require_utf8, typed_lines, with_places
from lmkit.config import option
from lmkit.config.resolve import Resolved
from lmkit.errors import UserError
from lmkit.generation.config import with_model_defaults
from lmkit.generation.options import Search
from lmkit.messages import emit, notice, printable
from lmkit.models.inherited import generation_config
from lmkit.tasks.base import lines_of
from lmkit.tasks.common.seq2seq import Seq2SeqTask

if TYPE_CHECKING:
    from lmkit.inference.handle import Handle

Prompt = tuple[str, str]  # its place, for messages, and its text
_PROMPTS_IN_A_BATCH = 16
_SOURCES_AT_A_TIME = 1024


@dataclasses.dataclass
class PromptConfig:
    """Options for prompts, which take the place of a split."""

    prompt: list[str] = option([], "a text to continue or to translate; repeat the flag for several")
    input: str | None = option(None, "a file with a prompt on each line (default without --prompt: standard input)")
    interactive: bool = option(False, "read prompts from the keyboard, and answer each at once (default in a terminal)")
    stream: bool = option(False, "print the text while it is being generated (default for one prompt in a terminal)")
    num_samples: int = option(1, "generate N continuations of each prompt", min=1, max=10**6)
    chat: bool = option(
        False,
        "answer each prompt through the model's chat template, in at most 512 tokens by default; without --prompt "
        "and --input, the lines of standard input are the turns of one conversation",
    )
    system_prompt: str | None = option(None, "with --chat, a system message that starts each conversation")

    def __post_init__(self) -> None:
        if self.system_prompt is not None and not self.chat:
            raise UserError("--system-prompt is for a conversation. Add --chat.")


def answer_prompts(handle: "Handle", resolved: Resolved, output: Output) -> None:
    """Read the prompts that the options name, and write the model's text for each."""
    cfg: PromptConfig = resolved.sections["prompts"]
    kind = _Translating if isinstance(handle.task, Seq2SeqTask) else _Continuing
    model = kind(handle, resolved, output)
    prompts = [(f"--prompt {number}", text) for number, text in enumerate(cfg.prompt, 1)]
    if cfg.input is not None and cfg.input != "-":
        prompts += with_places(cfg.input, read_lines(cfg.input))
    reads_lines = cfg.interactive or cfg.input == "-" or not (prompts or cfg.input)
    if reads_lines and output.print_line is None:
        raise UserError("lmkit.generate does not read standard input. Give a data folder, prompt=[...] or input=FILE.")
    if reads_lines and (cfg.interactive or sys.stdin.isatty()):
        model.answer(prompts, streams=True)
        notice("Type a prompt. Ctrl-D ends.")
        for number, typed in enumerate(typed_lines(), len(prompts)):
            try:
                model.answer([("The prompt", typed)], streams=True, first=number)
            except UserError as error:
                notice(str(error))
    else:
        if reads_lines and (piped := sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")):
            prompts += with_places("-", lines_of(piped))
        model.answer(prompts, streams=cfg.stream or (len(prompts) == 1 and sys.stderr.isatty()))


class _Continuing:
    """Writes a causal model's continuations, each after its prompt."""

    def __init__(self, handle: "Handle", resolved: Resolved, output: Output) -> None:
        self._handle, self._output = handle, output
        self._batch_size = resolved.sections["generate"].batch_size or _PROMPTS_IN_A_BATCH
        self._samples = resolved.sections["prompts"].num_samples
        options: Search = resolved.sections["generation"]
        config = {} if options.ignore_generation_config else generation_config(handle.task.assets)
        has_beams = (options.beam or config.get("num_beams") or 1) > 1 and options.is_greedy
        if options.nbest > 1 and not has_beams:  # it is then another name for --num-samples
            self._samples = options.nbest
            options = dataclasses.replace(options, nbest=1, beam=1 if options.beam else None)
        self._how = with_model_defaults(dataclasses.replace(resolved, sections={"generation": options}), config)
        self._lists_hypotheses = options.nbest > 1

    def answer(self, prompts: Sequence[Prompt], streams: bool, first: int = 0) -> None:
        """Continue the prompts. All are checked before any is continued.

        With `streams`, text is printed as it is generated. `first` is the number of the first prompt, on which the
        random draws depend.
        """
        handle, output = self._handle, self._output
        encoded = [(text, self._checked(place, text)) for place, text in prompts for _ in range(self._samples)]
        if streams and output.print_line and not output.as_json and not self._lists_hypotheses:
            for number, (text, ids) in enumerate(encoded, first * self._samples):
                for piece in itertools.chain([text], handle.stream_ids(ids, self._how, number), ["\n"]):
                    emit(printable(piece), end="")
            return
        for start in range(0, len(encoded), self._batch_size):
            batch = encoded[start : start + self._batch_size]
            generated = self._generate([ids for _, ids in batch], first * self._samples + start)
            for (text, ids), continuations in zip(batch, generated, strict=True):
                for new in continuations:
                    added = handle.continuation(ids, new)
                    row = {"prompt": text, "continuation": added, "text": text + added, "ids": new}
                    output.write(row, [text + added])

    def _generate(self, prompts: list[list[int]], first: int) -> list[list[list[int]]]:
        """Return the new ids of each prompt's continuations, of which only `--nbest` gives more than one."""
        if not self._lists_hypotheses:
            return [[new] for new in self._handle.generate_ids(prompts, self._how, first)]
        found = self._handle.generate(prompts, **vars(self._how))
        return [[whole[len(ids) :].tolist() for whole in wholes] for ids, wholes in zip(prompts, found, strict=True)]

    def _checked(self, place: str, text: str) -> list[int]:
        """Return the prompt's token ids, or raise a `UserError` if it is not UTF-8 or is too long for the model."""
        require_utf8(place, text)
        ids, limit = self._handle.prompt_ids(text), getattr(self._handle.model, "max_positions", None)
        if limit and len(ids) > limit:
            raise UserError(f"{place} has {len(ids)} tokens, and the model takes at most {limit}. Shorten it.")
        return ids


class _Translating:
    """Writes an encoder-decoder's outputs, one on each line."""

    def __init__(self, handle: "Handle", resolved: Resolved, output: Output) -> None:
        assert isinstance(handle.task, Seq2SeqTask)
        cfg: PromptConfig = resolved.sections["prompts"]
        if cfg.num_samples > 1:
            options = dataclasses.replace(resolved.sections["generation"], nbest=cfg.num_samples)
            resolved = dataclasses.replace(resolved, sections=resolved.sections | {"generation": options})
        if cfg.stream:
            notice("--stream changes nothing here: a translation is known only when its search has ended.")
        self._translator, self._output = Translator(handle, resolved, handle.task, reads_text=True), output

    def answer(self, prompts: Sequence[Prompt], streams: bool, first: int = 0) -> None:
        """Translate the prompts. The arguments are those of `_Continuing.answer`."""
        translator = self._translator
        sources = [translator.encode(place, text) for place, text in prompts]
        for start in range(0, len(prompts), _SOURCES_AT_A_TIME):
            part = slice(start, start + _SOURCES_AT_A_TIME)
            found = translator.search_or_leave_empty(sources[part], first + start)
            for (_, text), hypotheses in zip(prompts[part], found, strict=True):
                row: Row = {"prompt": text} | translator.describe(hypotheses)
                self._output.write(row, [one_line(each["text"]) for each in row["hypotheses"]])
        translator.report_cuts()
