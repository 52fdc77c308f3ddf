import math

import numpy as np
import pytest
import torch

import lmkit
from lmkit.config.resolve import TRAINING, resolve
from lmkit.config.settings import settings_from
from lmkit.data.loading.loader import MicroBatch
from lmkit.distributed.device import HOST, Device
from lmkit.distributed.group import Group
from lmkit.distributed.replicas import Replica
from lmkit.training.objective import Objective
from lmkit.training.updater import Updater

SUMS, COUNTS = torch.tensor([2.0, 90.0]), torch.tensor([1, 9])


class OneTerm(lmkit.Criterion):
    def forward(self, model, batch):
        return lmkit.Scores(
            {"loss": lmkit.Mean(model.weight[0, 0] * SUMS[batch["id"]].sum(), COUNTS[batch["id"]].sum())}
        )


class TwoTerms(OneTerm):
    """Only sample 0 has targets of the second term."""

    def counts(self, batch):
        return {"loss": COUNTS[batch["id"]].sum(), "order": 4 * (0 in batch["id"])}

    def forward(self, model, batch):
        self.weights["order"] = 0.5
        second = lmkit.Mean(model.weight[0, 0] * 12 * (0 in batch["id"]), 4 * (0 in batch["id"]))
        return lmkit.Scores(super().forward(model, batch).losses | {"order": second})


def updater(criterion, device=HOST, **options):
    cfg = resolve(TRAINING, settings_from({"task": "masked_lm", "clip_norm": 0, **options}, "test")).config()
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    made = Updater(cfg, Replica(Objective(model, criterion(None, None)), device, Group()))
    made.optimizer = torch.optim.SGD(model.parameters())
    return made


def step(made, *groups):
    """The outcome, and the gradient that was applied."""
    batches = [{"id": np.array(ids), "ntokens": 1, "nsentences": len(ids)} for ids in groups]
    before = made.objective.model.weight.item()
    return made.update(
        [MicroBatch(batch, None, None) for batch in batches], None, 1.0, 0
    ), before - made.objective.model.weight.item()


@pytest.mark.parametrize(("criterion", "expected"), [(OneTerm, 9.2), (TwoTerms, 9.2 + 0.5 * 3)])
@pytest.mark.parametrize("groups", [[[0, 1]], [[0], [1]], [[1], [0]]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_batch_gives_one_loss_and_gradient_however_it_is_split(criterion, expected, groups, dtype):
    outcome, gradient = step(updater(criterion, Device(HOST.place, dtype)), *groups)
    assert (outcome.totals.loss(), gradient) == pytest.approx((expected, expected))
    assert outcome.totals.log_row()["loss"] == pytest.approx(expected / math.log(2))


def test_a_term_may_have_no_targets():
    outcome, gradient = step(updater(TwoTerms), [1])
    assert (outcome.totals.loss(), gradient) == pytest.approx((10, 10))


def test_clipping_follows_normalisation():
    outcome, gradient = step(updater(OneTerm, clip_norm=2), [0], [1])
    assert (outcome.totals.log_row()["gnorm"], gradient) == pytest.approx((9.2, 2))


@pytest.mark.parametrize(("counts", "message"), [(None, "must implement counts"), ({"loss": 3}, "must agree")])
def test_a_criterion_that_miscounts_is_told(counts, message):
    with pytest.raises(lmkit.UserError, match=message):
        step(updater(type("Faulty", (TwoTerms,), {"counts": lambda self, batch: counts})), [0, 1])


def test_the_loss_scale_halves_on_overflow_and_doubles_after_its_window():
    made = updater(OneTerm, Device(HOST.place, torch.float16), fp16_init_scale=2.0**127, fp16_scale_window=2)
    history = []
    for _ in range(4):
        outcome, gradient = step(made, [0])
        history.append((outcome.status, gradient, math.log2(made.loss_scale.value)))
    assert history == [("overflow", 0, 126), ("applied", 2, 126), ("applied", 2, 127), ("overflow", 0, 126)]
