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
    """Return the cross-entropy of each row's start position and end position, as [rows, 2].

    Args:
        logits: [rows, length, 2], the start and end logits.
        candidates: [rows, length], true for the positions that the softmax is taken over.
        target: [rows, 2], the right start and end positions.
    """
    return F.cross_entropy(logits.float().masked_fill(~candidates[..., None], -torch.inf), target, reduction="none")


def decode_spans(logits: Tensor, allowed: Tensor, longest: int) -> tuple[Tensor, Tensor, Tensor]:
    """Find each row's best span. Return its first position, its last position and its score, each of shape [rows].

    Args:
        logits: [rows, length, 2], the start and end logits. A span's score is their sum.
        allowed: [rows, length], 0 or false where no span may be. With integers, a span must start and end at equal
            numbers, which can keep it within one table cell, for instance.
        longest: The most positions that a span may have.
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
    """The loss of extractive question answering, for the batches of `SpanWindows`.

    Position 0 stands for "the answer is not in this window". Each window's prediction is its best `Span`.
    """

    def _count_of_only_term(self, batch: Batch) -> int:
        return len(batch["target"])

    def forward(self, model: nn.Module, batch: Batch) -> Scores:
        """Return the mean of the start's and the end's cross-entropy, summed over the windows."""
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
        """Return the start and end scores, [rows, length, 2], by which spans are ranked. By default, the logits."""
        return logits
