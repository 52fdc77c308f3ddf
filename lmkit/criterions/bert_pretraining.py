"""BERT's two losses: the masked tokens, and whether the second segment follows the first."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F

from lmkit.criterions.base import Criterion, count_targets, loss_of_logits
from lmkit.criterions.masked_lm import masked_accuracy
from lmkit.data.datasets.base import IGNORE, Batch
from lmkit.errors import UserError
from lmkit.kernels.accuracy import counting_correct
from lmkit.metrics import Mean, Scores
from lmkit.models.base import defines_shortcut
from lmkit.registry import register_criterion


@register_criterion("bert_pretraining")
class BertPretrainingCriterion(Criterion):
    """The masked-token loss `mlm`, and the sentence-pair loss, which is named after `--binary-head`.

    It logs the accuracy of each too.
    """

    objective = "masked"
    token_term = "mlm"

    def __init__(self, cfg: Any, task: Any) -> None:
        super().__init__(cfg, task)
        self._head = getattr(task.cfg, "binary_head", "pair")

    def counts(self, batch: Batch) -> Mapping[str, int]:
        counts = {"mlm": count_targets(batch["target"])}
        if "pair_target" in batch:
            counts[self._head] = len(batch["pair_target"])
        return counts

    def forward(self, model: Any, batch: Batch) -> Scores:
        scored = batch["target"] != IGNORE
        with counting_correct() as counts:
            if defines_shortcut(model, "target_loss_and_pair_logits"):
                loss, pair_logits = model.target_loss_and_pair_logits(batch["target"], **batch["net_input"])
            else:
                logits, extra = model(**batch["net_input"])
                loss = loss_of_logits(logits, batch["target"])
                pair_logits = (extra or {}).get("pair_logits")
        scores = Scores({"mlm": Mean(loss, scored.sum())}, masked_accuracy(counts))
        if "pair_target" in batch:
            if pair_logits is None:
                raise UserError(f"{type(model).__name__} gives no extra['pair_logits']. Use --binary-head none.")
            labels = batch["pair_target"]
            scores.losses[self._head] = Mean(F.cross_entropy(pair_logits.float(), labels, reduction="sum"), len(labels))
            scores.metrics[f"{self._head}_accuracy"] = Mean(100 * (pair_logits.argmax(1) == labels).sum(), len(labels))
        return scores
