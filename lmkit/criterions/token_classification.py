"""The loss for tagging words."""

import torch.nn.functional as F
from torch import Tensor, nn

from lmkit.criterions.base import Criterion, count_targets
from lmkit.data.datasets.base import IGNORE, Batch
from lmkit.data.datasets.word_windows import Tagged
from lmkit.kernels import on_host
from lmkit.metrics import Mean, Scores
from lmkit.registry import register_criterion


@register_criterion("token_classification")
class TokenClassificationCriterion(Criterion):
    """The cross-entropy of each word's tag, which is predicted at the word's first token.

    It takes the batches of `WordWindows`. Each window's prediction is a `Tagged`.
    """

    token_term = None

    def _count_of_only_term(self, batch: Batch) -> int:
        return count_targets(batch["target"])

    def forward(self, model: nn.Module, batch: Batch) -> Scores:
        logits, target = model(**batch["net_input"])[0], batch["target"]
        logits = logits.take_along_dim(batch["positions"][..., None], dim=1).float()  # [batch, words, classes]
        loss = F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="sum")
        count = (target != IGNORE).sum()
        metrics = {"accuracy": Mean(100 * (logits.argmax(2) == target).sum(), count)}
        return Scores({"loss": Mean(loss, count)}, metrics, None if self.training else _predictions(logits, batch))


def _predictions(logits: Tensor, batch: Batch) -> list[Tagged]:
    """Return each window's most probable classes, given [batch, words, classes] logits."""
    scores, classes = logits.softmax(2).max(2)
    columns = (on_host(batch["sentence"]), on_host(batch["word_range"]), classes, scores)
    return [
        Tagged(sentence, list(range(first, end)), best[: end - first], probabilities[: end - first])
        for sentence, (first, end), best, probabilities in zip(*(column.tolist() for column in columns), strict=True)
    ]
