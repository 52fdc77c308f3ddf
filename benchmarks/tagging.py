"""Named entities on WNUT17 beside transformers, once each: a published tagger, and a fine-tuned small encoder."""

import itertools
import json
import lzma
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import LMKIT, measure
from benchmarks.peers import install_transformers
from benchmarks.quality import DATA, PEER, report

TAGGER, SENTENCES = "dslim/bert-base-NER", 200
ENCODER, EPOCHS, LR = "sentence-transformers/all-MiniLM-L6-v2", 2, 4e-4
TRAIN, DEV = DATA / "tagging/wnut17/wnut17train.conll.xz", DATA / "tagging/wnut17/emerging.dev.conll.xz"

_METRICS = ("precision", "recall", "f1", "accuracy")
_AS_CONLL_2003 = {
    **{"person": "PER", "location": "LOC", "group": "ORG", "corporation": "ORG"},
    **{"product": "MISC", "creative-work": "MISC"},
}
_QUIET = ("--cpu", "--log-format", "json")

Sentence = dict[str, list[str]]


def tagging(folder: Path, rounds: int) -> None:
    install_transformers()
    sample = _sentences(DEV)[:SENTENCES]
    _same_entities(folder, sample)
    _same_f1(folder, sample)
    _fine_tuning(folder)


def _sentences(path: Path) -> list[Sentence]:
    """Read a file of WNUT17 without lmkit's reader."""
    lines = lzma.decompress(path.read_bytes()).decode().split("\n")
    blocks = itertools.groupby(lines, lambda line: bool(line.strip()))
    rows = [[line.split("\t") for line in block] for has_words, block in blocks if has_words]
    return [{"words": [word for word, _ in each], "tags": [tag for _, tag in each]} for each in rows]


def _write(path: Path, sentences: Sequence[Sentence]) -> str:
    path.write_text("".join(json.dumps(sentence) + "\n" for sentence in sentences))
    return path.name


def _same_entities(folder: Path, sample: list[Sentence]) -> None:
    """Both sides get the sentences as raw text."""
    (folder / "wnut.txt").write_text("".join(" ".join(each["words"]) + "\n" for each in sample), "utf-8")
    ours = measure([*LMKIT, "predict", "wnut.txt", "--path", f"hf:{TAGGER}", "--cpu"], folder)
    theirs = measure([*PEER, "entities", TAGGER, "wnut.txt"], folder)
    rows = [json.loads(line) for line in ours.output.splitlines() if line.startswith('{"')]
    found = {(n, e["label"], e["start"], e["end"]): e["score"] for n, row in enumerate(rows) for e in row["entities"]}
    wanted = {(n, *entity[:3]): entity[3] for n, row in enumerate(theirs.last_row["entities"]) for entity in row}
    common = found.keys() & wanted.keys()
    difference = max(abs(found[key] - wanted[key]) for key in common)
    print(f"\n| {TAGGER}, {len(sample)} texts | Entities | Only on this side | Seconds |\n|---|---|---|---|")
    for name, entities, run in (("lmkit", found, ours), ("transformers", wanted, theirs)):
        print(f"| {name} | {len(entities)} | {len(entities) - len(common)} | {run.seconds:.0f} |")
    print(f"\nThe scores of the same entities differ by at most {difference:.1e}.", flush=True)


def _same_f1(folder: Path, sample: list[Sentence]) -> None:
    """lmkit maps WNUT17's labels to the tagger's by --tag-map. seqeval gets them already mapped."""
    mapped = [each | {"tags": [tag[:2] + _AS_CONLL_2003.get(tag[2:], "") for tag in each["tags"]]} for each in sample]
    valid, tag_map = _write(folder / "sample.jsonl", sample), ",".join(map("=".join, _AS_CONLL_2003.items()))
    ours = [
        f"preprocess --task token_classification --validpref {valid} --destdir sample --tokenizer hf:{TAGGER}".split(),
        ["validate", "sample", "--path", f"hf:{TAGGER}", "--tag-map", tag_map, *_QUIET],
    ]
    theirs = [*PEER, "tagger_f1", TAGGER, _write(folder / "mapped.jsonl", mapped)]
    report(f"{TAGGER}, beside seqeval", _METRICS, ours, theirs, folder)


def _fine_tuning(folder: Path) -> None:
    """Both sides score the development set once, at the end."""
    task, files = ["--task", "token_classification"], ["--trainpref", str(TRAIN), "--validpref", str(DEV)]
    settings = f"--max-epoch {EPOCHS} --validate-interval {EPOCHS} --lr {LR} --adam-betas 0.9,0.999 --no-save".split()
    ours = [
        ["preprocess", *task, *files, "--destdir", "wnut", "--tokenizer", f"hf:{ENCODER}"],
        ["train", "wnut", *task, "--finetune-from-model", f"hf:{ENCODER}", *settings, *_QUIET],
    ]
    copies = [
        _write(folder / f"wnut.{name}.jsonl", _sentences(path)) for name, path in (("train", TRAIN), ("dev", DEV))
    ]
    report("WNUT17, fine-tuned", _METRICS, ours, [*PEER, "wnut", ENCODER, *copies, str(EPOCHS), str(LR)], folder)
