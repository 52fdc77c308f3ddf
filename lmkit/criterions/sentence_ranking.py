"""The loss for multiple choice: the model scores each choice, and a softmax over the scores picks one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from lmkit.criterions.base import Criterion, count_targets
from lmkit.data.datasets.base import IGNORE, Batch
from lmkit.errors import UserError
from lmkit.kernels import on_host, to_device
from lmkit.metrics import Mean, Scores
from lmkit.registry import register_criterion


@register_criterion("sentence_ranking")
class SentenceRankingCriterion(Criterion):
    """The cross-entropy of the right choice. A prediction is the list of the choices' probabilities.

    The batch holds the choices as `net_input1`, `net_input2`, ..., as in fairseq. If it has `choice_count`, only
    that many of each sample's choices are real, and the rest are padding.
    """

    def _count_of_only_term(self, batch: Batch) -> int:
        return count_targets(batch["target"]) if "target" in batch else 0

    def forward(self, model: nn.Module, batch: Batch) -> Scores:
        choices: list[Batch] = []
        while (name := f"net_input{len(choices) + 1}") in batch:
            choices.append(batch[name])
        if not choices:
            raise UserError("--criterion sentence_ranking needs a task whose batches have net_input1, net_input2, ...")
        output, _ = model(**{key: self._interleaved(key, [each[key] for each in choices]) for key in choices[0]})
        if output.shape[1:] != (1,):
            raise UserError(
                "--criterion sentence_ranking needs a model with a classifier of one class. To score the choices with "
                "a language model that has none, add --zero-shot."
            )
        logits = output.float().view(-1, len(choices))
        if "choice_count" in batch:
            is_filler = torch.arange(len(choices), device=logits.device) >= batch["choice_count"][:, None]
            logits = logits.masked_fill(is_filler, -torch.inf)
        target = batch["target"].flatten() if "target" in batch else torch.full_like(logits[:, 0], IGNORE).long()
        loss, count = F.cross_entropy(logits, target, reduction="sum"), (target != IGNORE).sum()
        accuracy = Mean(100 * (logits.argmax(1) == target).sum(), count)
        scores = Scores({"loss": Mean(loss, count)}, {"accuracy": accuracy})
        if not self.training:
            scores.predictions = logits.softmax(1).tolist()
            if "choice_count" in batch:
                counts = batch["choice_count"].tolist()
                scores.predictions = [row[:real] for row, real in zip(scores.predictions, counts, strict=True)]
        return scores

    def _interleaved(self, key: str, values: list[Any]) -> torch.Tensor:
        """Stack the input `key` of every multiple-choice option into one tensor, [samples * choices, ...]."""
        tensors = [torch.as_tensor(value) for value in values]
        tensors = [on_host(tensor) for tensor in tensors] if key == "src_lengths" else tensors
        if tensors[0].ndim == 2:
            longest = max(tensor.size(1) for tensor in tensors)
            fill = self.task.dictionary.pad if key == "src_tokens" else 0
            tensors = [F.pad(tensor, (0, longest - tensor.size(1)), value=fill) for tensor in tensors]
        return to_device(torch.stack(tensors, 1).flatten(0, 1), torch.as_tensor(values[0]).device)
