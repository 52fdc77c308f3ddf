"""Time to a good model: how long lmkit takes with AdamW to the loss that fairseq reaches in 10 minutes.

Both get one core, 2 layers of width 128, and batches of 32 x 64. A run's time is its updates times the median time of
one, which is measured apart, so that the long runs may share the machine. Results are kept in the folder.
"""

import dataclasses
import json
import lzma
import os
import statistics
from pathlib import Path

from benchmarks.measure import LMKIT, measure, take_turns
from benchmarks.peers import fairseq_bin
from benchmarks.quality import DATA
from benchmarks.training import sizes

SECONDS, TRIAL_SHARE = 600, 0.15
_COMMON = "--tokens-per-sample 64 --batch-size 32 --cpu --num-workers 0 --no-save --log-format json"
_FAIRSEQ = {
    "masked_lm": f"--criterion masked_lm --arch roberta --max-positions 64 {sizes('encoder', 2, 128)}",
    "language_modeling": f"--arch transformer_lm --share-decoder-input-output-embed {sizes('decoder', 2, 128)} "
    "--decoder-input-dim 128 --decoder-output-dim 128",
}
ADAMW_ARCH = {"language_modeling": "llama_small", "masked_lm": "modernbert_small"}
_RATES = {"masked_lm": (1e-3, 2e-3, 4e-3), "language_modeling": (2e-3, 4e-3, 8e-3)}


def write_corpora(folder: Path) -> None:
    if (folder / "shakespeare").exists():
        return
    (folder / "wiki.txt").write_bytes(lzma.decompress((DATA / "text/enwiki/train.txt.xz").read_bytes()))
    wiki = ["--trainpref", "wiki.txt", "--validpref", DATA / "text/enwiki/valid.txt", "--destdir", "wikipedia"]
    measure([*LMKIT, "preprocess", *wiki, "--tokenizer", "sentencepiece", "--vocab-size", "8000"], folder)
    lines = (DATA / "text/tinyshakespeare.txt").read_text().splitlines(keepends=True)
    for name, part in (("plays.txt", lines[: len(lines) * 9 // 10]), ("held.txt", lines[len(lines) * 9 // 10 :])):
        (folder / name).write_text("".join(part))
    flags = "--trainpref plays.txt --validpref held.txt --destdir shakespeare --tokenizer char"
    measure([*LMKIT, "preprocess", *flags.split()], folder)


@dataclasses.dataclass
class Contest:
    folder: Path
    corpus: str
    task: str

    def _command(self, toolkit: str, updates: int, rate: float) -> list[str | Path]:
        flags = f"{self.corpus} --task {self.task} {_COMMON} --max-update {updates} --validate-interval 9999"
        if toolkit == "lmkit":
            return [*LMKIT, "train", *flags.split(), "--arch", ADAMW_ARCH[self.task]]
        flags += f" {_FAIRSEQ[self.task]} --optimizer adam --adam-betas (0.9,0.98) --weight-decay 0.01 --clip-norm 1"
        flags += f" --lr {rate} --lr-scheduler polynomial_decay --total-num-update {updates}"
        return [fairseq_bin() / "fairseq-train", *flags.split(), "--warmup-updates", str(updates // 10)]

    def _kept(self, *names: object) -> Path:
        return self.folder / f"{'-'.join(map(str, (self.corpus, self.task, *names)))}.json"

    def seconds_per_update(self, rounds: int) -> dict[str, float]:
        if not (path := self._kept("times")).exists():
            quick = ["--log-interval", "1", "--disable-validation"]
            commands = {toolkit: [*self._command(toolkit, 30, 1e-3), *quick] for toolkit in ("fairseq", "lmkit")}
            runs = take_turns(commands, self.folder, rounds).items()
            times = {toolkit: statistics.median(run.seconds_per_update for run in each) for toolkit, each in runs}
            path.write_text(json.dumps(times))
        return dict(json.loads(path.read_text()))

    def loss(self, toolkit: str, updates: int, rate: float = 0) -> float:
        """On the validation text, in bits, after a run whose schedule ends there."""
        if not (path := self._kept(toolkit, updates, rate)).exists():
            run = measure(self._command(toolkit, updates, rate), self.folder)
            theirs = run.output.rpartition('"valid_loss": "')[2].partition('"')[0]
            path.write_text(json.dumps(run.last_row["loss"] if toolkit == "lmkit" else float(theirs)))
        return float(path.read_text())

    def fairseqs_best(self, updates: int) -> tuple[float, float]:
        """Its loss and rate. The rate is the best of short trials, which go on while it is at an end."""
        rates = list(_RATES[self.task])
        while True:
            best = min(rates, key=lambda rate: self.loss("fairseq", round(updates * TRIAL_SHARE), rate))
            if min(rates) < best < max(rates):
                return self.loss("fairseq", updates, best), best
            rates.append(best * 2 if best == max(rates) else best / 2)

    def updates_to_reach(self, goal: float) -> int:
        """The first of 100, 141, 200 ... updates that does."""
        lengths = (round(100 * 2 ** (step / 2)) for step in range(16))
        return next(updates for updates in lengths if self.loss("lmkit", updates) <= goal)


def contests(folder: Path) -> list[Contest]:
    os.environ["OMP_NUM_THREADS"] = "1"
    write_corpora(folder)
    return [Contest(folder, corpus, task) for corpus in ("wikipedia", "shakespeare") for task in _FAIRSEQ]


def learning(folder: Path, rounds: int) -> None:
    print("\n| Corpus | Task | fairseq's rate | Its updates | Its loss | lmkit's updates | Seconds | Share |")
    print("|---" * 8 + "|")
    for contest in contests(folder):
        times = contest.seconds_per_update(rounds)
        theirs = round(SECONDS / times["fairseq"])
        goal, rate = contest.fairseqs_best(theirs)
        ours = contest.updates_to_reach(goal)
        seconds = ours * times["lmkit"]
        cells = (f"{rate:g}", f"{theirs:,}", f"{goal:.3f}", f"{ours:,}", f"{seconds:.0f}", f"{seconds / SECONDS:.0%}")
        print(f"| {contest.corpus} | {contest.task} | {' | '.join(cells)} |", flush=True)
