"""Jobs that SLURM's variables describe, on loopback, and the script in examples/slurm."""

import contextlib
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

import lmkit
from lmkit.api import ranks as api_ranks
from lmkit.distributed.group import Group, common_local_size
from lmkit.distributed.job import Job, find_job
from support import ROOT, TINY, saved, words
from support.forked import fork
from support.ranks import (
    PATIENCE,
    TROUBLED,
    all_end,
    descendants,
    free_port,
    killed_afterwards,
    script_env,
    short_heartbeat,
    stand_in,
    until,
    until_update,
)

SCRIPT = ROOT / "examples/slurm/train.sbatch"


@pytest.fixture
def flags(data):
    return f"{data} --task masked_lm {TINY} --log-interval 1 --disable-validation --distributed-port {free_port()}"


def step(size, per_node, rank=0, local_rank=0):
    """The variables that srun gives a task."""
    return {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "SLURM_STEP_NUM_TASKS": str(size),
        "SLURM_STEP_TASKS_PER_NODE": per_node,
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(local_rank),
    }


@contextlib.contextmanager
def tasks(*flags, interfaces=("lo", "lo")):
    """A task for each of the interfaces, all on one node."""
    size, command = len(interfaces), words("train", *flags)
    started = [
        fork(command, **step(size, str(size), rank, rank), GLOO_SOCKET_IFNAME=name)
        for rank, name in enumerate(interfaces)
    ]
    try:
        yield started
    finally:
        for task in started:
            task.kill()


def statuses(started):
    for task in started:
        task.join(PATIENCE)
    return [task.exitcode for task in started]


def log():
    return Path("launches.log").read_text() if Path("launches.log").exists() else ""


def test_a_frozen_first_rank_is_found_though_it_hosts_the_store(flags):
    with tasks(flags, f"--heartbeat-timeout {short_heartbeat()} --max-update 99999") as (first, second):
        until(lambda: '"num_updates": 2' in log() or not second.is_alive())
        assert second.is_alive(), log()
        os.kill(first.pid, signal.SIGSTOP)
        assert statuses([second]) == [1]
    assert "The job's store, which the first rank or torchrun hosts at 127.0.0.1:" in log()


@pytest.mark.parametrize("interfaces", [("absent7", "lo"), ("lo", "absent7")])
def test_a_wrong_interface_is_named_and_counts_as_a_mistake_on_all_ranks(flags, interfaces):
    with tasks(flags, "--max-update 2", interfaces=interfaces) as started:
        assert statuses(started) == [2, 2], log()
    assert (log().count("error:"), "absent7" in log(), "GLOO_SOCKET_IFNAME" in log()) == (1, True, True), log()


@pytest.mark.parametrize(
    ("trouble", "rank", "status", "message"),
    [
        ("nccl", 1, 2, "Error while creating shared memory segment /dev/shm/nccl"),
        ("mistake", 0, 2, "A made-up mistake."),
        ("raise", 1, 1, "ZeroDivisionError: made up"),
    ],
)
def test_one_ranks_error_is_told_in_its_own_words_and_gives_all_ranks_its_status(flags, trouble, rank, status, message):
    with tasks(flags, TROUBLED, f"--trouble {trouble} --troubled-rank {rank}", interfaces=["lo"] * 3) as started:
        assert statuses(started) == [status] * 3, log()
    assert log().count(message) == 1
    assert saved("checkpoints")["training"]["progress"]["updates"] == 2


def test_ranks_that_cannot_write_their_errors_still_save_and_exit(flags):
    Path("launches.log").symlink_to("/dev/full")
    with tasks(flags, TROUBLED, "--trouble mistake --troubled-rank 1 --log-format none") as started:
        assert statuses(started) == [2, 2]
    assert saved("checkpoints")["training"]["progress"]["updates"] == 2


def test_a_port_in_use_is_named_and_a_restart_gets_another(flags):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = f"--distributed-port {taken.getsockname()[1]}"
        assert statuses([fork(words("train", flags, port), **step(2, "2"))]) == [1]
    assert "address already in use" in log()
    assert find_job(env=step(2, "2")).address != find_job(env=step(2, "2") | {"SLURM_RESTART_COUNT": "1"}).address


def test_one_task_a_node_starts_its_share_of_the_ranks_and_the_script_requeues_on_the_signal(flags):
    stand_in("srun", 'for n in 0 1; do SLURM_PROCID=$n "$@" & done; wait -n; wait $!')
    stand_in("scontrol", 'echo "$@" > asked')
    command = ["bash", SCRIPT, *words(flags, "--max-update 99999 --distributed-world-size 4")]
    process = subprocess.Popen(command, env=script_env(**step(2, "1(x2)")), stdout=subprocess.PIPE)
    with killed_afterwards(process):
        until_update(process, 2)
        launchers_and_ranks = descendants(process.pid)[1:]
        assert len(launchers_and_ranks) == 2 + 4
        for pid in launchers_and_ranks:
            os.kill(pid, signal.SIGUSR1)
        process.communicate(timeout=PATIENCE)
    assert all_end(launchers_and_ranks)
    assert (process.returncode, Path("asked").read_text()) == (138, "requeue 7\n")
    assert saved("checkpoints")["config"]["distributed_training"]["distributed_world_size"] == 4


@pytest.mark.parametrize(("restarts", "requeued"), [(19, {1, 134, 137, 138}), (20, {138})])
def test_the_script_requeues_only_what_a_restart_can_cure(restarts, requeued):
    stand_in("srun", 'exit "$2"')
    stand_in("scontrol", "echo requeued")
    env = script_env(SLURM_JOB_ID="7", SLURM_RESTART_COUNT=str(restarts))
    for status in (0, 1, 2, 130, 134, 137, 138, 143):
        done = subprocess.run(["bash", SCRIPT, str(status)], env=env, capture_output=True)
        assert (done.returncode, bool(done.stdout)) == (status, status in requeued)


def test_no_gpu_is_left_idle_silently(monkeypatch):
    warnings = []
    monkeypatch.setattr(api_ranks, "_accelerators", lambda: 8)
    monkeypatch.setattr(api_ranks, "warn", warnings.append)
    one_a_node = find_job(env=step(3, "1(x3)"))
    assert [api_ranks.ranks_to_start(one_a_node, size, True) for size in (None, 3, 12)] == [8, 1, 4]
    assert api_ranks.ranks_to_start(one_a_node, None, all_devices=False) == 1
    with pytest.raises(lmkit.UserError, match="Give a multiple of 3"):
        api_ranks.ranks_to_start(one_a_node, 8, True)
    assert api_ranks.ranks_to_start(find_job(env=step(16, "8(x2)")), None, True) == 1
    assert not warnings
    for job in (find_job(env=step(4, "2(x2)")), Job(0, 2, 0, "env://", local_size=1)):
        assert api_ranks.ranks_to_start(job, None, True) == 1
        assert f"uses {job.local_size} of this machine's 8 GPUs" in warnings.pop()


@pytest.mark.parametrize(
    ("per_node", "local_ranks", "expected"),
    [("2(x2)", [0, 1, 0, 1], 2), ("2(x2)", [0, 0, 1, 1], 0), ("2,1(x2)", [0, 1, 0, 0], 0), ("", [0, 1, 2], 3)],
)
def test_the_local_size_needs_equal_nodes_with_consecutive_ranks(per_node, local_ranks, expected):
    jobs = [find_job(env=step(len(local_ranks), per_node, *ranks)) for ranks in enumerate(local_ranks)]
    assert common_local_size([job.local_size for job in jobs]) == expected
    assert Group(0, len(jobs)).local_size == len(jobs)
