"""A loss whose samples interact is never split silently, and can gather its negatives from all ranks."""

import pytest
import torch

import lmkit
from support import ROOT, TINY, make_data, prose, refusal, run
from support.ranks import on_ranks

FLAGS = f"--user-dir {ROOT}/tests/support/extensions.py --task named_heads --criterion contrast {TINY}"


@pytest.mark.parametrize("declaration", ["", "--no-declared --no-gathers"])
def test_a_batch_that_runs_out_of_memory_is_not_split(data, declaration):
    done = run("train", data, FLAGS, declaration, "--batch-size 8 --fits 4 --max-update 1 --mask-prob 0.4", status=None)
    assert (done.status != 0, "cannot be split" in done.err, done.rows()) == (True, True, [])


def test_gathering_needs_the_declaration(data):
    assert "couples_samples = True" in refusal("train", data, FLAGS, "--no-declared --max-update 1")


def test_two_ranks_that_gather_equal_one_with_twice_the_batch():
    make_data("data", prose(10))  # an epoch ends in a batch for which one rank has no peer
    train = f"train data {FLAGS} --sample-break-mode eos --mask-prob 0.4 --max-update 5 --log-interval 1"
    train += " --lr 0.01 --warmup-updates 0 --adam-eps 1e-3 --disable-validation"
    alone = run(train, "--save-dir one").rows()
    backends = {"ddp": "pytorch_ddp", "fsdp": "fully_sharded"}
    results = on_ranks(2, *(f"{train} --batch-size 2 --save-dir {k} --ddp-backend {v}" for k, v in backends.items()))
    for name, result in zip(backends, results, strict=True):
        assert [row["loss"] for row in result.rows()] == pytest.approx([row["loss"] for row in alone], rel=1e-3)
        weights = [lmkit.Checkpoint.read(f"{folder}/checkpoint_last.pt").model for folder in ("one", name)]
        torch.testing.assert_close(*weights, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("flags", "result", "cause"),
    [
        ("", "skipped", "never split"),
        ("--no-declared --no-gathers --mask-prob 0.4", "FAILED", "set `couples_samples = True`"),
        ("--task masked_lm --criterion drawing", "FAILED", "torch.multinomial"),
    ],
)
def test_the_split_check_names_the_real_cause(data, flags, result, cause):
    (row,) = run("plugin check", data, FLAGS, flags, "--only split", status=None).rows()
    assert (row["result"], cause in row["detail"]) == (result, True), row
