"""What can be known of the GPU's attention without one, and with one, its results."""

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from lmkit import kernels
from lmkit.kernels import Noise, Pattern
from lmkit.kernels.attention import plain_attend
from lmkit.kernels.gpu_attention import block_table, choose_kernel, flash_attend, flex_attend, visible_ranges

UNEVEN, EVEN, SHARED = np.array([0, 300, 300, 341]), np.array([0, 64, 128]), np.array([5, 0, 2])
PATTERNS = [
    Pattern(EVEN, 2, 2, causal=True),
    Pattern(UNEVEN, 2, 1),
    Pattern(UNEVEN, 2, 2, causal=True, window=20),
    Pattern(UNEVEN, 2, 2, window=20),
    Pattern(UNEVEN, 2, 1, window=20, shared=SHARED),
]


def inputs(pattern):
    return torch.randn(pattern.offsets[-1], (pattern.heads + 2 * pattern.kv_heads) * 16)


def test_the_choice_of_kernel():
    def chosen(dtype=torch.bfloat16, width=64, dropout=False, generation=9):
        return " ".join(choose_kernel(pattern, dtype, width, dropout, generation) for pattern in PATTERNS)

    assert chosen() == "padded flash flash flash flex"
    assert chosen(dropout=True) == "padded flash flash flash padded"
    assert chosen(torch.float32) == "padded padded flex flex flex"
    assert chosen(width=20) == chosen(generation=7) == "padded padded padded padded padded"


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("pattern", PATTERNS[2::2])
def test_flex_attention_sees_the_right_keys(pattern):
    qkv = inputs(pattern)
    torch.testing.assert_close(flex_attend(qkv, pattern, flex_attention), plain_attend(qkv, pattern))


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_table_lists_exactly_the_blocks_that_are_seen(pattern):
    pattern = pattern._replace(offsets=np.append(pattern.offsets[:-1], 352))
    sequence = np.repeat(np.arange(len(pattern.offsets) - 1), np.diff(pattern.offsets))
    places = np.arange(352) - pattern.offsets[sequence]
    seen = (pattern.is_near(places[:, None], places) | (places < pattern.shared_keys[sequence])) & (
        sequence[:, None] == sequence
    )
    assert (block_table(visible_ranges(pattern), 16) == seen.reshape(22, 16, 22, 16).any((1, 3))).all()


@pytest.mark.parametrize("pattern", PATTERNS[1:4])
def test_torchs_flash_operator_takes_the_call_and_has_a_gradient(pattern):
    qkv = inputs(pattern).to("meta", torch.bfloat16).requires_grad_()
    out = flash_attend(qkv, pattern, Noise(0.1, np.zeros(341, np.uint32), 0))
    assert (out.shape, torch.autograd.grad(out.sum(), qkv)[0].shape) == ((341, 32), qkv.shape)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_on_a_gpu_attention_equals_the_plain_one(pattern, dtype):
    exact = inputs(pattern).to(dtype).double().requires_grad_()
    ours, found = exact.detach().to("cuda", dtype).requires_grad_(), []
    for qkv in (ours, exact):
        out = kernels.attend(qkv, pattern)
        found.append([x.double().cpu() for x in (out, *torch.autograd.grad(out.square().sum(), qkv))])
    torch.testing.assert_close(*found, atol=0.1 if dtype == torch.bfloat16 else 5e-3, rtol=0.03)
