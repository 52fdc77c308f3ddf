"""Checks of whole commands on the device. Each compares a run with a simpler one, such as the same run on the CPU."""

import contextlib
import functools
import json
import math
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import lmkit
from benchmarks.gpu import machine
from benchmarks.gpu.machine import DEVICE_FLAG, HAS_GPU, PRECISION_FLAGS
from benchmarks.gpu.parts import Finding, SkippedError
from lmkit.distributed.job import RENDEZVOUS_FILE
from support import make_data, prose, random_model, run, words
from support.every_task import NOISY, PLUGINS, every_task

ALONE = "--distributed-world-size 1"
# A large epsilon, since Adam would blow up the rounding in gradients that should be zero.
STEADY = "--lr 0.003 --warmup-updates 0 --adam-eps 1e-3 --log-interval 1 --log-format json"
# A GPU draws other masks than a CPU. This much dropout takes the same branches, and drops nothing.
NO_NOISE = "--dropout 1e-9 --attention-dropout 0"
LLAMA = (
    "--task language_modeling --arch llama_small --decoder-embed-dim 64 --decoder-attention-heads 4 "
    "--decoder-kv-heads 2 --sample-break-mode eos"
)
TOLERANCES = {"loss": 0.015, "gnorm": 0.05}  # relative
# Smaller figures are compared as if they were this large: a new ranking model's gradient is mostly rounding.
_SMALLEST_FIGURE = 0.3

Rows = Sequence[dict[str, Any]]


def compare_rows(found: Rows, expected: Rows) -> str:
    """Check that two logs have the same rows, with close losses and gradient norms. Returns the largest errors."""
    steps = [[(row["split"], row["num_updates"]) for row in rows] for rows in (found, expected)]
    if steps[0] != steps[1] or not expected:
        raise AssertionError(f"The log has the rows {steps[0]}, and should have {steps[1]}.")
    worst = dict.fromkeys(TOLERANCES, 0.0)
    for ours, theirs in zip(found, expected, strict=True):
        for key in TOLERANCES.keys() & theirs.keys():
            figure = math.nan if ours[key] is None else ours[key]  # JSON has no NaN
            error = abs(figure - theirs[key]) / max(abs(theirs[key]), _SMALLEST_FIGURE)
            if math.isnan(error) or error > TOLERANCES[key]:
                place = f"{ours['split']} {key} of update {ours['num_updates']}"
                raise AssertionError(f"The {place} is {ours[key]}, and should be {theirs[key]}.")
            worst[key] = max(worst[key], error)
    return f"Losses are within {worst['loss']:.1e}, and gradient norms within {worst['gnorm']:.1e}"


def sample_data() -> Finding:
    """Write a small data set for every task. The finding's value holds each one's flags and paths."""
    cases = {}
    for name, (flags, source) in every_task().items():
        task = flags.partition("--task ")[2].split()[0]
        cases[name] = {"task": task, "flags": flags, "source": source, "data": str(Path.cwd())}
    return Finding(f"{len(cases)} data sets for {len({case['task'] for case in cases.values()})} tasks.", cases)


def _train_briefly(flags: str, *more: str | Path) -> Rows:
    flags = flags.replace(NOISY, NO_NOISE)
    return run("train", flags, PLUGINS, STEADY, ALONE, "--max-update 3 --update-freq 2", *more).rows()


@functools.cache
def _on_the_cpu(flags: str, folder: Path) -> Rows:
    return _train_briefly(flags, "--cpu --no-save --save-dir", folder)


def training(case: dict[str, Any], precision: str, compiled: bool) -> Finding:
    """Train and validate, and compare the log with that of the CPU in fp32. Without `compiled`, also predict."""
    machine.require_precision(precision)
    if compiled and not HAS_GPU and (case["task"], precision) != ("language_modeling", "bf16"):
        raise SkippedError("A CPU compiles only language_modeling in bf16.")
    folder, flags = Path.cwd() / "run", f"{DEVICE_FLAG} {PRECISION_FLAGS[precision]}"
    with contextlib.chdir(case["data"]):
        expected = _on_the_cpu(case["flags"], folder.parents[1] / f"reference-{os.getpid()}")
        with machine.gpu_flags_apply():
            if compiled:
                machine.forget_compiled_graphs()
                found = _train_briefly(case["flags"], flags, "--compile --no-save --save-dir", folder)
                remark = f"It compiled {machine.compiled_graphs()} graphs."
            else:
                found = _train_briefly(case["flags"], flags, "--save-dir", folder)
                remark = _predict(case["source"], flags, folder / "checkpoint_last.pt")
    return Finding(f"{compare_rows(found, expected)} of the CPU's in fp32. {remark}".strip())


def _predict(source: str | None, flags: str, checkpoint: Path) -> str:
    if source is None:
        return ""
    rows = run("predict", source, PLUGINS, flags, "--path", checkpoint).rows()
    if not rows:
        raise AssertionError(f"There are no predictions for {source}.")
    return f"It made {len(rows)} predictions."


def _weights(folder: str) -> torch.Tensor:
    weights = lmkit.Checkpoint.read(Path(folder, "checkpoint_last.pt")).model
    return torch.cat([weights[name].flatten().cpu() for name in sorted(weights)])


