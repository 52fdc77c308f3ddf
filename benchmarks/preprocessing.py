"""Preprocessing, from the start of the command to its end, and the making of batches."""

import filecmp
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import probes
from benchmarks.corpus import write_corpus
from benchmarks.measure import LMKIT, measure, take_turns
from benchmarks.peers import fairseq_bin
from benchmarks.results import Result, ratio
from benchmarks.training import data

_THREADS = os.cpu_count() or 1


def _afresh(destination: str, text: str, *command: str | Path) -> list[str | Path]:
    flags = ["--only-source", "--trainpref", text, "--workers", str(_THREADS), "--destdir", destination]
    return ["sh", "-c", f'rm -rf {destination} && exec "$@"', "sh", *command, *flags]


def preprocess(folder: Path, rounds: int) -> Iterator[Result]:
    write_corpus(folder / "large.txt", 80)
    commands = {
        "lmkit": _afresh("ours", "large.txt", *LMKIT, "preprocess"),
        "fairseq": _afresh("theirs", "large.txt", fairseq_bin() / "fairseq-preprocess"),
    }
    speeds = ([80 / run.seconds for run in runs] for runs in take_turns(commands, folder, rounds).values())
    for name in ("dict.txt", "train.bin", "train.idx"):
        if not filecmp.cmp(folder / "ours" / name, folder / "theirs" / name, shallow=False):
            sys.exit(f"The two toolkits wrote different bytes into {name}.")
    yield ratio("whitespace", "speed over fairseq", *speeds, "MB/s")


def tokenizers(folder: Path, rounds: int) -> Iterator[Result]:
    """One BPE model of 8,000 pieces, as SentencePiece's file and as a Hugging Face folder."""
    write_corpus(folder / "middle.txt", 20)
    if not (folder / "exported").exists():
        data(folder)
        for words in (
            "preprocess --trainpref small.txt --tokenizer sentencepiece --destdir pieces",
            "train pieces --task masked_lm --max-update 1 --disable-validation --save-dir once",
            "convert once exported --to huggingface",
        ):
            measure([*LMKIT, *words.split()], folder)
    for name, model in (("SentencePiece", "pieces/sentencepiece.model"), ("Hugging Face", "./exported")):
        commands = {
            "lmkit": _afresh("encoded", "middle.txt", *LMKIT, "preprocess", "--tokenizer", model),
            name: probes.command("encode", model, "middle.txt", _THREADS),
        }
        times = ([run.seconds for run in runs] for runs in take_turns(commands, folder, rounds).values())
        yield ratio(name, "time over its own encoding", *times, "s")


def batches(folder: Path, rounds: int) -> Iterator[Result]:
    runs = take_turns({"batches": probes.command("batches", data(folder))}, folder, rounds)["batches"]
    yield Result("batches", "million masked tokens a second", [run.last_row["speed"] for run in runs])
