"""A deferred build gives the very weights of an ordinary one, and holds none of them until they are asked for."""

import copy

import pytest
import torch
from torch import nn

from lmkit.cli.arguments import Arguments
from lmkit.cli.train import LINE
from lmkit.interop import open_model
from lmkit.modules import deferred
from lmkit.modules.deferred import CannotDefer, Deferred, Materializer, deferring
from lmkit.training.launch import Origin, prepare, starting_objective
from support import TINY, make_data, prose, run, words
from support.every_task import PLUGINS, every_task


@pytest.fixture(autouse=True)
def _defer_small_tensors(monkeypatch):
    monkeypatch.setattr(deferred, "SMALLEST", 20)


def assert_same_when_deferred(build):
    torch.manual_seed(3)
    ordinary, draw = build(), torch.rand(1)
    torch.manual_seed(3)
    with deferring():
        model = build()
    assert torch.rand(1) == draw
    assert all(isinstance(each, Deferred) for each in model.parameters() if each.numel() >= 20)
    Materializer(model).fill(model)
    assert [type(each) for each in model.parameters()] == [nn.Parameter] * len(list(ordinary.parameters()))
    assert [each.requires_grad for each in model.parameters()] == [each.requires_grad for each in ordinary.parameters()]
    torch.testing.assert_close(model.state_dict(), ordinary.state_dict(), rtol=0, atol=0)
    return model


def builder(flags, pretrained=None):
    origin = Origin(None, None, pretrained and open_model(pretrained))
    arguments = Arguments(LINE, words(flags, "--cpu"))
    cfg, task, _ = prepare(arguments.settings(origin.inherited(arguments.early)), origin)
    return lambda: starting_objective(cfg, task, origin)


def test_every_task_and_family():
    commands = [f"{case[0]} {PLUGINS}" for case in every_task().values()]
    for arch in ("roberta", "bert_small --initialization local", "distilbert", "longformer_small"):
        commands.append(
            f"text --task masked_lm --arch {arch} {TINY} --encoder-attention-heads 2 --encoder-ffn-embed-dim 8"
        )
    commands.append(f"text --task masked_lm --arch bert_overlap {TINY} --encoder-layers 2 --encoder-attention-heads 2")
    for arch in ("gpt2", "transformer_lm"):
        sizes = "--decoder-layers 2 --decoder-embed-dim 16 --decoder-attention-heads 2 --decoder-ffn-embed-dim 8"
        commands.append(f"text --task language_modeling --arch {arch} {sizes}")
    for command in commands:
        assert_same_when_deferred(builder(command))


def test_fine_tuning_with_more_symbols_more_positions_and_a_new_head():
    make_data("data", prose(20), flags="--padding-factor 1")
    run(
        "train data --task masked_lm --arch roberta --encoder-attention-heads 2 --max-positions 16 --max-update 1", TINY
    )
    assert_same_when_deferred(builder("data --task bert_pretraining --tokens-per-sample 40", "checkpoints"))


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
        self.recurrent, self.table = nn.LSTM(8, 8), nn.Embedding(9, 8, padding_idx=1)
        self.out = nn.Linear(8, 9, bias=False)
        self.out.weight = self.table.weight
        self.teacher = copy.deepcopy(self.out).requires_grad_(False)
        nn.init.trunc_normal_(self.table.weight, std=0.5)
        self.table.weight.data[2:4] *= self.table.weight.abs().max().item()
        self.teacher.weight.data = self.teacher.weight.data.flip(0) + torch.randn(9, 8, generator=torch.Generator())
        self.register_buffer("mask", torch.ones(8, 8).tril())
        self.waves = torch.arange(40.0).sin()


def test_a_model_that_is_initialised_by_hand():
    model = assert_same_when_deferred(HandWritten)
    assert model.out.weight is model.table.weight
    assert (type(model.waves), model.waves[1]) == (torch.Tensor, torch.tensor(1.0).sin())


def test_a_deferred_model_takes_no_memory():
    with deferring():
        weight = nn.Parameter(torch.zeros(10**6, 10**6))
        weight.data[0].fill_(1)
    assert weight.shape == (10**6, 10**6)


def test_what_cannot_be_replayed_is_refused():
    constant = torch.ones(30)
    with pytest.raises(CannotDefer), deferring():
        torch.empty(30).copy_(constant)
        constant.zero_()
    with pytest.raises(CannotDefer), deferring():
        torch.empty(6, 5).t_()
