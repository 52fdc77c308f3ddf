"""What `lmkit-generate` and `lmkit-interactive` share: opening the models, translating, and writing the results."""

import dataclasses
import json
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

from lmkit.api.evaluation import required_model
from lmkit.api.lines import require_utf8
from lmkit.config import option
from lmkit.config.fields import flag_of
from lmkit.config.resolve import Resolved, Schema, resolve
from lmkit.config.schema import CommonConfig, PluginConfig
from lmkit.config.settings import Setting, last_value
from lmkit.errors import UserError
from lmkit.generation.options import Search
from lmkit.inference.outside_tokens import TextCodec
from lmkit.messages import printable, warn
from lmkit.tasks.common.seq2seq import Seq2SeqTask

if TYPE_CHECKING:
    from lmkit.generation.beam import Hypothesis
    from lmkit.inference.handle import Handle

Row = dict[str, Any]
_BREAKS = re.compile(r"[\t\r\n]")


@dataclasses.dataclass
class DecodingConfig(PluginConfig):
    """Options for the model, its batches and the form of the output."""

    path: str = option(
        "", "the model: a checkpoint, a Hugging Face folder or hf:NAME; several, as in a.pt:b.pt, are an ensemble"
    )
    data: str | None = option(
        None, "the data folder, which also has a fairseq checkpoint's dictionaries; the word --data is optional"
    )
    model_overrides: dict[str, Any] = option({}, "a Python dict of options that replace those saved in the checkpoint")
    batch_size: int | None = option(
        None,
        "decode up to N inputs at a time (default: 16 prompts of a causal model, or as many sources as is fast)",
        min=1,
        aliases=("max_sentences",),
    )
    log_format: Literal["simple", "json", "none", "tqdm"] = option(
        "simple", "json: print one JSON object a line; simple, and fairseq's none and tqdm: print lines of text"
    )
    cpu: bool = option(False, "use the CPU even if there is a GPU")
    bf16: bool | None = option(None, "compute in bfloat16 on a GPU (default: on if the model was trained in bfloat16)")
    fp16: bool = option(False, "compute in float16 on a GPU", aliases=("memory_efficient_fp16",))


@dataclasses.dataclass
class SourceConfig:
    """Options for the sources that an encoder-decoder reads."""

    source_lang: str | None = option(None, "the language to translate from (default: the model's)")
    target_lang: str | None = option(None, "the language to translate into (default: the model's)")
    max_tokens: int | None = option(None, "put at most N source tokens in a batch, padding included", min=1)
    max_source_positions: int | None = option(None, "the most tokens that a source may have (default: the model's)")
    max_target_positions: int | None = option(None, "the most tokens that an output may have (default: the model's)")
    truncate_source: bool | None = option(None, "cut a source that is too long (default: as in the model's training)")
    source_prefix: str | None = option(
        None, "a text to put before each source, such as T5's 'summarize: ' (default: as in the model's training)"
    )
    skip_invalid_size_inputs_valid_test: bool = option(
        False, "skip and count the sources that are too long for the model, instead of failing"
    )


_OPTIONS_OF_THE_TASK = (
    *("source_lang", "target_lang", "max_source_positions", "max_target_positions"),
    *("truncate_source", "source_prefix"),
)


def resolve_decoding(schema: Schema, settings: Sequence[Setting]) -> Resolved:
    """Return a decoding command's options. `--task` goes to the model's loader, as one of `--model-overrides`."""
    resolved = resolve(schema, [setting for setting in settings if setting.key != "task._name"])
    if task := last_value(settings, "task._name"):
        resolved.sections["generate"].model_overrides["task"] = task
    return resolved


def open_models(resolved: Resolved) -> "Handle":
    """Open the model or the ensemble of `--path` on the best device, with the precision that the options ask for."""
    cfg: DecodingConfig = resolved.sections["generate"]
    source = required_model(cfg.path)
    from lmkit.distributed.device import Device
    from lmkit.generation.search import cast_linear_layers
    from lmkit.inference.handle import load

    place = Device.choose(CommonConfig(cpu=cfg.cpu, bf16=cfg.bf16, fp16=cfg.fp16)).place
    overrides = {"data": cfg.data, **cfg.model_overrides, "device": place}
    for name in _OPTIONS_OF_THE_TASK:
        if (value := getattr(resolved.sections["sources"], name)) is not None:
            overrides[name] = value
    if cfg.fp16 or cfg.bf16 is not None:
        overrides |= {"bf16": bool(cfg.bf16), "fp16": cfg.fp16}
    try:
        handle = load(source, **overrides)
    except UserError as error:
        raise UserError(str(error).replace("lmkit.load: ", "The model's option ")) from None
    for model in handle.models:
        cast_linear_layers(model, Device.at(place, handle.cfg.common).dtype)
    return handle


def refuse_given(resolved: Resolved, names: Sequence[str], reason: str) -> None:
    """Raise a `UserError` if the user has set one of these options, or any option of one of these sections."""
    for key in sorted(resolved.given):
        section, _, name = key.partition(".")
        if section in names or name in names:
            raise UserError(f"{flag_of(name)} {reason}")


