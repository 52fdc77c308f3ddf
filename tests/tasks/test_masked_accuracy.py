import dataclasses

import numpy as np
import pytest
import torch

import lmkit
from lmkit.criterions.masked_lm import MaskedLMCriterion
from lmkit.distributed.device import HOST
from lmkit.kernels.accuracy import counting_correct
from lmkit.kernels.vocabulary_loss import one_pass_vocabulary_loss, recomputed_vocabulary_loss
from support import TINY, run

LOSSES = {
    "float32": lambda *given: one_pass_vocabulary_loss(*given, 16, torch.float32),
    "bfloat16": lambda *given: one_pass_vocabulary_loss(*given, 16, torch.bfloat16),
    "recomputed": lambda *given: recomputed_vocabulary_loss(*given, 16),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_the_chunked_losses_count_correct_targets_and_stay_the_same(loss):
    generator = torch.Generator().manual_seed(0)
    # Small whole numbers are exact in bfloat16, and give ties, which count as mistakes.
    hidden, weight = (torch.randint(-3, 4, (rows, 4), generator=generator).float() for rows in (70, 9))
    logits = hidden @ weight.T
    targets = torch.where(torch.arange(70) % 2 == 0, logits.argmax(1), torch.arange(70) % 9)
    rivals = (logits >= logits.gather(1, targets[:, None])).sum(1) - 1
    assert 0 < (rivals == 0).sum() < (logits.argmax(1) == targets).sum()
    inputs = hidden.requires_grad_(), weight.requires_grad_()
    with counting_correct() as counts:
        counted = loss(*inputs, None, targets)
    plain = loss(*inputs, None, targets)
    torch.testing.assert_close(
        *((each, torch.autograd.grad(each, inputs)) for each in (counted, plain)), rtol=0, atol=0
    )
    assert np.sum(counts, axis=0).tolist() == [(rivals == 0).sum(), 70]


@pytest.mark.parametrize("task", ["masked_lm", "bert_pretraining"])
def test_the_logged_accuracy_is_that_of_the_logits(task, data):
    rows = run("train", data, "--task", task, TINY, "--max-update 40 --lr 0.01 --fixed-validation-seed 3").rows()
    handle = lmkit.load("checkpoints/checkpoint_last.pt")
    own = type(handle.task).setup(dataclasses.replace(handle.task.cfg, data=str(data)))
    dataset = own.load_dataset(lmkit.Split("valid", seed=3))
    batch = HOST.put(dataset.batch(np.arange(len(dataset)), 3, 0))
    masked = batch["target"] != lmkit.IGNORE
    guesses = handle.model(**batch["net_input"])[0].argmax(2)
    expected = 100 * (guesses == batch["target"])[masked].float().mean().item()
    assert 0 < expected < 100
    assert rows[-1]["mlm_accuracy"] == pytest.approx(expected)
    assert all("mlm_accuracy" in row for row in rows)


def test_a_plugins_model_has_an_accuracy_unless_it_keeps_its_logits_to_itself():
    class Copying(lmkit.Model):
        def forward(self, src_tokens):
            return torch.nn.functional.one_hot(src_tokens, 5).float(), {}

    class OwnLoss(Copying):
        def target_loss(self, target, src_tokens):
            return torch.tensor(1.0)

    batch = {
        "net_input": {"src_tokens": torch.tensor([[1, 2, 3, 4]])},
        "target": torch.tensor([[1, 0, 3, lmkit.IGNORE]]),
    }
    criterion = MaskedLMCriterion(None, None)
    assert criterion(Copying(), batch).metrics == {"mlm_accuracy": (200, 3)}
    assert criterion(OwnLoss(), batch).metrics == {}
