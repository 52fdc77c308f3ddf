"""Install the peers, run each benchmark beside them, and print Markdown tables."""

import argparse
import multiprocessing
import sys
import tempfile
from pathlib import Path

from benchmarks import bert, generation, long, preprocessing, quality, speech, start_up, tables, training

BENCHMARKS = {
    "preprocess": preprocessing.preprocess,
    "mlm": training.mlm,
    "clm": training.clm,
    "bert": bert.bert,
    "long": long.long,
    "start_up": start_up.start_up,
    "samples": bert.samples,
    "generate": generation.generate,
}
ON_REAL_DATA = {
    "perplexity": quality.perplexity,
    "squad": quality.squad,
    "sst2": quality.sst2,
    "table_examples": tables.table_examples,
    "reasonbert": tables.reasonbert,
    "cues": speech.cues,
    "round_trip": speech.round_trip,
    "spoken": speech.spoken,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default {', '.join(BENCHMARKS)}; also {', '.join(ON_REAL_DATA)}")
    parser.add_argument("--rounds", type=int, default=3, help="how often each toolkit takes its turn (default: 3)")
    options = parser.parse_args()
    known = BENCHMARKS | ON_REAL_DATA
    if not set(options.names) <= set(known) or options.rounds < 1:
        parser.error(f"the benchmarks are {', '.join(known)}, and --rounds is at least 1")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names or BENCHMARKS:
            # A child's peak memory starts at its parent's size, so no benchmark may leave models in this process.
            worker = multiprocessing.get_context("spawn").Process(
                target=known[name], args=(Path(folder), options.rounds)
            )
            worker.start()
            worker.join()
            if worker.exitcode:
                sys.exit(worker.exitcode)


if __name__ == "__main__":
    main()
