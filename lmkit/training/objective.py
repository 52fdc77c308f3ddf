"""A model and its criterion as one module, which is what an optimizer or a wrapper for many devices gets."""

from torch import nn

from lmkit.criterions.base import Criterion
from lmkit.data.datasets.base import Batch
from lmkit.errors import UserError
from lmkit.metrics import Scores
from lmkit.models.base import hooks_of
from lmkit.tasks.base import Task


class Objective(nn.Module):
    def __init__(self, model: nn.Module, criterion: Criterion, task: Task | None = None) -> None:
        super().__init__()
        self.model, self.criterion, self._task = model, criterion, task

    @property
    def max_positions(self) -> int | None:
        return hooks_of(self.model).max_positions

    def begin_update(self, updates: int) -> None:
        """Switch to training mode, and tell the model, the criterion and the task how many updates have been made."""
        self.train()
        hooks_of(self.model).begin_update(updates)
        self.criterion.begin_update(updates)
        if self._task:
            self._task.begin_update(updates)

    def forward(self, batch: Batch) -> Scores:
        scores = (
            self._task.score(self.criterion, self.model, batch) if self._task else self.criterion(self.model, batch)
        )
        if not isinstance(scores, Scores) or not scores.losses:
            raise UserError(
                f"{type(self.criterion).__name__}.forward must return a loss, as in "
                'lmkit.Scores({"loss": lmkit.Mean(summed_loss, count)}).'
            )
        return scores
