"""The loss of a masked language model."""

from collections.abc import Sequence

from torch import nn

from lmkit.criterions.base import TokenCriterion
from lmkit.data.datasets.base import Batch
from lmkit.kernels.accuracy import counting_correct
from lmkit.metrics import Mean, Scores
from lmkit.registry import register_criterion


def masked_accuracy(counts: Sequence[Mean]) -> dict[str, Mean]:
    """Return the metric `mlm_accuracy`, in percent, from the list that `counting_correct` has filled.

    The result is empty if the list is, as when a plugin's `target_loss` computes the loss in its own way.
    """
    if not counts:
        return {}
    return {"mlm_accuracy": Mean(100 * sum(correct for correct, _ in counts), sum(count for _, count in counts))}


@register_criterion("masked_lm")
class MaskedLMCriterion(TokenCriterion):
    """The cross-entropy of the masked tokens. It also logs `mlm_accuracy`, the share that is predicted correctly."""

    objective = "masked"

    def forward(self, model: nn.Module, batch: Batch) -> Scores:
        with counting_correct() as counts:
            scores = super().forward(model, batch)
        scores.metrics |= masked_accuracy(counts)
        return scores
