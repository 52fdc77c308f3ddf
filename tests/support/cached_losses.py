"""Criterions with `caches_gradients`: one that runs out of memory, one with several terms, and a faulty one."""

import dataclasses
import os

import torch

import lmkit
from lmkit.criterions.sentence_embedding import SentenceEmbeddingCriterion, SentenceEmbeddingLossConfig

PASSES = []  # whether each had gradients


@dataclasses.dataclass
class CrampedConfig(SentenceEmbeddingLossConfig):
    fits: int = lmkit.option(100, "the most samples of a pass on the last rank")
    runs_out_in: str = lmkit.option("forward", "forward, gradient (only a pass with gradients), or backward")
    centres: bool = lmkit.option(False, "subtract the batch's mean, which embed_samples must not do")


@lmkit.register_criterion("cramped", dataclass=CrampedConfig)
class Cramped(SentenceEmbeddingCriterion):
    weights = {"length": 0.3}

    def __init__(self, cfg, task):
        super().__init__(cfg, task)
        self.target_length = torch.nn.Parameter(torch.ones(2))

    def counts(self, batch):
        return {"loss": batch["nsentences"], "length": batch["hashes"].numel()}

    def embed_samples(self, model, batch):
        PASSES.append(torch.is_grad_enabled())
        is_last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
        where = self.cfg.runs_out_in if is_last_rank and batch["nsentences"] > self.cfg.fits else None
        if where == "forward" or (where == "gradient" and torch.is_grad_enabled()):
            raise torch.OutOfMemoryError
        rows = dict(super().embed_samples(model, batch))
        if where == "backward" and torch.is_grad_enabled():
            rows["vectors"].register_hook(_run_out)
        if self.cfg.centres:
            rows["vectors"] = rows["vectors"] - rows["vectors"].mean((0, 1))
        return rows

    def score_embeddings(self, embeddings):
        scores, lengths = super().score_embeddings(embeddings), embeddings["vectors"].norm(dim=2)
        scores.losses["length"] = lmkit.Mean((lengths - self.target_length.sum()).square().sum(), lengths.numel())
        return scores


def _run_out(grad):
    raise torch.OutOfMemoryError
