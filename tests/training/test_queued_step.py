"""An update on a GPU queues its step before it reads anything, and must end as the CPU's update does."""

import itertools
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import lmkit
from lmkit.distributed.device import HOST, Device
from lmkit.training.updater import Updater
from support import ROOT, TINY, make_data, prose, run, same_weights, saved
from support.ranks import on_ranks
from support.rehearsal import STEADY, EagerGpu, on_another_device, with_autocast

ADAMW = f"{STEADY} --optimizer adamw"  # only its step is queued
TROUBLED = f"--user-dir {ROOT}/tests/support/troubled.py --criterion troubled"
QUEUED = f"--user-dir {ROOT}/tests/support/autocast_on_cpu.py"


def assert_same_weights(first, second):
    weights = [lmkit.Checkpoint.read(Path(folder, "checkpoint_last.pt")).model for folder in (first, second)]
    torch.testing.assert_close(*weights, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        "--clip-norm 0.1",
        "--clip-norm 0 --update-freq 2",
        f"{TROUBLED} --trouble memory-backward",
        f"{TROUBLED} --trouble infinite",
        f"{TROUBLED} --trouble infinite --optimizer adam --required-batch-size-multiple 1",
        "--batch-size 1 --mask-prob 0.02",  # most updates have no target
    ],
)
def test_a_queued_step_makes_the_same_run(train, flags):
    flags = f"{ADAMW} --max-update 5 --disable-validation {flags}"
    expected = train(flags, "--save-dir host")
    with with_autocast(), mock.patch.object(Updater, "_step", side_effect=AssertionError("the step was not queued")):
        found = train(flags, "--save-dir queued")
    assert_same_weights("host", "queued")
    assert [row["gnorm"] for row in found.rows()] == pytest.approx([row["gnorm"] for row in expected.rows()], rel=1e-4)
    assert found.err.count("WARNING") == expected.err.count("WARNING") >= ("--trouble" in flags)
    ours, theirs = (saved(folder)["training"]["optimizer"] for folder in ("queued", "host"))
    assert (ours["param_groups"], ours["state"][0]["step"]) == (theirs["param_groups"], theirs["state"][0]["step"])


def test_a_queued_step_skips_the_overflows_of_float16(train):
    flags = f"{ADAMW} --max-update 4 --fp16-init-scale 65536 --disable-validation"
    results = []
    for kind in (Device, EagerGpu):
        with mock.patch.object(Device, "choose", return_value=kind(HOST.place, torch.float16)):
            results.append(train(flags, f"--save-dir {kind.__name__}"))
    assert results[0].err.count("overflowed") == results[1].err.count("overflowed") > 0
    first, second = ([(row["loss_scale"], row["loss"], row["gnorm"]) for row in each.rows()] for each in results)
    np.testing.assert_allclose(first, second, rtol=1e-2)


def test_an_error_after_a_queued_step_saves_no_weights_that_are_ahead_of_the_counters(train):
    calls = itertools.count(1)

    def wait():
        if next(calls) == 3:
            raise lmkit.UserError("made up")

    with with_autocast(), mock.patch.object(EagerGpu, "_mark", return_value=wait):
        assert "are not saved" in train(ADAMW, "--max-update 5", status=2).err
    assert not Path("checkpoints/checkpoint_last.pt").exists()


def test_an_error_after_a_skipped_step_still_saves(train):
    """The step that ran out of memory changed nothing, and the batch of one sample that fails again ends the run."""
    gradient = Updater._accumulate

    def failing(self, parts, *more):
        totals, _ = gradient(self, parts, *more)
        return totals, parts[0] if more[-1] == 2 else None

    with with_autocast(), mock.patch.object(Updater, "_accumulate", failing):
        assert "Saved update 2" in train(ADAMW, "--max-update 5", status=1).err
    train(ADAMW, "--max-update 2 --total-num-update 5 --save-dir two")
    assert_same_weights("checkpoints", "two")


@pytest.mark.parametrize("optimizer", ["muon", "heavy_ball"])
def test_other_optimizers_also_wait_only_once(train, optimizer):
    plugin = f"--user-dir {ROOT}/tests/support/fairseq_style --required-batch-size-multiple 1"
    flags = f"{plugin} --optimizer {optimizer} --lr 0.001 --max-update 2 --disable-validation --log-interval 1"
    with on_another_device() as updates:
        found = train(flags, "--save-dir device").rows()
    assert [[wait.kind for wait in waits] for waits in updates] == [["event"]] * 2
    assert [row["loss"] for row in found] == pytest.approx([row["loss"] for row in train(flags).rows()], rel=1e-4)


def test_a_run_on_another_device_resumes_exactly(train):
    with on_another_device():
        for flags in ("--max-update 3 --save-dir whole", "--max-update 1", "--max-update 3"):
            train(ADAMW, "--dropout 0.1 --total-num-update 3 --disable-validation", flags)
    assert same_weights("whole", "checkpoints")


def test_ranks_agree_on_a_queued_step_in_one_or_two_collectives(data):
    """Two, if they must first agree on the counts of several terms, or on the passes of a sharded model."""
    pairs = make_data("pairs", "\n\n".join(f"{line}\n{line}" for line in prose(40).splitlines()))
    common = f"{TINY} {ADAMW} --dropout 0 --max-update 3 --disable-validation --clip-norm 0.1"
    masked, sharded = f"train {data} --task masked_lm {common}", "--ddp-backend fully_sharded"
    trouble = f"{masked} {TROUBLED} --troubled-rank 1 --trouble"
    runs = {
        "one_term": (masked, masked),
        "two_terms": (f"train {pairs} --task bert_pretraining {common}",) * 2,
        "sharded": (f"{masked} {sharded}", masked),
        "memory": (f"{trouble} memory-backward", masked),
        "sharded_memory": (f"{trouble} memory-inside {sharded}", masked),
    }
    watched = f"{QUEUED} --user-dir {ROOT}/tests/support/counting.py"
    commands = [f"{command} {watched} --save-dir {name}" for name, (command, _) in runs.items()]
    commands.append(f"{masked} {watched} --criterion many_metrics --save-dir long_report")
    *_, long, last = on_ranks(2, *commands, f"{trouble} infinite {watched} --save-dir infinite")
    for name, (_, alone) in runs.items():
        run(alone, f"--update-freq 2 --save-dir alone/{name}")
        assert_same_weights(name, f"alone/{name}")
    assert [long.rows()[-1][f"metric_{number}"] for number in range(200)] == list(range(200))
    assert "Skipped a non-finite" in last.err
    assert all(weight.isfinite().all() for weight in saved("infinite")["model"].values())
    totals = np.loadtxt("collectives.txt")[:9].reshape(3, 3)
    assert np.diff(totals)[:, -1].tolist() == [1, 2, 2]  # in the second update of the first three runs
