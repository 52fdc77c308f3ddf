"""Registering a fairseq plugin's criterions, and turning what they log into lmkit's sums."""

import contextlib
import math
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from lmkit.config import option
from lmkit.criterions.base import Criterion
from lmkit.data.datasets.base import IGNORE, Batch
from lmkit.interop.fairseq_plugins.api import metrics
from lmkit.interop.fairseq_plugins.options import Bound, add_entry, config_for, namespace_of
from lmkit.interop.fairseq_plugins.views import seen_model, seen_task
from lmkit.metrics import Mean, Scores
from lmkit.registry import CRITERIONS
from lmkit.tasks.base import Task

T = TypeVar("T")
_OURS = ("ntokens", "nsentences", "sample_size", "wps", "gflops")


class _Deferred:
    """Stands for the optimizer in `train_step`. lmkit makes the backward pass, after it has weighed the loss."""

    loss: Any = 0.0

    def backward(self, loss: Any) -> None:
        self.loss = self.loss + loss


class Stepper:
    """One pass by fairseq's protocol. It remembers the figures that the plugin derives."""

    def __init__(self) -> None:
        self.updates = 0
        self._logged = metrics.Logged()

    def __call__(self, task: Any, criterion: Any, model: Any, sample: Batch) -> Scores:
        with metrics.catching() as logged:
            if model.training:
                optimizer = _Deferred()
                _, size, output = task.train_step(sample, seen_model(model), criterion, optimizer, self.updates)
                loss = optimizer.loss
            else:
                loss, size, output = task.valid_step(sample, seen_model(model), criterion)
            task.reduce_metrics([output], criterion)
        self._logged.derived |= logged.derived
        self._logged.totals |= logged.totals
        return Scores({"loss": Mean(loss, size)}, {k: mean for k, mean in logged.means.items() if k not in _OURS})

    def log_row(self, figures: dict[str, float], sums: Mapping[str, Mean]) -> dict[str, float]:
        """As in fairseq, `loss` is what the plugin logs as that, and a name that starts with _ is not shown."""
        meters = {
            name: types.SimpleNamespace(sum=total, count=count, avg=total / count, val=total / count)
            for name, (total, count) in sums.items()
            if count
        }
        figures = {name: value for name, value in figures.items() if name != "task_loss"}
        figures |= {name: meters[name].sum for name in self._logged.totals & meters.keys()}
        if "loss" in meters:
            figures |= {"loss": meters["loss"].avg, "loss_nats": meters["loss"].avg * math.log(2)}
        for name, derive in self._logged.derived.items():
            with contextlib.suppress(KeyError):  # it was derived in validation, and this is training
                figures[name] = float(derive(meters))
        return {name: value for name, value in figures.items() if not name.startswith("_")}


class PluginCriterion(Criterion):
    def __init__(self, plugin: Any, cfg: Bound, task: Task) -> None:
        super().__init__(cfg, task)
        self._seen_task, self._step = seen_task(task, namespace_of(cfg.run)), Stepper()
        self.plugin = plugin.build_criterion(cfg.for_plugin(), self._seen_task)

    def begin_update(self, updates: int) -> None:
        self._step.updates = updates

    def forward(self, model: Any, batch: Batch) -> Scores:
        if not hasattr(self.task, "plugin") and self.task.objective:  # fairseq's targets are padded like its tokens
            batch = batch | {"target": batch["target"].masked_fill(batch["target"] == IGNORE, self.task.dictionary.pad)}
        return self._step(self._seen_task, self.plugin, model, batch)

    def log_row(self, figures: dict[str, float], sums: Mapping[str, Mean]) -> dict[str, float]:
        return self._step.log_row(figures, sums)


def register_criterion(name: str, dataclass: type | None = None) -> Callable[[T], T]:
    def decorate(plugin: Any) -> Any:
        extra = [("sentence_avg", bool, option(False, "if the criterion reads it: divide by samples, not by tokens"))]
        config = config_for(plugin, dataclass, "criterion", extra)
        add_entry(CRITERIONS, name, plugin, lambda cfg, task: PluginCriterion(plugin, cfg, task), config)
        return plugin

    return decorate
