"""One update: the gradient of several batches, normalised as if they were one, clipped and applied."""

import collections
import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from lmkit.config import Config
from lmkit.data.dataset import Batch
from lmkit.data.randomness import keys
from lmkit.errors import UserError
from lmkit.metrics import Mean
from lmkit.modules import keyed_dropout
from lmkit.registry import OPTIMIZERS
from lmkit.training.device import HOST, Device
from lmkit.training.loss_scale import LossScale
from lmkit.training.objective import Objective
from lmkit.training.tally import Tally


@dataclasses.dataclass
class Outcome:
    # "overflow": float16 needed a lower loss scale. Only an "applied" update has changed anything.
    status: Literal["applied", "overflow", "non-finite"]
    tally: Tally


class Updater:
    def __init__(self, cfg: Config, objective: Objective, device: Device) -> None:
        self.objective, self.device = objective, device
        self._seed, self._clip_norm = cfg.common.seed, cfg.optimization.clip_norm
        if not any(parameter.requires_grad for parameter in objective.parameters()):
            raise UserError(f"--arch {cfg.names['model']} has no parameters to train.")
        self.optimizer = OPTIMIZERS[cfg.names["optimizer"]].target(cfg.optimizer, objective)
        scaled = device.dtype == torch.float16
        self.loss_scale = LossScale(cfg.common, cfg.optimization.update_freq[0]) if scaled else None

    def update(self, batches: Sequence[Batch], rate: float, updates: int) -> Outcome:
        """Make the update that follows `updates` earlier ones."""
        self.objective.train()
        scale = self.loss_scale.value if self.loss_scale else 1.0
        tally, count = self._accumulate([HOST.put(batch) for batch in batches], scale, updates)
        grads = [p.grad for p in self.objective.parameters() if p.grad is not None]
        factor = 1 / (scale * max(count, 1e-30))
        norm = float(torch.nn.utils.get_total_norm(grads)) * factor if count else 0.0
        if not math.isfinite(norm + tally.loss()):
            self.objective.zero_grad()
            lowered = self.loss_scale and math.isfinite(tally.loss()) and self.loss_scale.overflowed()
            return Outcome("overflow" if lowered else "non-finite", tally)
        if count and grads:
            if self._clip_norm and norm > self._clip_norm:
                factor *= self._clip_norm / (norm + 1e-6)
            torch._foreach_mul_(grads, factor)
            for group in self.optimizer.param_groups:
                group["lr"] = rate * group.get("lr_scale", 1.0)
            self.optimizer.step()
        self.objective.zero_grad()
        if self.loss_scale:
            self.loss_scale.succeeded()
        tally.metrics.add({"gnorm": Mean(norm, 1)})
        return Outcome("applied", tally)

    def _accumulate(self, batches: Sequence[Batch], scale: float, updates: int) -> tuple[Tally, float]:
        """Leaves the gradient of the mean loss, times `scale` and the returned count.

        So one term is simply summed, whether or not its count is known beforehand.
        """
        criterion = self.objective.criterion
        counts = self._counts(batches)
        tally = Tally(criterion.weights)
        for batch in batches:
            ids = np.asarray(batch["id"])
            self.device.seed(int(keys(self._seed, updates, ids[0])[0]))
            with keyed_dropout(self._seed, updates, ids), self.device.precision():
                scores = self.objective(self.device.put(batch))
            tally.add(scores, batch)
            loss: Any = 0.0
            for name, (total, _) in scores.losses.items():
                share = max(counts.values()) / counts[name] if counts.get(name) else float(not counts)
                if share:
                    loss = loss + total * (criterion.weights.get(name, 1.0) * share * scale)
            if getattr(loss, "requires_grad", False):
                loss.backward()
        scored = {name: mean.count for name, mean in tally.losses.read().items()}
        _check_counts(type(criterion).__name__, counts, scored)
        return tally, max(scored.values())

    def _counts(self, batches: Sequence[Batch]) -> dict[str, float]:
        totals: dict[str, float] = collections.defaultdict(float)
        for batch in batches:
            for name, count in (self.objective.criterion.counts(batch) or {}).items():
                totals[name] += float(count)
        return dict(totals)

    def load_optimizer(self, state: Mapping[str, Any]) -> None:
        """Take the moments from a checkpoint, and keep the hyperparameters of this command."""
        current = [{k: v for k, v in group.items() if k != "params"} for group in self.optimizer.param_groups]
        self.optimizer.load_state_dict(copy.deepcopy(state))  # or it would go on using the mapped file
        for group, hyperparameters in zip(self.optimizer.param_groups, current, strict=True):
            group.update(hyperparameters)


def _check_counts(criterion: str, announced: Mapping[str, float], scored: Mapping[str, float]) -> None:
    if not announced and len(scored) > 1:
        raise UserError(f"{criterion} has several loss terms, so it must implement counts(batch).")
    for name in {*announced, *scored} if announced else ():
        if not math.isclose(announced.get(name, 0), scored.get(name, 0), rel_tol=1e-5):
            raise UserError(
                f"{criterion}.counts gives {announced.get(name, 0):g} for the term {name!r}, and its forward "
                f"gives {scored.get(name, 0):g}. The two must agree."
            )
