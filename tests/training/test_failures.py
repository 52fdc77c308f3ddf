"""Real processes that are signalled, killed and frozen."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import ROOT, TINY, run, same_weights, saved, spawn, start, words
from support.ranks import all_end, descendants, free_port, until_update

TROUBLED = f"--user-dir {ROOT}/tests/support/troubled.py --criterion troubled"


@pytest.fixture
def command(data):
    return f"train {data} --task masked_lm {TINY} --dropout 0.1 --log-interval 1 --disable-validation"


def running(command, flags="", **how):
    """Two ranks that have made some updates, with all the processes under the launcher."""
    process = start(command, "--distributed-world-size 2 --max-update 99999", flags, **how)
    until_update(process, 3)
    return process, descendants(process.pid)


def ended(process, others):
    _, err = process.communicate(timeout=30)
    assert all_end(others, 5)
    return process.returncode, err


@pytest.mark.parametrize(
    ("number", "target", "flags"),
    [
        (signal.SIGINT, "group", ""),
        (signal.SIGTERM, "launcher", "--ddp-backend fully_sharded"),
        (signal.SIGUSR1, "rank", ""),
    ],
)
def test_a_signal_saves_and_stops_all_ranks(command, number, target, flags):
    process, ranks = running(command, flags, start_new_session=True)
    if target == "rank":
        assert "Another lmkit command" in run(command, status=2).err
    os.kill({"group": -process.pid, "launcher": process.pid, "rank": ranks[1]}[target], number)
    status, err = ended(process, ranks)
    last = json.loads(Path("checkpoints/metrics.jsonl").read_text().splitlines()[-1])["num_updates"]
    assert (status, err.count(f"Stopped by {number.name} after update {last}.")) == (128 + number, 1)
    assert saved("checkpoints")["training"]["progress"]["updates"] == last


@pytest.mark.parametrize(
    ("victim", "number", "message"),
    [
        ("rank", signal.SIGKILL, "Rank 1 was killed by signal 9"),
        ("rank", signal.SIGSTOP, "Rank 1 has not answered for 4 s"),
        ("worker", signal.SIGKILL, "A data worker died"),
        ("launcher", signal.SIGKILL, ""),
    ],
)
def test_a_death_ends_every_process(command, victim, number, message):
    flags = {"worker": "--num-workers 2"}.get(victim, "--heartbeat-timeout 4" * (number == signal.SIGSTOP))
    process, others = running(command, flags)
    os.kill(process.pid if victim == "launcher" else others[-1], number)
    status, err = ended(process, others)
    assert (status, message in err, "Traceback" in err) == (-number if victim == "launcher" else 1, True, False), err


def test_an_error_is_told_once(command):
    two = f"{command} --distributed-world-size 2"
    assert spawn(two, "--mask-prob 7", status=2).err.count("error:") == 1
    process = start(two, TROUBLED, "--trouble raise --troubled-rank 1")
    _, err = process.communicate(timeout=60)
    assert (process.returncode, err.count("Traceback"), "[rank 1] " in err, "ZeroDivisionError" in err) == (
        1,
        1,
        True,
        True,
    )


def test_a_full_disk_under_shards_is_an_error_and_leaves_no_name(command):
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))  # noqa: E731
    flags = "--distributed-world-size 2 --ddp-backend fully_sharded --max-update 2"
    assert "File too large" in spawn(command, flags, status=1, preexec_fn=limit).err
    assert not list(Path("checkpoints").glob("*.pt"))


def test_time_limits_and_timed_saves_hold_for_all_ranks(command):
    spawn(
        command, "--distributed-world-size 2 --stop-time-hours 0.0003 --save-interval-minutes 0.002 --save-interval 999"
    )
    last, before = (saved(f"checkpoints/checkpoint_last.pt{end}")["training"]["progress"] for end in ("", ".bak"))
    assert before["seconds"] < 1.08 <= last["seconds"]


def test_two_nodes_under_torchrun_lose_one_restart_and_finish(command):
    flags = f"{command} --max-update 150 --save-interval-updates 10 --keep-interval-updates 1"
    meeting = f"--nnodes 2 --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()} --rdzv-id t"
    meeting += " --local-addr 127.0.0.1 --monitor-interval 0.1 --rdzv-conf keep_alive_interval=1,is_host="

    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # see docs/devices.md

    def node(is_host):
        torchrun = [sys.executable, "-m", "torch.distributed.run", *words(f"{meeting}{is_host}", "-m lmkit", flags)]
        with Path("nodes.log").open("a") as log:
            return subprocess.Popen(torchrun, env=env, stdout=log, stderr=log)

    nodes = [node(1), node(0)]
    try:
        while not Path("checkpoints/checkpoint_last.pt").exists():
            assert nodes[0].poll() is None, Path("nodes.log").read_text()
            time.sleep(0.02)
        survivors, lost = descendants(nodes[0].pid), [nodes[1].pid, *descendants(nodes[1].pid)]
        for pid in lost:
            os.kill(pid, signal.SIGKILL)
        assert all_end(survivors)
        nodes.append(node(0))
        assert [each.wait(120) for each in nodes] == [0, -9, 0], Path("nodes.log").read_text()
    finally:
        for each in nodes:
            each.terminate()
    assert "Resuming from" in Path("nodes.log").read_text()
    spawn(flags, "--distributed-world-size 2 --save-dir whole")
    assert same_weights("whole", "checkpoints")
    rows = map(json.loads, Path("checkpoints/metrics.jsonl").read_text().splitlines())
    assert [row["num_updates"] for row in rows] == list(range(1, 151))


def test_the_slurm_script_joins_its_ranks_and_requeues_on_the_signal(command):
    """With stand-ins for srun, which starts two tasks on loopback, and for scontrol."""
    rank = f'SLURM_PROCID=$n SLURM_LOCALID=$n {sys.executable} -m lmkit train "${{@:2}}"'
    Path("srun").write_text(f"#!/bin/bash\nfor n in 0 1; do {rank} & done; wait -n; wait $!\n")
    Path("scontrol").write_text('#!/bin/bash\necho "$@" > asked\n')
    for name in ("srun", "scontrol"):
        Path(name).chmod(0o755)
    job = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
    env = os.environ | job | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}
    flags = words(command, f"--max-update 99999 --distributed-port {free_port()}")[1:]
    process = subprocess.Popen(["bash", ROOT / "examples/slurm/train.sbatch", *flags], env=env, stdout=subprocess.PIPE)
    until_update(process, 2)
    tasks = descendants(process.pid)[1:]
    for pid in tasks:
        os.kill(pid, signal.SIGUSR1)
    assert ended(process, tasks)[0] == 138
    assert Path("asked").read_text() == "requeue 7\n"
    assert saved("checkpoints")["config"]["distributed_training"]["distributed_world_size"] == 2
