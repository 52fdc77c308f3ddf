"""Multi-label classification on GoEmotions, beside transformers' Trainer with the same settings."""

import lzma
import sys
from pathlib import Path

from benchmarks.quality import DATA, report

_MODEL = "sentence-transformers/paraphrase-MiniLM-L3-v2"
_EPOCHS, _LR = "1", "4e-4"
_PEER = [sys.executable, str(Path(__file__).with_name("emotions_peer.py"))]


def emotions(folder: Path, rounds: int, train_rows: int = 16_000, valid_rows: int | None = None) -> None:
    """Both sides start the classifier's biases at the labels' frequencies, which is lmkit's default."""
    source = DATA / "multilabel/goemotions"
    for name, rows in (("train-part", train_rows), ("dev", valid_rows)):
        lines = lzma.decompress((source / f"{name}.tsv.xz").read_bytes()).splitlines(keepends=True)
        (folder / f"emotions-{name}.tsv").write_bytes(b"".join(lines[:rows]))
    train, valid, names = "emotions-train-part.tsv", "emotions-dev.tsv", str(source / "emotions.txt")
    reading = f"--trainpref {train} --validpref {valid} --no-header --text-column 1 --label-column 2"
    writing = f"--destdir emotions --tokenizer hf:{_MODEL}"
    settings = f"--max-epoch {_EPOCHS} --lr {_LR} --adam-betas 0.9,0.999 --no-save --cpu --log-format json"
    ours = [
        [*f"preprocess --task sentence_prediction --multi-label {reading} {writing}".split(), "--labels", names],
        f"train emotions --task sentence_prediction --finetune-from-model hf:{_MODEL} {settings}".split(),
    ]
    theirs = [*_PEER, _MODEL, train, valid, names, _EPOCHS, _LR]
    report("emotions", ["f1", "macro_f1", "precision", "recall"], ours, theirs, folder)
