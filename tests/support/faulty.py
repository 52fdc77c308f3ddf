"""A small causal plugin, with one deliberate fault at a time."""

import os
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

import lmkit


@dataclass
class FaultyConfig(lmkit.TextConfig):
    fault: str = ""


class Lines(lmkit.BlockDataset):
    def item(self, index, rng):
        tokens = self.blocks.get(index)
        source = np.append(2, tokens[:-1])
        source[(np.random.default_rng() if self.fault == "seed" else rng).integers(len(source))] = 3
        return {"src_tokens": source, "target": tokens}


@lmkit.register_task("faulty", dataclass=FaultyConfig, defaults={"arch": "faulty", "criterion": "faulty", "lr": 0.02})
class FaultyTask(lmkit.TextTask):
    objective = "causal"

    def load_dataset(self, split):
        dataset = Lines(self.load_blocks(split), self.dictionary.pad)
        dataset.fault = self.cfg.fault
        return dataset


@lmkit.register_model("faulty")
class FaultyModel(lmkit.Model):
    def __init__(self, cfg, task):
        super().__init__()
        self.fault, self.updates = task.cfg.fault, 0
        self.stack = lmkit.Stack(
            lmkit.StackSpec(len(task.dictionary), 128, 1, 16, 2, 16, causal=self.fault != "causal")
        )
        self.head = torch.nn.Linear(16, len(task.dictionary))
        self.spare = torch.nn.Linear(1, 1) if self.fault == "gradients" else None

    def begin_update(self, updates):
        self.updates = self.updates + 1 if self.fault == "resume" else updates + 1

    def forward(self, src_tokens, src_lengths):
        layout = lmkit.Layout.of(src_tokens, src_lengths, self.training)
        features = self.stack(src_tokens, layout) * (self.fault != "overfit")
        rank = int(os.environ.get("RANK", 0)) * (self.fault == "ranks")
        return self.head(F.dropout(layout.unpack(features), 0.1, self.training)) * (1 + self.updates / 9 + rank), {}


@lmkit.register_criterion("faulty")
class FaultyCriterion(lmkit.Criterion):
    def forward(self, model, batch):
        fault, (logits, _) = self.task.cfg.fault, model(**batch["net_input"])
        target = batch["target"].clamp(min=1) if fault == "padding" else batch["target"]
        total, count = F.cross_entropy(logits.mT, target, reduction="sum"), lmkit.count_targets(target)
        return lmkit.Scores({"loss": lmkit.Mean(total / count, 1) if fault == "split" else lmkit.Mean(total, count)})
