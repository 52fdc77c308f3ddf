"""Commands forked from a process that has imported torch, so that a hundred launches take seconds."""

import multiprocessing
import os
import sys

from lmkit.cli import main

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    ["lmkit.training.launch", "lmkit.models.encoder.model", "torch._dynamo", "torch.distributed.fsdp"]
)


def _run(argv, folder, env):
    os.chdir(folder)
    os.environ.update(env)
    with open("launches.log", "a") as log:  # noqa: PTH123
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.exit(main(argv))


def fork(argv, **env):
    process = _SERVER.Process(target=_run, args=(argv, os.getcwd(), env))  # noqa: PTH109
    process.start()
    return process