@dataclasses.dataclass
class Output:
    """Where a command's results go. Each has two forms: a row of plain data, and lines of text.

    Attributes:
        print_line: It gets each line, or is None if nothing is printed.
        as_json: Whether the rows are printed instead of the lines of text.
        rows: A list that collects the rows for a Python caller, or None.
    """

    print_line: Callable[[str], object] | None
    as_json: bool
    rows: list[Row] | None = None

    def write(self, row: Row, lines: Sequence[str]) -> None:
        """Write one result."""
        if self.rows is not None:
            self.rows.append(row)
        if self.print_line is not None:
            self.print_line(json.dumps(row) if self.as_json else printable("\n".join(lines)))


class Translator:
    """An encoder-decoder or an ensemble of them, with a command's options for the search and for the text.

    Args:
        handle: The models.
        resolved: The command's options.
        task: The task that has the tokenizers: the models' own, or the same one set up on a data folder.
        reads_text: Whether the sources are raw text, and not a data folder's ids.

    Attributes:
        longest_source: The most tokens that a source may have.
        beam: The width of the beam in effect.
    """

    def __init__(self, handle: "Handle", resolved: Resolved, task: Seq2SeqTask, reads_text: bool) -> None:
        from lmkit.distributed.device import Device
        from lmkit.generation.beam import longest_source
        from lmkit.generation.rules import rules_for

        self.handle, self.device = handle, Device.at(handle.device, handle.cfg.common)
        self.options: Search = resolved.sections["generation"]
        self.sources: SourceConfig = resolved.sections["sources"]
        self.batch_size: int | None = resolved.sections["generate"].batch_size
        self.languages = [getattr(task.cfg, name, None) for name in ("source_lang", "target_lang")]
        self.codec = TextCodec(resolved.sections["text"], task, self.languages, reads_text)
        self.longest_source = min(task.max_source_positions, longest_source(handle.models))
        self.beam = rules_for(self.options, handle.task, has_encoder=True).beam
        self._searched = self._cut = 0

    def encode(self, place: str, text: str) -> list[int] | None:
        """Return a raw source's ids, or None if it is blank or is to be skipped. `place` names it in messages."""
        require_utf8(place, text)
        if not text.strip():
            return None
        ids = self.codec.encode(text)
        if len(ids) <= self.longest_source:
            return ids
        problem = f"{place} has {len(ids):,} tokens, and the model takes at most {self.longest_source:,}."
        if not self.sources.skip_invalid_size_inputs_valid_test:
            raise UserError(f"{problem} Shorten it, or add --truncate-source or --skip-invalid-size-inputs-valid-test.")
        warn(f"{problem} Its output is left empty.")
        return None

    def search(
        self, sources: Sequence[Sequence[int]], numbers: Sequence[int], prefixes: Sequence[Sequence[int]] | None = None
    ) -> list[list["Hypothesis"]]:
        """Return the hypotheses of each source. `numbers` are the sources' places in the whole input."""
        from lmkit.generation.beam import search

        found = search(
            self.handle.models,
            self.handle.task,
            self.device,
            sources,
            self.options,
            prefixes=prefixes,
            numbers=numbers,
            batch_size=self.batch_size,
            max_tokens=self.sources.max_tokens,
            reports_cuts=False,
        )
        self._searched += len(found)
        self._cut += sum(any(each.is_cut for each in hypotheses) for hypotheses in found)
        return found

    def search_or_leave_empty(self, sources: Sequence[list[int] | None], first: int) -> list[list["Hypothesis"]]:
        """Return the hypotheses of sources that are numbered from `first`. None gets as many, but empty ones."""
        from lmkit.generation.beam import Hypothesis

        real = {number: ids for number, ids in enumerate(sources, first) if ids is not None}
        found = dict(zip(real, self.search(list(real.values()), list(real)), strict=True))
        empty = [Hypothesis([], 0.0, [])] * self.options.nbest
        return [found.get(number, empty) for number in range(first, first + len(sources))]

    def report_cuts(self) -> None:
        """Say how many outputs a length limit has cut since the last call, if any."""
        from lmkit.generation.beam import report_cuts

        report_cuts(self._cut, self._searched)
        self._searched = self._cut = 0

    def describe(self, hypotheses: Sequence["Hypothesis"]) -> Row:
        """Return the best hypothesis's "text", and "hypotheses" with each one's texts and its scores in base 2."""
        rows = [
            {
                "text": self.codec.target_text(each.tokens),
                "tokens": self.codec.target_tokens(each.tokens),
                "score": _in_base_2(each.score) if each.tokens or each.score > -math.inf else None,
                "positional_scores": [_in_base_2(score) for score in each.positional_scores],
            }
            for each in hypotheses
        ]
        return {"text": rows[0]["text"], "hypotheses": rows}


def _in_base_2(score: float) -> float:
    return max(score / math.log(2), -sys.float_info.max)  # JSON has no infinity


def one_line(text: str) -> str:
    """Return the text with spaces for its tabs and line breaks, which would shift the output's columns and lines."""
    return _BREAKS.sub(" ", text)


def hypothesis_lines(row: Row) -> Iterator[str]:
    """Yield fairseq's H-, D- and P- lines for each hypothesis of a sentence's row."""
    for each in row["hypotheses"]:
        score = -math.inf if each["score"] is None else each["score"]  # the search found no hypothesis
        yield f"H-{row['id']}\t{score}\t{one_line(each['tokens'])}"
        yield f"D-{row['id']}\t{score}\t{one_line(each['text'])}"
        yield f"P-{row['id']}\t{' '.join(f'{score:.4f}' for score in each['positional_scores'])}"
