"""Jobs under torchrun on loopback, and the scripts in examples/torchrun."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, TINY, same_weights, saved, words
from support.ranks import (
    PATIENCE,
    TROUBLED,
    all_end,
    descendants,
    free_port,
    kill_tree,
    killed_afterwards,
    on_ranks,
    script_env,
    short_heartbeat,
    stand_in,
    until,
    until_update,
)

SCRIPT = ROOT / "examples/torchrun/train.sh"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture
def flags(data):
    return f"{data} --task masked_lm {TINY} --dropout 0.1 --log-interval 1 --disable-validation"


def loopback():
    return f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()} --rdzv-id t --local-addr 127.0.0.1"


def script(options, *flags, env=None, **how):
    return subprocess.Popen(["bash", SCRIPT, *words(options, "--", *flags)], env=env or script_env(), **PIPES | how)


def test_a_slow_first_rank_is_waited_for_and_a_frozen_rank_is_found(flags):
    limit = short_heartbeat()
    slow = f"{TROUBLED} --trouble slow-start --delay {3 * limit} --heartbeat-timeout {limit}"
    arguments = words(loopback(), "--nproc-per-node 2 -m lmkit train", flags, slow, "--ddp-backend fully_sharded")
    command = [sys.executable, "-m", "torch.distributed.run", *arguments, "--max-update", "99999"]
    process = subprocess.Popen(command, env=script_env(), **PIPES)
    with killed_afterwards(process):
        until_update(process, 2)
        first, second = descendants(process.pid)
        os.kill(second, signal.SIGSTOP)
        assert all_end([first])
        os.kill(second, signal.SIGKILL)  # which torchrun would do 30 s later
        _, err = process.communicate(timeout=PATIENCE)
    assert f"Rank 1 has not answered for {limit} s" in err


def test_two_nodes_lose_one_restart_and_finish(flags):
    flags += f" {TROUBLED} --trouble hold --max-update 30 --save-interval-updates 10 --keep-interval-updates 1"
    options = f"{loopback()} --nnodes 2 --nproc-per-node 1 --rdzv-conf keep_alive_interval=1,is_host="
    log, metrics = Path("nodes.log"), Path("checkpoints/metrics.jsonl")

    def node(is_host):
        with log.open("a") as output:
            return script(f"{options}{is_host}", flags, env=script_env(TMPDIR="."), stdout=output, stderr=output)

    Path("hold").touch()  # the job cannot get past update 14 while this file exists
    survivor, lost = node(1), node(0)
    with killed_afterwards(survivor, lost):
        until(lambda: Path("checkpoints/checkpoint_last.pt").exists() or survivor.poll() is not None)
        old_ranks = descendants(survivor.pid)[1:]
        kill_tree(lost.pid)
        Path("hold").unlink()
        assert all_end(old_ranks)
        replacement = node(0)
        with killed_afterwards(replacement):
            assert [each.wait(PATIENCE) for each in (survivor, lost, replacement)] == [0, -9, 0], log.read_text()
    assert "Resuming from" in log.read_text()
    on_ranks(2, f"train {flags} --save-dir whole")
    assert same_weights("whole", "checkpoints")
    assert [json.loads(line)["num_updates"] for line in metrics.read_text().splitlines()] == list(range(1, 31))


def test_a_signal_to_the_script_saves_and_is_not_restarted(flags):
    process = script(f"{loopback()} --nproc-per-node 2", flags, "--max-update 99999")
    with killed_afterwards(process):
        until_update(process, 2)
        process.send_signal(signal.SIGUSR1)
        _, err = process.communicate(timeout=PATIENCE)
    updates = saved("checkpoints")["training"]["progress"]["updates"]
    assert (process.returncode, err.count(f"Stopped by SIGUSR1 after update {updates}.")) == (138, 1), err
    assert "Traceback" not in err
    assert "Resuming" not in err


@pytest.mark.parametrize("final", [2, 143])
def test_the_script_restarts_after_failures_and_not_after_a_mistake_or_a_stop(final):
    stand_in(
        "lmkit-train", f'statuses=(1 134 {final} 0); echo started; exit "${{statuses[TORCHELASTIC_RESTART_COUNT]}}"'
    )
    process = script(f"{loopback()} --nproc-per-node 1")
    with killed_afterwards(process):
        out, err = process.communicate(timeout=PATIENCE)
    assert (process.returncode, out.count("started")) == (final, 3), err


@pytest.mark.parametrize(
    ("address", "given", "chosen"), [("127.0.1.1", "", "eth7"), ("127.0.1.1", "ib0", "ib0"), ("192.0.2.5", "", "")]
)
def test_the_script_names_an_interface_only_if_the_host_name_is_loopback(address, given, chosen):
    stand_in("getent", f"echo {address} node")
    stand_in("ip", "echo default via 192.0.2.1 dev eth7 proto dhcp")
    stand_in("torchrun", 'echo "$GLOO_SOCKET_IFNAME"')
    out, _ = script("", "data", env=script_env(GLOO_SOCKET_IFNAME=given)).communicate(timeout=PATIENCE)
    assert out.strip() == chosen
