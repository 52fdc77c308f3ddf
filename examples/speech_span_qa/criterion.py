"""The `speech_span` criterion."""

from dataclasses import dataclass

import torch
from torch import Tensor

import lmkit


@dataclass
class SpeechSpanConfig:
    start_weight: float = lmkit.option(
        0.4,
        "the weight of the start's log-probability in a predicted span's score; the end gets 1 minus this",
        min=0.01,
        max=0.99,
    )


@lmkit.register_criterion("speech_span", dataclass=SpeechSpanConfig)
class SpeechSpanCriterion(lmkit.SpanCriterion):
    """The cross-entropy of an answer's start and end. In decoding, `--start-weight` weighs one against the other."""

    def decoding_scores(self, logits: Tensor, candidates: Tensor) -> Tensor:
        """Return the weighted log-probabilities of each start and end, [batch, length, 2].

        They are comparable across windows, since a window without the answer gives its probability to "no answer".
        """
        log_probs = logits.float().masked_fill(~candidates[..., None], -torch.inf).log_softmax(1)
        return log_probs * log_probs.new_tensor([self.cfg.start_weight, 1 - self.cfg.start_weight])
