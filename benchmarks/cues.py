"""Made-up unit data in DUAL's layout: the answer follows the cue that the question has, among other cues."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

CUES, UNITS = 16, 128


def write_cues(folder: Path, split: str, lengths: Sequence[int], seed: int, shuffled: bool = False) -> None:
    """A passage of each length. It has four of the cues, each before 4 to 12 units and a closing one, and a
    question for each. With `shuffled`, every answer gets the question of another passage.
    """
    rng, units = np.random.default_rng(seed), folder / f"{split}-hubert-{UNITS}-22"
    units.mkdir(parents=True)
    rows = []
    for number, length in enumerate(lengths):
        passage, frames = rng.integers(CUES + 1, UNITS, length), rng.integers(1, 5, length)
        times = np.concatenate([[0], frames.cumsum()]) * 0.02
        for slot, cue in zip(
            rng.choice(length // 16, 4, replace=False), rng.choice(CUES, 4, replace=False), strict=True
        ):
            size = rng.integers(4, 13)
            first = 16 * slot + 1 + rng.integers(15 - size)
            passage[first - 1], passage[first + size] = cue, CUES
            question = rng.integers(CUES + 1, UNITS, rng.integers(4, 9))
            question[rng.integers(len(question))] = cue
            np.savetxt(units / f"question-{len(rows)}.code", question, "%d")
            rows.append([f"h{len(rows)}", f"{number}_0", first, first + size - 1, times[first], times[first + size]])
        np.savetxt(units / f"context-{number}_0.code", passage, "%d")
        np.savetxt(units / f"context-{number}_0.cnt", frames, "%d")
    order = rng.permutation(len(rows)) if shuffled else range(len(rows))
    names = {row[0]: f"question-{number}" for row, number in zip(rows, order, strict=True)}
    (folder / f"{split}-hash2question.json").write_text(json.dumps(names))
    with (folder / f"{split}_code_answer.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([["hash", "context_id", "code_start", "code_end", "new_start", "new_end"], *rows])
