"""Install the peers, run each benchmark beside them, and print Markdown tables."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import generation, preprocessing, training

BENCHMARKS = {
    "preprocess": preprocessing.preprocess,
    "mlm": training.mlm,
    "clm": training.clm,
    "generate": generation.generate,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="how often each toolkit takes its turn (default: 3)")
    options = parser.parse_args()
    if not set(options.names) <= set(BENCHMARKS) or options.rounds < 1:
        parser.error(f"the benchmarks are {', '.join(BENCHMARKS)}, and --rounds is at least 1")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names or BENCHMARKS:
            BENCHMARKS[name](Path(folder), options.rounds)


main()
