"""A loss with `caches_gradients` has one gradient, however its update is split into batches and ranks."""

import sys

import pytest
import torch

import lmkit
from support import ROOT, prose, run
from support.ranks import on_ranks
from support.tables import write_lines

PLUGIN = f"--user-dir {ROOT}/tests/support/cached_losses.py --criterion cramped"
MODEL = (
    "--task sentence_embedding --encoder-layers 2 --encoder-embed-dim 16 --dropout 0.2 --attention-dropout 0.1 --cpu"
)
STEPS = "--max-update 3 --log-interval 1 --lr 0.01 --warmup-updates 0 --adam-eps 1e-3 --disable-validation"
TRAIN = f"train data {MODEL} {STEPS} --log-format json"


def write_data(*columns):
    """Eleven samples, so that an epoch's second update of 8 leaves a rank without a batch."""
    texts = {column: prose(11, seed).splitlines() for seed, column in enumerate(columns)}
    rows = [{column: n % 4 if column == "score" else texts[column][n] for column in columns} for n in range(11)]
    write_lines("train.jsonl", rows)
    run("preprocess --task sentence_embedding --trainpref train.jsonl --destdir data")


def assert_same(expected, result, folder):
    assert len(expected.rows()) == 3
    for key in {"loss", "gnorm", "accuracy", "sample_size", "ntokens"} & expected.rows()[0].keys():
        assert [row[key] for row in result.rows()] == pytest.approx([row[key] for row in expected.rows()], rel=1e-3)
    first, second = (lmkit.Checkpoint.read(f"{name}/checkpoint_last.pt") for name in ("whole", folder))
    torch.testing.assert_close((first.model, first.criterion), (second.model, second.criterion), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("columns", [("text",), ("anchor", "positive"), ("text1", "text2", "score")])
def test_accumulated_batches_equal_one_batch(columns):
    write_data(*columns)
    whole = run(TRAIN, "--batch-size 8 --save-dir whole")
    assert_same(whole, run(TRAIN, "--batch-size 2 --update-freq 4 --save-dir parts"), "parts")


def test_ranks_and_lack_of_memory_change_no_gradient():
    write_data("anchor", "positive", "negative")
    train = f"{TRAIN} {PLUGIN}"
    whole = run(train, "--batch-size 8 --save-dir whole")
    for place in ("forward", "backward"):
        split = run(train, f"--batch-size 8 --fits 3 --runs-out-in {place} --save-dir {place}")
        assert "now split; the gradient stays the same." in split.err
        assert_same(whole, split, place)
    sharded = "--ddp-backend fully_sharded"
    cases = [
        "--batch-size 4 --fits 3",
        "--batch-size 4 --fits 3 --runs-out-in backward",
        f"--batch-size 4 --fits 3 {sharded}",
        f"--batch-size 2 --update-freq 2 --fits 1 {sharded}",  # in a pass without gradients
    ]
    results = on_ranks(2, *(f"{train} {flags} --save-dir {number}" for number, flags in enumerate(cases)))
    for number, result in enumerate(results):
        assert_same(whole, result, number)


@pytest.mark.parametrize(("batches", "passes"), [(1, [True]), (3, [False, False, True, True, True])])
def test_only_the_later_batches_of_an_update_are_embedded_twice(batches, passes):
    write_data("text")
    lmkit.import_user_dir(ROOT / "tests/support/cached_losses.py")
    recorded = sys.modules[lmkit.registry.CRITERIONS["cramped"].target.__module__].PASSES
    recorded.clear()
    run(TRAIN, PLUGIN, f"--batch-size 2 --update-freq {batches} --max-update 1 --no-save")
    assert recorded == passes


@pytest.mark.parametrize(("flags", "result"), [("", "ok"), ("--centres", "FAILED")])
def test_the_checks_hold_such_a_criterion_to_its_promise(flags, result):
    write_data("anchor", "positive")
    rows = run("plugin check data", MODEL, PLUGIN, flags, "--only padding,split --log-format json", status=None).rows()
    assert [(row["result"], "embed_samples" in row["detail"]) for row in rows] == [(result, bool(flags))] * 2
