"""`lmkit-train --dry-run`: the size of a run and of its memory, found without building the model's weights."""

import dataclasses
import functools
import itertools
import json
import resource
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lmkit.config import Config
from lmkit.config.settings import Setting
from lmkit.data.datasets.base import make_batch
from lmkit.data.loading.batching import Position, epoch_batches
from lmkit.distributed.device import Device
from lmkit.distributed.group import Group
from lmkit.messages import emit, notice
from lmkit.modules.deferred import only_shapes
from lmkit.training.data_watch import DataWatch
from lmkit.training.launch import Origin, prepare, starting_objective
from lmkit.training.length import planned_updates
from lmkit.training.memory_estimate import Plan, estimate_memory
from lmkit.training.parallelize import build_for_ranks
from lmkit.training.train_loader import TrainLoader
from lmkit.training.validation import validations

_SAMPLED_BATCHES = 200
_LATER_IMPORTS = 100e6  # bytes that torch's optimizers and thread pools add to a process
_GPU_CONTEXT = 1e9  # bytes for CUDA's context and its libraries' workspaces


def dry_run(user: Sequence[Setting], origin: Origin, ranks: int, ranks_per_machine: int) -> None:
    """Check the command as a run on `ranks` ranks would, and print its sizes. Nothing is written."""
    cfg, task, device = prepare(user, origin)
    build = functools.partial(starting_objective, cfg, task, origin)
    process_bytes = _peak_bytes()
    with only_shapes():
        objective = build_for_ranks(build, origin.resumed or origin.pretrained, is_deferred=True)
    train_loader = TrainLoader(cfg, task, objective.max_positions, Group(size=ranks), DataWatch(task, ()))
    if not cfg.dataset.disable_validation:
        validations(cfg, task, objective.max_positions)
    mean_tokens, most_tokens, batches = _batch_tokens(train_loader, cfg.common.seed)
    device, update_freq = _planned_device(cfg, device), cfg.optimization.update_freq
    on_cpu = device.place.type == "cpu"
    shard_count = cfg.distributed_training.shard_count(ranks, ranks_per_machine)
    length, accumulates = min(task.max_positions or most_tokens, most_tokens), max(update_freq) > 1
    plan = Plan(most_tokens, length, accumulates, cfg.names["optimizer"], ranks, shard_count, device.dtype, on_cpu)
    if objective.plugin_layers:
        notice(f"The activations of {', '.join(objective.plugin_layers)} are a rough guess, since they are a plugin's.")
    memory = estimate_memory(objective, plan)
    memory["runtime"] = process_bytes + _LATER_IMPORTS if on_cpu else _GPU_CONTEXT
    limits = [planned_updates(cfg, train_loader), train_loader.count_updates(cfg.optimization.max_epoch)]
    report = {
        "parameters": sum(parameter.numel() for parameter in objective.parameters()),
        "trained_parameters": sum(each.numel() for each in objective.parameters() if each.requires_grad),
        "tokens_per_update": round(mean_tokens * min(update_freq[0] * ranks, batches)),
        "updates": min(filter(None, limits), default=None),
        "ranks": ranks,
        "device": device.place.type,
        "precision": str(device.dtype).removeprefix("torch."),
        "memory_bytes": round(sum(memory.values())),
        "memory": {kind: round(size) for kind, size in memory.items()},
    }
    emit(json.dumps(report) if cfg.common.log_format == "json" else _as_text(report))


def _planned_device(cfg: Config, device: Device) -> Device:
    """Return the device to estimate for. On a machine without a GPU, --bf16 or --fp16 asks for a GPU's estimate."""
    if device.place.type != "cpu" or cfg.common.cpu or not (cfg.common.bf16 or cfg.common.fp16):
        return device
    notice("The estimate, however, is for a machine that has a GPU.")
    return dataclasses.replace(
        device, place=torch.device("cuda"), dtype=torch.float16 if cfg.common.fp16 else torch.bfloat16
    )


def _batch_tokens(train_loader: TrainLoader, seed: int) -> tuple[float, int, float]:
    """Return the mean and the largest number of tokens in the first 200 batches, and the number of batches in an epoch.

    The last is infinite if an epoch has 200 or more.
    """
    dataset = train_loader.dataset(1)
    plan = itertools.islice(epoch_batches(dataset, train_loader.limits, Position(seed)), _SAMPLED_BATCHES)
    tokens = [int(make_batch(dataset, indices, seed, 1)["ntokens"]) for indices, _ in plan]
    return float(np.mean(tokens)), max(tokens), len(tokens) if len(tokens) < _SAMPLED_BATCHES else np.inf


def _peak_bytes() -> int:
    """Return the most memory that this process has held so far."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def _as_text(report: dict[str, Any]) -> str:
    updates = "no fixed number" if report["updates"] is None else f"{report['updates']:,}"
    trained = report["trained_parameters"]
    share = f", of which {trained:,} train" if trained < report["parameters"] else ""
    lines = [
        f"parameters: {report['parameters']:,}{share}",
        f"tokens in an update: {report['tokens_per_update']:,}",
        f"updates: {updates}",
        f"ranks: {report['ranks']:,}, on {report['device']} in {report['precision']}",
        f"estimated memory of each rank: {report['memory_bytes'] / 1e9:,.2f} GB",
        *(f"  {kind}: {size / 1e9:,.2f} GB" for kind, size in report["memory"].items()),
    ]
    return "\n".join(lines)
