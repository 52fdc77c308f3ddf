"""What reports say of a run: which of the logged values are results, and which data it has read."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from lmkit.errors import UserError
from lmkit.tasks.base import Task

# These keys of a validation's row give its place in the run, its size or its speed, or repeat another key.
_NOT_RESULTS = (
    *("split", "epoch", "num_updates", "lr", "loss_scale", "loss_nats"),
    *("ntokens", "nsentences", "sample_size", "wps", "gflops", "mfu"),
)


def results_of(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metrics in a validation's row that measure the model, such as `loss` and `accuracy`."""
    best_so_far = {f"best_{name}" for name in row}
    return {name: value for name, value in row.items() if name not in _NOT_RESULTS and name not in best_so_far}


def describe_split(task: Task, split: str) -> dict[str, Any]:
    """Return the names of the raw files behind a split, without their folders, as far as preprocessing recorded them.

    The result also has the split's number of `sequences`, and of `tokens` unless side arrays may hold more of its text.
    """
    try:
        manifests = [folder.manifest or {} for folder in task.folders]
    except UserError:  # Megatron's corpora, and a plugin's task, may have no data folder
        manifests = []
    files: list[str] = []
    has_side_arrays = False
    for manifest in manifests:
        arrays = [each for name, each in manifest.get("splits", {}).items() if name.partition(".")[0] == split]
        has_side_arrays = has_side_arrays or len(arrays) > 1
        named = manifest.get("made_with", {}).get("preprocess", {}).get(f"{split}pref") or []
        files += [source for each in arrays for source in each.get("sources", [])] or named
    description: dict[str, Any] = {"files": list(dict.fromkeys(PurePath(file).name for file in files))}
    whole = [manifest.get("splits", {}).get(split) for manifest in manifests]
    if whole and all(whole):
        counts = ["sequences"] if has_side_arrays else ["sequences", "tokens"]
        description |= {count: sum(each[count] for each in whole) for count in counts}
    return description
