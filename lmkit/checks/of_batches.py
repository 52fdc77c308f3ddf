"""The checks that need only a few batches, in this process."""

import contextlib
import random
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmkit.checks.subject import Failed, NotApplicable, Subject
from lmkit.data.datasets.base import make_batch
from lmkit.data.loading.loader import MicroBatch
from lmkit.distributed.replicas import Replica
from lmkit.metrics import Mean
from lmkit.training.updater import Updater

_OVERFIT_UPDATES, _OVERFIT_SHARE, _LEAST_RATE = 400, 0.25, 1e-4
_PADDING_HINT = (
    "Keep attention, pooling and the loss off the positions beyond src_lengths; padded targets are lmkit.IGNORE."
)


def samples_depend_only_on_the_seed(subject: Subject) -> None:
    """Make the same samples from two new datasets, in opposite orders and under different global seeds."""
    found = []
    for turn, order in enumerate((subject.samples[:16], subject.samples[:16][::-1])):
        for seed_it in (random.seed, np.random.seed, torch.manual_seed):
            seed_it(turn)
        dataset = subject.load_dataset()
        found.append({i: dict(_leaves(make_batch(dataset, np.array([i]), subject.seed, 1))) for i in order.tolist()})
    for index, first in found[0].items():
        if changed := [key for key in first if first[key] != found[1][index].get(key)]:
            raise Failed(
                f"Sample {index} came with another {changed[0]} the second time. Draw only from the `rng` that "
                "item() gets, or in load_dataset from split.seed, and keep no state between calls."
            )


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}".lstrip("."))
    else:
        yield path, repr(value.tolist() if hasattr(value, "tolist") else value)


def padding_changes_no_loss(subject: Subject) -> None:
    """Compare the losses of the shortest and the longest sample in one batch with their losses alone."""
    replica = subject.replica()
    _skip_if_coupled(replica)
    if replica.objective.criterion.caches_gradients:
        _check_embeddings(subject, replica)
    elif found := _effect_of_padding(subject, replica):
        raise Failed(f"The {found}, and only together is one padded. {_PADDING_HINT}")


@torch.no_grad()
def _check_embeddings(subject: Subject, replica: Replica) -> None:
    """Raise `Failed` unless `embed_samples` gives a short and a long sample the same rows together as alone."""
    subject.some(2)
    by_length = subject.samples[np.argsort(subject.dataset.sizes(subject.samples))]
    short, long = by_length[0], by_length[-1]

    def embed(*samples: int) -> Mapping[str, Tensor]:
        batch = subject.device.put(subject.micro_batch(samples).batch)
        with subject.device.precision():
            return replica.objective.criterion.embed_samples(replica.objective.model, batch)

    together, first, second = embed(short, long), embed(short), embed(long)
    for name, rows in together.items():
        if first[name].shape != second[name].shape:
            raise Failed(f"embed_samples gives {name!r} a shape that depends on the sample's length. Pool it first.")
        apart = torch.cat([first[name], second[name]]).float()
        if (rows.float() - apart).norm() > 10 * _tolerance(subject) * apart.norm():
            raise Failed(
                f"embed_samples gives the samples {short} and {long} another {name!r} together than apart. Let samples "
                f"interact only in score_embeddings. {_PADDING_HINT}"
            )


def _effect_of_padding(subject: Subject, replica: Replica) -> str | None:
    """Describe a loss term that padding changes, or return None if there is none."""
    subject.some(2)
    lengths = np.array([_lengths(subject, index) for index in subject.samples])
    extremes = zip(subject.samples[lengths.argmin(0)], subject.samples[lengths.argmax(0)], strict=True)
    pairs = dict.fromkeys((short, long) for short, long in extremes if short != long)
    if not pairs:
        raise NotApplicable("all samples have one length, so there is no padding")
    for short, long in pairs:
        if _difference_from_sum(subject, replica, long, long):
            raise NotApplicable("the loss is no sum over samples even without padding; see the next check")
        if found := _difference_from_sum(subject, replica, short, long):
            return found
    return None


def _lengths(subject: Subject, index: int) -> tuple[int, int]:
    """Return a sample's number of tokens, and the length of its source. For an encoder-decoder, the two differ."""
    batch = subject.micro_batch([index]).batch
    inputs = batch.get("net_input", {})
    has_source = "prev_output_tokens" in inputs and "src_tokens" in inputs
    return int(batch["ntokens"]), inputs["src_tokens"].shape[-1] if has_source else int(batch["ntokens"])


def _difference_from_sum(subject: Subject, replica: Replica, first: int, second: int) -> str | None:
    """Describe a loss term whose total for two samples is not the sum of their totals, or return None."""
    together, *apart = (_losses(subject, replica, samples) for samples in ([first, second], [first], [second]))
    for name, (total, _) in together.items():
        expected = sum(each[name].total for each in apart if name in each)
        if not np.isclose(total, expected, rtol=_tolerance(subject), atol=1e-5):
            return f"{name} is {total:.6g} for the samples {first} and {second} together, and {expected:.6g} apart"
    return None


