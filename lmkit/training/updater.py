"""One update: the gradient of several batches, normalised as if they were one, clipped and applied."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmkit.config import Config
from lmkit.data.loader import Part
from lmkit.data.randomness import keys
from lmkit.errors import UserError
from lmkit.messages import warn
from lmkit.metrics import Mean, Scores
from lmkit.modules import keyed_dropout
from lmkit.modules.flops import counting_flops
from lmkit.registry import OPTIMIZERS
from lmkit.training.checkpoint import Checkpoint
from lmkit.training.device import HOST
from lmkit.training.distributed.replicas import Replica
from lmkit.training.loss_scale import LossScale
from lmkit.training.tally import Tally

_CURE = "Lower --tokens-per-sample, or add --checkpoint-activations."


@dataclasses.dataclass
class Outcome:
    # "overflow": float16 needed a lower loss scale. Only an "applied" update has changed anything.
    status: Literal["applied", "overflow", "non-finite"]
    tally: Tally


class _Report(NamedTuple):
    """What a rank tells the others after its passes."""

    tally: dict[str, Any]
    squared_norm: float
    failed_tokens: int | None  # of a batch that ran out of memory


class Updater:
    def __init__(self, cfg: Config, replica: Replica) -> None:
        self.replica, self.objective, self._group = replica, replica.objective, replica.group
        self._seed, self._clip_norm = cfg.common.seed, cfg.optimization.clip_norm
        self.optimizer = OPTIMIZERS[cfg.names["optimizer"]].target(cfg.optimizer, self.objective)
        scaled, batches = replica.device.dtype == torch.float16, cfg.optimization.update_freq[0] * self._group.size
        self.loss_scale = LossScale(cfg.common, batches) if scaled else None
        self.is_stepping = False  # set when the weights start to change; the trainer clears it once it has counted that
        self._too_many_tokens = math.inf  # the fewest that have run out of memory
        layers = (layer for layer in self.objective.modules() if not isinstance(layer, torch.nn.Embedding))
        self._weights = sum(weight.numel() for layer in layers for weight in layer.parameters(recurse=False))

    def update(self, parts: Sequence[Part], filler: Callable[[], Part], rate: float, updates: int) -> Outcome:
        """Make the update that follows `updates` earlier ones, from this rank's batches and those of the others."""
        self.objective.begin_update(updates)
        scale = self.loss_scale.value if self.loss_scale else 1.0
        tally, grads, norm = self.gradient(list(parts), filler, scale, updates)
        count = max(mean.count for mean in tally.losses.read().values())
        factor = self._group.size / (scale * max(count, 1e-30))
        norm = norm * factor if count else 0.0
        if not math.isfinite(norm + tally.loss()):
            self.objective.zero_grad()
            lowered = self.loss_scale and math.isfinite(tally.loss()) and self.loss_scale.overflowed()
            return Outcome("overflow" if lowered else "non-finite", tally)
        if count:
            if self._clip_norm and norm > self._clip_norm:
                factor *= self._clip_norm / (norm + 1e-6)
            self.is_stepping = True
            torch._foreach_mul_(grads, factor)
            for group in self.optimizer.param_groups:
                group["lr"] = rate * group.get("lr_scale", 1.0)
            self.optimizer.step()
        self.objective.zero_grad()
        if self.loss_scale:
            self.loss_scale.succeeded()
        tally.metrics.add({"gnorm": Mean(norm, 1)})
        return Outcome("applied", tally)

    def gradient(
        self, parts: list[Part], filler: Callable[[], Part], scale: float, updates: int
    ) -> tuple[Tally, list[Tensor], float]:
        """With its norm. If any rank runs out of memory, all start again, and that one with smaller batches."""
        criterion = self.objective.criterion
        while True:
            parts = [piece for part in parts for piece in self._fitting(part)]
            counts, passes = self._agree(parts)
            own, failed = self._accumulate(parts, filler, passes, counts, scale, updates)
            grads = self.replica.gradients()
            square = float(torch.nn.utils.get_total_norm(grads)) ** 2
            reports = self._group.gather(_Report(own.state_dict(), square, failed and failed.batch["ntokens"]))
            if not (sizes := [report.failed_tokens for report in reports if report.failed_tokens is not None]):
                break
            self.objective.zero_grad()
            if failed:
                parts = [piece for part in parts for piece in (part.halves(_CURE) if part is failed else [part])]
            if min(sizes) < self._too_many_tokens:
                self._too_many_tokens = min(sizes)
                warn(
                    f"Out of memory on {min(sizes):,} tokens. Such batches are now split; the gradient stays the same."
                )
        tally = Tally.of_ranks(criterion, [report.tally for report in reports])
        _check_counts(type(criterion).__name__, counts, {name: n for name, (_, n) in tally.losses.read().items()})
        squares = [report.squared_norm for report in reports]
        return tally, grads, math.sqrt(sum(squares) if self.replica.is_sharded else squares[0])

    def _fitting(self, part: Part) -> list[Part]:
        if part.batch["ntokens"] < self._too_many_tokens or part.batch["nsentences"] < 2:
            return [part]
        return [piece for half in part.halves(_CURE) for piece in self._fitting(half)]

    def _agree(self, parts: Sequence[Part]) -> tuple[dict[str, float], int]:
        """Each loss term's count over all ranks, and the passes that this rank must make."""
        own = [self.objective.criterion.counts(HOST.put(part.batch)) or {} for part in parts]
        ranks = self._group.gather([{name: float(count) for name, count in counts.items()} for counts in own])
        totals: dict[str, float] = collections.defaultdict(float)
        for name, count in (item for batches in ranks for counts in batches for item in counts.items()):
            totals[name] += count
        return dict(totals), max(map(len, ranks)) if self.replica.is_sharded else len(parts)

    def _accumulate(
        self,
        parts: Sequence[Part],
        filler: Callable[[], Part],
        passes: int,
        counts: Mapping[str, float],
        scale: float,
        updates: int,
    ) -> tuple[Tally, Part | None]:
        """Leaves the gradient of the mean loss, times `scale` and the largest count.

        So one term is simply summed, whether or not its count is known beforehand.
        Also gives the batch that ran out of memory, if one did.
        """
        weights = self.objective.criterion.weights
        tally, failed = Tally(self.objective.criterion), None

        def weigh(scores: Scores, factor: float) -> Any:
            loss: Any = 0.0
            for name, (total, _) in scores.losses.items():
                if share := max(counts.values()) / counts[name] if counts.get(name) else float(not counts):
                    loss = loss + total * (weights.get(name, 1.0) * share * factor)
            return loss

        for number in range(passes):
            is_real = number < len(parts) and failed is None
            if not is_real and not self.replica.is_sharded:
                break
            part = parts[number] if is_real else filler()
            ids = np.asarray(part.batch["id"])
            self.replica.device.seed(int(keys(self._seed, updates, ids[0])[0]))
            with keyed_dropout(self._seed, updates, ids), counting_flops() as flops:
                weighed = functools.partial(weigh, factor=scale * is_real)
                scores = self.replica.run(part.batch, weighed, is_last=number == passes - 1)
            if is_real and scores:
                tally.add(scores, part.batch)
                # The backward pass takes twice the forward's. A model without the stack is estimated by its weights.
                tally.flops += 3 * (sum(flops) or 2.0 * self._weights * int(part.batch["ntokens"]))
            elif is_real:
                failed = part
        return tally, failed

    def load_optimizer(self, checkpoint: Checkpoint) -> bool:
        """Take the moments from a checkpoint, if it has them, and keep the hyperparameters of this command."""
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

        def like(index: int, shape: torch.Size) -> Tensor | None:
            return parameters[index] if index < len(parameters) and parameters[index].shape == shape else None

        def own_copy(index: int, value: Any) -> Any:  # or it would go on using the mapped file
            if type(value) is Tensor and like(index, value.shape) is not None:
                return self.replica.placed_like(parameters[index], value)
            return value.clone() if type(value) is Tensor else value

        if not (saved := checkpoint.optimizer_state(like)):
            return False
        state = {
            index: {key: own_copy(index, value) for key, value in each.items()}
            for index, each in saved["state"].items()
        }
        current = [{k: v for k, v in group.items() if k != "params"} for group in self.optimizer.param_groups]
        self.optimizer.load_state_dict(saved | {"state": state})
        for group, hyperparameters in zip(self.optimizer.param_groups, current, strict=True):
            group.update(hyperparameters)
        return True


def _check_counts(criterion: str, announced: Mapping[str, float], scored: Mapping[str, float]) -> None:
    if not announced and len(scored) > 1:
        raise UserError(f"{criterion} has several loss terms, so it must implement counts(batch).")
    for name in {*announced, *scored} if announced else ():
        if not math.isclose(announced.get(name, 0), scored.get(name, 0), rel_tol=1e-5):
            raise UserError(
                f"{criterion}.counts gives {announced.get(name, 0):g} for the term {name!r}, and its forward "
                f"gives {scored.get(name, 0):g}. The two must agree."
            )
