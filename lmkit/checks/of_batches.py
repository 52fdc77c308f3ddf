"""The checks that need only a few batches, in this process."""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmkit.checks.subject import Failed, NotApplicable, Subject
from lmkit.data.datasets.base import make_batch
from lmkit.data.loading.loader import MicroBatch
from lmkit.models.base import hooks_of
from lmkit.modules import keyed_dropout
from lmkit.training.updater import Updater

_OVERFIT_UPDATES, _OVERFIT_SHARE, _LEAST_RATE = 400, 0.25, 1e-4


def samples_depend_only_on_the_seed(subject: Subject) -> None:
    """Two new datasets make the same samples in opposite orders, under other global generators."""
    found = []
    for turn, order in enumerate((subject.samples[:16], subject.samples[:16][::-1])):
        for seed_it in (random.seed, np.random.seed, torch.manual_seed):
            seed_it(turn)
        dataset = subject.load_dataset()
        found.append({i: dict(_leaves(make_batch(dataset, np.array([i]), subject.seed, 1))) for i in order.tolist()})
    for index, first in found[0].items():
        for key in (key for key in first if first[key] != found[1][index].get(key)):
            raise Failed(
                f"Sample {index} came with another {key} the second time. Draw only from the `rng` that item() gets, "
                "or in load_dataset from split.seed, and keep no state between calls."
            )


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}".lstrip("."))
    else:
        yield path, repr(value.tolist() if hasattr(value, "tolist") else value)


def padding_changes_no_loss(subject: Subject) -> None:
    subject.some(2)
    lengths = [subject.part([index]).batch["ntokens"] for index in subject.samples]
    short, long = subject.samples[np.argmin(lengths)], subject.samples[np.argmax(lengths)]
    if short == long:
        raise NotApplicable("all samples have one length, so there is no padding")
    replica = subject.replica()

    def sums(*samples: int) -> dict[str, float]:
        return {
            name: float(total) for name, (total, _) in subject.scores(replica, subject.part(samples)).losses.items()
        }

    def excess(first: int, second: int) -> str | None:
        together, apart = sums(first, second), (sums(first), sums(second))
        for name, total in together.items():
            expected = sum(each.get(name, 0.0) for each in apart)
            if not np.isclose(total, expected, rtol=_tolerance(subject), atol=1e-5):
                return f"{name} is {total:.6g} for the samples {first} and {second} together, and {expected:.6g} apart"
        return None

    if excess(long, long):
        raise NotApplicable("the loss is no sum over samples even without padding; see the next check")
    if found := excess(short, long):
        raise Failed(
            f"The {found}, and only together is one padded. Keep attention, pooling and the loss off the positions "
            "beyond src_lengths; padded targets are lmkit.IGNORE."
        )


def a_split_batch_gives_the_same_gradient(subject: Subject) -> None:
    samples, updater = subject.some(4), Updater(subject.cfg, subject.replica())
    updater.objective.train(not _draws_from_torch(subject, samples))

    def gradient(*groups: np.ndarray) -> Tensor:
        updater.objective.zero_grad()
        parts = list(map(subject.part, groups))
        totals, grads, _ = updater.gradient(parts, lambda: parts[0], 1.0, 0)
        count = max(mean.count for mean in totals.losses.read().values())
        return torch.cat([grad.flatten() for grad in grads]) / max(count, 1e-30)

    whole, split = gradient(samples), gradient(samples[:1], samples[1:])
    if (share := float((whole - split).norm() / whole.norm().clamp(min=1e-30))) > 10 * _tolerance(subject):
        raise Failed(
            f"The gradient of 4 samples changes by {share:.1%} when they come as 1 and 3. Return each loss as a sum "
            "with its count, never as a mean, and let no sample depend on its neighbours or on its padding."
        )


def _draws_from_torch(subject: Subject, samples: np.ndarray) -> bool:
    """Such dropout differs by batch, as it may, so the comparison is made without any."""
    replica = subject.replica()
    replica.objective.train()
    before = torch.get_rng_state()
    with keyed_dropout(subject.seed, 0, samples):
        subject.scores(replica, subject.part(samples))
    return subject.device.place.type != "cpu" or not torch.equal(before, torch.get_rng_state())


@torch.no_grad()
def a_causal_model_cannot_see_ahead(subject: Subject) -> None:
    if "causal" not in (subject.task.objective, hooks_of(subject.replica().objective.model).objective):
        raise NotApplicable("neither the task nor the model has the objective `causal`")
    longest = subject.samples[np.argmax(subject.dataset.sizes(subject.samples))]
    inputs = subject.device.put(subject.part([longest]).batch).get("net_input", {})
    if "src_tokens" not in inputs or inputs["src_tokens"].size(1) < 2:
        raise NotApplicable("it needs a net_input with src_tokens of two positions or more")
    tokens = inputs["src_tokens"]

    def outputs(tokens: Tensor) -> Tensor:  # from a new model, since it may have a memory
        return subject.replica().objective.model(**inputs | {"src_tokens": tokens})[0]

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
    updater = Updater(subject.cfg, subject.replica())
    objective, reached = updater.objective.train(), set()
    unreached = {name: parameter for name, parameter in objective.named_parameters() if parameter.requires_grad}
    for name, parameter in unreached.items():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: reached.add(name))
    for start in range(0, min(len(subject.samples), 64), 4):
        part = subject.part(subject.samples[start : start + 4])
        updater.gradient([part], lambda: part, 1.0, 0)  # noqa: B023
        if not (names := [name for name in unreached if name not in reached]):
            return
    raise Failed(
        f"No gradient reaches {', '.join(names[:6])}{f' and {len(names) - 6} more' * (len(names) > 6)}. Use them in "
        "the loss without detach(), remove them, or freeze them with requires_grad_(False)."
    )


def one_batch_can_be_overfitted(subject: Subject) -> None:
    """At the training's peak rate, without dropout."""
    updater, rate = Updater(subject.cfg, subject.replica()), max(subject.cfg.optimization.lr[0], _LEAST_RATE)
    part = _with_targets(subject, updater)
    updater.objective.begin_update = lambda updates: None  # type: ignore[method-assign]  # which would turn dropout on
    losses = []
    for update in range(_OVERFIT_UPDATES):
        losses.append(updater.update([part], lambda: part, rate * min((update + 1) / 10, 1), update).totals.loss())
        if losses[-1] < _OVERFIT_SHARE * losses[0]:
            return
    raise Failed(
        f"After {_OVERFIT_UPDATES} updates on one batch of {part.batch['nsentences']}, at a rate of {rate:g}, its loss "
        f"has gone only from {losses[0]:.3g} to {losses[-1]:.3g}. See that the output depends on the input, that the "
        "targets belong to it, and that --lr suits the model."
    )


def _with_targets(subject: Subject, updater: Updater) -> MicroBatch:
    parts = (subject.part(subject.samples[start : start + 4]) for start in range(0, len(subject.samples), 4))
    for part in parts:
        if any(count for _, count in subject.scores(updater.replica, part).losses.values()):
            return part
    raise Failed(f"None of {len(subject.samples)} samples has a target. See them with lmkit-inspect.")


def _tolerance(subject: Subject) -> float:
    return 1e-4 if subject.device.dtype == torch.float32 else 1e-2
