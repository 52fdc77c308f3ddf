"""Plugins that use each extension point, and some that step into a trap."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import nn

import lmkit


@lmkit.register_task("named_heads")
class NamedHeads(lmkit.MaskedLMTask):
    def heads(self):
        return lmkit.Heads(vocabulary=False)

    def build_model(self, build):
        model = build()
        model.add_head("tags", nn.Linear(model.stack.spec.width, 2), per="token")
        model.add_head("embedding", nn.Linear(model.stack.spec.width, 8), per="text")
        return model


@dataclasses.dataclass
class ContrastConfig:
    declared: bool = True
    gathers: bool = True
    fits: int = 99


@lmkit.register_criterion("contrast", dataclass=ContrastConfig)
class Contrast(lmkit.Criterion):
    """In-batch negatives."""

    def __init__(self, cfg, task):
        super().__init__(cfg, task)
        self.couples_samples = cfg.declared

    def forward(self, model, batch):
        if batch["nsentences"] > self.cfg.fits:
            raise torch.OutOfMemoryError("out of memory")
        tokens, lengths = batch["net_input"]["src_tokens"], batch["net_input"]["src_lengths"]
        tags, extra = model(tokens, lengths)
        queries = extra["embedding"] + tags[:, 0, :1]
        candidates = model(torch.where(batch["target"] < 0, tokens, batch["target"]), lengths)[1]["embedding"]
        if self.cfg.gathers:
            candidates = lmkit.gather_from_ranks(candidates)
        own = torch.arange(len(queries), device=queries.device)
        loss = F.cross_entropy(queries @ candidates.T, own, reduction="sum")
        return lmkit.Scores({"loss": lmkit.Mean(loss, len(queries))})


@lmkit.register_criterion("two_terms")
class TwoTerms(lmkit.Criterion):
    weights = {"extra": 0.25}

    def counts(self, batch):
        return {"extra": batch["nsentences"], "tokens": lmkit.count_targets(batch["target"])}

    def forward(self, model, batch):
        features = model(**batch["net_input"], features_only=True)[0]
        extra = lmkit.Mean(features[:, 0].square().sum(), batch["nsentences"])
        tokens = lmkit.Mean(lmkit.token_loss(model, batch, features), lmkit.count_targets(batch["target"]))
        return lmkit.Scores({"extra": extra, "tokens": tokens})


@lmkit.register_criterion("absolute_error")
class AbsoluteError(lmkit.Criterion):
    def forward(self, model, batch):
        features = model(**batch["net_input"], features_only=True)[0]
        return lmkit.Scores({"loss": lmkit.Mean((features[:, 0, 0] - 1).abs().sum(), batch["nsentences"])})


@lmkit.register_criterion("drawing")
class Drawing(lmkit.Criterion):
    def forward(self, model, batch):
        logits = model(**batch["net_input"])[0][:, 0]
        drawn = torch.multinomial(logits.softmax(1), 1)[:, 0]
        return lmkit.Scores({"loss": lmkit.Mean(F.cross_entropy(logits, drawn, reduction="sum"), len(drawn))})


class Penalized(lmkit.FeedForward):
    def __init__(self, spec, index):
        super().__init__(spec, index)
        self.penalty = lmkit.AuxiliaryLoss("penalty", 0.5)

    def forward(self, x, layout):
        out = super().forward(x, layout)
        self.penalty.add(out.square())
        return out


class OwnStack:
    feed_forward = None

    @classmethod
    def build_stack(cls, cfg, spec):
        return lmkit.Stack(spec, feed_forward=cls.feed_forward)


@lmkit.register_model("penalized", base_arch="modernbert_small")
class PenalizedEncoder(OwnStack, lmkit.Encoder):
    feed_forward = Penalized


@lmkit.register_model("same_feed_forward", base_arch="modernbert_small")
class SameEncoder(OwnStack, lmkit.Encoder):
    feed_forward = lmkit.FeedForward


class SigmoidAttention(lmkit.Attention):
    def attend(self, queries, keys, values, context):
        return context.dropout(context.scores(queries, keys).sigmoid()) @ values


@lmkit.register_model("sigmoid_attention", base_arch="modernbert_small")
class SigmoidEncoder(lmkit.Encoder):
    @classmethod
    def build_stack(cls, cfg, spec):
        return lmkit.Stack(spec, attention=SigmoidAttention)


class Adapter(nn.Module):
    def __init__(self, linear, rank):
        super().__init__()
        self.linear = linear
        self.down, self.up = nn.Linear(linear.in_features, rank), nn.Linear(rank, linear.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.linear(x) + self.up(self.down(x))


@dataclasses.dataclass
class AdapterConfig:
    adapter_rank: int = 2


@lmkit.register_model_transform("adapters", dataclass=AdapterConfig)
def add_adapters(cfg, model):
    model.requires_grad_(False)
    for block in model.stack.blocks:
        block.attention.qkv = Adapter(block.attention.qkv, cfg.adapter_rank)
