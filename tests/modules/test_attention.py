"""A plugin's attention gives what its formula says: packed, in a window, from the cache, and with dropout."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lmkit
from lmkit.distributed.device import HOST
from lmkit.generation.cache_use import reason_against_cache
from lmkit.generation.next_logits import NextLogits
from lmkit.modules import keyed_dropout
from support import randomise

SPEC = lmkit.StackSpec(30, 40, 2, 16, 4, 24, kv_heads=2, causal=True, positions="rotary")
TOKENS = torch.randint(30, (3, 11), generator=torch.Generator().manual_seed(0))
LENGTHS = torch.tensor([11, 4, 7])


class Scaled(lmkit.Attention):
    def __init__(self, spec, index):
        super().__init__(spec, index)
        self.temperature = torch.nn.Parameter(torch.ones(spec.heads))

    def score_scale(self):
        return self.temperature.exp()


class Biased(lmkit.Attention):
    def __init__(self, spec, index):
        super().__init__(spec, index)
        self.table = torch.nn.Embedding(7, spec.heads)

    def score_bias(self, distances):
        return self.table(distances.clamp(-3, 3) + 3).T


class Normed(lmkit.Attention):
    def project(self, x, layout):
        queries, keys, values = super().project(x, layout)
        return F.normalize(queries, dim=-1), F.normalize(keys, dim=-1), values


class Sigmoid(Biased):
    def attend(self, queries, keys, values, context):
        return context.dropout(context.scores(queries, keys).sigmoid()) @ values


class Gated(lmkit.Attention):
    """Each query's own input gates its output."""

    def attend(self, queries, keys, values, context):
        return super().attend(queries, keys, values, context) * context.inputs[:, None, :, :1].sigmoid()


class Forgetting(lmkit.Attention):
    """The inputs between a key and its query lower their score."""

    supports_cache = False

    def attend(self, queries, keys, values, context):
        decay = F.logsigmoid(context.inputs[..., 0]).cumsum(1)[:, None]
        return (context.scores(queries, keys) + decay[..., None] - decay[..., None, :]).softmax(-1) @ values


class Shifted(lmkit.Attention):
    """Mixes each token with the one before, which the cache does not give it, and does not say so."""

    def project(self, x, layout):
        earlier = layout.pack(F.pad(layout.unpack(x), (0, 0, 1, -1)))
        return super().project(x + earlier, layout)


class OwnForward(lmkit.Attention):
    """Written without a thought of the cache."""

    def forward(self, x, layout, angles, dropout):
        queries, keys, values = (layout.unpack(each).transpose(1, 2) for each in self.project(x, layout))
        out = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        return layout.pack(out.transpose(1, 2).flatten(2))


def unfused(attention):
    """The same attention through the default `attend`, which the fused kernel otherwise stands for."""
    return type("Unfused", (attention,), {"attend": lambda self, *given: lmkit.Attention.attend(self, *given)})


def model_with(attention, **changes):
    spec = dataclasses.replace(SPEC, **changes)
    head = lmkit.VocabularyHead(spec, None, transform=False, bias=False)
    return randomise(lmkit.LanguageModel(lmkit.Stack(spec, attention=attention), head), std=0.3).eval()


def logits_and_gradients(model, **inputs):
    with keyed_dropout(1, 0, np.arange(3)):
        logits = model(TOKENS, LENGTHS, **inputs)[0]
    return [logits, *torch.autograd.grad(logits.sin().sum(), list(model.parameters()))]


def test_the_scale_and_the_bias_enter_the_scores_as_documented():
    class Both(Scaled, Biased):
        pass

    attention, x = randomise(Both(dataclasses.replace(SPEC, kv_heads=4, causal=False), 0)), torch.randn(6, 16)
    queries, keys, values = attention.qkv(x).view(6, 3, 4, 4).permute(1, 2, 0, 3)
    scores = queries @ keys.mT * attention.temperature.exp()[:, None, None]
    for query in range(6):
        for key in range(6):
            scores[:, query, key] += attention.table.weight[min(max(key - query, -3), 3) + 3]
    expected = (scores.softmax(-1) @ values).transpose(0, 1).flatten(1)
    torch.testing.assert_close(attention(x, lmkit.Layout.of(TOKENS[:1, :6], None), None, None), expected)


@pytest.mark.parametrize("attention", [lmkit.Attention, Scaled, Biased, Normed])
@pytest.mark.parametrize(
    "changes", [{}, {"causal": False, "window": 2}, {"attention_dropout": 0.3, "checkpoint_activations": True}]
)
def test_the_default_attend_equals_the_fused_kernel(attention, changes):
    restarts = torch.zeros(3, 11, dtype=torch.bool).index_fill(1, torch.tensor([5]), True)
    fused, plain = (
        logits_and_gradients(model_with(each, **changes).train(), src_restarts=restarts)
        for each in (attention, unfused(attention))
    )
    torch.testing.assert_close(fused, plain, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize(
    ("attention", "uses_cache"),
    [
        (Scaled, True),
        (Biased, True),
        (Normed, True),
        (Sigmoid, True),
        (Gated, True),
        (Forgetting, False),
        (Shifted, False),
        (OwnForward, False),
    ],
)
@torch.no_grad()
def test_generation_equals_full_passes(attention, uses_cache, window):
    model = model_with(attention, window=window)
    assert (reason_against_cache(model, HOST, [29]) is None) == uses_cache
    next_logits = NextLogits(model, HOST, 20, uses_cache=uses_cache)
    for step in range(5):
        texts = [TOKENS[0, : 6 + step].tolist(), TOKENS[1, : 1 + step].tolist()]
        expected = torch.stack([model(torch.tensor([text]))[0][0, -1] for text in texts])
        torch.testing.assert_close(next_logits(texts), expected, atol=1e-4, rtol=1e-4)


def test_the_inputs_follow_the_documents_of_a_sample():
    model, restarts = model_with(Forgetting), (torch.arange(11) == 4)[None]
    apart = torch.cat([model(part)[0] for part in TOKENS[:1].split([4, 7], dim=1)], dim=1)
    torch.testing.assert_close(model(TOKENS[:1], src_restarts=restarts)[0], apart)


@pytest.mark.parametrize(
    ("hook", "code", "message"),
    [
        ("score_bias", lambda self, distances: distances[:, None].float(), r"must be \[heads, distances\]"),
        ("project", lambda self, x, layout: (x, x, x), "They must be"),
        ("attend", lambda self, queries, keys, values, context: values.transpose(1, 2), "It must be"),
        ("attend", lambda self, queries, keys, values, context: values, r"context.dropout\(weights\)"),
    ],
)
def test_a_hooks_mistake_is_named(hook, code, message):
    model = model_with(type("Mine", (lmkit.Attention,), {hook: code}), attention_dropout=0.1).train()
    with pytest.raises(lmkit.UserError, match=message):
        model(TOKENS, LENGTHS)


def test_global_tokens_do_not_bypass_a_plugins_attention_silently():
    with pytest.raises(lmkit.UserError, match="global tokens would bypass"):
        model_with(Biased, causal=False, window=2)(TOKENS, LENGTHS, src_global=torch.tensor([1, 1, 1]))
