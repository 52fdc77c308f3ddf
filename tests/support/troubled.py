"""A plugin whose criterion and dataset have the troubles that the tests ask for."""

import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

import lmkit

# What torch raises when NCCL cannot get its shared memory.
SMALL_SHM = "NCCL error in: NCCLUtils.cpp:77, ncclSystemError: Error while creating shared memory segment /dev/shm/nccl"


@dataclass
class TroubleConfig:
    trouble: str = ""
    troubled_rank: int = 0
    fits: int = 2  # samples
    delay: float = 0.0  # seconds, of a slow start or a slow save


@lmkit.register_criterion("troubled", dataclass=TroubleConfig)
class Troubled(lmkit.Criterion):
    calls = 0

    def __init__(self, cfg, task):
        super().__init__(cfg, task)
        rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
        self.trouble = cfg.trouble if rank == cfg.troubled_rank else ""
        if self.trouble == "slow-start":
            time.sleep(cfg.delay)

    def state_dict(self, *args, **kwargs):
        if self.trouble == "slow-save" and sys.exception():  # only the save after an error
            time.sleep(self.cfg.delay)
        return super().state_dict(*args, **kwargs)

    def forward(self, model, batch):
        self.calls += self.training
        trouble = self.trouble

        def check(place):
            if trouble == f"memory-{place}" and len(batch["id"]) > self.cfg.fits:
                raise torch.OutOfMemoryError("made up")

        if trouble == "raise" and self.calls == 3:
            raise ZeroDivisionError("made up")
        if trouble == "nccl" and self.calls == 3:
            raise dist.DistBackendError(SMALL_SHM)
        if trouble == "mistake" and self.calls == 3:
            raise lmkit.UserError("A made-up mistake.")
        while trouble == "hold" and self.calls == 15 and Path("hold").exists():
            time.sleep(0.02)
        if trouble == "hour-long-updates":
            clock = time.monotonic
            time.monotonic = lambda: clock() + 3600
        check("before")
        block = model.stack.blocks[0]
        hooks = [block.up.register_forward_hook(lambda *_: check("inside"))]
        if self.training and trouble == "memory-backward":
            watch = lambda module, inputs, output: output.register_hook(lambda _: check("backward")) and None  # noqa: E731
            hooks.append(block.down.register_forward_hook(watch))
        try:
            loss = lmkit.token_loss(model, batch)
        finally:
            for hook in hooks:
                hook.remove()
        check("after")
        loss = loss * torch.inf if trouble == "infinite" and self.calls == 3 else loss
        return lmkit.Scores({"loss": lmkit.Mean(loss, lmkit.count_targets(batch["target"]))})
