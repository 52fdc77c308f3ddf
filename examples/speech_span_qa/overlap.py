"""The `speech_overlap` criterion, which trains and decodes for the overlap in time that Frame-F1 measures."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lmkit

_SHARPNESS = 8  # a span's share of the target is its F1 to this power
_USUAL_LENGTH = 20  # in speech units, which is about a second


def by_length(values: Tensor, longest: int, beyond: float) -> Tensor:
    """Return the values at the last unit of every span, [rows, first unit, length - 1], from [rows, units]."""
    return F.pad(values, (0, longest - 1), value=beyond).unfold(1, longest, 1)


def span_f1(target: Tensor, units: int, longest: int) -> Tensor:
    """Return the F1 of every span, [rows, first unit, length - 1], against each row's first and last unit."""
    gold_first, gold_last = target[:, 0, None, None], target[:, 1, None, None]
    first = torch.arange(units, device=target.device)[:, None]
    lengths = torch.arange(1, longest + 1, device=target.device)
    overlap = (torch.minimum(first + lengths, gold_last + 1) - torch.maximum(first, gold_first)).relu()
    return 2 * overlap / (lengths + gold_last - gold_first + 1)


def expected_f1(probabilities: Tensor) -> Tensor:
    """Return every span's expected F1, if the answer is each span with its probability.

    Both tensors are [rows, first unit, length - 1].
    """
    rows, units, longest = probabilities.shape
    lengths = torch.arange(1, longest + 1, device=probabilities.device)
    firsts = torch.arange(units, device=probabilities.device)[:, None]
    # covered[r, u, n] is the probability that the answer has the length n + 1 and covers the unit u.
    begun = F.pad(probabilities.double().cumsum(1), (0, 0, 1, 0))
    covered = begun[:, 1:] - begun.gather(1, (firsts + 1 - lengths).relu().expand(rows, -1, -1))
    # A unit in common adds 2 / (the two spans' lengths) to the F1.
    earned = F.pad((covered @ (2 / (lengths[:, None] + lengths).double())).cumsum(1), (0, 0, 1, 0))
    return (earned.gather(1, (firsts + lengths).clamp(max=units).expand(rows, -1, -1)) - earned[:, :-1]).float()


@lmkit.register_criterion("speech_overlap")
class SpeechOverlapCriterion(lmkit.Criterion):
    """The KL divergence over all spans of a window, where spans that overlap the answer well share the target.

    The prediction is the span with the highest expected F1 (minimum Bayes risk decoding). So a model that is unsure
    of the exact words returns a longer stretch around them. The criterion also learns how long answers are.
    """

    def __init__(self, cfg: Any, task: Any) -> None:
        super().__init__(cfg, task)
        self.length_weights = nn.Parameter(torch.tensor([-1.0, -0.6]))  # of a log-normal distribution

    def counts(self, batch: lmkit.Batch) -> dict[str, int]:
        return {"loss": len(batch["target"])}

    def span_scores(self, logits: Tensor, in_passage: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logit of every span, [rows, first unit, length - 1], and whether it lies inside the passage."""
        longest = min(self.task.cfg.max_answer_length, logits.size(1))
        log_lengths = torch.arange(1, longest + 1, device=logits.device).log() - math.log(_USUAL_LENGTH)
        prior = self.length_weights[0] * log_lengths + self.length_weights[1] * log_lengths**2
        inside = in_passage[..., None] & by_length(in_passage, longest, beyond=False)
        return logits[..., :1] + by_length(logits[..., 1], longest, beyond=0) + prior, inside

    def forward(self, model: nn.Module, batch: lmkit.Batch) -> lmkit.Scores:
        logits = model(**batch["net_input"])[0].float()
        spans, inside = self.span_scores(logits, batch["in_passage"] != 0)
        no_answer = logits[:, 0].sum(1)  # position 0 stands for "the answer is not in this window"
        candidates = spans.masked_fill(~inside, -torch.inf)
        normalizer = torch.logaddexp(candidates.logsumexp((1, 2)), no_answer)
        weights = (span_f1(batch["target"], *spans.shape[1:]) * inside) ** _SHARPNESS
        target = weights / weights.sum((1, 2), keepdim=True).clamp(min=1e-30)
        # With the target's entropy taken off, a perfect model has the loss 0.
        right = (target * (spans - target.clamp(min=1e-30).log())).sum((1, 2))
        losses = normalizer - torch.where(batch["target"][:, 0] > 0, right, no_answer)
        scores = lmkit.Scores({"loss": lmkit.Mean(losses.sum(), len(losses))})
        if not self.training:
            values = expected_f1((candidates - normalizer[:, None, None]).exp()).masked_fill(~inside, -1)
            best, place = values.flatten(1).max(1)
            first = place // values.size(2) + batch["shift"]
            columns = (batch["example"], first, first + place % values.size(2), best, (no_answer - normalizer).exp())
            scores.predictions = [lmkit.Span(*row) for row in zip(*(each.tolist() for each in columns), strict=True)]
        return scores
