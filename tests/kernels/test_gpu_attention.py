"""What can be known of the GPU's attention without one, and with one, its results."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

from benchmarks.traffic import ByteCounter, count_update, like_an_h100
from lmkit import kernels
from lmkit.kernels import AttentionMask, DropoutState
from lmkit.kernels.attention import padded as padded_attention
from lmkit.kernels.attention.dispatch import plain_attend
from lmkit.kernels.attention.gpu import block_table, choose_kernel, flash_attend, flex_attend, visible_ranges

UNEVEN, EVEN, SHARED = np.array([0, 300, 300, 341]), np.array([0, 64, 128]), np.array([5, 0, 2])
PATTERNS = [
    AttentionMask(EVEN, 2, 2, causal=True),
    AttentionMask(UNEVEN, 2, 1),
    AttentionMask(UNEVEN, 2, 2, causal=True, window=20),
    AttentionMask(UNEVEN, 2, 2, window=20),
    AttentionMask(UNEVEN, 2, 1, window=20, shared=SHARED),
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
    out = flash_attend(qkv, pattern, DropoutState(0.1, np.zeros(341, np.uint32), 0))
    assert (out.shape, torch.autograd.grad(out.sum(), qkv)[0].shape) == ((341, 32), qkv.shape)


@pytest.fixture
def calls(monkeypatch):
    """For each call of torch's attention: whether it may take cuDNN, and whether it has grouped keys."""
    found, attention = [], F.scaled_dot_product_attention

    def recorded(q, k, *rest, **how):
        found.append((torch.backends.cuda.cudnn_sdp_enabled(), q.size(1) != k.size(1)))
        return attention(q, k, *rest, **how)

    monkeypatch.setattr(F, "scaled_dot_product_attention", recorded)
    return found


def test_only_batches_of_one_round_length_may_go_to_cudnn(calls):
    for lengths, window in (([256, 256], None), ([200, 200], None), ([256, 128], None), ([256, 256], 20)):
        pattern = AttentionMask(np.cumsum([0, *lengths]), 2, 2, window=window)
        padded_attention.fused_attend(inputs(pattern).to("meta"), pattern)
    rows = torch.empty(512, 64, device="meta")
    kernels.attend_globally(rows[:3, :32], rows, pattern._replace(shared=np.array([1, 2])))
    assert [takes_cudnn for takes_cudnn, _ in calls] == [True, False, False, False, False]
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("dtype", "generation", "pattern", "stays_grouped"),
    [
        (torch.bfloat16, 9, AttentionMask(EVEN, 4, 2, causal=True), True),
        (torch.float32, 9, AttentionMask(EVEN, 4, 2, causal=True), False),
        (torch.float16, 7, AttentionMask(EVEN, 4, 2, causal=True), False),
        (torch.bfloat16, 9, AttentionMask(UNEVEN, 4, 2), False),
        (torch.bfloat16, 9, AttentionMask(UNEVEN, 4, 2, window=20, shared=SHARED), False),
    ],
)
def test_keys_stay_grouped_only_for_flash_attention(calls, monkeypatch, dtype, generation, pattern, stays_grouped):
    monkeypatch.setattr(padded_attention, "cuda_generation", lambda device: generation)
    qkv, found = inputs(pattern).to(dtype), []
    for attend, rows in ((padded_attention.fused_attend, qkv.clone()), (plain_attend, qkv.double())):
        out = attend(rows.requires_grad_(), pattern)
        found.append([x.double() for x in (out, *torch.autograd.grad(out.square().sum(), rows))])
    assert [is_grouped for _, is_grouped in calls] == [stays_grouped]
    for ours, exact in zip(*found, strict=True):
        assert (ours - exact).norm() < (1e-5 if dtype == torch.float32 else 0.02) * exact.norm()


@pytest.mark.parametrize("pattern", PATTERNS[:2])
def test_the_backward_pass_joins_the_three_gradients_with_one_copy(pattern):
    qkv = inputs(pattern).to("meta", torch.bfloat16).requires_grad_()
    with like_an_h100():
        out = kernels.attend(qkv, pattern)
    with ByteCounter() as counter:
        torch.autograd.grad(out, qkv, torch.empty_like(out))
    del counter.counts["_flash_attention_backward"]
    assert +counter.counts == {"cat": 2 * qkv.nbytes}


def test_the_count_of_gpt2s_update_has_what_arithmetic_gives():
    parts, stream = count_update(), 65_536 * 768 * 2  # a bfloat16 tensor with a row for each token
    assert parts["embeddings and blocks"]["gelu"] == 12 * 2 * 4 * stream
    assert parts["embeddings and blocks"]["_flash_attention_forward"] == pytest.approx(12 * 4 * stream, rel=0.01)
    assert parts["clipping and AdamW"]["_fused_adamw_"] == 7 * 4 * 124_439_808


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
