"""Each fast path against the plain version in float64, gradients included."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lmkit import kernels
from lmkit.kernels import AttentionMask, DropoutState, matmul, native
from lmkit.kernels.attention.dispatch import plain_attend
from lmkit.kernels.attention.padded import biased_attend, fused_attend
from lmkit.kernels.dropout import keep_mask
from lmkit.kernels.vocabulary_loss import one_pass_vocabulary_loss, plain_vocabulary_loss, recomputed_vocabulary_loss


@pytest.fixture(params=native.choices())
def build(request, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(matmul, "IS_OWN", request.param != "baseline")  # so both kinds of product run on any CPU
    with native.use_kernels(request.param):
        yield


def noise(rows, p=0.3, site=2):
    return DropoutState(p, np.random.default_rng(0).integers(2**32, size=rows, dtype=np.uint32), site)


def with_gradients(function, inputs, dtype):
    inputs = [x.detach().to(dtype).requires_grad_() for x in inputs]
    out = function(*inputs)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return [out, *torch.autograd.grad((out * weights).sum(), inputs)]


def agree(function, *inputs, plain=None, tolerance=2e-5):
    """No compiled kernel takes float64, so that selects the plain version."""
    fast, exact = with_gradients(function, inputs, torch.float32), with_gradients(plain or function, inputs, float)
    for ours, theirs in zip(fast, exact, strict=True):
        torch.testing.assert_close(ours.double(), theirs, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("p", [0, 0.3])
@pytest.mark.parametrize(
    ("lengths", "heads", "kv_heads", "dim"),
    [([1], 1, 1, 2), ([5, 0, 17, 48], 3, 3, 7), ([49, 131], 4, 2, 32), ([97, 16], 3, 1, 40)],
)
def test_attention(build, lengths, heads, kv_heads, dim, causal, p):
    offsets, rows = np.cumsum([0, *lengths]), sum(lengths)
    how = (AttentionMask(offsets, heads, kv_heads, causal), noise(rows, p) if p else None)
    agree(lambda qkv: kernels.attend(qkv, *how), torch.randn(rows, (heads + 2 * kv_heads) * dim))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [[6, 6], [9, 0, 2]])
def test_torchs_fused_attention_equals_the_plain_one(lengths, causal):
    how = (AttentionMask(np.cumsum([0, *lengths]), 4, 2, causal),)
    qkv = torch.randn(sum(lengths), 8 * 8)
    agree(lambda x: fused_attend(x, *how), qkv, plain=lambda x: plain_attend(x, *how))


@pytest.mark.parametrize(("causal", "shared"), [(True, None), (False, None), (False, [1, 5]), (False, [70, 0])])
@pytest.mark.parametrize("window", [0, 3, 50, 999])
def test_attention_in_a_window(build, window, causal, shared):
    pattern = AttentionMask(np.array([0, 270, 275]), 2, 1, causal, window, shared and np.array(shared))
    agree(lambda x: kernels.attend(x, pattern, noise(275)), torch.randn(275, 32))
    agree(lambda x: fused_attend(x, pattern), torch.randn(275, 32), plain=lambda x: plain_attend(x, pattern))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 20])
def test_attention_with_a_bias_by_distance(build, causal, window):
    mask = AttentionMask(np.array([0, 110, 110, 117]), 4, 2, causal, window)
    qkv, table = torch.randn(117, 64), torch.randn(4, 2 * 110 - 1)
    agree(lambda x, bias: kernels.attend(x, mask, noise(117), bias), qkv, table, tolerance=5e-5)
    on_a_gpu, plain = (lambda x, bias, f=f: f(x, mask, None, bias) for f in (biased_attend, plain_attend))
    agree(on_a_gpu, qkv, table, plain=plain, tolerance=5e-5)


def test_global_attention_is_full_attention_whose_dropout_ignores_the_batch(build):
    qkv, rows = torch.randn(30, 24), [0, 1, 2, 19]
    both, alone = (
        AttentionMask(np.array(at), 2, 2, shared=np.array(n)) for at, n in (([0, 19, 30], [3, 1]), ([0, 11], [1]))
    )
    q, kv, drop = qkv[rows, :8], qkv[:, 8:], noise(4)
    torch.testing.assert_close(kernels.attend_globally(q, kv, both), plain_attend(qkv, both)[rows])
    torch.testing.assert_close(kernels.attend_globally(q, kv, both, noise(4, 0)), plain_attend(qkv, both)[rows])
    dropped = kernels.attend_globally(q, kv, both, drop)
    assert not torch.allclose(dropped, kernels.attend_globally(q, kv, both))
    torch.testing.assert_close(
        dropped[3:], kernels.attend_globally(q[3:], kv[19:], alone, drop._replace(keys=drop.keys[3:]))
    )


def test_attention_survives_large_scores(build):
    agree(lambda x: kernels.attend(x, AttentionMask(np.array([0, 20]), 1, 1)), torch.randn(20, 24) * 8, tolerance=2e-3)


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "relu", "relu_squared", "silu"])
@pytest.mark.parametrize("gated", [False, True])
def test_activation(build, name, gated):
    x = torch.randn(9, 38) * 3
    x[0, :4] = torch.tensor([-200, 200, -20, 20])
    agree(lambda x: kernels.activate(x, name, gated), x, tolerance=1e-4)


@pytest.mark.parametrize("shape", [(1, 5), (150, 37), (0, 4)])
def test_rms_norm(build, shape):
    agree(lambda x, gain: kernels.rms_norm(x, gain, 0.01), torch.randn(shape), torch.randn(shape[1]))


@pytest.mark.parametrize(("rows", "heads", "dim", "rest"), [(1, 1, 2, 0), (150, 3, 37, 5), (70, 4, 32, 64)])
def test_rms_norm_of_each_head(build, rows, heads, dim, rest):
    inputs = torch.randn(rows, heads * dim + rest), torch.randn(heads, dim)
    agree(lambda x, gains: kernels.rms_norm_heads(x, gains, 0.01), *inputs, tolerance=1e-4)


def test_a_kernel_refuses_a_tensor_of_another_type_or_shape():
    x = torch.randn(30, 8)
    for gain in (torch.ones(8, dtype=torch.float64), torch.ones(9), torch.ones(8, device="meta")):
        with native.use_kernels("baseline"), pytest.raises(ValueError, match="kernel"):
            native.call("rms_norm", x, gain, None, torch.empty_like(x), None, 8, 0.01)


@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 3, 1), (2, 64, 8), (7, 300, 251)])
def test_a_linear_layer_on_few_rows(build, rows, depth, width):
    x, weight = torch.randn(rows, depth), torch.randn(width, depth)
    for bias in (None, torch.randn(width)):
        with torch.inference_mode():
            torch.testing.assert_close(kernels.linear(x, weight, bias), F.linear(x, weight, bias), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 1, 1), (5, 7, 33), (103, 531, 70), (50, 30, 811), (0, 4, 4)])
def test_a_linear_layer(build, rows, depth, width):
    inputs = [torch.randn(rows, depth), torch.randn(width, depth) / depth**0.5]
    agree(kernels.linear, *inputs, torch.randn(width), tolerance=1e-4)
    agree(lambda x, weight: kernels.linear(x[:, 1:], weight[:, 1:], None), *inputs, tolerance=1e-4)


@pytest.mark.parametrize("name", native.choices()[:-1])
def test_products_of_any_shape_and_order_are_right_and_ignore_the_threads(name, monkeypatch):
    monkeypatch.setattr(matmul, "IS_OWN", True)
    rng = np.random.default_rng(0)
    for sizes in rng.choice([1, 5, 6, 31, 49, 257, 400, 800], (40, 3)).tolist():
        a, b = (
            torch.randn(shape[::-1]).T if rng.random() < 0.5 else torch.randn(shape) for shape in (sizes[:2], sizes[1:])
        )
        before, found = torch.randn(sizes[::2]), []
        for threads in (3, 1):
            torch.set_num_threads(threads)
            with native.use_kernels(name):
                found.append(matmul.product(a, b, out=before.clone(), add=True))
        assert torch.equal(*found)
        torch.testing.assert_close(found[0], before + a @ b, atol=1e-3, rtol=1e-4)


def test_the_loss_in_bfloat16_is_near_the_exact_one():
    torch.manual_seed(0)
    targets, inputs = torch.randint(67, (20,)), [torch.randn(20, 12), torch.randn(67, 12) / 3, torch.randn(67)]
    for given in (inputs, inputs[:2]):
        agree(
            lambda x, weight, bias=None: one_pass_vocabulary_loss(x, weight, bias, targets, 8, torch.bfloat16),
            *given,
            plain=lambda x, weight, bias=None: plain_vocabulary_loss(x, weight, bias, targets),
            tolerance=0.03,
        )


@pytest.mark.parametrize("p", [0.1, 1.0])
def test_dropout(build, p):
    agree(lambda x, y: kernels.dropout_add(x, y, noise(11, p)), torch.randn(11, 37), torch.randn(11, 37))
    agree(lambda x: kernels.dropout_add(x, None, noise(11, p)), torch.randn(11, 37))


def test_dropout_keeps_its_share_and_is_uncorrelated():
    mask, other_site = (keep_mask(noise(2000, 0.1, site), 256).float() for site in (0, 1))
    assert mask.mean() == pytest.approx(0.9, abs=0.002)
    for a, b in ((mask, other_site), (mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1])):
        assert abs(np.corrcoef(a.flatten(), b.flatten())[0, 1]) < 0.006


@pytest.mark.parametrize("dim", [2, 6, 64])
def test_rotary(build, dim):
    angles = kernels.rotary_angles(torch.tensor([0, 1, 2, 0, 1]), dim, 10000.0)
    agree(lambda x: kernels.rotate(x, angles, 3), torch.randn(5, 4 * dim))


@pytest.mark.parametrize(("rows", "symbols"), [(1, 3), (37, 101), (1100, 67), (0, 5)])
@pytest.mark.parametrize("biased", [False, True])
def test_vocabulary_loss(build, rows, symbols, biased):
    targets = torch.randint(symbols, (rows,))
    inputs = [torch.randn(rows, 12), torch.randn(symbols, 12), torch.randn(symbols)][: 2 + biased]
    agree(
        lambda hidden, weight, bias=None: kernels.vocabulary_loss(hidden, weight, bias, targets),
        *inputs,
        plain=lambda hidden, weight, bias=None: F.cross_entropy(
            F.linear(hidden, weight, bias), targets, reduction="sum"
        ),
        tolerance=2e-4,
    )


def test_the_recomputed_loss_equals_the_plain_one():
    targets = torch.randint(9, (20,))
    agree(
        lambda hidden, weight: recomputed_vocabulary_loss(hidden, weight, None, targets, rows=6),
        torch.randn(20, 4),
        torch.randn(9, 4),
        plain=lambda hidden, weight: plain_vocabulary_loss(hidden, weight, None, targets),
    )


def test_a_target_outside_the_vocabulary_is_an_error(build):
    with pytest.raises((ValueError, IndexError)):
        kernels.vocabulary_loss(torch.randn(2, 4), torch.randn(5, 4), None, torch.tensor([1, 5]))


def test_nan_is_not_hidden(build):
    x = torch.randn(4, 24)
    x[1, 0] = torch.nan
    assert kernels.attend(x, AttentionMask(np.array([0, 4]), 1, 1))[1].isnan().all()
    assert all(
        kernels.activate(x, name)[1, 0].isnan() for name in ("gelu", "gelu_tanh", "relu", "relu_squared", "silu")
    )
    assert kernels.vocabulary_loss(x, torch.randn(5, 24), None, torch.arange(4)).isnan()


def test_the_number_of_threads_changes_no_bit_of_attention():
    qkv, results = torch.randn(150, 96), []
    for threads in (3, 1):
        torch.set_num_threads(threads)
        attend = lambda x: kernels.attend(x, AttentionMask(np.array([0, 60, 150]), 4, 4), noise(150))  # noqa: E731
        results.append(with_gradients(attend, [qkv], torch.float32))
    assert all(map(torch.equal, *results))
