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
    noise: float = 0.1


class Lines(lmkit.BlockDataset):
    def item(self, index, rng):
        tokens = self.blocks.get(index)
        source = np.append(2, tokens[:-1])
        source[(np.random.default_rng() if self.fault == "seed" else rng).integers(len(source))] = 3
        return {"src_tokens": source, "target": tokens}


@lmkit.register_task(
    "faulty", dataclass=FaultyConfig, defaults={"arch": "faulty", "criterion": "faulty", "optimization.lr": 0.02}
)
class FaultyTask(lmkit.TextTask):
    objective = "causal"

    def load_dataset(self, split):
        dataset = Lines(self.load_blocks(split), self.dictionary.pad)
        dataset.fault = self.cfg.fault
        return dataset

    def predict_line(self, text, handle):
        ids = handle.encode(text)[None]
        ids = ids if self.cfg.fault == "prediction" else ids.to(handle.device)
        logits, _ = handle.model(ids, torch.tensor([ids.size(1)]))
        return {"next": logits[0, -1].argmax().item()}

    def evaluate(self, split, predictions):
        return {"highest": np.max([np.asarray(each) for each in predictions.values()])} if predictions else {}


@lmkit.register_model("faulty")
class FaultyModel(lmkit.Model):
    objective = "causal"

    def __init__(self, cfg, task):
        super().__init__()
        self.fault, self.noise, self.updates = task.cfg.fault, task.cfg.noise, 0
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
        if self.fault == "generation":
            features = features + features.mean(0)
        rank = int(os.environ.get("RANK", 0)) * (self.fault == "ranks")
        logits = self.head(F.dropout(layout.unpack(features), self.noise, self.training))
        return self.on_a_gpu(logits) * (1 + self.updates / 9 + rank), {}

    def on_a_gpu(self, logits):
        """Each of these leaves the logits as they are on a CPU in fp32."""
        if self.fault == "device":
            return logits * torch.ones(logits.size(-1))
        if self.fault == "wait":
            return logits * (logits.sum().item() < torch.inf)
        if self.fault == "mask":
            return logits + 0 * logits[logits > 0].sum()
        if self.fault == "dtype":
            return torch.zeros(logits.shape).index_put((torch.arange(len(logits)),), logits).lerp(logits, 0.5)
        if self.fault == "rounding":
            return logits + 512 - 512
        if self.fault == "autocast":
            with torch.autocast(logits.device.type, enabled=False):
                return logits.float()
        return logits


@lmkit.register_criterion("faulty")
class FaultyCriterion(lmkit.Criterion):
    def forward(self, model, batch):
        fault, (logits, _) = self.task.cfg.fault, model(**batch["net_input"])
        target = batch["target"].clamp(min=1) if fault == "padding" else batch["target"]
        total, count = F.cross_entropy(logits.mT, target, reduction="sum"), lmkit.count_targets(target)
        loss = lmkit.Mean(total / count, 1) if fault == "split" else lmkit.Mean(total, count)
        return lmkit.Scores({"loss": loss}, predictions=list(logits.amax((1, 2))) if fault == "validation" else None)
