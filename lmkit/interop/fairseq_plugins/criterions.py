"""Registering a fairseq plugin's criterions with lmkit, and converting what they log into lmkit's metrics."""

import contextlib
import math
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor

from lmkit.config import option
from lmkit.criterions.base import Criterion
from lmkit.data.datasets.base import IGNORE, Batch
from lmkit.interop.fairseq_plugins.api import metrics
from lmkit.interop.fairseq_plugins.options import PluginConfig, add_entry, config_for, namespace_of
from lmkit.interop.fairseq_plugins.views import seen_model, seen_task
from lmkit.metrics import Mean, Scores
from lmkit.registry import CRITERIONS
from lmkit.tasks.base import Task

T = TypeVar("T")
_LOGGED_BY_LMKIT = ("ntokens", "nsentences", "sample_size", "wps", "gflops")


class _DeferredBackward:
    """Replaces the optimizer in `train_step`, and only collects the loss. lmkit runs the backward pass later."""

    def __init__(self) -> None:
        self._losses: list[Any] = []

    def backward(self, loss: Any) -> None:
        self._losses.append(loss)

    @property
    def loss(self) -> Any:
        """The sum of the losses that were passed to `backward`.

        A single loss is returned as the same tensor, so that lmkit can recognize a result of `token_loss`.
        """
        return self._losses[0] if len(self._losses) == 1 else sum(self._losses, 0.0)


class Stepper:
    """Runs a fairseq task's `train_step` or `valid_step` on a batch, and converts its logging output to `Scores`."""

    def __init__(self) -> None:
        self.updates = 0
        self._logged = metrics.Logged()

    def __call__(self, task: Any, criterion: Any, model: Any, sample: Batch) -> Scores:
        with metrics.catching() as logged:
            if model.training:
                optimizer = _DeferredBackward()
                _, size, output = task.train_step(sample, seen_model(model), criterion, optimizer, self.updates)
                loss = optimizer.loss
            else:
                loss, size, output = task.valid_step(sample, seen_model(model), criterion)
            task.reduce_metrics([output], criterion)
        self._logged.derived |= logged.derived
        self._logged.totals |= logged.totals
        own_metrics = {name: mean for name, mean in logged.means.items() if name not in _LOGGED_BY_LMKIT}
        return Scores({"loss": Mean(loss, size)}, own_metrics)

    def log_row(self, figures: dict[str, float], sums: Mapping[str, Mean]) -> dict[str, float]:
        """Return the metrics of one log line as fairseq would show them, adding those from the plugin's `log_derived`.

        `figures` are lmkit's values for the line, and `sums` has the total and the count of each logged metric.

        `loss` is the value that the plugin logs under that name. Metrics whose names start with `_` are hidden.
        """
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
            with contextlib.suppress(KeyError):  # its inputs are logged only in validation, or only in training
                figures[name] = float(derive(meters))
        return {name: value for name, value in figures.items() if not name.startswith("_")}


class PluginCriterion(Criterion):
    """An lmkit criterion that wraps a fairseq plugin's criterion."""

    def __init__(self, plugin: Any, cfg: PluginConfig, task: Task) -> None:
        super().__init__(cfg, task)
        self._seen_task, self._step = seen_task(task, namespace_of(cfg.run)), Stepper()
        self.plugin = plugin.build_criterion(cfg.for_plugin(), self._seen_task)

    def begin_update(self, updates: int) -> None:
        self._step.updates = updates

    def forward(self, model: Any, batch: Batch) -> Scores:
        if not hasattr(self.task, "plugin") and self.task.objective:  # fairseq pads targets with the padding id
            batch = batch | {"target": batch["target"].masked_fill(batch["target"] == IGNORE, self.task.dictionary.pad)}
        if _has_a_target_for_each_token(batch):  # a fairseq model does not say whether it predicts tokens
            self.token_term = "loss"
        return self._step(self._seen_task, self.plugin, model, batch)

    def log_row(self, figures: dict[str, float], sums: Mapping[str, Mean]) -> dict[str, float]:
        return self._step.log_row(figures, sums)


def _has_a_target_for_each_token(batch: Batch) -> bool:
    target, tokens = batch.get("target"), batch.get("net_input", {}).get("src_tokens")
    if not isinstance(target, Tensor) or not isinstance(tokens, Tensor):
        return False
    return target.shape == tokens.shape and not target.is_floating_point()


def register_criterion(name: str, dataclass: type | None = None) -> Callable[[T], T]:
    """Return fairseq's decorator that registers a criterion class as `--criterion NAME`."""

    def decorate(plugin: Any) -> Any:
        text = "divide the loss by the number of samples, not of tokens; it applies if the criterion reads it"
        extra = [("sentence_avg", bool, option(False, text))]
        config = config_for(plugin, dataclass, "criterion", extra)
        add_entry(CRITERIONS, name, plugin, lambda cfg, task: PluginCriterion(plugin, cfg, task), config)
        return plugin

    return decorate