def _compare_weights(found: torch.Tensor, expected: torch.Tensor, start: torch.Tensor, tolerance: float) -> str:
    """Check the distance between two runs' weights, relative to how far training has moved them from `start`."""
    error = float((found - expected).norm() / (expected - start).norm())
    if math.isnan(error) or error > tolerance:
        raise AssertionError(f"The weights differ by {error:.1%} of their change in training.")
    return f"The weights differ by {error:.1%} of their change."


def resume(precision: str) -> Finding:
    """Check that a stopped and resumed run stays close to an unbroken one. A GPU's sums have no fixed order."""
    machine.require_precision(precision)
    make_data("data", prose(100), prose(10, seed=1))
    train = f"train data {LLAMA} {STEADY} {ALONE} {DEVICE_FLAG} {PRECISION_FLAGS[precision]} --batch-size 8"
    train += " --dropout 0.1 --attention-dropout 0.1 --total-num-update 6"
    with machine.gpu_flags_apply():
        whole = run(train, "--max-update 6 --save-dir whole").rows("train")
        first = run(train, "--max-update 3 --save-dir resumed").rows("train")
        halfway = _weights("resumed")
        second = run(train, "--max-update 6 --save-dir resumed").rows("train")
    compare_rows(first + second, whole)
    return Finding(_compare_weights(_weights("resumed"), _weights("whole"), halfway, 0.05))


def generation(precision: str) -> Finding:
    """Check that greedy generation picks tokens that a full pass on the CPU ranks best, or nearly best."""
    machine.require_precision(precision)
    make_data("data", prose(100))
    path = random_model("data", f"{LLAMA} --decoder-ffn-embed-dim 64")
    prompts = ["the", "the cat drinks milk at night .", "the owl hunts"]
    flags = f"--max-new-tokens 24 --ignore-eos --log-format json {DEVICE_FLAG} {PRECISION_FLAGS[precision]}"
    with machine.gpu_flags_apply():
        rows = run("generate", path, flags, *(f"--prompt '{prompt}'" for prompt in prompts)).rows()
    reference, gaps = lmkit.load(path, device="cpu"), []
    for prompt, row in zip(prompts, rows, strict=True):
        ids = torch.tensor([reference.prompt_ids(prompt) + row["ids"]])
        with torch.no_grad():
            logits = reference.model(ids[:, :-1])[0][0, -24:]
        chosen = logits.gather(1, torch.tensor(row["ids"])[:, None])[:, 0]
        gaps += ((logits.amax(1) - chosen) / logits.std(1)).tolist()
    if len(gaps) != 3 * 24 or max(gaps) > (0.3 if precision == "bf16" else 0.05):
        raise AssertionError(f"Of {len(gaps)} tokens, one is {max(gaps):.2f} standard deviations below the best logit.")
    return Finding(f"{gaps.count(0)} of {len(gaps)} tokens are the CPU's choice, and any others nearly tie with it.")


def _run_ranks(count: int, command: Sequence[str]) -> None:
    """Run an lmkit command on ranks that talk over loopback. Their output goes to the part's log."""
    shared = {"WORLD_SIZE": str(count), RENDEZVOUS_FILE: str(Path("rendezvous").resolve())}
    shared |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "NCCL_SOCKET_IFNAME": "lo"}
    processes = []
    for rank in range(count):
        own = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        if torch.cuda.device_count() == 1:
            # NCCL refuses two ranks on one GPU, unless it takes them for two machines.
            own |= {"LOCAL_RANK": "0", "NCCL_HOSTID": f"rank-{rank}", "NCCL_NET": "Socket"}
        processes.append(subprocess.Popen([sys.executable, "-m", "lmkit", *command], env=os.environ | shared | own))
    statuses = [process.wait() for process in processes]
    if any(statuses):
        raise AssertionError(f"The ranks ended with the statuses {statuses}.")


def ranks(backend: str) -> Finding:
    """Check that a rank on each GPU, and at least two ranks, train as one process with the same updates does."""
    gpus = torch.cuda.device_count()
    count = max(gpus, 2)
    make_data("data", prose(40 * count), prose(20, seed=1))
    precision = "" if not HAS_GPU else PRECISION_FLAGS["bf16" if machine.has_bfloat16() else "fp16"]
    train = f"train data {LLAMA} {STEADY} {NO_NOISE} {DEVICE_FLAG} {precision} --batch-size 4 --total-num-update 4"
    run(train, ALONE, f"--update-freq {2 * count} --max-update 1 --save-dir start")
    expected = run(train, ALONE, f"--update-freq {2 * count} --max-update 4 --save-dir alone").rows()
    _run_ranks(count, words(train, backend, "--update-freq 2 --max-update 4 --save-dir ranks"))
    compare_rows([json.loads(line) for line in Path("ranks/metrics.jsonl").read_text().splitlines()], expected)
    where = {0: "over gloo on the CPU", 1: "over NCCL on one GPU"}.get(gpus, f"over NCCL on {gpus} GPUs")
    weights = _compare_weights(_weights("ranks"), _weights("alone"), _weights("start"), 0.1)
    return Finding(f"{count} ranks {where} train as one process does. {weights}")
