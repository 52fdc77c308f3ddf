"""Longformer with a span head, on one sample whose first 128 tokens are global."""

import json
import sys
from pathlib import Path

import numpy as np

from benchmarks.measure import LMKIT, compare, measure
from benchmarks.peers import install_transformers
from benchmarks.training import SYMBOLS, sizes

UPDATES, LENGTH, GLOBAL, WINDOW = 8, 4096, 128, 512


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
        f"--task span_qa --arch longformer {sizes('encoder')} --tokens-per-sample {length} --cpu "
        f"--max-question-length {GLOBAL} --batch-size 1 --max-update {UPDATES} --no-save --disable-validation "
        "--log-format json --log-interval 1"
    )
    return [*LMKIT, "train", str(data), *flags.split()]


def long(folder: Path, rounds: int) -> None:
    install_transformers()
    peer = [sys.executable, str(Path(__file__).with_name("transformers_trainer.py")), "long"]
    commands = {
        "lmkit": _command(folder, LENGTH),
        "transformers": [*peer, *map(str, (UPDATES, LENGTH, SYMBOLS, GLOBAL, WINDOW))],
        f"lmkit, {4 * LENGTH:,} tokens": _command(folder, 4 * LENGTH),
    }
    compare("long", commands, lambda run: 60 / run.seconds_per_update, "updates/min", folder, rounds)
