"""The loss and the decoding of a span, from a start and an end logit for each position."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkit.criterions.base import Criterion
from lmkit.data.datasets.base import Batch
from lmkit.data.datasets.windows import Span
from lmkit.metrics import Mean, Scores
from lmkit.registry import register_criterion


def span_losses(logits: Tensor, candidates: Tensor, target: Tensor) -> Tensor:
    """[rows, 2]: the cross-entropy of the start and of the end.

    `logits` are [rows, length, 2], and only the positions that are `candidates` compete.
    """
    return F.cross_entropy(logits.float().masked_fill(~candidates[..., None], -torch.inf), target, reduction="none")


def decode_spans(logits: Tensor, allowed: Tensor, longest: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's best first position, last position and score, among spans of at most `longest` positions.

    `allowed` is 0 where no span may be. It may number parts, such as cells, that a span cannot leave.
    """
    starts, ends = logits.float().masked_fill(allowed[..., None] == 0, -torch.inf).unbind(-1)
    longest = min(longest, logits.size(1))
    following = F.pad(ends, (0, longest - 1), value=-torch.inf).unfold(1, longest, 1)  # [rows, first, steps]
    if allowed.dtype != torch.bool:
        parts = F.pad(allowed, (0, longest - 1)).unfold(1, longest, 1)
        following = following.masked_fill(parts != allowed[..., None], -torch.inf)
    best_ends, steps = following.max(-1)
    scores, first = (starts + best_ends).max(-1)
    return first, first + steps.gather(1, first[:, None])[:, 0], scores


@register_criterion("span")
class SpanCriterion(Criterion):
    """For the batches of `SpanWindows`. Position 0 stands for "no answer here". A prediction is a `Span`."""

    def forward(self, model: nn.Module, batch: Batch) -> Scores:
        logits, _ = model(**batch["net_input"])
        candidates = batch["in_passage"] != 0
        candidates[:, 0] = True
        scores = Scores({"loss": Mean(span_losses(logits, candidates, batch["target"]).sum() / 2, len(logits))})
        if not self.training:
            longest = getattr(self.task.cfg, "max_answer_length", logits.size(1))
            logits = self.decoding_scores(logits, candidates)
            first, last, best = decode_spans(logits, batch["in_passage"], longest)
            columns = (batch["example"], first + batch["shift"], last + batch["shift"], best, logits[:, 0].sum(1))
            scores.predictions = [Span(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]
        return scores

    def decoding_scores(self, logits: Tensor, candidates: Tensor) -> Tensor:
        """What a span's score adds up, [rows, length, 2]."""
        return logits
