import copy

import pytest
import torch

import lmkit
from lmkit.kernels import native
from lmkit.kernels.muon import MuonStep, muon_step, orthogonalize, plain_muon_step
from lmkit.optim.muon import MuonConfig, muon
from lmkit.optim.orthogonal import hidden_matrices
from support import same_weights


@pytest.mark.parametrize("shape", [(24, 70), (70, 24)])
def test_a_step_keeps_the_directions_and_evens_out_their_sizes(shape):
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    sizes = u.T @ orthogonalize(u * torch.logspace(0, 1.5, 24) @ v, 5) @ v.T
    assert 0.65 < sizes.diag().min() < sizes.diag().max() < 1.25
    torch.testing.assert_close(sizes, sizes.diag().diag(), atol=1e-3, rtol=0)
    assert not orthogonalize(torch.zeros(shape), 5).any()


@pytest.mark.parametrize("build", native.choices())
def test_the_kernel_equals_the_plain_step(build):
    torch.manual_seed(0)
    step, weights = (
        MuonStep(0.01, 0.1, 0.85, 3),
        [torch.randn(shape) for shape in [(8, 8), (37, 300), (403, 50), (9, 9)]],
    )
    momenta = [torch.randn_like(weight) for weight in weights]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    weights[-1].grad.zero_()
    momenta[-1].zero_()
    expected = [(weight.double(), momentum.double()) for weight, momentum in zip(weights, momenta, strict=True)]
    for weight, exact in zip(weights, expected, strict=True):
        plain_muon_step(*exact, weight.grad.double(), step)
    with native.use_kernels(build):
        muon_step(weights, momenta, step)
    torch.testing.assert_close(list(zip(weights, momenta, strict=True)), expected, atol=1e-5, rtol=0, check_dtype=False)


def test_it_follows_torchs_muon_and_adamw():
    torch.manual_seed(0)
    ours = torch.nn.Linear(16, 40)
    theirs, start = copy.deepcopy(ours), ours.weight.detach().clone()
    optimizers = [
        muon(MuonConfig(weight_decay=5.0), ours),
        torch.optim.Muon([theirs.weight], weight_decay=5.0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([theirs.bias], betas=(0.9, 0.98), weight_decay=0),
    ]
    for _ in range(5):
        for first, second in zip(ours.parameters(), theirs.parameters(), strict=True):
            first.grad = torch.randn_like(first)
            second.grad = first.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours.weight - theirs.weight).norm() < 0.02 * (theirs.weight - start).norm()  # torch's is in bfloat16
    torch.testing.assert_close(ours.bias, theirs.bias)


def test_it_resumes_exactly_and_leaves_embeddings_and_heads_to_adamw(train):
    flags = "--optimizer muon --total-num-update 6 --max-update"
    train(flags, "6 --save-dir whole")
    train(flags, "3")
    train(flags, "6")
    assert same_weights("whole", "checkpoints")
    model = lmkit.load("whole").model
    names = {weight: name.split(".")[-2] for name, weight in model.named_parameters()}
    assert [names[weight] for weight in hidden_matrices(model)] == ["qkv", "out", "up", "down"]
