"""Whitespace preprocessing of 80 MB, from the start of the command to its end."""

import filecmp
import os
import sys
from pathlib import Path

from benchmarks.corpus import write_corpus
from benchmarks.measure import LMKIT, compare
from benchmarks.peers import fairseq_bin


def preprocess(folder: Path, rounds: int) -> None:
    write_corpus(folder / "large.txt", 80)
    flags = ["--only-source", "--trainpref", "large.txt", "--workers", str(os.cpu_count())]

    def afresh(name: str, *command: str | Path) -> list[str | Path]:
        return ["sh", "-c", f'rm -rf {name} && exec "$@" --destdir {name}', "sh", *command, *flags]

    commands = {
        "lmkit": afresh("ours", *LMKIT, "preprocess"),
        "fairseq": afresh("theirs", fairseq_bin() / "fairseq-preprocess"),
    }
    megabytes = (folder / "large.txt").stat().st_size / 1e6
    compare("preprocess", commands, lambda run: megabytes / run.seconds, "MB/s", folder, rounds)
    for name in ("dict.txt", "train.bin", "train.idx"):
        if not filecmp.cmp(folder / "ours" / name, folder / "theirs" / name, shallow=False):
            sys.exit(f"The two toolkits wrote different bytes into {name}.")
