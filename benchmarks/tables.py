"""The table plugin on the linked tables under $LMKIT_SHARED/data: its speed, and what its pretraining is worth."""

import itertools
import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import lmkit
from benchmarks.measure import LMKIT, Measurement, measure
from benchmarks.peers import ROOT
from benchmarks.quality import DATA
from lmkit.data.storage.folder_writer import write_folder

PLUGIN, MODEL = ROOT / "examples/hybrid_table_mlm", "hf:sentence-transformers/all-MiniLM-L6-v2"
_TABLES = ["--tables", DATA / "tables/tables.jsonl.xz", "--passages", DATA / "tables/passages.jsonl.xz"]
_START = f"records --task hybrid_table_mlm --finetune-from-model {MODEL} --max-evidence-length 128"
_PRETRAINED = "pretrained/checkpoint_last.pt"


def _lmkit(folder: Path, words: str, *paths: str | Path) -> Measurement:
    return measure([*LMKIT, *words.split(), *paths, "--user-dir", PLUGIN], folder)


def _mine(folder: Path) -> None:
    if not (folder / "records").exists():
        flags = f"preprocess --task hybrid_table_mlm --tokenizer {MODEL} --destdir records --valid-share 0.02"
        print(_lmkit(folder, flags, *_TABLES).output, file=sys.stderr)


def _build(data: str, count: int) -> None:
    """Prints examples a second, and the memory that is not pages of the mapped files."""
    plugin = lmkit.import_user_dir(PLUGIN)
    task = plugin.pretraining.HybridTableTask.setup(plugin.pretraining.HybridConfig(data=data))
    dataset = task.load_dataset(lmkit.Split("train", training=True))
    batches = np.random.default_rng(0).integers(len(dataset), size=(count // 32, 32))
    start = time.perf_counter()
    for indices in batches:
        dataset.batch(indices, 1, 1)
    speed, status = batches.size / (time.perf_counter() - start), Path("/proc/self/status").read_text()
    print(
        json.dumps({"records": len(dataset), "speed": speed, "mb": int(status.split("RssAnon:")[1].split()[0]) / 1e3})
    )


def table_examples(folder: Path, rounds: int) -> None:
    """The larger data is the same records, ten times over."""
    _mine(folder)
    source = lmkit.DataFolder(folder / "records")
    with write_folder(folder / "tenfold", {}) as out:
        out.use_tokenizer(source.tokenizer())
        for name in (name for name in source.splits() if name.startswith("train")):
            arrays = source.open(name)
            with out.split(name, np.int64 if name.endswith("mentions") else np.int32) as writer:
                for _ in range(10):
                    writer.add(arrays.read(0, arrays.total), arrays.sizes)
    flags = "--task hybrid_table_mlm --arch tapas_base --batch-size 4 --max-update 5 --no-save --disable-validation"
    consumed = 4 / _lmkit(folder, f"train records {flags} --cpu --log-format json --log-interval 1").seconds_per_update
    print(f"\n| Records | Examples/s | Times the {consumed:.2f} that tapas_base takes | Own MB |\n|---|---|---|---|")
    for data in ("records", "tenfold"):
        command = [sys.executable, "-m", "benchmarks.tables", str(folder / data)]
        rows = [measure(command, ROOT).last_row for _ in range(rounds)]
        speed = statistics.median(row["speed"] for row in rows)
        print(f"| {rows[0]['records']:,} | {speed:,.0f} | {speed / consumed:,.0f} | {rows[0]['mb']:.0f} |")


def reasonbert(folder: Path, rounds: int) -> None:
    """Pretraining, then few-shot SQuAD with a seed for each round, then table QA."""
    _mine(folder)
    quiet = "--log-format json --validate-interval 99"
    schedule = "--dropout 0 --attention-dropout 0 --max-update 600 --warmup-updates 30 --decay-fraction 0.5"
    for name, flags in (("Before", "--max-update 1 --lr 0 --no-save"), ("After", f"{schedule} --save-dir pretrained")):
        print(f"{name} pretraining: {_lmkit(folder, f'train {_START} {flags} {quiet}').last_row}", flush=True)
    squad = ["--trainpref", DATA / "mrqa/squad-train-1024.jsonl.xz", "--validpref", DATA / "mrqa/squad-dev-50.jsonl.xz"]
    _lmkit(folder, f"preprocess --task span_qa --tokenizer {MODEL} --destdir squad", *squad)
    starts = {"no pretraining": MODEL, "new span head": f"{_PRETRAINED} --new-span-head", "span head kept": _PRETRAINED}
    recipe = f"--batch-size 8 --lr 1e-4 --dropout 0.1 --attention-dropout 0.1 --no-save {quiet}"
    print("\n| Questions | Start | Mean F1 | By seed |\n|---|---|---|---|")
    for count, (name, start) in itertools.product((16, 128), starts.items()):
        flags = f"train squad --task span_qa --finetune-from-model {start} --few-shot {count} {recipe} --seed"
        epochs = ["--max-epoch", "10" if count == 16 else "4"]
        found = [_lmkit(folder, flags, str(2 * turn + 1), *epochs).last_row["f1"] for turn in range(rounds)]
        print(
            f"| {count} | {name} | {statistics.mean(found):.1f} | {', '.join(f'{f1:.1f}' for f1 in found)} |",
            flush=True,
        )
    questions = ["--questions", DATA / "tables/hybridqa-questions.jsonl.xz"]
    print(
        _lmkit(
            folder, f"preprocess --task table_qa --tokenizer {MODEL} --destdir hybridqa", *_TABLES, *questions
        ).output
    )
    flags = f"train hybridqa --task table_qa --finetune-from-model {_PRETRAINED} --max-update 150 --save-dir qa {quiet}"
    print(f"Table QA: {_lmkit(folder, flags).last_row}")


if __name__ == "__main__":
    _build(sys.argv[1], 16_000)
