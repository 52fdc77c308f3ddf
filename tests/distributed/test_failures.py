"""Real processes that are signalled, killed and frozen."""

import json
import os
import resource
import signal
from pathlib import Path

import pytest

from support import TINY, run, saved, spawn, start
from support.ranks import PATIENCE, TROUBLED, all_end, descendants, killed_afterwards, short_heartbeat, until_update


@pytest.fixture
def command(data):
    return f"train {data} --task masked_lm {TINY} --dropout 0.1 --log-interval 1 --disable-validation"


def running(command, flags="", **how):
    """Two ranks that have made some updates, with all the processes under the launcher."""
    process = start(command, "--distributed-world-size 2 --max-update 99999", flags, **how)
    until_update(process, 3)
    return process, descendants(process.pid)


def ended(process, others):
    with killed_afterwards(process):
        _, err = process.communicate(timeout=PATIENCE)
    assert all_end(others)
    return process.returncode, err


@pytest.mark.parametrize(
    ("number", "target", "flags"),
    [
        (signal.SIGINT, "group", ""),
        (signal.SIGTERM, "launcher", "--ddp-backend fully_sharded"),
        (signal.SIGUSR1, "rank", ""),
        (signal.SIGHUP, "group", ""),
    ],
)
def test_a_signal_saves_and_stops_all_ranks(command, number, target, flags):
    without_nohup = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # noqa: E731
    process, ranks = running(command, flags, start_new_session=True, preexec_fn=without_nohup)
    if target == "rank":
        assert "Another lmkit command" in run(command, status=2).err
    os.kill({"group": -process.pid, "launcher": process.pid, "rank": ranks[1]}[target], number)
    status, err = ended(process, ranks)
    last = json.loads(Path("checkpoints/metrics.jsonl").read_text().splitlines()[-1])["num_updates"]
    assert (status, err.count(f"Stopped by {number.name} after update {last}.")) == (128 + number, 1)
    assert saved("checkpoints")["training"]["progress"]["updates"] == last


@pytest.mark.parametrize(("victim", "status", "message"), [("worker", 1, "A data worker died"), ("launcher", -9, "")])
def test_a_death_ends_every_process(command, victim, status, message):
    process, others = running(command, "--num-workers 2" if victim == "worker" else "")
    os.kill(process.pid if victim == "launcher" else others[-1], signal.SIGKILL)
    found, err = ended(process, others)
    assert (found, message in err, "Traceback" in err) == (status, True, False), err


def test_a_frozen_first_rank_is_found_and_not_waited_for(command):
    process, ranks = running(command, f"--heartbeat-timeout {short_heartbeat()}")
    os.kill(ranks[0], signal.SIGSTOP)
    status, err = ended(process, ranks)
    assert (status, f"Rank 0 has not answered for {short_heartbeat()} s" in err) == (1, True), err


def test_the_first_rank_gets_the_time_to_save_after_another_is_killed(command):
    """The save outlasts both the heartbeat's limit and the 3 s that the launcher gives to other ranks."""
    limit = short_heartbeat()
    process, ranks = running(command, f"{TROUBLED} --trouble slow-save --delay {limit + 2} --heartbeat-timeout {limit}")
    os.kill(ranks[1], signal.SIGKILL)
    status, err = ended(process, ranks)
    assert (status, "Rank 1 was killed by signal 9" in err, "Traceback" in err) == (1, True, False), err
    updates = saved("checkpoints")["training"]["progress"]["updates"]
    assert updates >= 3
    assert f"Saved update {updates} before stopping." in err


def test_an_error_is_told_once(command):
    two = f"{command} --distributed-world-size 2"
    assert spawn(two, "--mask-prob 7", status=2).err.count("error:") == 1
    process = start(two, TROUBLED, "--trouble raise --troubled-rank 1")
    _, err = process.communicate(timeout=PATIENCE)
    assert (process.returncode, err.count("Traceback"), "[rank 1] " in err, "ZeroDivisionError" in err) == (
        1,
        1,
        True,
        True,
    )


def test_a_full_disk_under_shards_is_an_error_and_leaves_no_name(command):
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))  # noqa: E731
    flags = "--distributed-world-size 2 --ddp-backend fully_sharded --max-update 2"
    no_bytecode = {"PYTHONDONTWRITEBYTECODE": "1"}  # the limit would cut .pyc files short
    assert "File too large" in spawn(command, flags, status=1, preexec_fn=limit, env=no_bytecode).err
    assert not list(Path("checkpoints").glob("*.pt"))


def test_time_limits_and_timed_saves_hold_for_all_ranks(command):
    """Only the second rank's clock moves, by an hour an update."""
    limits = "--stop-time-hours 4.9 --save-interval-minutes 175 --save-interval 999"
    spawn(command, TROUBLED, "--distributed-world-size 2 --trouble hour-long-updates --troubled-rank 1", limits)
    last, before = (saved(f"checkpoints/checkpoint_last.pt{end}")["training"]["progress"] for end in ("", ".bak"))
    assert (before["updates"], last["updates"]) == (3, 5)
