"""Several ranks, and watching that none is left behind."""

import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support import ROOT, Result, words

TROUBLED = f"--user-dir {ROOT}/tests/support/troubled.py --criterion troubled"
PATIENCE = 300  # seconds; a test waits this long only if it fails

_RANK = """
import json, os, sys
from lmkit.cli import main
from lmkit.memory import collect_rarely
collect_rarely()
for number, command in enumerate(json.loads(sys.argv[1])):
    os.environ["LMKIT_MEETING_FILE"] = f"{sys.argv[2]}/{number}"
    assert not main(command)
    print("\\0", flush=True)
"""


def on_ranks(count, *commands):
    """Runs the commands in turn in one set of processes, which spares each the import of torch."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        arguments = [sys.executable, "-c", _RANK, json.dumps([words(command) for command in commands]), folder]
        env = os.environ | {"WORLD_SIZE": str(count), "GLOO_SOCKET_IFNAME": "lo"}
        ranks = [
            subprocess.Popen(arguments, env=env | {"RANK": str(rank)}, stdout=subprocess.PIPE, stderr=errors, text=True)
            for rank in range(count)
        ]
        try:
            outputs = [process.communicate(timeout=400)[0] for process in ranks]
        finally:
            for process in ranks:
                process.kill()
        errors.seek(0)
        err = errors.read()
    assert [process.returncode for process in ranks] == [0] * count, err[-4000:]
    stray = "".join(outputs[1:]).replace("\0\n", "")
    assert not stray, f"only the first rank may print results: {stray[:500]}"
    return [Result(0, out, err) for out in outputs[0].split("\0\n")[:-1]]


def descendants(pid):
    found = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += [each for child in map(int, path.read_text().split()) for each in (child, *descendants(child))]
    return found


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def all_end(pids, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while any(map(is_alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(is_alive, pids))


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def killed_afterwards(*processes):
    """Leave nothing running under these processes, also when the test fails."""
    try:
        yield
    finally:
        for process in processes:
            if process.poll() is None:
                kill_tree(process.pid)


def kill_tree(pid):
    for each in (pid, *descendants(pid)):
        with contextlib.suppress(ProcessLookupError):
            os.kill(each, signal.SIGKILL)


@functools.cache
def short_heartbeat():
    """A --heartbeat-timeout that fits this machine and its load: no pause of a rank lasts as long as a whole import."""
    start = time.monotonic()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return max(3, round(time.monotonic() - start))


def script_env(**variables):
    """The environment of an example script: stand-ins in the current folder come first, then this Python's commands."""
    path = os.pathsep.join([str(Path.cwd()), str(Path(sys.executable).parent), os.environ["PATH"]])
    return os.environ | {"PATH": path, "GLOO_SOCKET_IFNAME": "lo"} | variables


def stand_in(name, script):
    Path(name).write_text(f"#!/usr/bin/env bash\n{script}\n")
    Path(name).chmod(0o755)


def until_update(process, update):
    while json.loads(process.stdout.readline())["num_updates"] < update:
        pass


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
