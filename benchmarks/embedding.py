"""Text embeddings beside sentence-transformers': the STS Benchmark, speed, and what training on SNLI adds."""

import collections
import json
import lzma
import re
from pathlib import Path

from benchmarks.measure import LMKIT, measure, median_seconds
from benchmarks.quality import DATA

MODEL, PUBLISHED = "sentence-transformers/all-MiniLM-L6-v2", 82.03
PLAIN_ENCODER = "distilbert/distilbert-base-uncased"
TRIPLETS = 768
STS_TEST = DATA / "sts/stsbenchmark/sts-test.csv.xz"


def embedding(folder: Path, rounds: int) -> None:
    """Spearman's correlation is given times 100, as it is published."""
    rows = [line.split("\t") for line in _lines(STS_TEST)]
    texts, scores = [text for row in rows for text in row[5:7]], [float(row[4]) for row in rows]
    _published_model(folder, rounds, texts, scores)
    _training(folder, texts)


def _published_model(folder: Path, rounds: int, texts: list[str], scores: list[float]) -> None:
    """Both sides are loaded and warm, and the peer has the batch size that was fastest on a sample of the texts."""
    from scipy.stats import spearmanr
    from sentence_transformers import SentenceTransformer

    import lmkit

    ours, theirs = lmkit.load(f"hf:{MODEL}"), SentenceTransformer(MODEL, device="cpu")
    sample = texts[:: len(texts) // 400 + 1]
    difference = float(abs(ours.embed(sample).numpy() - theirs.encode(sample)).max())

    def seconds_with(size: int) -> float:
        return median_seconds(lambda: None, lambda: theirs.encode(texts[::3], batch_size=size), 1)[1]

    batch_size, results = min((32, 64, 128), key=seconds_with), []
    seconds = median_seconds(
        lambda: ours.embed(texts), lambda: results.append(theirs.encode(texts, batch_size=batch_size)), rounds
    )
    their_score = 100 * spearmanr((results[0][::2] * results[0][1::2]).sum(1), scores).statistic
    print(f"\n| all-MiniLM-L6-v2, STS test | Spearman (published: {PUBLISHED}) | Texts a second | Speed |")
    print("|---|---|---|---|")
    for name, score, own in (
        ("lmkit", _spearman(folder, MODEL), seconds[0]),
        (f"sentence-transformers, batches of {batch_size}", their_score, seconds[1]),
    ):
        print(f"| {name} | {score:.2f} | {len(texts) / own:,.0f} | {seconds[1] / own:.2f}x |")
    print(f"\nOf the {len(texts):,} texts, {len(texts) - len(set(texts))} are repetitions, which lmkit computes once.")
    print(f"The largest difference between the two sides' vectors is {difference:.1e}.", flush=True)


def _training(folder: Path, test_texts: list[str]) -> None:
    """One epoch, with every other flag at its default. The test set chooses nothing."""
    triplets = _snli_triplets(excluded=set(map(_bare, test_texts)))
    triplets = triplets[:: len(triplets) // TRIPLETS][:TRIPLETS]
    (folder / "snli.jsonl").write_text("".join(json.dumps(triplet) + "\n" for triplet in triplets))
    before = _spearman(folder, PLAIN_ENCODER, "--trainpref", "snli.jsonl")
    train = f"train {Path(PLAIN_ENCODER).name} --task sentence_embedding --finetune-from-model hf:{PLAIN_ENCODER}"
    run = measure([*LMKIT, *f"{train} --max-epoch 1 --no-save --cpu --log-format json".split()], folder)
    print(f"\n| {Path(PLAIN_ENCODER).name}, STS test | Spearman | Seconds, with validation |\n|---|---|---|")
    print(f"| As pretrained, with mean pooling | {before:.2f} | |")
    print(f"| After {len(triplets):,} SNLI triplets | {100 * run.last_row['spearman']:.2f} | {run.seconds:.0f} |")


def _spearman(folder: Path, model: str, *other_files: str) -> float:
    """Make a data folder with the model's name and the test set as its validation split, and score the model."""
    data, task = Path(model).name, ["--task", "sentence_embedding"]
    files = ["--validpref", str(STS_TEST), *other_files]
    measure([*LMKIT, "preprocess", *task, *files, "--tokenizer", f"hf:{model}", "--destdir", data], folder)
    run = measure([*LMKIT, "validate", data, *task, "--path", f"hf:{model}", "--cpu", "--log-format", "json"], folder)
    return float(100 * run.last_row["spearman"])


def _snli_triplets(excluded: set[str]) -> list[dict[str, str]]:
    """Return each premise with an entailment and a contradiction, unless one of the three is in `excluded`."""
    hypotheses: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for split in ("dev", "test"):
        columns = (_lines(DATA / f"sts/snli/{column}.{split}.xz") for column in ("s1", "s2", "labels"))
        for premise, hypothesis, label in zip(*columns, strict=True):
            hypotheses[premise].setdefault(label, hypothesis)
    triplets = [
        {"anchor": premise, "positive": found["entailment"], "negative": found["contradiction"]}
        for premise, found in hypotheses.items()
        if {"entailment", "contradiction"} <= found.keys()
    ]
    return [triplet for triplet in triplets if excluded.isdisjoint(map(_bare, triplet.values()))]


def _bare(text: str) -> str:
    """SNLI has spaces around punctuation, so sentences are compared by their letters and digits alone."""
    return re.sub(r"\W", "", text.lower())


def _lines(path: Path) -> list[str]:
    return lzma.decompress(path.read_bytes()).decode().removesuffix("\n").split("\n")