def _losses(subject: Subject, replica: Replica, samples: Sequence[int] | np.ndarray) -> dict[str, Mean]:
    scores = subject.scores(replica, subject.micro_batch(samples))
    return {name: Mean(float(total), float(count)) for name, (total, count) in scores.losses.items()}


def _skip_if_coupled(replica: Replica) -> None:
    if replica.objective.criterion.couples_samples:
        raise NotApplicable("the criterion has couples_samples = True, so its batches are never split")


def a_split_batch_gives_the_same_gradient(subject: Subject) -> None:
    """Compare the gradient of four samples in one batch with that of the same samples in two batches."""
    samples, updater = subject.some(4), Updater(subject.cfg, subject.replica())
    _skip_if_coupled(updater.replica)
    # torch's own dropout differs by batch, as it may, so such a model is compared in evaluation mode.
    updater.objective.train()
    if subject.device.place.type != "cpu" or _draws_from_torch(subject, updater.replica, samples):
        updater.objective.eval()

    def gradient(*groups: np.ndarray) -> Tensor:
        updater.objective.zero_grad()
        micro_batches = [subject.micro_batch(group) for group in groups]
        totals, grads, _ = updater.gradient(micro_batches, lambda: micro_batches[0], 1.0, 0)
        return torch.cat([grad.flatten() for grad in grads]) / max(totals.largest_count, 1e-30)

    whole, split = gradient(samples), gradient(samples[:1], samples[1:])
    if (share := float((whole - split).norm() / whole.norm().clamp(min=1e-30))) > 10 * _tolerance(subject):
        cause = _why_splitting_matters(subject, updater.replica, samples)
        raise Failed(f"The gradient of 4 samples changes by {share:.1%} when they come as 1 and 3. {cause}")


def _why_splitting_matters(subject: Subject, replica: Replica, samples: np.ndarray) -> str:
    """Return a message on why a batch's gradient changes when it is split into micro-batches, and how to fix that."""
    if _draws_from_torch(subject, replica, samples):
        return (
            "The loss draws from torch's generator, as torch.rand and torch.multinomial do, so a sample's draws depend "
            "on its batch. Draw with lmkit.keyed_uniform, or from the `rng` that the dataset's item() gets."
        )
    if replica.objective.criterion.caches_gradients:
        return (
            "With caches_gradients, a sample's rows from embed_samples must not depend on its batch or on earlier "
            "calls, and score_embeddings must use nothing but its argument and the criterion's own parameters."
        )
    for sample in samples:
        once, twice = _losses(subject, replica, [sample]), _losses(subject, replica, [sample, sample])
        for name, (total, count) in once.items():
            if total and count and np.isclose(twice[name].total, total, rtol=1e-3):
                return (
                    f"The total of {name!r} does not grow when a sample comes twice, so it is a mean. "
                    "Return each loss as a sum with its count, never as a mean."
                )
            if not np.isclose(twice[name].count, 2 * count):
                return (
                    f"The count of {name!r} is {count:g} for a sample, and {twice[name].count:g} when it comes twice. "
                    "Return each loss as a sum with its count: the number of things that were summed."
                )
    lengths = [_lengths(subject, index) for index in subject.samples]
    usual = statistics.mode(lengths)
    alike = subject.samples[[each == usual for each in lengths]]  # they need no padding
    interact = len(alike) > 1 and _difference_from_sum(subject, replica, alike[0], alike[1])
    with contextlib.suppress(NotApplicable):
        if not interact and _effect_of_padding(subject, replica):
            return f"Padding changes the loss. {_PADDING_HINT}"
    return (
        "A sample's loss depends on the other samples of its batch. If you mean it to, as with in-batch negatives, "
        "set `couples_samples = True` on the criterion, or `caches_gradients = True`. If not, look for batch norm, or "
        "a mean over the batch."
    )


def _draws_from_torch(subject: Subject, replica: Replica, samples: np.ndarray) -> bool:
    """Return whether a forward pass, in the model's present mode, uses torch's global random generator."""

    def states() -> list[Tensor]:
        place = subject.device.place
        on_device = [] if place.type == "cpu" else [torch.get_device_module(place).get_rng_state(place)]
        return [torch.get_rng_state(), *on_device]

    before = states()
    subject.scores(replica, subject.micro_batch(samples))
    return not all(map(torch.equal, before, states()))


