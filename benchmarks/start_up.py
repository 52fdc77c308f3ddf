"""From the command to the first update, on corpora of 0.1 and 1 billion tokens. It needs 4 GB of disk."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np

from benchmarks.measure import LMKIT
from lmkit.data.storage.indexed_writer import IndexedWriter

_SAMPLES = {
    "blocks": "--task masked_lm --tokens-per-sample 512",
    "whole lines": "--task masked_lm --tokens-per-sample 512 --sample-break-mode complete_doc",
    "BERT's pairs": "--task bert_pretraining",
}


def _write_corpus(data: Path, tokens: int) -> None:
    """Lines of 25 tokens on average, and a blank one after every 30 or so."""
    rng = np.random.default_rng(0)
    data.mkdir()
    (data / "dict.txt").write_text("".join(f"w{number} 1\n" for number in range(8000)))
    with IndexedWriter(data / "train", np.uint16) as writer:
        while writer.total < tokens:
            sizes = np.where(rng.random(400_000) < 1 / 30, 1, rng.integers(5, 47, 400_000))
            ids = rng.integers(4, 8004, sizes.sum(), np.uint16)
            ids[sizes.cumsum() - 1] = 2
            writer.add(ids, sizes)


def _first_update(flags: str, folder: Path) -> str:
    """Its seconds, and then the most memory of a rank that is not pages of shared files."""
    common = "--distributed-world-size 2 --batch-size 2 --max-update 99999 --disable-validation --cpu --log-interval 1"
    command, start = [*LMKIT, "train", *f"{flags} {common} --log-format json".split()], time.perf_counter()
    env = os.environ | {"LMKIT_CACHE": str(folder / "cache")}
    with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        json.loads(process.stdout.readline())
        seconds = time.perf_counter() - start
        ranks = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        own = max(int(Path(f"/proc/{rank}/status").read_text().split("RssAnon:")[1].split()[0]) for rank in ranks)
        process.terminate()
        process.communicate()
    return f"{seconds:.1f} s, {own / 1e3:.0f} MB"


def start_up(folder: Path, rounds: int) -> None:
    print("\n| Tokens | Samples | First start | Resume | Shared index, MB |\n|---|---|---|---|---|")
    for tokens in (10**8, 10**9):
        _write_corpus(folder / "large", tokens)
        for name, flags in _SAMPLES.items():
            first, again = (_first_update(f"large {flags}", folder) for _ in range(2))
            index = sum(path.stat().st_size for path in (folder / "cache").glob("*.npy"))
            print(f"| {tokens:,} | {name} | {first} | {again} | {index / 1e6:.0f} |", flush=True)
            for made in ("checkpoints", "cache"):
                shutil.rmtree(folder / made, ignore_errors=True)
        shutil.rmtree(folder / "large")
