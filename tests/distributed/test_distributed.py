"""Any number of ranks, whole or sharded, makes the same run."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import lmkit
from lmkit.distributed.job import Job, find_job
from support import ROOT, TINY, refusal, run, same_weights, saved
from support.every_task import NOISY, PLUGINS, every_task
from support.ranks import on_ranks

SHARDED = "--ddp-backend fully_sharded"
TROUBLED = f"--user-dir {ROOT}/tests/support/troubled.py --criterion troubled"
# A large epsilon, since Adam would blow up the rounding in gradients that should be zero.
STEADY = "--lr 0.01 --warmup-updates 0 --adam-eps 1e-3 --log-interval 1 --log-format json --cpu"


def figures(rows):
    return [{key: value for key, value in row.items() if key not in ("wps", "gflops")} for row in rows]


def rows_in(folder, split="train"):
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["split"] == split]


def assert_same_rows(first, second):
    assert len(first) == len(second) > 0
    for ours, theirs in zip(figures(first), figures(second), strict=True):
        assert ours == {k: v if k == "split" else pytest.approx(v, rel=2e-4, abs=1e-5) for k, v in theirs.items()}


def assert_same_run(first, second):
    weights = [lmkit.Checkpoint.read(Path(folder, "checkpoint_last.pt")).model for folder in (first, second)]
    torch.testing.assert_close(*weights, atol=2e-5, rtol=1e-4)
    assert_same_rows(rows_in(first), rows_in(second))


def test_every_task_trains_validates_and_predicts_alike_on_two_ranks():
    tasks, commands = every_task(), {}
    tasks["muon"] = (f"{tasks['causal'][0]} --optimizer muon --muon-scale 0.02", None)
    tasks["experts"] = (f"{tasks['causal'][0]} --arch mixture_of_experts --experts 8 --checkpoint-activations", None)
    for name, (flags, source) in tasks.items():
        train, path = (
            f"train {flags} {PLUGINS} {STEADY} --max-update 5",
            f"{PLUGINS} --path one/{name}/checkpoint_last.pt",
        )
        run(train, f"--update-freq 2 --save-dir one/{name}")
        for kind, backend in (("ddp", ""), ("fsdp", SHARDED)):
            commands[name, kind] = f"{train} {backend} --save-dir {kind}/{name}"
            commands[name, kind, "validate"] = f"validate {flags.split()[0]} {path} {backend} --log-format json"
            commands |= {(name, kind, "predict"): f"predict {source} {path} {backend}"} if source else {}
    for (name, kind, *other), result in zip(commands, on_ranks(2, *commands.values()), strict=True):
        if not other:
            assert_same_run(f"one/{name}", f"{kind}/{name}")
            assert_same_rows(rows_in(f"one/{name}", "valid"), result.rows("valid"))
        else:
            assert figures(result.rows()) == figures(run(commands[name, kind, *other]).rows())
    assert 0 in [row["sample_size"] for row in rows_in("one/empty")]


def test_a_run_goes_on_with_other_ranks_and_another_backend(data):
    train = f"train {data} --task masked_lm {TINY} {NOISY} {STEADY} --encoder-layers 2 --total-num-update 9"
    starts = [
        f"{train} --max-update 3 --save-dir {kind} {backend}" for kind, backend in (("ddp", ""), ("fsdp", SHARDED))
    ]
    whole = [
        f"{command} --max-update 9 --save-dir whole-{kind}"
        for command, kind in zip(starts, ("ddp", "fsdp"), strict=True)
    ]
    on_ranks(2, *starts, *whole)
    resumed = {}
    for kind in ("ddp", "fsdp"):
        for ranks, backend in ((1, ""), (2, SHARDED * (kind == "fsdp")), (4, ""), (4, SHARDED)):
            folder = shutil.copytree(kind, f"{kind}-{ranks}-{len(backend)}")
            resumed[folder] = (ranks, f"{train} --max-update 9 --batch-size {8 // ranks} {backend} --save-dir {folder}")
    for count in (1, 2, 4):
        results = on_ranks(count, *(command for ranks, command in resumed.values() if ranks == count))
        assert (f"--distributed-world-size changes from 2 to {count}" in results[0].err) == (count != 2)
    for folder in resumed:
        assert_same_run("whole-ddp", folder)
    assert same_weights("whole-ddp", "ddp-2-0")
    for name in ("whole-fsdp", f"fsdp-2-{len(SHARDED)}"):
        run(f"convert {name}/checkpoint_last.pt {name}.pt --to lmkit")
        shutil.rmtree(name)
    assert same_weights("whole-fsdp.pt", f"fsdp-2-{len(SHARDED)}.pt")
    assert saved("whole-fsdp.pt")["model"].keys() == saved("whole-ddp")["model"].keys()
    record = json.loads(Path("ddp-4-0/run.json").read_text())
    assert (record["after_update"], record["earlier"][0]["after_update"]) == (3, 0)
    assert record["versions"]["torch"] == torch.__version__
    assert record["data_fingerprint"] == saved("ddp-4-0")["training"]["data"]


def test_running_out_of_memory_changes_no_gradient_and_a_bad_update_is_skipped_by_all(data):
    train = f"train {data} --task masked_lm {TINY} {NOISY} {STEADY} {TROUBLED} --encoder-layers 2 --max-update 5"
    run(train, "--update-freq 2 --save-dir plain")
    places = ("before", "inside", "after", "backward")
    for place in places:
        assert (
            "Out of memory" in run(train, f"--update-freq 2 --trouble memory-{place} --fits 1 --save-dir {place}").err
        )
        assert_same_run("plain", place)
    assert "alone" in run(train, "--trouble memory-after --fits 0", status=1).err
    kinds = {f"ddp-{place}": f"--trouble memory-{place}" for place in places}
    kinds |= {f"fsdp-{place}": f"--trouble memory-{place} {SHARDED}" for place in places[:-1]}
    kinds |= {"ddp-inf": "--trouble infinite", "fsdp-inf": f"--trouble infinite {SHARDED}"}
    results = on_ranks(2, *(f"{train} --troubled-rank 1 {flags} --save-dir {name}" for name, flags in kinds.items()))
    for name, result in zip(list(kinds)[:-2], results, strict=False):
        assert_same_run("plain", name)
        assert_same_rows(rows_in("plain", "valid"), result.rows("valid"))
    assert results[0].err.count("Skipped a non-finite loss or gradient in update 3") == 2
    assert_same_run("ddp-inf", "fsdp-inf")


def test_shards_rotate_are_checked_and_run_no_code(data):
    train = f"train {data} --task masked_lm {TINY} --disable-validation --no-epoch-checkpoints"
    on_ranks(2, f"{train} {SHARDED} --max-update 4 --save-interval-updates 1 --keep-interval-updates 1")
    older, newer = sorted(Path("checkpoints/shards").iterdir())
    assert (older.name[:2], newer.name[:2]) == ("3-", "4-")
    (newer / ".metadata").write_bytes(pickle.dumps(print))
    with pytest.raises(lmkit.UserError, match="builtins.print"):
        lmkit.Checkpoint.read(Path("checkpoints/checkpoint_last.pt"), verified=True)
    assert "is damaged or missing" in refusal("convert checkpoints/checkpoint_last.pt a.pt --to lmkit")
    assert "from update 3, instead" in run(train, "--max-update 5").err


def test_jobs_are_found_in_the_environment(train, monkeypatch):
    slurm = {"SLURM_STEP_NUM_TASKS": "16", "SLURM_PROCID": "9", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "7"}
    assert find_job(99, slurm | {"SLURM_STEP_NODELIST": "r[1-2]n[07,12],b"}) == Job(9, 16, 1, "tcp://r1n07:99")
    assert find_job(env=slurm | {"WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "1"}) == Job(3, 4, 1, "env://")
    assert find_job(env={"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}) is None
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "only in part" in train(status=2).err
    monkeypatch.setenv("RANK", "0")
    assert "the job has 2 ranks" in train("--distributed-world-size 3", status=2).err
