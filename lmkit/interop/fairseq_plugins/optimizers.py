"""Registering a fairseq plugin's optimizers and learning-rate schedules with lmkit."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from lmkit.interop.fairseq_plugins.options import PluginConfig, add_entry, config_for, refuse_overrides
from lmkit.optim.adam import FAIRSEQ_DEFAULTS
from lmkit.optim.lr_schedulers.base import Schedule
from lmkit.registry import LR_SCHEDULERS, OPTIMIZERS

T = TypeVar("T")


def register_optimizer(name: str, dataclass: type | None = None) -> Callable[[T], T]:
    """Return fairseq's decorator that registers an optimizer class as `--optimizer NAME`."""

    def decorate(plugin: Any) -> Any:
        def build(cfg: PluginConfig, module: torch.nn.Module) -> torch.optim.Optimizer:
            refuse_overrides(plugin, "step", "backward", "clip_grad_norm", "set_lr")
            parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
            optimizer: torch.optim.Optimizer = plugin(cfg.for_plugin(), parameters).optimizer
            return optimizer

        add_entry(
            OPTIMIZERS, name, plugin, build, config_for(plugin, dataclass, "optimizer"), lambda _: FAIRSEQ_DEFAULTS
        )
        return plugin

    return decorate


class PluginSchedule(Schedule):
    """An lmkit schedule that wraps a fairseq plugin's learning-rate scheduler.

    The plugin gets this object as its optimizer, and calls `set_lr` on it. Its `step` gets no validation loss.
    """

    per_epoch = True

    def __init__(self, plugin: Any, cfg: PluginConfig, rates: Sequence[float], total: int | None) -> None:
        super().__init__(cfg, rates, total)
        self._rate, self._epoch = rates[0], 0
        self._plugin = plugin(cfg.for_plugin(), self)

    def set_lr(self, lr: float) -> None:
        self._rate = lr

    def get_lr(self) -> float:
        return self._rate

    def rate(self, updates: int, epoch: int) -> float:
        while self._epoch < epoch:
            if self._epoch:
                self._plugin.step(self._epoch)
            self._epoch += 1
            self._plugin.step_begin_epoch(self._epoch)
        self._plugin.step_update(updates)
        return self._rate

    def state_dict(self) -> dict[str, Any]:
        return {"rate": self._rate, "epoch": self._epoch, "plugin": self._plugin.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rate, self._epoch = state["rate"], state["epoch"]
        self._plugin.load_state_dict(state["plugin"])


def register_lr_scheduler(name: str, dataclass: type | None = None) -> Callable[[T], T]:
    """Return fairseq's decorator that registers a scheduler class as `--lr-scheduler NAME`."""

    def decorate(plugin: Any) -> Any:
        config = config_for(plugin, dataclass, "lr_scheduler")
        add_entry(LR_SCHEDULERS, name, plugin, functools.partial(PluginSchedule, plugin), config)
        return plugin

    return decorate
