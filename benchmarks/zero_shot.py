"""GPT-2's zero-shot scores on LAMBADA, PIQA and BLiMP, beside lm-evaluation-harness's back end for transformers.

The data lies under $LMKIT_SHARED/data. LMKIT_BENCH_ITEMS=N takes only the first N items of each file.
"""

import json
import lzma
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from benchmarks.measure import LMKIT, Measurement, measure
from benchmarks.quality import DATA

_MODEL = "openai-community/gpt2"
_THEIR_BATCH_SIZE = 16  # on a CPU, larger batches are no faster, and their logits take gigabytes
_BLIMP_FOR_VALIDATE = "blimp_anaphor_gender_agreement"

# The harness's own prompts for these data sets.
_LAMBADA: dict[str, Any] = {
    "output_type": "loglikelihood",
    "doc_to_text": "{{text.split(' ')[:-1]|join(' ')}}",
    "doc_to_target": "{{' '+text.split(' ')[-1]}}",
}
_PIQA: dict[str, Any] = {
    "output_type": "multiple_choice",
    "doc_to_text": "Question: {{goal}}\nAnswer:",
    "doc_to_choice": "{{[sol1, sol2]}}",
    "doc_to_target": "label",
}
_BLIMP: dict[str, Any] = {
    "output_type": "multiple_choice",
    "doc_to_text": "",
    "doc_to_choice": "{{[sentence_good, sentence_bad]}}",
    "doc_to_target": 0,
}


def _write_tasks(folder: Path) -> list[str]:
    """Write each data set as NAME.jsonl, with the harness's config for it, and return the names."""
    limit = int(os.environ.get("LMKIT_BENCH_ITEMS") or sys.maxsize)
    sources = {"lambada": ("lambada/lambada_test-500.jsonl.xz", _LAMBADA), "piqa": ("piqa/valid-500.jsonl.xz", _PIQA)}
    for path in sorted((DATA / "eval/blimp").glob("*.xz")):
        sources[f"blimp_{path.name.partition('.')[0]}"] = (f"blimp/{path.name}", _BLIMP)
    (folder / "tasks").mkdir(parents=True)
    for name, (source, config) in sources.items():
        rows = [json.loads(line) for line in lzma.decompress((DATA / "eval" / source).read_bytes()).splitlines()]
        if name == "piqa":
            labels = (DATA / "eval/piqa/valid-500-labels.lst").read_text().split()
            rows = [row | {"label": int(label)} for row, label in zip(rows, labels, strict=True)]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:limit]))
        files = {"data_files": {"test": f"{name}.jsonl"}, "cache_dir": "cache"}
        metrics = [{"metric": metric} for metric in (["acc", "acc_norm"] if name == "piqa" else ["acc"])]
        task = {"task": f"local_{name}", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        (folder / f"tasks/{name}.yaml").write_text(json.dumps(task | config | {"metric_list": metrics}))
    return list(sources)


def _read_output(output: Path, names: list[str]) -> tuple[dict[str, Any], list[float]]:
    """Return the harness's metrics by task, and the log-probability that it got for every request."""
    results = json.loads(next(output.rglob("results_*.json")).read_text())["results"]
    log_probs = []
    for name in names:
        samples = map(json.loads, next(output.rglob(f"samples_local_{name}_2*.jsonl")).read_bytes().splitlines())
        for sample in sorted(samples, key=lambda sample: sample["doc_id"]):
            log_probs += [float(log_prob) for log_prob, _ in sample["filtered_resps"]]
    return {name: results[f"local_{name}"] for name in names}, log_probs


def _validate(name: str, reading: list[str], model: str, folder: Path) -> list[Measurement]:
    task = ["--task", "sentence_ranking"]
    commands = [
        ["preprocess", *task, "--validpref", f"{name}.jsonl", *reading, "--destdir", name, "--tokenizer", model],
        ["validate", name, *task, "--path", model, "--zero-shot", "--cpu", "--log-format", "json"],
    ]
    return [measure([*LMKIT, *command], folder) for command in commands]


def zero_shot(folder: Path, rounds: int) -> None:
    """Each side runs once. Its seconds are those of whole commands, with loading and preprocessing."""
    from huggingface_hub import snapshot_download

    model = snapshot_download(
        _MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"], ignore_patterns="*/*"
    )
    os.environ["HF_HUB_OFFLINE"] = "1"  # so that neither side waits for the network
    folder = folder / "zero_shot"
    shutil.rmtree(folder, ignore_errors=True)
    names = _write_tasks(folder)
    flags = ["--include_path", "tasks", "--tasks", ",".join(f"local_{name}" for name in names), "--log_samples"]
    their_flags = ["--model_args", f"pretrained={model}", "--device", "cpu", "--batch_size", str(_THEIR_BATCH_SIZE)]
    commands = {
        "theirs": [sys.executable, "-m", "lm_eval", "run", "--model", "hf", *their_flags, *flags],
        "ours": [*LMKIT, "harness", "--path", model, "--cpu", *flags],
    }
    runs = {side: measure([*command, "--output_path", side], folder) for side, command in commands.items()}
    (theirs, their_log_probs), (ours, our_log_probs) = (_read_output(folder / side, names) for side in runs)
    validations = {
        "piqa": _validate("piqa", ["--prompt", r"Question: {goal}\nAnswer:"], model, folder),
        _BLIMP_FOR_VALIDATE: _validate(_BLIMP_FOR_VALIDATE, [], model, folder),
    }

    print("\n| zero_shot | Harness with transformers | lmkit-harness | lmkit-validate --zero-shot |\n|---|---|---|---|")
    for name in names:
        for metric, own_name in (("acc", "accuracy"), ("acc_norm", "accuracy_norm")):
            if f"{metric},none" in theirs[name]:
                scores = " | ".join(f"{100 * side[name][f'{metric},none']:.1f}" for side in (theirs, ours))
                own = f"{validations[name][-1].last_row[own_name]:.1f}" if name in validations else ""
                print(f"| {name}, {metric} | {scores} | {own} |")
    own = ", ".join(f"{sum(run.seconds for run in pair):.0f} for {name}" for name, pair in validations.items())
    print(f"| Seconds | {' | '.join(f'{run.seconds:.0f}' for run in runs.values())} | {own} |")
    peak = max(run.peak_mb for pair in validations.values() for run in pair)
    print(f"| Peak MB | {' | '.join(f'{run.peak_mb:.0f}' for run in runs.values())} | {peak:.0f} |")
    error = max(abs(first - second) for first, second in zip(our_log_probs, their_log_probs, strict=True))
    print(f"\nThe {len(our_log_probs):,} log-probabilities of the two back ends differ by at most {error:.1e} nats.")
