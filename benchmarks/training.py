"""Training workloads: whole updates in fp32 on the CPU, with dropout 0.1, clipping and Adam."""

import sys
from pathlib import Path

from benchmarks.corpus import write_corpus
from benchmarks.measure import LMKIT, compare, measure
from benchmarks.peers import fairseq_bin, install_transformers

UPDATES, BATCH, LENGTH, SYMBOLS = 10, 8, 512, 32_000

# lmkit and fairseq get the very same flags.
_FLAGS = (
    f"--tokens-per-sample {LENGTH} --batch-size {BATCH} --max-update {UPDATES} --dropout 0.1 --attention-dropout 0.1 "
    "--optimizer adam --lr 0.0001 --clip-norm 1 --cpu --num-workers 0 --no-save --disable-validation "
    "--log-format json --log-interval 1"
)


def sizes(side: str) -> str:
    return f"--{side}-layers 4 --{side}-embed-dim 256 --{side}-attention-heads 4 --{side}-ffn-embed-dim 1024"


def _workload(name: str, flags: str, folder: Path, rounds: int) -> None:
    install_transformers()
    if not (folder / "data").exists():
        write_corpus(folder / "small.txt", 4)
        files = ["--trainpref", "small.txt", "--validpref", "small.txt", "--destdir", "data"]
        measure([*LMKIT, "preprocess", *files, "--nwordssrc", str(SYMBOLS)], folder)
    arguments = ["data", *flags.split(), *_FLAGS.split()]
    script = Path(__file__).with_name("transformers_trainer.py")
    commands: dict[str, list[str | Path]] = {
        "lmkit": [*LMKIT, "train", *arguments],
        "fairseq": [fairseq_bin() / "fairseq-train", *arguments],
        "transformers": [sys.executable, script, name, *map(str, (UPDATES, BATCH, LENGTH, SYMBOLS))],
    }
    compare(name, commands, lambda run: BATCH * LENGTH / run.seconds_per_update, "tokens/s", folder, rounds)


def clm(folder: Path, rounds: int) -> None:
    gpt = "--arch transformer_lm_gpt --decoder-learned-pos --share-decoder-input-output-embed --no-scale-embedding"
    _workload("clm", f"--task language_modeling {gpt} --activation-fn gelu_accurate {sizes('decoder')}", folder, rounds)


def mlm(folder: Path, rounds: int) -> None:
    flags = f"--task masked_lm --criterion masked_lm --arch roberta --max-positions {LENGTH} {sizes('encoder')}"
    _workload("mlm", flags, folder, rounds)
