import json

import pytest
import torch

from lmkit.optim.adam import AdamConfig, adam
from lmkit.optim.adamw import AdamWConfig, adamw
from lmkit.optim.lr_schedulers.fixed import Fixed, FixedConfig
from lmkit.optim.lr_schedulers.wsd import WarmupStableDecay, WarmupStableDecayConfig
from support import fairseq, reference_cases

STEPS = """
torch.manual_seed(0)
layer = torch.nn.Linear(3, 2)
layer.weight.data, layer.bias.data = torch.arange(6.0).reshape(2, 3) / 7, torch.ones(2)
optimizer = make(layer)
for step in range(12):
    for parameter in layer.parameters():
        parameter.grad = torch.sin(parameter.data * (step + 1)) * 1e-3
    optimizer.param_groups[0]["lr"] = 0.01
    optimizer.step()
result = torch.cat([layer.weight.flatten(), layer.bias]).tolist()
"""


@pytest.mark.parametrize("case", reference_cases("schedules/rates.json"))
def test_the_logged_and_the_applied_rates_are_fairseqs(case, train, monkeypatch):
    applied, step = [], torch.optim.AdamW.step
    monkeypatch.setattr(
        torch.optim.AdamW, "step", lambda self: (applied.append(self.param_groups[0]["lr"]), step(self))
    )
    rows = train(case["flags"], "--no-save").rows("train")
    assert [row["lr"] for row in rows] == pytest.approx(case["logged"], rel=1e-5)
    assert applied == pytest.approx(case["applied"], rel=1e-9)


@pytest.mark.fairseq
def test_adam_is_fairseqs_where_epsilon_and_decay_matter():
    scope = {"torch": torch, "make": lambda layer: adam(AdamConfig((0.9, 0.98), 1e-3, 0.1), layer)}
    exec(STEPS, scope)
    make = "make = lambda layer: Adam(layer.parameters(), betas=(0.9, 0.98), eps=1e-3, weight_decay=0.1)"
    program = f"import torch\nfrom fairseq.optim.adam import Adam\n{make}\n{STEPS}\nprint(result)"
    with open("steps.py", "w") as stream:  # noqa: PTH123
        stream.write(program)
    assert scope["result"] == pytest.approx(json.loads(fairseq("python", "steps.py").splitlines()[-1]), abs=1e-6)


def test_adamw_decays_matrices_only():
    layer = torch.nn.Linear(2, 2)
    weight, bias = layer.weight.detach().clone(), layer.bias.detach().clone()
    optimizer = adamw(AdamWConfig(weight_decay=100.0), layer)
    (0 * layer(torch.ones(2)).sum()).backward()
    optimizer.step()
    torch.testing.assert_close(layer.weight, weight * 0.9)
    assert torch.equal(layer.bias, bias)


def test_warmup_stable_decay():
    schedule = WarmupStableDecay(WarmupStableDecayConfig(warmup_updates=2), [1.0], total=10)
    assert [schedule.rate(n, 1) for n in range(12)] == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0, 0]
    assert WarmupStableDecay(WarmupStableDecayConfig(), [1.0], total=None).rate(10**6, 1) == 1


def test_a_fixed_rate_for_each_epoch():
    schedule = Fixed(FixedConfig(warmup_updates=2), [1.0, 0.25], None)
    assert [schedule.rate(n, epoch) for n, epoch in [(0, 1), (1, 1), (5, 2), (9, 7)]] == [0.5, 1, 0.25, 0.25]


def test_a_decay_ends_at_exactly_zero():
    for total in range(60, 200):
        assert WarmupStableDecay(WarmupStableDecayConfig(), [3e-3], total=total).rate(total, 1) == 0
