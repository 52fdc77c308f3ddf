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

    For a set of labels, the loss is the binary cross-entropy of each label, averaged over the labels.

    A prediction is the list of the classes' probabilities, or a list with the predicted number.
    """

    def _count_of_only_term(self, batch: Batch) -> int:
        target = on_host(batch["target"])
        if target.ndim == 2:  # a sample without labels has NaN for all
            target = target[:, 0]
        return int((~target.isnan()).sum()) if target.is_floating_point() else count_targets(target)

    def forward(self, model: nn.Module, batch: Batch) -> Scores:
        output, target = model(**batch["net_input"])[0].float(), batch["target"]
        metrics: dict[str, Mean] = {}
        if target.ndim == 2:
            scored, predictions = ~target[:, 0].isnan(), output.sigmoid()
            losses = F.binary_cross_entropy_with_logits(output, target.nan_to_num(), reduction="none")
            loss = losses.mean(1).where(scored, 0).sum()
        elif target.is_floating_point():
            scored, predictions = ~target.isnan(), output
            loss = (output[:, 0] - target).where(scored, 0).square().sum()
        else:
            scored, predictions = target != IGNORE, output.softmax(1)
            loss = F.cross_entropy(output, target, reduction="sum")
            metrics = {"accuracy": Mean(100 * (output.argmax(1) == target).sum(), scored.sum())}
        if not self.training:  # the model's kind decides, since a text without a label has the same target for all
            problem = problem_type(self.task.assets, output.size(1))
            if problem == MULTI_LABEL:
                predictions = output.sigmoid()
            elif problem == REGRESSION:
                predictions = output
        return Scores({"loss": Mean(loss, scored.sum())}, metrics, None if self.training else predictions.tolist())
