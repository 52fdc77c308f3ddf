"""Longformer with a span head, on one sample whose first 128 tokens are global."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.measure import LMKIT, measure
from benchmarks.results import Result, ratio
from benchmarks.training import QUIET, SYMBOLS, race, results, sizes, transformers

UPDATES, LENGTH, GLOBAL, WINDOW = 6, 4096, 128, 512


def _command(folder: Path, length: int) -> list[str]:
    data = folder / f"long-{length}"
    if not data.exists():
        words = [f"w{number}" for number in range(SYMBOLS - 4)]
        (folder / "words.txt").write_text("".join(f"{word} 1\n" for word in words))
        drawn = np.random.default_rng(0).choice(words, length - 4).tolist()
        record = {"question": " ".join(drawn[: GLOBAL - 1]), "context": " ".join(drawn[GLOBAL - 1 :])}
        record |= {"answers": [{"text": drawn[GLOBAL - 1], "answer_start": 0}]}
        (folder / "long.jsonl").write_text("\n".join(json.dumps(record | {"id": n}) for n in range(UPDATES)))
        files = ["--trainpref", "long.jsonl", "--srcdict", "words.txt", "--destdir", str(data)]
        measure([*LMKIT, "preprocess", "--task", "span_qa", *files], folder)
    flags = (
        f"--task span_qa --arch longformer {sizes('encoder')} --tokens-per-sample {length} "
        f"--max-question-length {GLOBAL} --batch-size 1 --max-update {UPDATES} {QUIET}"
    )
    return [*LMKIT, "train", str(data), *flags.split()]


def long(folder: Path, rounds: int) -> Iterator[Result]:
    commands = {
        "lmkit": _command(folder, LENGTH),
        "longer": _command(folder, 4 * LENGTH),
        "transformers": transformers("long", UPDATES, LENGTH, SYMBOLS, GLOBAL, WINDOW),
    }
    runs = race(commands, folder, rounds)
    yield from results("long", runs, LENGTH, ["transformers"])
    longer, usual = ([run.seconds_per_update for run in runs[name]] for name in ("longer", "lmkit"))
    yield ratio("long", "time at 4 times the length", longer, usual, "s")
