"""The core's span loss, with DUAL's weights in decoding."""

from dataclasses import dataclass

import torch
from torch import Tensor

import lmkit


@dataclass
class SpeechSpanConfig:
    start_weight: float = lmkit.option(0.4, "of the start in a span's score; the end has the rest", min=0.01, max=0.99)


@lmkit.register_criterion("speech_span", dataclass=SpeechSpanConfig)
class SpeechSpanCriterion(lmkit.SpanCriterion):
    def decoding_scores(self, logits: Tensor, candidates: Tensor) -> Tensor:
        """Log-probabilities. A window that lacks the answer puts its weight on "no answer", so windows compare."""
        log_probs = logits.float().masked_fill(~candidates[..., None], -torch.inf).log_softmax(1)
        return log_probs * log_probs.new_tensor([self.cfg.start_weight, 1 - self.cfg.start_weight])
