"""One update: the gradient of several micro-batches is normalised as if they were one batch, clipped and applied."""

import collections
import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lmkit.checkpoint.format import Checkpoint
from lmkit.config import Config
from lmkit.data.loading.loader import MicroBatch
from lmkit.data.randomness import keys
from lmkit.distributed.device import HOST
from lmkit.distributed.exchange import exchange
from lmkit.distributed.gathering import OwnBackward, TrainingPass, in_training_pass
from lmkit.distributed.replicas import Replica
from lmkit.errors import UserError
from lmkit.messages import notice, warn
from lmkit.metrics import Mean, Scores
from lmkit.modules import keyed_dropout
from lmkit.modules.flops import counting_flops, training_cost
from lmkit.optim.wrapped import WrappedOptimizer
from lmkit.registry import CRITERIONS, OPTIMIZERS, TASKS
from lmkit.training.gradient_cache import GradientCache
from lmkit.training.loss_scale import LossScale
from lmkit.training.metrics import MetricTotals
from lmkit.training.queued_step import Decision, QueuedStep, decide
from lmkit.training.splitting import splitting_changes_loss

_MEMORY_HINT = "Lower --tokens-per-sample, or add --checkpoint-activations."


@dataclasses.dataclass
class Outcome:
    """Whether an optimizer update was applied or skipped, with the losses and metrics of its batches."""

    # "overflow": float16 needed a lower loss scale. Only an "applied" update has changed anything.
    status: Literal["applied", "overflow", "non-finite"]
    totals: MetricTotals
    polled: Sequence[float] = ()  # the highest of each number that `Updater.poll` gave on any rank


class _Report(NamedTuple):
    """What a rank sends to the others after its backward passes: its metrics, gradient norm and memory failure."""

    totals: dict[str, Any]
    squared_norm: float
    failed_tokens: int | None  # of a batch that ran out of memory
    counts: list[dict[str, float]]  # what the criterion announced for each batch
    polled: Sequence[float]
    unused: list[int]  # the indices of the parameters that got no gradient, if the optimizer needs to know


class _Gradient(NamedTuple):
    """One update's gradients, with their global norm and the metrics summed over all ranks."""

    totals: MetricTotals
    grads: list[Tensor]
    norm: float
    polled: Sequence[float]
    applied_norm: float | None  # if a queued step has applied the gradient: its norm for the mean loss


