"""A model and its criterion as one module, which is what the optimizer and DDP or FSDP2 get."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lmkit.criterions.base import Criterion, TokenCriterion, count_targets, recording_token_losses
from lmkit.data.datasets.base import Batch
from lmkit.distributed.device import is_out_of_memory
from lmkit.errors import RunError, UserError, suggestion
from lmkit.messages import warn
from lmkit.metrics import Mean, Scores
from lmkit.models.base import hooks_of
from lmkit.models.language_model import LanguageModel
from lmkit.modules.auxiliary import AuxiliaryLoss, collecting_losses
from lmkit.modules.stack import plugin_layers
from lmkit.tasks.base import Task


class Objective(nn.Module):
    """Computes all loss terms of a batch: the criterion's, and those that the model's layers report.

    Attributes:
        token_term: The loss term from which perplexity is computed, or None. It is known after the first batch.
    """

    def __init__(self, model: nn.Module, criterion: Criterion, task: Task | None = None) -> None:
        super().__init__()
        self.model, self.criterion, self.task = model, criterion, task
        self.token_term: str | None = None
        self.plugin_layers = plugin_layers(model)  # taken now, because FSDP2 changes the blocks' classes
        self.weight_overrides: dict[str, float] = {}  # with which `lmkit-plugin check` trains one term alone
        self._has_run = False
        if criterion.couples_samples and criterion.caches_gradients:
            raise UserError(f"{type(criterion).__name__} sets both couples_samples and caches_gradients. Keep one.")
        self._auxiliary = {module.name: module for module in self.modules() if isinstance(module, AuxiliaryLoss)}
        for module in self.modules():
            if isinstance(module, AuxiliaryLoss) and module.weight != self._auxiliary[module.name].weight:
                raise UserError(f"Two of the model's losses are named {module.name!r}, with other weights. Rename one.")

    @property
    def max_positions(self) -> int | None:
        """The length of the longest input that the model takes, if there is a limit."""
        return hooks_of(self.model).max_positions

    @property
    def auxiliary_terms(self) -> list[str]:
        """The names of the loss terms that the model's layers report."""
        return list(self._auxiliary)

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each loss term that has one. The criterion's weights take precedence."""
        of_layers = {name: module.weight for name, module in self._auxiliary.items()}
        return of_layers | dict(self.criterion.weights) | self.weight_overrides

    @property
    def has_one_term(self) -> bool:
        """Whether the loss is known to have only one term, so that its targets need not be counted before backward."""
        counts = getattr(self.criterion.counts, "__func__", None)
        return counts in (Criterion.counts, TokenCriterion.counts) and not self._auxiliary

    def counts(self, batch: Batch) -> Mapping[str, Any]:
        """Return, by name, the number that each loss term is averaged over in this batch, such as its target tokens.

        It needs no forward pass. The result may be empty if the loss has only one term.
        """
        counts = self.criterion.counts(batch) or {}
        if not self._auxiliary:
            return counts
        if not counts:
            if (count := self.criterion._count_of_only_term(batch)) is None:
                raise UserError(
                    f"The model reports the loss {self.auxiliary_terms[0]!r}, so there are several loss terms, and "
                    f"{type(self.criterion).__name__} must implement counts(batch)."
                )
            counts = {"loss": count}
        return {**counts, **dict.fromkeys(self._auxiliary, batch["ntokens"])}

    def begin_update(self, updates: int) -> None:
        """Switch to training mode, and tell the model, the criterion and the task how many updates have been made."""
        self.train()
        hooks_of(self.model).begin_update(updates)
        self.criterion.begin_update(updates)
        if self.task:
            self.task.begin_update(updates)

    def forward(self, batch: Batch) -> Scores:
        """Return the criterion's scores, with the model's own loss terms added."""
        with collecting_losses() as reported, recording_token_losses() as token_losses:
            scores = self._score(batch)
        if not self._has_run and scores.losses:
            self.token_term = self._find_token_term(scores, batch, token_losses)
            self._warn_of_unused_weights(scores)
            self._has_run = True
        if unknown := reported.keys() - self._auxiliary.keys():
            raise UserError(
                f"The AuxiliaryLoss {min(unknown)!r} is no part of the model. Make it an attribute in __init__."
            )
        for name in self._auxiliary:
            if name in scores.losses:
                raise UserError(f"The criterion and the model both have a loss term named {name!r}. Rename one.")
            scores.losses[name] = Mean(reported.get(name, 0.0), batch["ntokens"])
        return scores

    def refusal_to_split(self, batch: Batch) -> RunError:
        """Return the error for a batch that ran out of memory, and whose loss would change if it were split."""
        return RunError(
            f"Out of memory on a batch of {batch['nsentences']} samples ({int(batch['ntokens']):,} tokens). It cannot "
            f"be split, because the samples of a batch interact in the loss of {type(self.criterion).__name__}. "
            "Add --checkpoint-activations, or lower --batch-size or --max-tokens, which changes that loss."
        )

    def _score(self, batch: Batch) -> Scores:
        try:
            if self.task:
                scores = self.task.score(self.criterion, self.model, batch)
            else:
                scores = self.criterion(self.model, batch)
        except (RuntimeError, MemoryError) as error:
            if self.criterion.couples_samples and is_out_of_memory(error):
                raise self.refusal_to_split(batch) from None
            raise
        # With gradient caching, only one pass of an update has the loss.
        if not isinstance(scores, Scores) or not (scores.losses or self.criterion.caches_gradients):
            raise UserError(
                f"{type(self.criterion).__name__}.forward must return a loss, as in "
                'lmkit.Scores({"loss": lmkit.Mean(summed_loss, count)}).'
            )
        return scores

    def _find_token_term(self, scores: Scores, batch: Batch, token_losses: list[Tensor]) -> str | None:
        declared = self.criterion.token_term
        if declared != "auto":
            if declared is not None and declared not in scores.losses:
                raise UserError(
                    f"{type(self.criterion).__name__}.token_term is {declared!r}, "
                    f"but its loss terms are {', '.join(scores.losses)}."
                )
            return declared
        for name, (total, _) in scores.losses.items():
            if any(total is loss and loss._version == 0 for loss in token_losses):  # `+=` raises the version
                return name
        if token_losses or not self._predicts_tokens(batch):
            return None
        name, (_, count) = next(iter(scores.losses.items()))
        if isinstance(count, Tensor) and not count.is_cpu:  # reading it would wait for the GPU
            return name
        return name if count == count_targets(batch["target"]) else None

    def _predicts_tokens(self, batch: Batch) -> bool:
        model, target = self.model, batch.get("target")
        if not isinstance(target, Tensor) or target.ndim != 2 or target.is_floating_point():
            return False
        if isinstance(model, LanguageModel):
            return model.head is not None and model.classifier is None and model.token_classifier is None
        return bool(self.task and self.task.objective) or hooks_of(model).objective is not None

    def _warn_of_unused_weights(self, scores: Scores) -> None:
        terms = [*scores.losses, *self._auxiliary]
        for name in self.criterion.weights:
            if name not in terms and (hint := suggestion(name, terms)):  # a term may be absent from some batches
                warn(f"{type(self.criterion).__name__}.weights has {name!r}, which is no loss term.{hint}")
