"""A plugin whose criterion and dataset have the troubles that the tests ask for."""

import os
from dataclasses import dataclass

import torch

import lmkit


@dataclass
class TroubleConfig:
    trouble: str = ""
    troubled_rank: int = 0
    fits: int = 2  # samples


@lmkit.register_criterion("troubled", dataclass=TroubleConfig)
class Troubled(lmkit.Criterion):
    calls = 0

    def forward(self, model, batch):
        self.calls += self.training
        trouble = self.cfg.trouble if int(os.environ.get("RANK", 0)) == self.cfg.troubled_rank else ""

        def check(place):
            if trouble == f"memory-{place}" and len(batch["id"]) > self.cfg.fits:
                raise torch.OutOfMemoryError("made up")

        if trouble == "raise" and self.calls == 3:
            raise ZeroDivisionError("made up")
        check("before")
        block = model.stack.blocks[0]
        hooks = [block.up.register_forward_hook(lambda *_: check("inside"))]
        if self.training:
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
