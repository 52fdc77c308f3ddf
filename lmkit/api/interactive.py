"""The work of `lmkit-interactive`: translating lines of raw text as they come."""

import dataclasses
import sys
import time
from collections.abc import Callable, Sequence

from lmkit.api.decoding import (
    DecodingConfig,
    Output,
    SourceConfig,
    Translator,
    hypothesis_lines,
    one_line,
    open_models,
    resolve_decoding,
)
from lmkit.api.lines import line_buffers, with_places
from lmkit.config import option
from lmkit.config.resolve import Schema
from lmkit.config.settings import Setting
from lmkit.errors import UserError
from lmkit.generation.options import Search
from lmkit.inference.outside_tokens import OutsideTokensConfig
from lmkit.messages import notice
from lmkit.tasks.common.seq2seq import Seq2SeqTask


@dataclasses.dataclass
class InteractiveConfig:
    """Options for the input of lmkit-interactive."""

    input: str = option("-", "the file with a source on each line; - is standard input")
    buffer_size: int = option(
        1024, "translate up to N lines together; a line of standard input never waits for later ones", min=0
    )


SCHEMA = Schema(
    {
        "generate": DecodingConfig,
        "interactive": InteractiveConfig,
        "generation": Search,
        "sources": SourceConfig,
        "text": OutsideTokensConfig,
    },
    {},
)


def run_interactive(settings: Sequence[Setting], print_line: Callable[[str], None]) -> None:
    """Translate each line of the input, and give the lines of the results to `print_line`."""
    resolved = resolve_decoding(SCHEMA, settings)
    cfg: InteractiveConfig = resolved.sections["interactive"]
    output = Output(print_line, resolved.sections["generate"].log_format == "json")
    handle = open_models(resolved)
    if not isinstance(handle.task, Seq2SeqTask):
        raise UserError("lmkit-interactive needs an encoder-decoder. For a causal model, use lmkit-generate [--chat].")
    translator = Translator(handle, resolved, handle.task, reads_text=True)
    is_typed = cfg.input == "-" and sys.stdin.isatty()
    if is_typed:
        notice("Type a sentence and press Enter. Ctrl-D ends.")
    first = 0
    for lines in line_buffers(cfg.input, cfg.buffer_size):
        try:
            _translate(translator, lines, first, cfg.input, output)
        except UserError as error:
            if not is_typed:
                raise
            notice(str(error))
        if is_typed:
            translator.report_cuts()
        first += len(lines)
    translator.report_cuts()


def _translate(translator: Translator, lines: list[str], first: int, source: str, output: Output) -> None:
    """Write the results for some lines of the input `source`, of which the first has the index `first`."""
    sources = [translator.encode(place, text) for place, text in with_places(source, lines, first + 1)]
    started = time.perf_counter()
    found = translator.search_or_leave_empty(sources, first)
    seconds = (time.perf_counter() - started) / len(lines)
    for index, (text, ids, hypotheses) in enumerate(zip(lines, sources, found, strict=True), first):
        row = {"id": index, "source": text} | translator.describe(hypotheses)
        read = one_line(translator.codec.source_tokens(ids or []))
        output.write(row, [f"S-{index}\t{read}", f"W-{index}\t{seconds:.3f}\tseconds", *hypothesis_lines(row)])