class Updater:
    """Owns the optimizer, and makes one update at a time, together with the other ranks."""

    def __init__(self, cfg: Config, replica: Replica) -> None:
        self.replica, self.objective, self._group = replica, replica.objective, replica.group
        self._seed, self._clip_norm = cfg.common.seed, cfg.optimization.clip_norm
        self.optimizer = OPTIMIZERS[cfg.names["optimizer"]].target(cfg.optimizer, self.objective)
        batches = cfg.optimization.update_freq[0] * self._group.size
        self.loss_scale = LossScale(cfg.common, batches) if replica.device.dtype == torch.float16 else None
        self.is_stepping = False  # set when the weights start to change; the trainer clears it once it has counted that
        self.poll: Callable[[], Sequence[float]] = tuple  # the trainer's numbers, sent along to save it an exchange
        self._is_built_in = OPTIMIZERS.is_built_in(cfg.names["optimizer"])
        self._own_step = self.objective.task._own_step() if self.objective.task else None
        self.runs_fairseq_code = bool(TASKS[cfg.names["task"]].runs_on) or self._is_wrapped
        self._too_many_tokens = math.inf  # the size of the smallest batch that has run out of memory
        self._cache = GradientCache(replica) if self.objective.criterion.caches_gradients else None
        # Any other loss of a plugin is tested first.
        self._may_split = CRITERIONS.is_built_in(cfg.names["criterion"]) or self._cache is not None
        self._couples_samples = self.objective.criterion.couples_samples
        self._gathering_group = dist.new_group() if self._couples_samples and self._group.size > 1 else None
        self._needs_equal_passes = replica.is_sharded or self._gathering_group is not None
        self._needs_equal_passes |= self._cache is not None and self._group.size > 1
        layers = (layer for layer in self.objective.modules() if not isinstance(layer, torch.nn.Embedding))
        self._weights = sum(weight.numel() for layer in layers for weight in layer.parameters(recurse=False))
        self._cost = training_cost(self.objective)
        if replica.device.uses_tf32:
            notice("The matrix products of updates use TF32. NVIDIA_TF32_OVERRIDE=0 keeps them in full fp32.")

    def update(
        self, micro_batches: Sequence[MicroBatch], filler: Callable[[], MicroBatch], rate: float, updates: int
    ) -> Outcome:
        """Make one update.

        Args:
            micro_batches: This rank's share of the update. At the end of an epoch it may be empty.
            filler: Makes a small batch for a pass that does not count, when the ranks must make equally many passes.
            rate: The learning rate.
            updates: The number of updates so far.
        """
        if self.runs_fairseq_code:  # its hooks may have left gradients
            self.objective.zero_grad()
        self.objective.begin_update(updates)
        self._set_rate(rate)  # already now, since a fairseq task may read it in its `train_step`
        scale = self.loss_scale.value if self.loss_scale else 1.0
        with self.replica.device.training_products():
            found = self._gradient(list(micro_batches), filler, scale, updates, queues_step=self._queues_steps)
        totals = found.totals
        count = totals.largest_count
        norm: float | None
        if not count:
            norm = 0.0
        elif self._queues_steps:
            norm = found.applied_norm
        else:
            norm = self._step(found, self._group.size / (scale * count))
        self.objective.zero_grad()
        if norm is None:
            lowered = self.loss_scale and math.isfinite(totals.loss()) and self.loss_scale.overflowed()
            return Outcome("overflow" if lowered else "non-finite", totals, found.polled)
        if self.loss_scale:
            self.loss_scale.succeeded()
        totals.metrics.add({"gnorm": Mean(norm, 1)})
        return Outcome("applied", totals, found.polled)

    @property
    def _queues_steps(self) -> bool:
        """Whether the optimizer's step is queued on the accelerator before the host waits for the update's metrics.

        It never is for a plugin's optimizer, whose hooks may expect the normalised gradient.
        """
        is_plain_adamw = self._is_built_in and type(self.optimizer) is torch.optim.AdamW and not self._own_step
        return self.replica.device.runs_ahead and is_plain_adamw

    def _step(self, found: _Gradient, factor: float) -> float | None:
        """Multiply the gradient by `factor`, clip it and apply it. Returns its norm, or None if it is not finite."""
        norm = found.norm * factor
        if not math.isfinite(norm + found.totals.loss()):
            return None
        if not (self._is_wrapped and self.optimizer.scale_gradients(factor, self._clip_norm)):
            if self._clip_norm and norm > self._clip_norm:
                factor *= self._clip_norm / (norm + 1e-6)
            torch._foreach_mul_(found.grads, factor)
        self.is_stepping = True
        if self._own_step:
            self._own_step(self.optimizer)
        else:
            self.optimizer.step()
        return norm

    @property
    def _is_wrapped(self) -> bool:
        return isinstance(self.optimizer, WrappedOptimizer)

    def _set_rate(self, rate: float) -> None:
        if self._is_wrapped:
            self.optimizer.set_rate(rate)
            return
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group.get("lr_scale", 1.0)

    def gradient(
        self, micro_batches: list[MicroBatch], filler: Callable[[], MicroBatch], scale: float, updates: int
    ) -> tuple[MetricTotals, list[Tensor], float]:
        """Accumulate one update's gradients. Returns the metrics, the gradients and their global norm.

        `scale` is the float16 loss scale, or 1. The other arguments are those of `update`.
        """
        found = self._gradient(micro_batches, filler, scale, updates, queues_step=False)
        return found.totals, found.grads, found.norm

    def _gradient(
        self,
        micro_batches: list[MicroBatch],
        filler: Callable[[], MicroBatch],
        scale: float,
        updates: int,
        queues_step: bool,
    ) -> _Gradient:
        """Compute one update's gradients. With `queues_step`, also queue the optimizer's step on the device.

        If a rank runs out of memory, all ranks start the update again, and that rank splits the batch.
        """
        while True:
            micro_batches = [piece for micro_batch in micro_batches for piece in self._fitting(micro_batch)]
            announced = [self._announced_counts(micro_batch) for micro_batch in micro_batches]
            counts, passes = self._agree(announced)
            own, failed = self._accumulate(micro_batches, filler, passes, counts, scale, updates)
            parameters = list(self.objective.parameters()) if self._is_wrapped else []
            unused = [index for index, parameter in enumerate(parameters) if parameter.grad is None]
            grads = self.replica.gradients()
            own_norm = torch.nn.utils.get_total_norm(grads)
            values: dict[str, Any] = {"totals": own.unread(), "own_norm": own_norm}
            if not queues_step:
                values = self.replica.device.start_reading(values)()
            else:
                decision = decide(self.replica, own.losses, counts, own_norm, bool(failed), scale, self._clip_norm)
                values = self._step_and_read(decision, values)
            square = values["own_norm"] ** 2 if self.replica.counts_in_norm else 0.0
            failed_tokens = failed.batch["ntokens"] if failed else None
            report = _Report(values["totals"], square, failed_tokens, announced, self.poll(), unused)
            reports = exchange(self._group, report)
            if not (sizes := [report.failed_tokens for report in reports if report.failed_tokens is not None]):
                break
            self.objective.zero_grad()
            if failed:
                micro_batches = self._with_halves(micro_batches, failed)
            self._limit_batches(min(sizes))
        for index in set(unused).intersection(*(report.unused for report in reports)):
            parameters[index].grad = None
        totals = MetricTotals.of_ranks(self.objective, [report.totals for report in reports])
        scored = {name: count for name, (_, count) in totals.losses.read().items()}
        _check_counts(type(self.objective.criterion).__name__, _added([report.counts for report in reports]), scored)
        norm = math.sqrt(sum(report.squared_norm for report in reports))
        polled = [max(numbers) for numbers in zip(*(report.polled for report in reports), strict=True)]
        return _Gradient(totals, grads, norm, polled, values.get("applied_norm"))

    def _step_and_read(self, decision: Decision, values: dict[str, Any]) -> dict[str, Any]:
        """Start copying the tensors in `values` to the host, queue the optimizer's step, and return the host values.

        Unless `decision` skips the step, the result also has the gradient's norm, as "applied_norm".
        """
        read = self.replica.device.start_reading(values | {"applied_norm": decision.norm, "skip": decision.skip})
        self.is_stepping = True
        step = QueuedStep(self.optimizer, decision)
        values = read()
        if values["skip"]:
            step.take_back()
            self.is_stepping = False
            del values["applied_norm"]
        return values

    def _with_halves(self, micro_batches: list[MicroBatch], failed: MicroBatch) -> list[MicroBatch]:
        """Return `micro_batches` with `failed`, which ran out of memory, replaced by its two halves.

        Raises a `RunError` if splitting is found to change the loss, as with in-batch negatives.
        """
        if not self._may_split and not self.replica.is_sharded:  # a sharded rank cannot make a pass by itself
            if splitting_changes_loss(self.replica, failed):
                raise self.objective.refusal_to_split(failed.batch)
            self._may_split = True
        index = next(index for index, each in enumerate(micro_batches) if each is failed)
        return [*micro_batches[:index], *failed.halves(_MEMORY_HINT), *micro_batches[index + 1 :]]

    def _limit_batches(self, failed_tokens: int) -> None:
        if failed_tokens >= self._too_many_tokens:
            return
        self._too_many_tokens = failed_tokens
        message = f"Out of memory on {failed_tokens:,} tokens. Such batches are now split; the gradient stays the same"
        if not self._may_split:
            message += ", unless the samples of a batch interact in the loss. If so, set `couples_samples = True` on it"
        warn(f"{message}.")

    def _announced_counts(self, micro_batch: MicroBatch) -> dict[str, float]:
        counts = self.objective.counts(HOST.put(micro_batch.batch))
        return {name: float(count) for name, count in counts.items()}

    def _fitting(self, micro_batch: MicroBatch) -> list[MicroBatch]:
        """Return the batch in pieces that are smaller than any batch that has run out of memory."""
        if micro_batch.batch["ntokens"] < self._too_many_tokens or micro_batch.batch["nsentences"] < 2:
            return [micro_batch]
        return [piece for half in micro_batch.halves(_MEMORY_HINT) for piece in self._fitting(half)]

    def _agree(self, announced: list[dict[str, float]]) -> tuple[dict[str, float], int]:
        """Return each loss term's number of targets over all ranks, and how many forward passes this rank must make.

        `announced` has those numbers for each of this rank's micro-batches. If the loss has one term, and the ranks
        may differ in their number of passes, they exchange nothing and the returned dict is empty.
        """
        if self.objective.has_one_term and not self._needs_equal_passes:
            return {}, len(announced)
        ranks = exchange(self._group, announced)
        return _added(ranks), max(map(len, ranks)) if self._needs_equal_passes else len(announced)

    def _accumulate(
        self,
        micro_batches: Sequence[MicroBatch],
        filler: Callable[[], MicroBatch],
        passes: int,
        counts: Mapping[str, float],
        scale: float,
        updates: int,
    ) -> tuple[MetricTotals, MicroBatch | None]:
        """Run the forward and backward passes. Return this rank's metrics, and any batch that ran out of memory.

        `counts` has each loss term's number of targets over all ranks. The parameters are left with the gradient of the
        mean loss, times the float16 loss `scale` and the largest count. That way a single term is simply summed,
        whether or not its count is known beforehand.
        """
        totals, cache = MetricTotals(self.objective), self._cache
        seeded = functools.partial(self._seeded, updates=updates)
        failed = cache.fill(micro_batches, filler, passes, seeded) if cache else None

        def weigh(scores: Scores, factor: float, backward: OwnBackward) -> Any:
            if backward.has_run:
                return None
            loss: Any = cache.cached_loss if cache else 0.0
            weights = self.objective.weights
            for name, (total, _) in scores.losses.items():
                if counts and not counts.get(name):  # the term has no targets in this update
                    continue
                share = max(counts.values()) / counts[name] if counts else 1.0
                loss = loss + total * (weights.get(name, 1.0) * share * factor)
            return loss

        for number in range(passes):
            is_real = number < len(micro_batches) and failed is None
            if not is_real and not self._needs_equal_passes:
                break
            micro_batch = micro_batches[number] if is_real else filler()
            backward = OwnBackward(self.optimizer, None if counts or self._needs_equal_passes else scale)
            training_pass = TrainingPass(
                self._group, self._couples_samples, self._gathering_group, not is_real, backward
            )
            caching = cache.in_pass(number, is_real) if cache else contextlib.nullcontext()
            with seeded(micro_batch), in_training_pass(training_pass), caching, counting_flops() as flops:
                weighed = functools.partial(weigh, factor=scale if is_real else 0.0, backward=backward)
                scores = self.replica.run(micro_batch.batch, weighed, is_last=number == passes - 1)
            if scores is None and self._couples_samples:
                raise self.objective.refusal_to_split(micro_batch.batch)
            if is_real and scores:
                totals.add(scores, micro_batch.batch)
                # A model without the stack is estimated by its weights.
                totals.flops += self._cost * (sum(flops) or 2.0 * self._weights * int(micro_batch.batch["ntokens"]))
            elif is_real:
                failed = micro_batch
        return totals, failed

    @contextlib.contextmanager
    def _seeded(self, micro_batch: MicroBatch, updates: int) -> Iterator[None]:
        """Within the block, a pass draws the random numbers that belong to this micro-batch in this update."""
        ids = np.asarray(micro_batch.batch["id"])
        self.replica.device.seed(int(keys(self._seed, updates, ids[0])[0]))
        with keyed_dropout(self._seed, updates, ids):
            yield

    def load_optimizer(self, checkpoint: Checkpoint) -> bool:
        """Load the optimizer's state, but keep this command's hyperparameters. Return False if none was saved."""
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

        def like(index: int, shape: torch.Size) -> Tensor | None:
            return parameters[index] if index < len(parameters) and parameters[index].shape == shape else None

        def own_copy(index: int, value: Any) -> Any:  # or it would go on using the mapped file
            if type(value) is Tensor and like(index, value.shape) is not None:
                return self.replica.placed_like(parameters[index], value)
            return value.clone() if type(value) is Tensor else value

        if not (saved := checkpoint.optimizer_state(like)):
            return False
        restored = copy.deepcopy({key: value for key, value in saved.items() if key != "state"})
        if "state" in saved:  # a wrapped optimizer may have another layout
            restored["state"] = {
                index: {key: own_copy(index, value) for key, value in each.items()}
                if isinstance(index, int)
                else copy.deepcopy(each)  # some optimizers keep a counter beside the parameters' states
                for index, each in saved["state"].items()
            }
        from_flags = self.optimizer.hyperparameters if self._is_wrapped else ()
        current = [
            {key: group[key] for key in group.keys() & (from_flags or group) if key != "params"}
            for group in self.optimizer.param_groups
        ]
        self.optimizer.load_state_dict(restored)
        for group, hyperparameters in zip(self.optimizer.param_groups, current, strict=True):
            group.update(hyperparameters)
        return True


def _added(ranks: Sequence[Sequence[Mapping[str, float]]]) -> dict[str, float]:
    """Return each loss term's number of targets, summed over the micro-batches of every rank."""
    totals: dict[str, float] = collections.defaultdict(float)
    for batches in ranks:
        for counts in batches:
            for name, count in counts.items():
                totals[name] += count
    return dict(totals)


def _check_counts(criterion: str, announced: Mapping[str, float], scored: Mapping[str, float]) -> None:
    if not announced and len(scored) > 1:
        raise UserError(f"{criterion} has several loss terms, so it must implement counts(batch).")
    if not announced:
        return
    for name in {*announced, *scored}:
        if not math.isclose(announced.get(name, 0), scored.get(name, 0), rel_tol=1e-5):
            raise UserError(
                f"{criterion}.counts gives {announced.get(name, 0):g} for the term {name!r}, and its forward "
                f"gives {scored.get(name, 0):g}. The two must agree."
            )
