"""The vocabulary loss as a GPU computes it, run on the CPU with real values and counted on the `meta` device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.traffic import ByteCounter
from lmkit.kernels import matmul, native, use_compiler, vocabulary_loss
from lmkit.kernels.cross_entropy import cross_entropy, gradient_scale
from lmkit.kernels.hardware import has_float32_products
from lmkit.kernels.vocabulary_loss import one_pass_vocabulary_loss, plain_vocabulary_loss

HALVES = [torch.bfloat16, torch.float16]
META = torch.device("meta")
counts_on_meta = pytest.mark.skipif(
    not has_float32_products(META, torch.bfloat16), reason="this torch has no out_dtype on the meta device"
)


class Float32Products(TorchDispatchMode):
    """`out_dtype`, which torch has only on CUDA, with CUDA's checks of the dtypes."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._overloadname not in ("dtype", "dtype_out") or func.overloadpacket.__name__ not in ("mm", "addmm"):
            return func(*args, **(kwargs or {}))
        *before, a, b, dtype = args
        assert a.dtype == b.dtype in HALVES
        assert all(x.dtype == dtype == torch.float32 and len(x) > 1 for x in before)
        self.calls.append(func.name())
        result = sum(before) + a.float() @ b.float()
        return kwargs["out"].copy_(result) if kwargs else result


@pytest.fixture
def float32_products(monkeypatch):
    monkeypatch.setattr(matmul, "has_float32_products", lambda device, dtype: True)
    with Float32Products() as mode:
        yield mode


def distance(ours, exact):
    return float((ours.double() - exact).norm() / exact.norm())


def with_gradients(function, inputs, dtype, scale=1.0):
    inputs = [x.to(dtype).requires_grad_() for x in inputs]
    loss = function(*inputs)
    return [loss.detach(), *torch.autograd.grad(loss * scale, inputs)]


def problem(dtype, biased=True):
    """Inputs that `dtype` holds exactly, and targets."""
    torch.manual_seed(0)
    inputs = [torch.randn(50, 12), torch.randn(67, 12) / 3, torch.randn(67)]
    return [x.to(dtype) for x in (inputs if biased else inputs[:2])], torch.randint(67, (50,))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("lead", [-200, -30, 0, 12, 18])
def test_each_row_is_accurate_however_likely_its_target_is(backend, dtype, lead):
    """With a lead of 12 the target's probability rounds to 1 in bfloat16, and with -200 to 0 in float32."""
    torch.manual_seed(0)
    logits, targets = torch.randn(6, 300), torch.randint(300, (6,))
    logits[torch.arange(6), targets] += lead
    exact = logits.to(dtype).double().requires_grad_()
    expected = torch.nn.functional.cross_entropy(exact, targets, reduction="none")
    expected.sum().backward()
    torch._dynamo.reset()
    with native.use_kernels("plain"), use_compiler(backend):
        losses, gradient, factors = cross_entropy(logits.to(dtype, copy=True), targets, True)
        alone = cross_entropy(logits.to(dtype, copy=True), targets, False)
    assert alone.gradient is None
    assert torch.equal(alone.losses, losses)
    assert ((losses - expected).abs() < 0.005 * expected.clamp(max=1) + 1e-6).all()
    found = gradient.double() * (1 if factors is None else factors) / gradient_scale(dtype)
    assert ((found - exact.grad).norm(dim=1) < 0.01 * exact.grad.norm(dim=1) + 1e-6).all()


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("biased", [False, True])
def test_one_pass_with_float32_sums_equals_the_plain_loss(float32_products, backend, dtype, biased):
    inputs, targets = problem(dtype, biased)

    def ours(hidden, weight, bias=None):
        with use_compiler(backend):
            return one_pass_vocabulary_loss(hidden, weight, bias, targets, 16, dtype)

    exact = with_gradients(lambda x, w, b=None: plain_vocabulary_loss(x, w, b, targets), inputs, float, 1024.0)
    for found, expected in zip(with_gradients(ours, inputs, torch.float32, 1024.0), exact, strict=True):
        assert found.shape == expected.shape
        assert distance(found, expected) < (0.01 if dtype == torch.bfloat16 else 0.002)
    assert float32_products.calls.count("aten::addmm.dtype_out") == 3


def test_float16_keeps_the_gradient_of_symbols_that_it_could_not_hold_unscaled(float32_products):
    inputs, targets = problem(torch.float16)
    inputs[2][5], targets = -15, targets.masked_fill(targets == 5, 6)
    exact = with_gradients(lambda *given: plain_vocabulary_loss(*given, targets), inputs, float)
    found = with_gradients(
        lambda *given: one_pass_vocabulary_loss(*given, targets, 16, torch.float16), inputs, torch.float32
    )
    assert exact[3][5] / len(targets) < 2**-25
    assert distance(found[2][5], exact[2][5]) < 0.02


@pytest.mark.parametrize("dtype", HALVES)
def test_under_autocast_without_float32_sums_the_loss_equals_the_plain_one(dtype):
    inputs, targets = problem(dtype)

    def ours(*given):
        with torch.autocast("cpu", dtype):
            return vocabulary_loss(*given, targets)

    exact = with_gradients(lambda *given: plain_vocabulary_loss(*given, targets), inputs, float)
    for found, expected in zip(with_gradients(ours, inputs, torch.float32), exact, strict=True):
        assert distance(found, expected) < 0.01


@pytest.mark.parametrize("dtype", HALVES)
def test_nan_is_not_hidden(dtype):
    logits = torch.zeros(3, 9, dtype=dtype)
    logits[0, 1] = logits[1, 2] = torch.nan
    assert cross_entropy(logits, torch.tensor([1, 1, 1]), True).losses.isnan().tolist() == [True, True, False]


@counts_on_meta
@pytest.mark.parametrize(("dtype", "most"), [(torch.bfloat16, 15), (torch.float16, 31)])
def test_the_bytes_that_are_moved_for_each_logit(dtype, most):
    """The three products move 6 bytes a logit, and some more for their other operands. A fourth would be seen.

    float16 counts 8 bytes too many here: only CUDA has a softmax from float16 to float32.
    """
    hidden, weight = (torch.empty(rows, 768, dtype=dtype, device=META, requires_grad=True) for rows in (65536, 50257))
    with ByteCounter() as counter:
        vocabulary_loss(hidden, weight, None, torch.empty(65536, dtype=torch.int64, device=META)).backward()
    logits = 65536 * 50257
    assert 6 * logits < counter.counts["mm"] + counter.counts["addmm"] < 8 * logits
    assert counter.counts.total() < most * logits
    assert "constant_pad_nd" in counter.counts


@pytest.mark.parametrize(
    ("generation", "hip", "expected"), [(9, None, [True, True]), (7, None, [False, True]), (9, "7.0", [False, False])]
)
def test_which_gpus_have_float32_products(monkeypatch, generation, hip, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
    monkeypatch.setattr(torch.version, "hip", hip)
    assert [has_float32_products(torch.device("cuda"), dtype) for dtype in HALVES] == expected
