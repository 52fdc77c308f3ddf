"""Training workloads: whole updates in fp32 on the CPU, with dropout 0.1, clipping and Adam."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks import probes
from benchmarks.corpus import write_corpus
from benchmarks.measure import LMKIT, Measurement, measure, take_turns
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

Command = Sequence[str | Path]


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


def results(
    name: str, runs: Mapping[str, Sequence[Measurement]], tokens: int, peers: Sequence[str]
) -> Iterator[Result]:
    def speeds(toolkit: str) -> list[float]:
        return [tokens / run.seconds_per_update for run in runs[toolkit]]

    for peer in peers:
        yield ratio(name, SPEED_OVER + peer, speeds("lmkit"), speeds(peer), "tokens/s")
    rates = [max(run.last_row.values()) for run in runs["matmul"]]
    yield ratio(name, "share of the matmul rate", [run.gflops for run in runs["lmkit"]], rates, "GFLOP/s")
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


def clm(folder: Path, rounds: int) -> Iterator[Result]:
    flags, how = (
        f"--task language_modeling {_GPT} --activation-fn gelu_accurate {sizes('decoder')}",
        (UPDATES, BATCH, LENGTH, SYMBOLS),
    )
    runs = race(_both(flags, folder) | {"transformers": transformers("clm", *how)}, folder, rounds)
    yield from results("clm", runs, BATCH * LENGTH, ["fairseq", "transformers"])
    ours = _both(f"{flags} --dropout 0 --attention-dropout 0", folder)["lmkit"]
    runs = race({"lmkit": ours, "compiled transformers": transformers("compiled", *how)}, folder, rounds)
    yield from results("clm, no dropout", runs, BATCH * LENGTH, ["compiled transformers"])
    runs = take_turns({str(count): probes.command("loss_memory", count) for count in (16_384, 2_048)}, folder, rounds)
    many, few = ([run.last_row["mb"] for run in found] for found in runs.values())
    yield ratio("the loss", "memory at 8 times the targets", many, few, "MB")


def small(folder: Path, rounds: int) -> Iterator[Result]:
    """lmkit's default model, which has no dropout, beside fairseq's RoBERTa of the same sizes without any."""
    flags = f"{data(folder, 8000)} --task masked_lm --tokens-per-sample 64 --batch-size 32 --max-update 40 {QUIET}"
    theirs = f"--criterion masked_lm --arch roberta {sizes('encoder', 2, 128)} --dropout 0 --attention-dropout 0"
    theirs += " --optimizer adam --lr 0.001 --clip-norm 1 --num-workers 0"
    commands = {
        "lmkit": [*LMKIT, "train", *flags.split()],
        "fairseq": [fairseq_bin() / "fairseq-train", *flags.split(), *theirs.split()],
    }
    yield from results("small", race(commands, folder, rounds), 32 * 64, ["fairseq"])
