"""`lmkit-generate`, `lmkit-interactive` and `lmkit-eval-lm` for a model that only the real fairseq can run.

fairseq's own commands do the work. Their results are given the order and the formats of lmkit's.
"""

import argparse
import contextlib
import itertools
import logging
import math
import re
import sqlite3
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lmkit.api.decoding import Output, Row
from lmkit.api.lines import line_buffers, require_utf8, with_places
from lmkit.api.splits import SplitConfig, results_destination, write_result
from lmkit.config.fairseq_options import fairseq_has
from lmkit.config.settings import Setting, last_value
from lmkit.messages import notice, unless_repeated
from lmkit.plugins import fairseq_library
from lmkit.registry import FAIRSEQ_PREFIX, TASKS

if TYPE_CHECKING:
    from lmkit.interop.fairseq_plugins.commands import FairseqCommand

_LINE = re.compile(r"([A-Z]+)-(\d+)(?:_\d+)?\t(.*)", re.DOTALL)  # the kind, the sentence's id and the rest
_OF_A_SENTENCE = {"S": "source", "T": "reference"}
_OF_A_HYPOTHESIS = {"A": "alignment", "I": "steps"}


def needs_fairseq(early: Sequence[Setting]) -> bool:
    """Return whether the options name a model, a task or a checkout of the real fairseq.

    `early` holds at least `--path`, `--task` and `--fairseq-dir`, and the plugins must have been imported.
    """
    path, task = _path(early), _task(early)
    if not path:
        return False
    from lmkit.inference.ensemble import members_of
    from lmkit.interop import checkpoint_file
    from lmkit.interop.fairseq.reading import holds_real_parts

    if last_value(early, "common.fairseq_dir") or _is_fairseqs_task(task):
        return True
    members = [str(member) for member in members_of(path)]
    is_missing = any(not member.startswith("hf:") and not Path(member).expanduser().exists() for member in members)
    if is_missing and fairseq_library().is_real():  # report that, rather than a flag which only the plugin's task has
        return True
    files = [checkpoint_file(member) for member in members]
    with unless_repeated(True):  # the model is opened again later
        return any(holds_real_parts(file) for file in files if file)


def run_in_fairseq(
    name: str,
    early: Sequence[Setting],
    words: Sequence[str],
    settings: Sequence[Setting],
    print_line: Callable[[str], None] | None = None,
    rows: list[Row] | None = None,
) -> Row:
    """Run fairseq's command `name`, or print its help. Returns the result for a split, if there is one.

    Args:
        name: "generate", "interactive" or "eval-lm".
        early: The settings that `needs_fairseq` has got.
        words: The command's arguments.
        settings: The values of a config file, or the keyword arguments of a Python call.
        print_line: For a command, what gets the lines of the output.
        rows: For a Python caller, the list that collects a row for each sentence.
    """
    from lmkit.checkpoint.compatibility import warn_of_missing_fork
    from lmkit.inference.ensemble import members_of
    from lmkit.interop import open_model
    from lmkit.interop.fairseq.real_parts import updates_of
    from lmkit.interop.fairseq_plugins.commands import FairseqCommand

    checkpoints = [open_model(member) for member in members_of(_path(early))]
    warn_of_missing_fork(checkpoints[0], last_value(early, "common.fairseq_dir"))
    command = FairseqCommand(name, checkpoints, _task(early) or None, words, settings)
    if print_line and {"-h", "--help"} & set(words):
        print_line(command.flags.help().rstrip())
        return {}
    args = command.arguments()
    output = Output(print_line, args.log_format == "json", rows)
    if name == "generate":
        return _generate(command, args, output)
    if name == "eval-lm":
        return _eval_lm(command, args, output, updates_of(checkpoints[0]))
    _interactive(command, args, output)
    return {}


def _is_fairseqs_task(name: str) -> bool:
    if name.startswith(FAIRSEQ_PREFIX):
        return True
    if name in TASKS:
        return not TASKS.is_built_in(name) and TASKS[name].name.startswith(FAIRSEQ_PREFIX)
    return fairseq_has("task", name)


def _path(early: Sequence[Setting]) -> str:
    return str(last_value(early, "generate.path") or last_value(early, "common_eval.path", ""))


def _task(early: Sequence[Setting]) -> str:
    return str(last_value(early, "task._name", ""))


