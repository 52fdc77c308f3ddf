"""Spoken question answering on synthesised SQuAD: the cascade, the textless recipe, and guesses that ignore the sound.

A step whose output is in the folder already is not repeated, so a run with `--folder` can be continued.
"""

import itertools
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch

import lmkit
from benchmarks.measure import measure
from benchmarks.quality import DATA
from benchmarks.speech import ENCODER, PLUGIN, with_plugin

Row = dict[str, Any]
Interval = tuple[float, float]


def spoken(folder: Path, rounds: int) -> None:
    """The recipe is trained once for each round, with another seed. The held-out questions choose no checkpoint."""
    has_bf16 = torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported()
    precision = f"--speech-precision {'bf16' if has_bf16 else 'fp32'}"
    if not (folder / "said").exists():
        how = ["said", "--max-characters", "550", "--valid-every", "4"]
        measure([sys.executable, PLUGIN / "synthesize.py", DATA / "squad/dev-v1.1.json.xz", *how], folder)
    if not (folder / "units/manifest.json").exists():
        files = "--trainpref said/train.jsonl --validpref said/valid.jsonl --destdir units"
        units = f"--encoder {ENCODER} --kmeans-minutes 10 {precision}"
        with_plugin(folder, f"preprocess --task speech_span_qa {files} {units}")
    train, held_out = (_questions(folder / "said" / name) for name in ("train.jsonl", "valid.jsonl"))

    def predict(name: str, arguments: str) -> list[Interval]:
        if not (folder / f"{name}.jsonl").exists():
            with_plugin(folder, f"predict {arguments} --output {name}.jsonl")
        return [(row["start"], row["end"]) for row in _rows(folder / f"{name}.jsonl")]

    guesses = _trivial_guesses(train, held_out)
    baseline = max((_scores(each, held_out) for each in guesses.values()), key=lambda scores: scores[:, 0].mean())
    guesses["The cascade"] = predict("cascade", f"said/valid.jsonl --cascade {precision}")
    for seed in range(1, rounds + 1):
        recipe = f"--seed {seed} --disable-validation --save-dir seed{seed} --config"
        with_plugin(folder, f"train units {recipe}", PLUGIN / "small_data.yaml")
        model = f"--path seed{seed}/checkpoint_last.pt"
        guesses[f"The textless recipe, seed {seed}"] = predict(f"seed{seed}", f"units --gen-subset valid {model}")
    _write_shuffled(folder / "said")
    shuffled = f"said/shuffled.jsonl --path seed1/checkpoint_last.pt {precision}"
    guesses["Seed 1, with the questions of other passages"] = predict("shuffled", shuffled)

    print(f"\n| {len(held_out)} questions | Frame-F1 | AOS | Frame-F1 over the best trivial guess |\n|---|---|---|---|")
    for name, intervals in guesses.items():
        scores = _scores(intervals, held_out)
        cells = (_with_error(values, held_out) for values in (*scores.T, (scores - baseline)[:, 0]))
        print(f"| {name} | {' | '.join(cells)} |")


def _rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _questions(manifest: Path) -> list[Row]:
    """Read a manifest, and add `sentences`, the length in seconds of each of the passage's files."""
    return [
        row | {"sentences": [soundfile.info(manifest.parent / name).duration for name in row["passage"]]}
        for row in _rows(manifest)
    ]


def _write_shuffled(folder: Path) -> None:
    """Give each held-out answer the question that stands half the manifest away."""
    rows = _rows(folder / "valid.jsonl")
    others = rows[len(rows) // 2 :] + rows[: len(rows) // 2]
    mixed = (row | {"question": other["question"]} for row, other in zip(rows, others, strict=True))
    (folder / "shuffled.jsonl").write_text("".join(json.dumps(row) + "\n" for row in mixed))


def _trivial_guesses(train: Sequence[Row], held_out: Sequence[Row]) -> dict[str, list[Interval]]:
    """Return guesses that need no question. The fixed stretch is the one that is best for the training questions."""
    stretches = itertools.combinations((0, 1, 2, 3, 4, 6, 8, 10, 13, 16, 20, 25, 30, 40), 2)
    start, end = max(stretches, key=lambda stretch: _scores([stretch] * len(train), train)[:, 0].mean())
    return {
        "The whole passage": [(0, sum(row["sentences"])) for row in held_out],
        "The first sentence": [(0, row["sentences"][0]) for row in held_out],
        f"Always seconds {start} to {end}": [(start, end)] * len(held_out),
    }


def _scores(intervals: Sequence[Interval], questions: Sequence[Mapping[str, Any]]) -> np.ndarray:
    """Return the Frame-F1 and the AOS of each question's predicted interval, [questions, 2]."""
    score = lmkit.import_user_dir(PLUGIN).timing.interval_scores
    return np.array([score(each, row["answers"]) for each, row in zip(intervals, questions, strict=True)])


def _with_error(values: np.ndarray, questions: Sequence[Row]) -> str:
    """Format the mean and its standard error, which allows for questions on one passage being alike."""
    passages = np.unique([row["passage"][0] for row in questions], return_inverse=True)[1]
    deviations = np.bincount(passages, values - values.mean())
    return f"{values.mean():.1f} ± {np.sqrt((deviations**2).sum()) / len(values):.1f}"
