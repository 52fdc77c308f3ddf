"""`lmkit-plugin check` on a model whose output projections and head start at zero, and so hide its attention."""

import pytest
import torch
from torch import nn

from lmkit.checks.zero_weights import fill_zeros
from support import run

FLAGS = "--task language_modeling --sample-break-mode eos --batch-size 4 --cpu --log-format json"
PLUGIN = """
import os
import lmkit, torch
import torch.nn.functional as F

class Leaky(lmkit.Attention):
    def attend(self, queries, keys, values, context):
        return context.dropout((queries @ keys.mT * context.scale).softmax(-1)) @ values

class Shifted(lmkit.Attention):
    def project(self, x, layout):
        return super().project(x + layout.pack(F.pad(layout.unpack(x), (0, 0, 1, -1))), layout)

class ByRank(lmkit.Attention):
    def project(self, x, layout):
        return super().project(x * (1 + int(os.environ.get("RANK", 0))), layout)

def register(name, attention):
    @lmkit.register_model(name)
    class Zeroed(lmkit.LanguageModel):
        objective = "causal"

        def __init__(self, cfg, task):
            spec = lmkit.StackSpec(len(task.dictionary), 1024, 1, 16, 2, 16, causal=True)
            head = lmkit.VocabularyHead(spec, None, transform=False, bias=False)
            super().__init__(lmkit.Stack(spec, attention=attention), head)
            for layer in (self.stack.blocks[0].attention.out, self.stack.blocks[0].down, self.head):
                for parameter in layer.parameters():
                    torch.nn.init.zeros_(parameter)

for name, attention in dict(sound=lmkit.Attention, leaky=Leaky, shifted=Shifted, by_rank=ByRank).items():
    register(f"zeroed_{name}", attention)
"""


@pytest.fixture(scope="module")
def check(data, tmp_path_factory):
    plugin = tmp_path_factory.mktemp("zeroed") / "zeroed.py"
    plugin.write_text(PLUGIN)

    def rows(arch, only):
        return run(
            "plugin check", data, "--user-dir", plugin, FLAGS, f"--arch {arch} --only {only}", status=None
        ).rows()

    return rows


def test_a_sound_model_passes(check):
    rows = check("zeroed_sound", "padding,split,causal,generation,gradients,overfit,device,resume,ranks")
    assert [(row["result"], row["detail"]) for row in rows] == [("ok", "")] * 9


@pytest.mark.parametrize(
    ("arch", "name", "result", "detail"),
    [
        ("leaky", "causal", "FAILED", "Mask the attention"),
        ("leaky", "padding", "FAILED", "only together is one padded"),
        ("leaky", "split", "FAILED", "Padding changes the loss"),
        ("leaky", "generation", "FAILED", "other logits than a forward pass"),
        ("shifted", "generation", "ok", "other logits from a cache"),
        ("by_rank", "ranks", "FAILED", "In update 1"),
    ],
)
def test_a_fault_behind_zero_weights_is_found(check, arch, name, result, detail):
    (row,) = check(f"zeroed_{arch}", name)
    assert (row["result"], detail in row["detail"]) == (result, True), row


def test_only_the_zeros_that_training_would_change_are_filled():
    identity, frozen, embedding = nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False), nn.Embedding(4, 3, 1)
    nn.init.eye_(identity.weight)
    nn.init.zeros_(frozen.weight)
    nn.init.zeros_(embedding.weight)
    fill_zeros(nn.ModuleList([identity, frozen, embedding]))
    assert identity.weight.all() and torch.equal(identity.weight.diagonal(), torch.ones(3))
    assert not frozen.weight.any()
    assert embedding.weight.any(1).tolist() == [True, False, True, True]
