"""The pretraining loss: the answer's start and end, the masked tokens, and the answer's row and column.

Every index is computed on the host, from the batch, so that an update never waits for a GPU.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import lmkit

from .evidence import COLUMN, ROW
from .model import TableEncoder

_LONGEST_ANSWER = 64  # the most tokens of a predicted span


class _Answers(NamedTuple):
    """The target spans of a batch's `[QUESTION]` tokens. Each field is a CPU tensor with one entry for each span."""

    sample: Tensor
    question: Tensor
    first: Tensor  # the position of the mention's first token, or 0 for "no answer"
    last: Tensor
    is_main: Tensor  # whether it is the mention that is a target even without --all-targets
    has_cell: Tensor  # whether it is a main mention with a row and a column to predict, or is "no answer"

    @classmethod
    def of(cls, batch: lmkit.Batch) -> "_Answers":
        answers = lmkit.on_host(batch["answers"]).reshape(len(batch["answers"]), -1, 4)
        sample, slot = answers[..., 0].nonzero(as_tuple=True)
        number, first, last, is_main = answers[sample, slot].unbind(1)
        placed = (first == 0) | (lmkit.on_host(batch["net_input"]["src_types"])[sample, first, COLUMN] > 0)
        return cls(sample, number - 1, first, last, is_main > 0, placed & (is_main > 0))


@lmkit.register_criterion("hybrid_table_mlm")
class HybridTableCriterion(lmkit.Criterion):
    """The sum of the masked-token loss and the cross-entropies of each answer's start, end, row and column."""

    objective = "masked"

    def __init__(self, cfg: Any, task: lmkit.Task) -> None:
        super().__init__(cfg, task)
        if not hasattr(task.cfg, "row_column_loss"):
            raise lmkit.UserError("--criterion hybrid_table_mlm is for --task hybrid_table_mlm. Leave it out.")
        self._all_targets, self._pooling = task.cfg.all_targets, task.cfg.row_column_loss

    def counts(self, batch: lmkit.Batch) -> Mapping[str, Any]:
        answers = _Answers.of(batch)
        spans = len(answers.first) if self._all_targets else answers.is_main.sum()
        counts = {"mlm": lmkit.count_targets(batch["target"]), "start": spans, "end": spans}
        if self._pooling != "none":
            counts["row"] = counts["column"] = answers.has_cell.sum()
        return counts

    def forward(self, model: Any, batch: lmkit.Batch) -> lmkit.Scores:
        if not isinstance(model, TableEncoder) or model.head is None:
            raise lmkit.UserError("hybrid_table_mlm needs one of the tapas_* architectures. Leave out --arch.")
        features, _ = model(**batch["net_input"], features_only=True)
        answers = _Answers.of(batch)
        masked = lmkit.target_positions(batch["target"])
        scores = model.scores(features, batch["questions"].reshape(len(features), -1, 2)[..., 0])
        candidates = batch["parts"] > 0
        candidates[:, 0] = True

        losses = {"mlm": lmkit.Mean(model.head.loss(features[masked], batch["target"][masked]), len(masked[0]))}
        is_target = answers.is_main | self._all_targets
        for name, places in (("start", answers.first), ("end", answers.last)):
            losses[name] = _loss(scores[name], candidates, answers, places, is_target)
        if self._pooling != "none":
            types = lmkit.on_host(batch["net_input"]["src_types"])
            for name, kind in (("row", ROW), ("column", COLUMN)):
                lines, present = self._line_scores(scores[name], types, kind)
                wanted = torch.where(answers.first > 0, types[answers.sample, answers.first, kind] + 1, 0)
                losses[name] = _loss(lines, present, answers, wanted, answers.has_cell)
        return lmkit.Scores(losses, _accuracies(scores, batch["parts"], answers))

    def _line_scores(self, scores: Tensor, types: Tensor, kind: int) -> tuple[Tensor, Tensor]:
        """Pool token scores, [batch, questions, length], into a score for each row, or for each column.

        `kind` is `ROW` or `COLUMN`. Returns the scores, [batch, questions, 1 + lines], in which index 0 is "no answer",
        and a mask, [batch, 1 + lines], of the rows or columns that each sample has.
        """
        by_question = scores.mT  # [batch, length, questions]
        sample, place = types[..., COLUMN].nonzero(as_tuple=True)
        # One integer identifies a cell: 16 bits for its column, 16 for its row, and the rest for its sample.
        keys = sample << 32 | types[sample, place, ROW] << 16 | types[sample, place, COLUMN]
        cells, cell_of = keys.unique(return_inverse=True)
        lines = int(types[..., kind].max()) + 1
        line_of = (cells >> 32) * lines + (cells >> (16 if kind == ROW else 0) & 0xFFFF)
        present = torch.bincount(line_of, minlength=len(scores) * lines).view(len(scores), lines) > 0

        sample, place, cell_of, line_of, present = _to_device((sample, place, cell_of, line_of, present), scores.device)
        by_cell = _pooled(by_question[sample, place], cell_of, len(cells), "mean")
        by_line = _pooled(by_cell, line_of, len(scores) * lines, self._pooling).unflatten(0, (len(scores), lines))
        return torch.cat([by_question[:, :1], by_line], 1).mT, torch.nn.functional.pad(present, (1, 0), value=True)


def _to_device(tensors: Iterable[Tensor], device: torch.device) -> tuple[Tensor, ...]:
    """Copy host tensors to the device, without waiting for the copies."""
    return tuple(tensor.to(device, non_blocking=True) for tensor in tensors)


def _pooled(values: Tensor, groups: Tensor, count: int, how: str) -> Tensor:
    """Return the "mean" or the "max" of the rows of `values` in each of `count` groups, as [count, columns]."""
    pooled = values.new_zeros(count, values.size(1))
    reduction = "amax" if how == "max" else how
    return pooled.scatter_reduce(0, groups[:, None].expand_as(values), values, reduction, include_self=False)


def _loss(scores: Tensor, candidates: Tensor, answers: _Answers, wanted: Tensor, counted: Tensor) -> lmkit.Mean:
    """Return the summed cross-entropy, with its count, of one head's `scores`, [batch, questions, choices].

    The softmax is over `candidates`, [batch, choices]. For each answer, `wanted` is the right choice, and `counted`
    says whether it adds to the loss.
    """
    log_probs = scores.masked_fill(~candidates[:, None], -torch.inf).log_softmax(-1)
    places = _to_device((answers.sample[counted], answers.question[counted], wanted[counted]), scores.device)
    return lmkit.Mean(-log_probs[places].sum(), len(places[0]))


@torch.no_grad()
def _accuracies(scores: Mapping[str, Tensor], parts: Tensor, answers: _Answers) -> dict[str, lmkit.Mean]:
    """Return the span accuracy of the questions with an answer, and the "no answer" accuracy of the rest, in percent.

    The prediction is the best span, or "no answer" if that scores higher. It must match a mention exactly.
    """
    answers = _Answers(*_to_device(answers, parts.device))
    logits = torch.stack([scores["start"], scores["end"]], -1)[answers.sample, answers.question]
    first, last, best = lmkit.decode_spans(logits, parts[answers.sample], _LONGEST_ANSWER)
    abstains, answerable = logits[:, 0].sum(1) > best, answers.first > 0
    right = answerable & ~abstains & (first == answers.first) & (last == answers.last)
    return {
        "span_accuracy": lmkit.Mean(100 * right.sum(), (answerable & answers.is_main).sum()),
        "no_answer_accuracy": lmkit.Mean(100 * (abstains & ~answerable).sum(), (~answerable).sum()),
    }
