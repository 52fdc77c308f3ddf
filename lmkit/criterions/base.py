"""The criterion contract, and the loss on vocabulary targets that the built-in criterions share."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkit.data.datasets.base import IGNORE, Batch
from lmkit.kernels import on_host, to_device
from lmkit.metrics import Mean, Scores
from lmkit.models.base import defines_shortcut
from lmkit.renamed import KeepsOldNames


class Criterion(KeepsOldNames, nn.Module):
    """The base of losses. Implement `forward(model, batch)`, which returns `Scores`."""

    objective: str | None = None  # "masked" or "causal" if it suits only such tasks
    _renamed: ClassVar = {"figures": "log_row"}

    def __init__(self, cfg: Any, task: Any) -> None:
        super().__init__()
        self.cfg, self.task = cfg, task
        self.weights: dict[str, float] = {}  # of the loss terms; 1 where not given

    def counts(self, batch: Batch) -> Mapping[str, Any] | None:
        """The count of each loss term, from the batch alone. Required if there are several terms."""
        return None

    def begin_update(self, updates: int) -> None:
        """Called before each update, with the number of updates so far."""

    def log_row(self, figures: dict[str, float], sums: Mapping[str, Mean]) -> dict[str, float]:
        """A row of the log. Override it to add what follows from the sums of several metrics."""
        return figures

    def forward(self, model: nn.Module, batch: Batch) -> Scores:
        raise NotImplementedError(f"{type(self).__name__} must implement forward(model, batch)")


def count_targets(target: Tensor) -> int:
    """Count the targets that are not `IGNORE`. For a batch's own tensor, this does not wait for the device."""
    return int((on_host(torch.as_tensor(target)) != IGNORE).sum())


def token_loss(model: nn.Module, batch: Batch) -> Tensor:
    """The summed cross-entropy of `batch["target"]`, by the model's own `target_loss` if it has one."""
    if defines_shortcut(model, "target_loss"):
        return model.target_loss(batch["target"], **batch["net_input"])  # type: ignore[operator]
    return loss_of_logits(model(**batch["net_input"])[0], batch["target"])


def loss_of_logits(logits: Tensor, target: Tensor) -> Tensor:
    scored = tuple(to_device(index, target.device) for index in (on_host(target) != IGNORE).nonzero(as_tuple=True))
    return F.cross_entropy(logits[scored].float(), target[scored], reduction="sum")


class TokenCriterion(Criterion):
    """Cross-entropy, averaged over the targets that are not IGNORE."""

    def counts(self, batch: Batch) -> Mapping[str, int]:
        return {"loss": count_targets(batch["target"])}

    def forward(self, model: nn.Module, batch: Batch) -> Scores:
        return Scores({"loss": Mean(token_loss(model, batch), (batch["target"] != IGNORE).sum())})
