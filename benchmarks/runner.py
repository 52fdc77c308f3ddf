"""Install the peers, run each benchmark beside them, and print Markdown tables."""

import argparse
import contextlib
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import (
    bert,
    decoding,
    embedding,
    emotions,
    generation,
    learning,
    long,
    lora,
    preprocessing,
    quality,
    recipes,
    sentence_head,
    speech,
    spoken,
    start_up,
    tables,
    tagging,
    traffic,
    training,
    translation,
    zero_shot,
)
from benchmarks.results import HEADER, Result, plot

_SPEED = (recipes.recipes, training.mlm, training.clm, bert.bert, long.long, training.small, translation.mt)
_SPEED += (training.busy, decoding.decode, decoding.beam)
_OTHERS = (recipes.recipes_elsewhere, learning.learning, training.compiled, training.loss_memory, translation.mt_decode)
_OTHERS += (preprocessing.preprocess, preprocessing.tokenizers, preprocessing.batches)
_OTHERS += (traffic.traffic, start_up.start_up, bert.samples, generation.generate)
_OTHERS += (quality.perplexity, quality.squad, quality.sst2, tables.table_examples, tables.reasonbert)
_OTHERS += (sentence_head.sentence_head,)
_OTHERS += (speech.cues, speech.round_trip, spoken.spoken)
_OTHERS += (tagging.tagging, emotions.emotions, embedding.embedding, lora.lora, zero_shot.zero_shot)
BENCHMARKS = {function.__name__: function for function in (*_SPEED, *_OTHERS)}


def _run(name: str, folder: Path, rounds: int) -> list[Result]:
    """Those of the speed table give its rows; the others print their own tables."""
    return list(BENCHMARKS[name](folder, rounds) or ())


def main() -> None:
    speed, others = ([function.__name__ for function in group] for group in (_SPEED, _OTHERS))
    epilog = "`python -m benchmarks gpu` checks and times a GPU. It runs alone, and has its own --help."
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=epilog)
    parser.add_argument("names", nargs="*", help=f"by default {', '.join(speed)}; also {', '.join(others)}")
    parser.add_argument("--rounds", type=int, default=3, help="how often each toolkit takes its turn (default: 3)")
    parser.add_argument("--plot", type=Path, help="draw the speed table into this file")
    parser.add_argument("--folder", type=Path, help="keep the data and the runs here")
    options = parser.parse_args()
    if not set(options.names) <= set(BENCHMARKS) or options.rounds < 1:
        parser.error(f"the benchmarks are {', '.join(BENCHMARKS)}, and --rounds is at least 1. {epilog}")
    if not options.names and not quality.DATA.is_dir():
        parser.error(
            f"the whole table reads public data from {quality.DATA}, which is missing. docs/benchmarks.md lists the "
            "files, and LMKIT_SHARED names another folder. These need no data: mlm clm bert long small busy decode"
        )
    results: list[Result] = []
    with contextlib.nullcontext(options.folder) if options.folder else tempfile.TemporaryDirectory() as folder:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name in options.names or speed:
            # A child's peak memory starts at its parent's size, so no benchmark may leave models in this process.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                for row in pool.submit(_run, name, Path(folder).resolve(), options.rounds).result():
                    print(row.line() if results else f"{HEADER}\n{row.line()}", flush=True)
                    results.append(row)
    if options.plot and results:
        plot(results, options.plot)
