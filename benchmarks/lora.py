"""LoRA on Dolly with SmolLM2-135M, beside transformers' Trainer with peft. The data lies under $LMKIT_SHARED/data.

Both sides train for one epoch on the same ids, with the same adapters and settings.
"""

import importlib.util
import itertools
import json
import lzma
import re
import sys
from pathlib import Path

from benchmarks.measure import LMKIT, Measurement, measure
from benchmarks.peers import install_transformers
from benchmarks.quality import DATA

_MODEL = "HuggingFaceTB/SmolLM2-135M"
_PEER = [sys.executable, str(Path(__file__).with_name("lora_peer.py"))]
_SAMPLES = {"train": 56, "valid": 24}
_BATCH_SIZE, _LENGTH, _RANK, _RATE = 4, 512, 8, 5e-4


def lora(folder: Path, rounds: int) -> None:
    """One round, whatever `rounds` is. The first update warms up, and is not timed."""
    install_transformers()
    if not importlib.util.find_spec("peft"):
        sys.exit("This benchmark needs peft. Install lmkit's dev extra.")
    folder = folder / "lora"
    folder.mkdir()
    for split, count in _SAMPLES.items():
        with lzma.open(DATA / f"chat/dolly/{split}.jsonl.xz") as lines:
            (folder / f"{split}.jsonl").write_bytes(b"".join(itertools.islice(lines, count)))

    def lmkit(command: str) -> Measurement:
        return measure([*LMKIT, *command.split()], folder)

    files = "--trainpref train.jsonl --validpref valid.jsonl --destdir data"
    lmkit(f"preprocess --task instruction_tuning {files} --tokenizer hf:{_MODEL}")
    common = f"data --task instruction_tuning --batch-size {_BATCH_SIZE} --tokens-per-sample {_LENGTH}"
    common += " --cpu --log-format json"
    before = lmkit(f"validate {common} --path hf:{_MODEL}")
    settings = f"--lora-rank {_RANK} --lr {_RATE} --max-epoch 1 --log-interval 1 --save-dir run"
    ours = lmkit(f"train {common} --finetune-from-model hf:{_MODEL} {settings}")
    theirs = measure([*_PEER, "train", _MODEL, *map(str, (_BATCH_SIZE, _LENGTH, _RANK, _RATE))], folder)

    trained = re.search(r"([\d,]+) of the parameters train", ours.output)
    assert trained
    peer = theirs.last_row
    columns = ("Trained weights", "Loss before", "Loss after", "Seconds per update", "Peak MB")
    print(f"\n| lora | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name, run, weights, first, last in (
        ("lmkit", ours, trained[1], before.last_row["loss"], ours.last_row["loss"]),
        ("transformers with peft", theirs, f"{peer['trained']:,}", peer["before"], peer["after"]),
    ):
        print(f"| {name} | {weights} | {first:.4f} | {last:.4f} | {_mean_seconds(run):.2f} | {run.peak_mb:,.0f} |")
    print(f"\nLosses are in bits. lmkit is {_mean_seconds(theirs) / _mean_seconds(ours):.2f} times as fast.")

    lmkit("convert run/checkpoint_last.pt merged --to huggingface")
    lmkit("convert run/checkpoint_last.pt adapter --to peft")
    differences = measure([*_PEER, "compare", str(_LENGTH)], folder).last_row
    print(f"Largest differences from lmkit's log-probabilities: {json.dumps(differences)}", flush=True)


def _mean_seconds(run: Measurement) -> float:
    """The mean, and not the median, since batches differ in length and each side makes its own."""
    last = max(run.logged_at)
    return (run.logged_at[last] - run.logged_at[1]) / (last - 1)
