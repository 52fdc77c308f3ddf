"""ELECTRA (Clark et al., 2020): a small generator fills in masked tokens, and the encoder detects its mistakes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import nn

import lmkit

from . import export  # noqa: F401

DEFAULTS = {"arch": "bert_small", "criterion": "electra", "random_token_prob": 0.0, "leave_unmasked_prob": 0.15}


@lmkit.register_task("electra", dataclass=lmkit.MaskedLMConfig, defaults=DEFAULTS)
class ElectraTask(lmkit.MaskedLMTask):
    heads = lmkit.Heads(vocabulary=False)

    def build_model(self, build: Callable[[], Any]) -> lmkit.Encoder:
        model: lmkit.Encoder = build()
        spec, embeddings = model.stack.spec, model.stack.embeddings.tokens
        heads = max(spec.heads // 3, 1)  # the generator is a third as wide, and shares the token embeddings
        width = heads * spec.head_width
        narrow = dataclasses.replace(spec, heads=heads, width=width, ffn_width=4 * width)
        stack = lmkit.Stack(dataclasses.replace(narrow, input_width=spec.width, output_width=spec.width))
        detector = nn.Sequential(nn.Linear(spec.width, spec.width), nn.GELU(), nn.Linear(spec.width, 1))
        lmkit.initialize_normal(nn.ModuleList([stack, detector]))
        stack.embeddings.tokens = embeddings
        head = lmkit.VocabularyHead(spec, tied_to=embeddings, transform=False, bias=True)
        model.add_head("generator", lmkit.LanguageModel(stack, head), per=None)
        model.add_head("detector", detector, per="token")
        return model


@lmkit.register_criterion("electra")
class ElectraCriterion(lmkit.Criterion):
    weights = {"generator": 1.0, "detector": 50.0}
    token_term = "generator"

    def counts(self, batch: lmkit.Batch) -> dict[str, int]:
        return {"generator": lmkit.count_targets(batch["target"]), "detector": batch["ntokens"]}

    def forward(self, model: Any, batch: lmkit.Batch) -> lmkit.Scores:
        tokens, lengths = batch["net_input"]["src_tokens"], batch["net_input"]["src_lengths"]
        masked, generator = lmkit.target_positions(batch["target"]), model.heads["generator"]
        logits = generator.head(generator(tokens, lengths, features_only=True)[0][masked]).float()
        originals = batch["target"][masked]
        cumulative = logits.detach().double().softmax(1).cumsum(1)[:, :-1]
        sampled = (cumulative <= lmkit.keyed_uniform(tokens)[masked][:, None]).sum(1)  # one draw for each mask
        is_replaced = tokens.new_zeros(tokens.shape).index_put(masked, (sampled != originals).long())

        detected = model(tokens.index_put(masked, sampled), lengths)[1]["detector"][..., 0].float()
        losses = F.binary_cross_entropy_with_logits(detected, is_replaced.float(), reduction="none")
        generator_loss = lmkit.Mean(F.cross_entropy(logits, originals, reduction="sum"), len(originals))
        detector_loss = lmkit.Mean(lmkit.Layout.of(tokens, lengths).pack(losses).sum(), batch["ntokens"])
        return lmkit.Scores({"generator": generator_loss, "detector": detector_loss})