@torch.no_grad()
def a_causal_model_cannot_see_ahead(subject: Subject) -> None:
    """Change the later tokens of a sample, and compare the outputs at the earlier positions."""
    subject.require_causal(subject.replica().objective.model)
    longest = subject.samples[np.argmax(subject.dataset.sizes(subject.samples))]
    inputs = subject.device.put(subject.micro_batch([longest]).batch).get("net_input", {})
    key = "prev_output_tokens" if "prev_output_tokens" in inputs else "src_tokens"  # what the decoder reads
    if key not in inputs or inputs[key].size(1) < 2:
        raise NotApplicable(f"it needs a net_input with {key} of two positions or more")
    tokens = inputs[key]

    def outputs(tokens: Tensor) -> Tensor:  # from a new model, since it may have a memory
        return subject.replica().objective.model(**inputs | {key: tokens})[0]

    if (before := outputs(tokens)).shape[:2] != tokens.shape:
        raise NotApplicable("the model has no output for each position")
    for place in sorted({1, tokens.size(1) // 2, tokens.size(1) - 1}):
        changed = torch.cat([tokens[:, :place], (tokens[:, place:] + 1) % len(subject.task.dictionary)], 1)
        if not torch.allclose(outputs(changed)[:, :place], before[:, :place], atol=1e-5):
            raise Failed(
                f"The outputs before position {place} change with the tokens from there on. Mask the attention "
                "(StackSpec's causal=True), and pad convolutions on the left only."
            )


def every_parameter_gets_a_gradient(subject: Subject) -> None:
    """Run a few batches, and look for trainable parameters that no backward pass reaches."""
    updater = Updater(subject.cfg, subject.replica())
    objective, reached = updater.objective.train(), set()
    unreached = {name: parameter for name, parameter in objective.named_parameters() if parameter.requires_grad}
    for name, parameter in unreached.items():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: reached.add(name))
    for start in range(0, min(len(subject.samples), 64), 4):
        micro_batch = subject.micro_batch(subject.samples[start : start + 4])
        updater.gradient([micro_batch], lambda: micro_batch, 1.0, 0)  # noqa: B023
        if not (names := [name for name in unreached if name not in reached]):
            return
    more = f" and {len(names) - 6} more" if len(names) > 6 else ""
    raise Failed(
        f"No gradient reaches {', '.join(names[:6])}{more}. Use them in "
        "the loss without detach(), remove them, or freeze them with requires_grad_(False)."
    )


def one_batch_can_be_overfitted(subject: Subject) -> None:
    """Train on one batch, at the peak learning rate and without dropout, until its loss has fallen to a quarter.

    Several loss terms may pull against one another, as a teacher and the data do. If their sum does not fall that far,
    the first term is tried alone.
    """
    if subject.cfg.tuning.lora_rank or subject.cfg.tuning.freeze:
        raise NotApplicable("with --lora-rank or --freeze, too few weights may train to fit a batch")
    updater = Updater(subject.cfg, subject.replica(keeps_zeros=True))  # a start that cannot learn must fail
    rate = max(subject.cfg.optimization.lr[0], _LEAST_RATE)
    micro_batch = _with_targets(subject, updater)
    first_term, *other_terms = subject.scores(updater.replica, micro_batch).losses
    start, end = _overfit(updater, micro_batch, rate)
    if end >= _OVERFIT_SHARE * start and other_terms:
        updater = Updater(subject.cfg, subject.replica(keeps_zeros=True))
        updater.objective.weight_overrides = {first_term: 1.0} | dict.fromkeys(other_terms, 0.0)
        start, end = _overfit(updater, micro_batch, rate)
    if not end < _OVERFIT_SHARE * start:  # the loss may be NaN
        loss = f"its loss term {first_term!r} alone" if other_terms else "its loss"
        raise Failed(
            f"After {_OVERFIT_UPDATES} updates on one batch of {micro_batch.batch['nsentences']}, at a rate of "
            f"{rate:g}, {loss} has gone only from {start:.3g} to {end:.3g}. See that the output depends on the input, "
            "that the targets belong to it, and that --lr suits the model."
        )


def _overfit(updater: Updater, micro_batch: MicroBatch, rate: float) -> tuple[float, float]:
    """Train on the batch until its loss is low enough or the updates are used up. Return the first and last loss."""
    updater.objective.begin_update = lambda updates: None  # type: ignore[method-assign]  # which would turn dropout on
    losses = []
    for update in range(_OVERFIT_UPDATES):
        warmed_up = rate * min((update + 1) / 10, 1)
        totals = updater.update([micro_batch], lambda: micro_batch, warmed_up, update).totals
        losses.append(totals.metrics.means().get("nll_loss", totals.loss()))  # a smoothed loss cannot fall far
        if losses[-1] < _OVERFIT_SHARE * losses[0]:
            break
    return losses[0], losses[-1]


def _with_targets(subject: Subject, updater: Updater) -> MicroBatch:
    micro_batches = (
        subject.micro_batch(subject.samples[start : start + 4]) for start in range(0, len(subject.samples), 4)
    )
    for micro_batch in micro_batches:
        if any(count for _, count in subject.scores(updater.replica, micro_batch).losses.values()):
            return micro_batch
    raise Failed(f"None of {len(subject.samples)} samples has a target. See them with lmkit-inspect.")


def _tolerance(subject: Subject) -> float:
    return 1e-4 if subject.device.dtype == torch.float32 else 1e-2
