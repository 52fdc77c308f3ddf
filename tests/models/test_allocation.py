"""A model that memory cannot hold gets a message before the memory is used."""

import pytest
import torch

import lmkit
from lmkit.modules import allocation
from support import refusal, run


@pytest.mark.parametrize(
    "flags",
    [
        "masked_lm --encoder-embed-dim 1000000",
        "masked_lm --arch roberta --max-positions 1000000000000",
        "masked_lm --encoder-layers 4096 --encoder-embed-dim 8192",
        "language_modeling --decoder-embed-dim 1000000",
        f"language_modeling --arch gpt2 --decoder-ffn-embed-dim {10**15}",
        "language_modeling --arch transformer_lm --decoder-output-dim 100000000000000",
    ],
)
def test_a_huge_model_is_refused(data, flags):
    assert "Make the model smaller" in refusal("train", data, "--cpu --no-save --task", flags)


def test_training_needs_room_for_gradients_and_optimizer_state(train, data, monkeypatch):
    train("--max-update 1")
    weights = sum(each.nbytes for each in lmkit.load("checkpoints").model.parameters())
    monkeypatch.setattr(allocation, "free_memory", lambda: 3 * weights // 2)
    run("validate", data, "--cpu --path checkpoints")
    assert "gradients and optimizer state need" in train("--max-update 2", status=2).err


def test_the_parameters_of_any_module_count(monkeypatch):
    monkeypatch.setattr(allocation, "free_memory", lambda: 100_000)
    with allocation.limited_parameters():
        torch.nn.Sequential(torch.nn.Linear(100, 100), torch.nn.Linear(100, 100), torch.nn.LazyLinear(9))
    with pytest.raises(lmkit.UserError, match="weights need"), allocation.limited_parameters():
        torch.nn.ModuleList(torch.nn.Linear(100, 100) for _ in range(3))
