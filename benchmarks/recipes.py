"""How much sooner the default recipes reach a loss than AdamW does with `llama_small` and `modernbert_small`.

A run's time is its updates times the median time of one, which is measured apart on all cores. So the long runs may
share the machine, and each gets one thread. Their results are kept in the folder.
"""

import dataclasses
import json
import lzma
import math
import os
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.learning import ADAMW_ARCH, write_corpora
from benchmarks.measure import LMKIT, Command, measure, take_turns
from benchmarks.quality import DATA
from benchmarks.results import Curve, Result, ratio

_FLAGS = "--tokens-per-sample 64 --batch-size 32 --cpu --no-save --log-format json"
_SIDE = {"language_modeling": "decoder", "masked_lm": "encoder"}
_STEP = 1.04  # from one length of a run to the next that is tried


@dataclasses.dataclass(frozen=True)
class Training:
    """The runs of one task on one corpus, with the default recipe or with AdamW's."""

    folder: Path
    corpus: str
    task: str
    is_default: bool
    size: tuple[int, int] = (2, 128)  # layers and width

    def _command(self, updates: int, flags: str) -> Command:
        side, (layers, width) = _SIDE[self.task], self.size
        flags += f" --{side}-layers {layers} --{side}-embed-dim {width} --max-update {updates} {_FLAGS}"
        arch = [] if self.is_default else ["--arch", ADAMW_ARCH[self.task]]
        return [*LMKIT, "train", self.corpus, "--task", self.task, *arch, *flags.split()]

    def timing(self) -> Command:
        return self._command(30, "--log-interval 1 --disable-validation")

    def rows(self, updates: int, seed: int) -> list[dict[str, Any]]:
        """Return the log of a run whose schedule ends after `updates`. The last row is its validation."""
        recipe = "default" if self.is_default else "adamw"
        name = "-".join(map(str, (self.corpus, self.task, recipe, *self.size, updates, seed)))
        path = self.folder / f"{name}.json"
        if not path.exists():
            flags = f"--seed {seed} --log-interval 25 --validate-interval 9999 --save-dir {name}"
            output = measure(["env", "OMP_NUM_THREADS=1", *self._command(updates, flags)], self.folder).output
            path.write_text(json.dumps([json.loads(line) for line in output.splitlines() if line.startswith('{"')]))
        return list(json.loads(path.read_text()))

    def loss(self, updates: int, seed: int) -> float:
        return float(self.rows(updates, seed)[-1]["loss"])

    def updates_to_reach(self, goal: float, fewest: int, seed: int) -> int:
        """Return the first length of a run that ends at or below the `goal`, trying ever longer ones from `fewest`."""
        updates = fewest
        while self.loss(updates, seed) > goal:
            updates = math.ceil(updates * _STEP)
        return updates

    def curve(self, updates: int, seconds_per_update: float) -> Curve:
        rows = [row for row in self.rows(updates, seed=1) if row["split"] == "train"]
        name = "the default recipe" if self.is_default else f"{ADAMW_ARCH[self.task]} with AdamW"
        return Curve(name, [row["num_updates"] * seconds_per_update for row in rows], [row["loss"] for row in rows])


# For each task: its name in the table, the updates of AdamW's run, and the fewest updates that are tried.
GOALS = {"language_modeling": ("causal default", 1131, 510), "masked_lm": ("masked default", 1500, 900)}


def recipes(folder: Path, rounds: int) -> Iterator[Result]:
    """The time to the validation loss that AdamW's recipe ends with on Wikipedia. Each round has its own seed."""
    write_corpora(folder)
    for task, (name, adamw_updates, fewest) in GOALS.items():
        default, adamw = (Training(folder, "wikipedia", task, is_default) for is_default in (True, False))
        goal = adamw.loss(adamw_updates, seed=1)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            searches = [pool.submit(default.updates_to_reach, goal, fewest, seed) for seed in range(1, rounds + 1)]
        updates = [search.result() for search in searches]
        ours, theirs = _seconds_per_update(default, adamw, rounds)
        times = [count * seconds for count, seconds in zip(updates, ours, strict=True)]
        row = ratio(
            name, f"time to {goal:.2f} bits, over AdamW's", times, [adamw_updates * each for each in theirs], "s"
        )
        curves = (
            default.curve(updates[0], statistics.median(ours)),
            adamw.curve(adamw_updates, statistics.median(theirs)),
        )
        yield row._replace(curves=curves)
        yield ratio(name, "updates, over AdamW's", updates, [adamw_updates] * rounds, "")


def _seconds_per_update(default: Training, adamw: Training, rounds: int) -> list[list[float]]:
    runs = take_turns({"default": default.timing(), "AdamW": adamw.timing()}, default.folder, rounds)
    return [[run.seconds_per_update for run in each] for each in runs.values()]


# For each task and size: the updates of the default recipe, and those of AdamW's.
TRANSFERS = {
    ("language_modeling", (2, 128)): (300, 600),
    ("masked_lm", (2, 128)): (480, 800),
    ("language_modeling", (4, 256)): (150, 300),
    ("masked_lm", (4, 256)): (240, 400),
}


def recipes_elsewhere(folder: Path, rounds: int) -> None:
    """The two recipes on a corpus and at a size on which the default was not tuned. Each round has its own seed."""
    write_chinese(folder)
    print("\n| Task | Layers x width | Default: updates | Loss | AdamW: updates | Loss |\n|---|---|---|---|---|---|")
    for (task, size), lengths in TRANSFERS.items():
        cells = []
        for is_default, updates in zip((True, False), lengths, strict=True):
            training = Training(folder, "chinese", task, is_default, size)
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                losses = list(pool.map(training.loss, [updates] * rounds, range(1, rounds + 1)))
            cells += [str(updates), f"{statistics.median(losses):.2f} ({min(losses):.2f} to {max(losses):.2f})"]
        print(f"| {task} | {size[0]} x {size[1]} | {' | '.join(cells)} |", flush=True)


def write_chinese(folder: Path) -> None:
    """Preprocess Chinese Wikipedia by characters, with every twentieth run of 20 lines held out."""
    if (folder / "chinese").exists():
        return
    scripts = (
        lzma.decompress((DATA / f"zh/zhwiki-{name}.txt.xz").read_bytes()) for name in ("simplified", "traditional")
    )
    lines = b"".join(scripts).splitlines(keepends=True)
    for name, is_held_out in (("zh-train.txt", False), ("zh-valid.txt", True)):
        chosen = (line for number, line in enumerate(lines) if (number // 20 % 20 == 0) == is_held_out)
        (folder / name).write_bytes(b"".join(chosen))
    flags = "--trainpref zh-train.txt --validpref zh-valid.txt --destdir chinese --tokenizer char --vocab-size 3000"
    measure([*LMKIT, "preprocess", *flags.split()], folder)
