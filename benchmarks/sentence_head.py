"""BERT's sentence head, trained from scratch on 9 MB of Wikipedia, beside classifiers that cannot read."""

import lzma
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

import lmkit
from benchmarks.measure import LMKIT, measure
from benchmarks.quality import DATA

LENGTH = 128
VALIDATION_SEED = 1  # that of lmkit-train
RUNS = (("nsp", "bert_overlap"), ("nsp", "bert_small"), ("sop", "bert_overlap"))
_COMMON_PIECES = (0, 300, 1000)  # shared pieces are counted without this many of the most frequent ones


def sentence_head(folder: Path, rounds: int) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    (folder / "articles.txt").write_bytes(lzma.decompress((DATA / "text/enwiki/train.txt.xz").read_bytes()))
    files = ["--trainpref", "articles.txt", "--validpref", str(DATA / "text/enwiki/valid.txt")]
    flags = "--destdir sentences --split-sentences --tokenizer sentencepiece --vocab-size 4000"
    measure([*LMKIT, "preprocess", *files, *flags.split()], folder)

    print("\n| Head | Classifier | Pairs | Accuracy | Masked tokens: accuracy | Loss | Seconds |\n" + "|---" * 7 + "|")
    for head in ("nsp", "sop"):
        _print_baselines(folder / "sentences", head)
    for head, arch in RUNS:
        flags = f"sentences --task bert_pretraining --binary-head {head} --arch {arch} --tokens-per-sample {LENGTH}"
        flags += f" --validate-interval 999 --save-dir {head}-{arch} --no-save --cpu --log-format json"
        run = measure([*LMKIT, "train", *flags.split()], folder)
        row = run.last_row
        rest = f"{row['mlm_accuracy']:.1f}% | {row['mlm_loss']:.2f} | {run.seconds:.0f}"
        _print_row(head, f"`{arch}`", row[f"{head}_accuracy"], row["nsentences"], rest)


def _print_row(head: str, name: str, percent: float, pairs: int, rest: str = " | | ") -> None:
    error = math.sqrt(percent * (100 - percent) / pairs)
    print(f"| {head} | {name} | {pairs:,} | {percent:.1f}% ± {error:.1f} | {rest} |", flush=True)


def _print_baselines(data: Path, head: Any) -> None:
    """Fit boosted trees to one epoch of training pairs, and score them on the pairs that the models are scored on."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    cfg = lmkit.BertPretrainingConfig(data=str(data), binary_head=head, tokens_per_sample=LENGTH)
    task = lmkit.BertPretrainingTask.setup(cfg)
    train, train_labels = _features(task, lmkit.Split("train", training=True))
    valid, labels = _features(task, lmkit.Split("valid", seed=VALIDATION_SEED))
    _print_row(head, "the commoner label", 100 * max(labels.mean(), 1 - labels.mean()), len(labels))
    for name in train:
        trees = HistGradientBoostingClassifier(max_iter=40, random_state=0).fit(train[name], train_labels)
        _print_row(head, name, 100 * trees.score(valid[name], labels), len(labels))


def _features(task: Any, split: lmkit.Split) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return each baseline's features of the split's pairs, [pairs, features], and the labels, [pairs]."""
    dataset, full_stop = task.load_dataset(split), task.dictionary.index(".")
    shapes, overlaps, labels = [], [], []
    for item in dataset.items(np.arange(len(dataset)), VALIDATION_SEED, 0):
        unmasked = np.where(item["target"] == lmkit.IGNORE, item["src_tokens"], item["target"])
        a, b = unmasked[item["src_segments"] == 0][1:-1], unmasked[item["src_segments"] == 1][:-1]
        stops = [(a == full_stop).sum(), (b == full_stop).sum(), a[-1] == full_stop, b[-1] == full_stop]
        shapes.append([len(a), len(b), len(a) + len(b), len(a) - len(b), *stops])
        shared = np.intersect1d(a, b)
        overlaps.append([*shapes[-1], *((shared > common).sum() for common in _COMMON_PIECES)])
        labels.append(item["pair_target"])
    features = {"lengths and full stops": np.array(shapes), "those, and the shared pieces": np.array(overlaps)}
    return features, np.array(labels)
