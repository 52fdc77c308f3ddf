"""The job that this process is a rank of, as torchrun, SLURM or lmkit's own launcher describes it."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from lmkit.errors import UserError

# Variables that lmkit's launcher sets for its ranks.
RENDEZVOUS_FILE = "LMKIT_MEETING_FILE"  # the rendezvous file, if all ranks are on one machine
LIFELINE = "LMKIT_LIFELINE"  # a pipe that closes when the launcher dies
LAUNCHER_FOLDER = "LMKIT_LAUNCHER_FOLDER"  # the launcher's temporary folder
ERROR_FILE = "LMKIT_ERROR_FILE"  # where ranks that a Python call has started write their errors, for it to raise

ALIVE_FILE = "alive"  # in the launcher's folder; the first rank touches it with every heartbeat
SAVE_SECONDS = 600.0  # the time that the first rank gets to save after another rank has failed


class Job(NamedTuple):
    """A distributed job, and this process's place in it."""

    rank: int
    size: int
    local_rank: int
    address: str  # of the rendezvous, as torch's `init_method`
    local_size: int | None = None  # the ranks on this machine, if known; 0 if SLURM has placed them unevenly

    @property
    def endpoint(self) -> str:
        """Where the ranks meet at start-up (the rendezvous), as `HOST:PORT` or a file's path."""
        if self.address == "env://":
            return f"{os.environ.get('MASTER_ADDR', 'MASTER_ADDR')}:{os.environ.get('MASTER_PORT', 'MASTER_PORT')}"
        return self.address.partition("://")[2]

    @property
    def is_one_slurm_task_a_node(self) -> bool:
        """Whether SLURM has started one process on each node, which then starts a rank for each GPU."""
        return self.address.startswith("tcp://") and self.local_size == 1


def find_job(port: int = -1, env: Mapping[str, str] = os.environ) -> Job | None:
    """Return the job that the environment describes, or None. `port` is that of a SLURM job's rendezvous."""
    try:
        if int(env.get("WORLD_SIZE") or 0) and env.get("RANK"):
            job = _torchrun_job(env)
        elif int(env.get("SLURM_STEP_NUM_TASKS") or 0) > 1:  # only under srun, and not in the batch script itself
            job = _slurm_job(env, port)
        elif int(env.get("WORLD_SIZE") or 0) > 1:
            raise KeyError("RANK")
        else:
            return None
    except (LookupError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            f"The environment describes a job only in part ({error}). Start it by torchrun or srun."
        ) from None
    if not 0 <= job.rank < job.size:
        raise UserError(f"The environment makes this rank {job.rank} of {job.size}. Ranks count from 0.")
    return job


def _torchrun_job(env: Mapping[str, str]) -> Job:
    """Read torchrun's variables, which lmkit's launcher sets too."""
    address = f"file://{env[RENDEZVOUS_FILE]}" if RENDEZVOUS_FILE in env else "env://"
    local_size = int(env["LOCAL_WORLD_SIZE"]) if env.get("LOCAL_WORLD_SIZE") else None
    return Job(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK") or 0), address, local_size)


def _slurm_job(env: Mapping[str, str], port: int) -> Job:
    rank, size, local_rank = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"])
    host = env.get("MASTER_ADDR") or first_host(env["SLURM_STEP_NODELIST"])
    if port <= 0:
        port = int(env.get("MASTER_PORT") or _slurm_port(env))
    local_size = None
    if env.get("SLURM_STEP_TASKS_PER_NODE"):
        counts = tasks_per_node(env["SLURM_STEP_TASKS_PER_NODE"])
        local_size = counts[0]
        if len(set(counts)) > 1 or rank % local_size != local_rank:
            local_size = 0
    return Job(rank, size, local_rank, f"tcp://{host}:{port}", local_size)


def _slurm_port(env: Mapping[str, str]) -> int:
    """Choose a port below Linux's ephemeral ones that differs between jobs, their steps and their restarts."""
    step, restarts = int(env.get("SLURM_STEP_ID") or 0), int(env.get("SLURM_RESTART_COUNT") or 0)
    return 15_000 + (int(env["SLURM_JOB_ID"]) * 16 + step + restarts * 1009) % 15_000


def tasks_per_node(counts: str) -> list[int]:
    """Expand SLURM's short form: `2(x3),1` is [2, 2, 2, 1]."""
    expanded: list[int] = []
    for entry in counts.split(","):
        tasks, _, nodes = entry.removesuffix(")").partition("(x")
        expanded += [int(tasks)] * int(nodes or 1)
    return expanded


def first_host(nodes: str) -> str:
    """Return the first host of a SLURM list such as `gpu[07-09,12],other`."""
    return re.sub(r"\[(\w+)[^]]*\]", r"\1", nodes).partition(",")[0]