def _generate(command: "FairseqCommand", args: argparse.Namespace, output: Output) -> Row:
    """Translate a split. fairseq goes by length, so a temporary table brings the sentences into the split's order."""
    result: Row = {"split": args.gen_subset, "beam": args.beam}
    cfg = SplitConfig(args.gen_subset, results_path=args.results_path)
    cfg.num_shards, cfg.shard_id = args.distributed_world_size, args.distributed_rank

    def take_result(line: str) -> None:
        if found := _LINE.fullmatch(line):
            table.execute("INSERT INTO lines VALUES (?, ?)", (int(found[2]), line))
        else:
            result["summary"] = line.partition(f"beam={args.beam}: ")[2]

    def take_log(record: logging.LogRecord) -> None:
        if found := re.match(r"Translated ([\d,]+) sentences \(([\d,]+) tokens\)", str(record.msg)[:200]):
            result.update(sentences=_count(found[1]), tokens=_count(found[2]))
            notice(f"{record.getMessage()}. The scores are logarithms to base 2.")

    with contextlib.closing(sqlite3.connect("")) as table, results_destination(cfg, output) as destination:
        table.execute("CREATE TABLE lines (id INTEGER, line TEXT)")
        try:
            scorer = command.run(args, take_result, take_log)
        finally:  # what was translated before an error is still printed
            ordered = table.execute("SELECT line FROM lines ORDER BY id, rowid")
            _write_sentences((line for (line,) in ordered), destination)
        if "summary" in result:
            result |= {"scoring": args.scoring, args.scoring.removeprefix("sacre"): float(scorer.score())}
        summary = f"Generate {args.gen_subset} with beam={args.beam}: {result.get('summary')}"
        write_result(result, summary, destination)
    if destination is not output:
        write_result(result, summary, output)
    return result


def _interactive(command: "FairseqCommand", args: argparse.Namespace, output: Output) -> None:
    """Translate lines of raw text. The results of one group are written before the next is read."""
    lines: list[str] = []

    def buffers() -> Iterator[list[str]]:
        if args.input == "-" and sys.stdin.isatty():
            notice("Type a sentence and press Enter. Ctrl-D ends.")
        first = 1
        for buffer in line_buffers(args.input, args.buffer_size):
            for place, text in with_places(args.input, buffer, first):
                require_utf8(place, text)
            yield [text.strip() for text in buffer]
            _write_sentences(lines, output)
            lines.clear()
            first += len(buffer)

    args.buffer_size = max(args.buffer_size, args.batch_size or 1)
    command.run(args, lines.append, lambda record: None, buffers())


def _eval_lm(command: "FairseqCommand", args: argparse.Namespace, output: Output, updates: int) -> Row:
    """Measure the perplexity of a split."""
    from lmkit.training.reporters.base import to_json, to_line

    counts: Row = {}

    def take_log(record: logging.LogRecord) -> None:
        if record.funcName != "eval_lm" or record.args:
            return
        if found := re.match(r"Evaluated ([\d,]+) tokens in", record.getMessage()):
            counts["tokens"] = _count(found[1])
        else:  # a line of --output-word-probs or --output-word-stats
            output.write({"line": record.getMessage()}, [record.getMessage()])

    scores = command.run(args, lambda line: output.write({"line": line}, [line]), take_log)
    row = {"split": args.gen_subset, "num_updates": updates, "loss": float(scores["loss"])}
    row |= {"ppl": float(scores["perplexity"]), **counts}
    row |= {name: getattr(args, name) for name in ("tokens_per_sample", "context_window") if name in args}
    if output.print_line:
        output.print_line(to_json(row) if output.as_json else to_line(row))
    return row


def _count(text: str) -> int:
    return int(text.replace(",", ""))


def _write_sentences(lines: Iterable[str], output: Output) -> None:
    """Write fairseq's lines, such as "H-3\\t...", of which those of one sentence follow one another."""
    matches = filter(None, map(_LINE.fullmatch, lines))
    for index, group in itertools.groupby(matches, lambda found: int(found[2])):
        own = list(group)
        text = [re.sub(r"[\r\n]", " ", found[0]) for found in own]
        output.write(_row(index, [(found[1], found[3]) for found in own]), text)


def _row(index: int, lines: Sequence[tuple[str, str]]) -> Row:
    """Return a sentence's result as plain data. Each of `lines` is a kind, such as "H", and what follows the id."""
    row: Row = {"id": index}
    hypotheses: list[Row] = []
    for kind, rest in lines:
        score, _, text = rest.partition("\t")
        if kind in _OF_A_SENTENCE:
            row[_OF_A_SENTENCE[kind]] = rest
        elif kind == "C":
            row.setdefault("constraints", []).append(rest)
        elif kind == "H":
            hypotheses.append({"text": text, "tokens": text, "score": _finite(score)})
        elif kind == "D":
            hypotheses[-1]["text"] = text
        elif kind == "P":
            hypotheses[-1]["positional_scores"] = [_finite(word) for word in rest.split()]
        elif kind == "E":
            hypotheses[-1].setdefault("history", []).append(rest)
        elif kind != "W":  # that one has the seconds, which lmkit's rows leave out
            (hypotheses[-1] if hypotheses else row)[_OF_A_HYPOTHESIS.get(kind, kind)] = rest
    return row | {"text": hypotheses[0]["text"] if hypotheses else "", "hypotheses": hypotheses}


def _finite(text: str) -> float | None:
    """Return a printed number, or None for infinity and NaN, which JSON lacks."""
    return float(text) if math.isfinite(float(text)) else None
