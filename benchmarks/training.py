"""Training workloads: whole updates in fp32 on the CPU, with dropout 0.1, clipping and Adam."""

import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks import probes
from benchmarks.corpus import write_corpus
from benchmarks.measure import LMKIT, Command, Measurement, measure, take_turns
from benchmarks.peers import fairseq_bin, install_transformers
from benchmarks.results import SPEED_OVER, Result, ratio

UPDATES, BATCH, LENGTH, SYMBOLS = 6, 8, 512, 32_000
QUIET = "--cpu --no-save --disable-validation --log-format json --log-interval 1"

# lmkit and fairseq get the very same flags.
_FLAGS = (
    f"--tokens-per-sample {LENGTH} --batch-size {BATCH} --max-update {UPDATES} --dropout 0.1 --attention-dropout 0.1 "
    f"--optimizer adam --lr 0.0001 --clip-norm 1 --num-workers 0 {QUIET}"
)
_GPT = "--arch transformer_lm_gpt --decoder-learned-pos --share-decoder-input-output-embed --no-scale-embedding"


def sizes(side: str, layers: int = 4, width: int = 256) -> str:
    numbers = {"layers": layers, "embed-dim": width, "attention-heads": 4, "ffn-embed-dim": 4 * width}
    return " ".join(f"--{side}-{name} {number}" for name, number in numbers.items())


def transformers(*arguments: str | int) -> Command:
    install_transformers()
    return [sys.executable, Path(__file__).with_name("transformers_trainer.py"), *map(str, arguments)]


def data(folder: Path, symbols: int = SYMBOLS) -> str:
    if not (folder / f"data-{symbols}").exists():
        write_corpus(folder / "small.txt", 4)
        files = ["--trainpref", "small.txt", "--validpref", "small.txt", "--destdir", f"data-{symbols}"]
        measure([*LMKIT, "preprocess", *files, "--nwordssrc", str(symbols)], folder)
    return f"data-{symbols}"


def race(commands: Mapping[str, Command], folder: Path, rounds: int) -> dict[str, list[Measurement]]:
    """The rate of matrix products is measured just before lmkit's turn."""
    return take_turns({"matmul": probes.command("matmul"), **commands}, folder, rounds)


def matmul_share(name: str, gflops: Sequence[float], rates: Sequence[Measurement]) -> Result:
    return ratio(name, "share of the matmul rate", gflops, [max(run.last_row.values()) for run in rates], "GFLOP/s")


def results(
    name: str, runs: Mapping[str, Sequence[Measurement]], tokens: int, peers: Sequence[str]
) -> Iterator[Result]:
    def speeds(toolkit: str) -> list[float]:
        return [tokens / run.seconds_per_update for run in runs[toolkit]]

    for peer in peers:
        yield ratio(name, SPEED_OVER + peer, speeds("lmkit"), speeds(peer), "tokens/s")
    yield matmul_share(name, [run.gflops for run in runs["lmkit"]], runs["matmul"])
    if "transformers" in runs:
        peaks = ([run.peak_mb for run in runs[toolkit]] for toolkit in ("lmkit", "transformers"))
        yield ratio(name, "memory over transformers", *peaks, "MB")


def _both(flags: str, folder: Path) -> dict[str, Command]:
    arguments = [data(folder), *_FLAGS.split(), *flags.split()]
    return {"lmkit": [*LMKIT, "train", *arguments], "fairseq": [fairseq_bin() / "fairseq-train", *arguments]}


def mlm(folder: Path, rounds: int) -> Iterator[Result]:
    flags = f"--task masked_lm --criterion masked_lm --arch roberta --max-positions {LENGTH} {sizes('encoder')}"
    commands = _both(flags, folder) | {"transformers": transformers("mlm", UPDATES, BATCH, LENGTH, SYMBOLS)}
    runs = race(commands, folder, rounds)
    yield from results("mlm", runs, BATCH * LENGTH, ["fairseq", "transformers"])
    ours, torchs = ([run.last_row[name] for run in runs["matmul"]] for name in ("lmkit", "torch"))
    yield ratio("matmul", "lmkit's rate over torch's", ours, torchs, "GFLOP/s")


_CLM = f"--task language_modeling {_GPT} --activation-fn gelu_accurate {sizes('decoder')}"


def clm(folder: Path, rounds: int) -> Iterator[Result]:
    commands = _both(_CLM, folder) | {"transformers": transformers("clm", UPDATES, BATCH, LENGTH, SYMBOLS)}
    yield from results("clm", race(commands, folder, rounds), BATCH * LENGTH, ["fairseq", "transformers"])


def compiled(folder: Path, rounds: int) -> Iterator[Result]:
    """`clm` without dropout, beside transformers with `torch.compile`."""
    commands = {
        "lmkit": _both(f"{_CLM} --dropout 0 --attention-dropout 0", folder)["lmkit"],
        "compiled transformers": transformers("compiled", UPDATES, BATCH, LENGTH, SYMBOLS),
    }
    yield from results("clm, no dropout", race(commands, folder, rounds), BATCH * LENGTH, ["compiled transformers"])


def loss_memory(folder: Path, rounds: int) -> Iterator[Result]:
    runs = take_turns({str(count): probes.command("loss_memory", count) for count in (16_384, 2_048)}, folder, rounds)
    many, few = ([run.last_row["mb"] for run in found] for found in runs.values())
    yield ratio("the loss", "memory at 8 times the targets", many, few, "MB")


def _small_flags(folder: Path) -> list[str]:
    return (
        f"{data(folder, 8000)} --task masked_lm --tokens-per-sample 64 --batch-size 32 --max-update 60 {QUIET}".split()
    )


def _small_lmkit(folder: Path) -> Command:
    return [*LMKIT, "train", *_small_flags(folder), "--arch", "modernbert_small"]


def small(folder: Path, rounds: int) -> Iterator[Result]:
    """`modernbert_small`, which has no dropout, beside fairseq's RoBERTa of the same sizes without any."""
    theirs = f"--criterion masked_lm --arch roberta {sizes('encoder', 2, 128)} --dropout 0 --attention-dropout 0"
    theirs += " --optimizer adam --lr 0.001 --clip-norm 1 --num-workers 0"
    commands: dict[str, Command] = {
        "lmkit": _small_lmkit(folder),
        "fairseq": [fairseq_bin() / "fairseq-train", *_small_flags(folder), *theirs.split()],
    }
    yield from results("small", race(commands, folder, rounds), 32 * 64, ["fairseq"])


def busy(folder: Path, rounds: int) -> Iterator[Result]:
    """`small` on all cores while another process keeps one of them busy, beside a quiet run on one thread."""
    shared, quiet = [], []
    for _ in range(rounds):
        quiet.append(measure(["env", "OMP_NUM_THREADS=1", *_small_lmkit(folder)], folder))
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
            try:
                shared.append(measure(_small_lmkit(folder), folder))
            finally:
                other.kill()
    speeds = ([32 * 64 / run.seconds_per_update for run in runs] for runs in (shared, quiet))
    yield ratio("busy", "share of a quiet thread's speed", *speeds, "tokens/s")
