"""Every registered task on the two stand-ins for a GPU. A new task needs only its data in support/every_task.py."""

import contextlib

import pytest

from lmkit.checks.stand_in import HostTensorError
from support import ROOT
from support.every_task import every_task, tasks_without_data
from support.ranks import on_ranks
from support.rehearsal import UPDATES, Case, assert_close, on_another_device, with_autocast

ON_RANKS = f"--user-dir {ROOT}/tests/support/autocast_on_cpu.py --bf16 --ddp-backend fully_sharded"
HALF = {"tolerance": 0.05, "share": 0.7}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A folder with every task's data, and each task's results on the CPU in fp32."""
    folder = tmp_path_factory.mktemp("rehearsal")
    with contextlib.chdir(folder):
        tasks = every_task()
        assert not tasks_without_data(tasks), "add their sample data to tests/support/every_task.py"
        causal, spans, tables = (tasks[name][0] for name in ("causal", "spans", "tables"))
        tasks |= {
            "isolated": (f"{causal} --sample-break-mode none --tokens-per-sample 16 --isolate lines", None),
            "windows": (f"{spans} --arch longformer --attention-window 2", None),
            "cells": (f"{tables} --reset-positions --all-targets", None),
        }
        cases = [Case(name, *task).draw_weights() for name, task in tasks.items()]
        return folder, {case: case.results("reference", "--cpu") for case in cases}


@pytest.fixture
def references(prepared, monkeypatch):
    monkeypatch.chdir(prepared[0])
    return prepared[1]


def rehearse_on_another_device(case, expected):
    with on_another_device() as updates:
        found = case.results("device")
    assert len(updates) == UPDATES
    for waits in updates:
        kinds = [wait.kind for wait in waits]
        assert kinds == ["event"], f"{case.name} waits for {kinds}:\n{''.join(waits[0].stack.format()[-12:])}"
    assert_close(case, found, expected, tolerance=1e-3)


def rehearse_in_bf16(case, expected):
    with with_autocast():
        found = case.results("bf16", "--cpu --bf16")
    assert_close(case, found, expected, **HALF)
    assert_was_rounded(case, found, expected)


def assert_was_rounded(case, found, expected):
    assert [row["loss"] for row in found["train"]] != [row["loss"] for row in expected["train"]], case.name


def test_every_task_runs_on_another_device_and_waits_once_in_an_update(references):
    for case, expected in references.items():
        rehearse_on_another_device(case, expected)
    assert {command for expected in references.values() for command in expected} >= {"predict", "generate"}


def test_every_task_in_bf16_is_close_to_fp32(references):
    for case, expected in references.items():
        rehearse_in_bf16(case, expected)


def test_every_task_sharded_in_bf16_is_close_to_fp32(references):
    commands = {case: case.commands("sharded", f"--cpu {ON_RANKS}", batches=1) for case in references}
    for each in commands.values():
        each["train"] += " --no-save"
        del each["validate"]  # the training ends with one
    results = iter(on_ranks(2, *(command for each in commands.values() for command in each.values())))
    for case, expected in references.items():
        found = {name: next(results).rows() for name in commands[case]}
        assert_close(case, found, expected, **HALF)
        assert_was_rounded(case, found, expected)


def test_a_task_without_sample_data_is_noticed(references):
    left_out = ("spans", "speech", "windows")
    known = {case.name: (case.flags, case.source) for case in references if case.name not in left_out}
    assert tasks_without_data(known) == {"span_qa", "speech_span_qa"}


@pytest.mark.parametrize(
    ("fault", "rehearse", "error", "message"),
    [
        ("device", rehearse_on_another_device, HostTensorError, "on the host"),
        ("wait", rehearse_on_another_device, AssertionError, "waits for .'value'"),
        ("mask", rehearse_on_another_device, AssertionError, "waits for .'shape'"),
        ("dtype", rehearse_in_bf16, RuntimeError, "BFloat16"),
        ("rounding", rehearse_in_bf16, AssertionError, "rounding, train: .*loss"),
    ],
)
def test_a_planted_fault_passes_on_the_cpu_and_fails_on_a_stand_in(data, fault, rehearse, error, message):
    plugin = f"--user-dir {ROOT}/tests/support/faulty.py --fault {fault} --noise 0"
    case = Case(fault, f"{data} --task faulty {plugin} --sample-break-mode eos --batch-size 4", None).draw_weights()
    expected = case.results("reference", "--cpu")
    with pytest.raises(error, match=message):
        rehearse(case, expected)
