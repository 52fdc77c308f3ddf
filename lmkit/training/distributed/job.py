"""The job that this process is a rank of, as torchrun, SLURM or lmkit's own launcher describes it."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from lmkit.errors import UserError

MEETING_FILE, LIFELINE = "LMKIT_MEETING_FILE", "LMKIT_LIFELINE"  # set by the launcher


class Job(NamedTuple):
    rank: int
    size: int
    local_rank: int
    address: str  # where the ranks meet, as torch's `init_method`
    local_size: int | None = None  # the ranks on this machine, if known; 0 if they are not consecutive


def find_job(port: int = -1, env: Mapping[str, str] = os.environ) -> Job | None:
    try:
        if int(env.get("WORLD_SIZE") or 0) and env.get("RANK"):
            address = f"file://{env[MEETING_FILE]}" if MEETING_FILE in env else "env://"
            local_size = int(env["LOCAL_WORLD_SIZE"]) if env.get("LOCAL_WORLD_SIZE") else None
            job = Job(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK") or 0), address, local_size)
        elif int(env.get("SLURM_STEP_NUM_TASKS") or 0) > 1:  # only under srun, and not in the batch script itself
            host = env.get("MASTER_ADDR") or first_host(env["SLURM_STEP_NODELIST"])
            own = 15_000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env.get("SLURM_STEP_ID") or 0)) % 15_000
            address = f"tcp://{host}:{port if port > 0 else env.get('MASTER_PORT') or own}"
            job = Job(int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"]), address)
            if env.get("SLURM_STEP_TASKS_PER_NODE"):
                local_size = tasks_per_node(env["SLURM_STEP_TASKS_PER_NODE"])[int(env["SLURM_NODEID"])]
                job = job._replace(local_size=local_size if job.rank % local_size == job.local_rank else 0)
        elif int(env.get("WORLD_SIZE") or 0) > 1:
            raise KeyError("RANK")
        else:
            return None
    except (KeyError, ValueError) as error:
        raise UserError(
            f"The environment describes a job only in part ({error}). Start it by torchrun or srun."
        ) from None
    if not 0 <= job.rank < job.size:
        raise UserError(f"The environment makes this rank {job.rank} of {job.size}. Ranks count from 0.")
    return job


def tasks_per_node(counts: str) -> list[int]:
    """Expand SLURM's short form: `2(x3),1` is [2, 2, 2, 1]."""
    expanded: list[int] = []
    for part in counts.split(","):
        tasks, _, nodes = part.removesuffix(")").partition("(x")
        expanded += [int(tasks)] * int(nodes or 1)
    return expanded


def first_host(nodes: str) -> str:
    """Of a SLURM list such as `gpu[07-09,12],other`."""
    return re.sub(r"\[(\w+)[^]]*\]", r"\1", nodes).partition(",")[0]
