"""Results on real data beside transformers', once each. The data lies under $LMKIT_SHARED/data."""

import json
import lzma
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import LMKIT, measure
from benchmarks.peers import ROOT, install_transformers

DATA = Path(os.environ.get("LMKIT_SHARED") or ROOT.parent / "shared") / "data"
PEER = [sys.executable, str(Path(__file__).with_name("transformers_quality.py"))]


def report(title: str, keys: Sequence[str], ours: Sequence[Sequence[str]], theirs: Sequence[str], folder: Path) -> None:
    """Run lmkit's commands and the peer's whole command, and print a table with the `keys` of each side's last row.

    lmkit's time is that of all its commands, preprocessing included.
    """
    install_transformers()
    print(f"\n| {title} | {' | '.join(keys)} | Seconds |\n{'|---' * (len(keys) + 2)}|")
    for name, commands in (("lmkit", [[*LMKIT, *command] for command in ours]), ("transformers", [theirs])):
        runs = [measure(command, folder) for command in commands]
        row = runs[-1].last_row
        print(
            f"| {name} | {' | '.join(f'{row[key]:.4f}' for key in keys)} | {sum(run.seconds for run in runs):.0f} |",
            flush=True,
        )


def perplexity(folder: Path, rounds: int) -> None:
    model, text = "openai-community/gpt2", str(DATA / "text/wikitext-2-raw/wiki.test.raw")
    ours = [
        ["preprocess", "--testpref", text, *f"--destdir wiki --tokenizer hf:{model} --keep-newlines".split()],
        f"eval-lm wiki --path hf:{model} --cpu --log-format json".split(),
    ]
    report("perplexity", ["ppl", "tokens"], ours, [*PEER, "perplexity", model, text], folder)


def squad(folder: Path, rounds: int) -> None:
    """1,000 questions, spread evenly over the development set."""
    model = "distilbert/distilbert-base-cased-distilled-squad"
    articles = json.loads(lzma.decompress((DATA / "squad/dev-v1.1.json.xz").read_bytes()))["data"]
    questions = [
        qa | {"context": p["context"]} for article in articles for p in article["paragraphs"] for qa in p["qas"]
    ]
    (folder / "squad.jsonl").write_text(
        "".join(json.dumps(qa) + "\n" for qa in questions[:: len(questions) // 1000][:1000])
    )
    ours = [
        f"preprocess --task span_qa --validpref squad.jsonl --destdir squad --tokenizer hf:{model}".split(),
        f"validate squad --task span_qa --path hf:{model} --tokens-per-sample 384 --cpu --log-format json".split(),
    ]
    report("squad", ["exact_match", "f1"], ours, [*PEER, "squad", model, "squad.jsonl"], folder)


def sst2(folder: Path, rounds: int) -> None:
    model, files = (
        "sentence-transformers/all-MiniLM-L6-v2",
        [str(DATA / f"sst2/{name}.tsv") for name in ("train", "dev")],
    )
    settings = "--max-epoch 2 --lr 1e-4 --adam-betas 0.9,0.999 --no-save --cpu --log-format json"
    ours = [
        [
            "preprocess",
            "--trainpref",
            files[0],
            "--validpref",
            files[1],
            *f"--task sentence_prediction --destdir sst2 --tokenizer hf:{model}".split(),
        ],
        f"train sst2 --task sentence_prediction --finetune-from-model hf:{model} {settings}".split(),
    ]
    report("sst2", ["accuracy"], ours, [*PEER, "sst2", model, *files], folder)
