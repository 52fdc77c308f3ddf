"""A plugin with what FSDP2 finds hard: a criterion that calls the model twice, and a model that cannot be deferred."""

import os
from dataclasses import dataclass

import torch

import lmkit


@dataclass
class TwiceConfig:
    fits: int = 99  # samples, on rank 1


@lmkit.register_criterion("twice", dataclass=TwiceConfig)
class Twice(lmkit.Criterion):
    def forward(self, model, batch):
        if os.environ.get("RANK") == "1" and len(batch["id"]) > self.cfg.fits:
            raise torch.OutOfMemoryError("made up")
        loss = (lmkit.token_loss(model, batch) + lmkit.token_loss(model, batch)) / 2
        return lmkit.Scores({"loss": lmkit.Mean(loss, lmkit.count_targets(batch["target"]))})


@lmkit.register_model("through_numpy")
class ThroughNumpy(lmkit.Model):
    def __init__(self, cfg, task):
        super().__init__()
        self.table = torch.nn.Embedding(len(task.dictionary), 1024)
        self.out = torch.nn.Linear(1024, len(task.dictionary))
        self.table.weight.detach().numpy()[:] *= 0.1

    def forward(self, src_tokens, **_):
        return self.out(self.table(src_tokens)), {}
