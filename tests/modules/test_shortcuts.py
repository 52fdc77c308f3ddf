"""The stack's shortcuts give what its plain passes give, and step aside for hooks."""

import dataclasses

import numpy as np
import pytest
import torch

from lmkit.kernels import native
from lmkit.modules import KeyValueCache, Layout, Stack, StackSpec, keyed_dropout

pytestmark = pytest.mark.skipif(not native.is_on(), reason="the compiled kernels are off")

SIZES = StackSpec(50, 40, 2, 24, 4, 37)
LLAMA = dataclasses.replace(
    SIZES, causal=True, gated=True, activation="silu", bias=False, norm="rms", positions="rotary"
)


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, call = [], native.call
    monkeypatch.setattr(native, "call", lambda name, *arguments: (calls.append(name), call(name, *arguments)))
    return calls


def random_stack(spec):
    torch.manual_seed(0)
    stack = Stack(spec)
    for parameter in stack.parameters():
        torch.nn.init.normal_(parameter, mean=parameter.ndim == 1, std=0.2)
    return stack


def step_by_step(stack, tokens):
    cache = KeyValueCache(len(tokens), tokens.size(1))
    with torch.inference_mode():
        stack(tokens[:, :2], Layout.of(tokens[:, :2], None, cache=cache))
        steps = [stack(column, Layout.of(column, None, cache=cache)) for column in tokens[:, 2:].split(1, dim=1)]
    return torch.stack(steps, dim=1)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"qk_norm": True, "kv_heads": 2, "head_dim": 10},
        {"qkv_bias": True, "window": [3, None]},
        {"gated": False, "activation": "relu_squared", "positions": "learned", "norm_eps": 0.1},
    ],
)
def test_a_fused_step_equals_the_full_pass(changes, kernel_calls):
    stack, tokens = random_stack(dataclasses.replace(LLAMA, **changes)), torch.randint(50, (3, 30))
    found = step_by_step(stack, tokens)
    assert kernel_calls.count("block_step") == 2 * 28
    expected = stack.double()(tokens, Layout.of(tokens, None)).view(3, 30, -1)[:, 2:]
    torch.testing.assert_close(found.double(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("changes", [{"bias": True}, {"norm": "layer"}, {"first_norm": False}, {"pre_norm": False}])
def test_other_designs_keep_their_own_steps(changes):
    stack, tokens = random_stack(dataclasses.replace(LLAMA, **changes)), torch.randint(50, (2, 6))
    expected = stack(tokens, Layout.of(tokens, None)).view(2, 6, -1)[:, 2:]
    torch.testing.assert_close(step_by_step(stack, tokens), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["", "attention", "attention.qkv", "attention.key_norm", "ffn_norm", "down"])
def test_a_hook_changes_generation_as_it_changes_the_full_pass(name, kernel_calls):
    stack, tokens = random_stack(dataclasses.replace(LLAMA, qk_norm=True)), torch.randint(50, (2, 6))
    before = step_by_step(stack, tokens)
    stack.blocks[0].get_submodule(name).register_forward_hook(lambda module, inputs, output: -output)
    kernel_calls.clear()
    found = step_by_step(stack, tokens)
    assert kernel_calls.count("block_step") == 4  # the other block's
    assert not torch.allclose(found, before, atol=0.01)
    expected = stack(tokens, Layout.of(tokens, None)).view(2, 6, -1)[:, 2:]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rows", [[0, 5, 8, 9, 17], [17, 3, 3, 0], []])
@pytest.mark.parametrize("changes", [{}, {"positions": "rotary", "bias": False, "pre_norm": False}])
def test_the_last_block_computes_only_the_wanted_queries(rows, changes, kernel_calls):
    stack = random_stack(dataclasses.replace(SIZES, attention_dropout=0.3, ffn_output_dropout=0.2, **changes))
    tokens, lengths, rows = torch.randint(50, (4, 9)), torch.tensor([9, 0, 4, 7]), torch.tensor(rows, dtype=torch.long)
    restarts = (torch.arange(9) == 6).expand(4, 9)
    with keyed_dropout(1, 1, np.arange(4)):
        layout = Layout.of(tokens, lengths, training=True, restarts=restarts)
    few, whole = stack(tokens, layout, rows), stack(tokens, layout)[rows]
    assert kernel_calls.count("cross_attention") == 1
    torch.testing.assert_close(few, whole, atol=1e-5, rtol=1e-4)
    gradients = (torch.autograd.grad(out.sin().sum(), list(stack.parameters())) for out in (few, whole))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_hook_on_the_last_attention_sees_every_token():
    stack, tokens, seen = random_stack(SIZES), torch.randint(50, (2, 9)), []
    stack.blocks[-1].attention.qkv.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    stack(tokens, Layout.of(tokens, None), torch.tensor([3]))
    assert seen == [18]
