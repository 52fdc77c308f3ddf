"""The loss for classifying a text, or for regression on it."""

import torch.nn.functional as F
from torch import nn

from lmkit.criterions.base import Criterion, count_targets
from lmkit.data.datasets.base import IGNORE, Batch
from lmkit.kernels import on_host
from lmkit.metrics import Mean, Scores
from lmkit.models.inherited import MULTI_LABEL, REGRESSION, problem_type
from lmkit.registry import register_criterion


@register_criterion("sentence_prediction")
class SentencePredictionCriterion(Criterion):
    """The cross-entropy of a text's class, or the squared error of a number. A sample without a label is not scored.

    A prediction is the list of the classes' probabilities, or a list with the predicted number.
    """

    def _count_of_only_term(self, batch: Batch) -> int:
        target = on_host(batch["target"])
        return int((~target.isnan()).sum()) if target.is_floating_point() else count_targets(target)

    def forward(self, model: nn.Module, batch: Batch) -> Scores:
        output, target = model(**batch["net_input"])[0].float(), batch["target"]
        if target.is_floating_point():
            scored, metrics, predictions = ~target.isnan(), {}, output
            loss = (output[:, 0] - target).where(scored, 0).square().sum()
        else:
            scored, predictions = target != IGNORE, output.softmax(1)
            loss = F.cross_entropy(output, target, reduction="sum")
            metrics = {"accuracy": Mean(100 * (output.argmax(1) == target).sum(), scored.sum())}
        if not self.training:  # an imported model may be of a kind that lmkit predicts with, and does not train
            problem = problem_type(self.task.assets, output.size(1))
            if problem == MULTI_LABEL:
                predictions = output.sigmoid()
            elif problem == REGRESSION:
                predictions = output
        return Scores({"loss": Mean(loss, scored.sum())}, metrics, None if self.training else predictions.tolist())
