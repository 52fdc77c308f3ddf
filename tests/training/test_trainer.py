import json
import math
from pathlib import Path

import pytest
import torch

import lmkit
from lmkit.criterions.base import TokenCriterion
from lmkit.tasks.masked_lm import MaskedLMDataset
from support import TINY, make_data, prose, refusal, run, saved


def names(folder="checkpoints"):
    return sorted(path.name for path in Path(folder).glob("*.pt"))


def script_losses(monkeypatch, in_training=None, in_validation=None):
    """Add each given value in turn to a batch's loss."""
    forward, values = TokenCriterion.forward, {True: iter(in_training or ()), False: iter(in_validation or ())}

    def scripted(self, model, batch):
        total, count = forward(self, model, batch).losses["loss"]
        return lmkit.Scores({"loss": lmkit.Mean(total + count * next(values[self.training], 0), count)})

    monkeypatch.setattr(TokenCriterion, "forward", scripted)


def test_a_stray_comma_in_valid_subset_names_no_split(train):
    train("--max-update 1 --valid-subset valid,")
    assert list(saved("checkpoints")["training"]["splits"]) == ["train", "valid"]


def test_the_rows(train):
    result = train("--max-update 5 --total-num-update 9 --log-interval 2 --log-file copy.jsonl")
    rows = result.rows()
    assert [(row["split"], row["num_updates"]) for row in rows] == [
        ("train", 2), ("train", 4), ("train_tail", 5), ("valid", 5)
    ]  # fmt: skip
    assert rows[0]["ntokens"] == 2 * 4 * 16
    for row in rows:
        assert (row["loss_nats"], row["ppl"]) == pytest.approx((row["loss"] * math.log(2), 2 ** row["loss"]))
        assert row["wps"] > 0 < row["lr"]
    assert Path("checkpoints/metrics.jsonl").read_text() == Path("copy.jsonl").read_text() == result.out


def test_accumulation_equals_one_large_batch_with_dropout_and_uneven_samples(train):
    flags = "--max-update 6 --sample-break-mode eos --dropout 0.2 --attention-dropout 0.2 --log-interval 1"
    flags += " --adam-eps 1e-4"  # the keys' bias has nearly no gradient, and Adam would magnify its rounding errors
    whole = train(flags, "--batch-size 6 --save-dir a").rows()
    split = train(flags, "--batch-size 2 --update-freq 3 --save-dir b").rows()
    assert [row["loss"] for row in split] == pytest.approx([row["loss"] for row in whole], rel=1e-5)
    torch.testing.assert_close(saved("a")["model"], saved("b")["model"])


@pytest.mark.parametrize("tokens", [2, 5, 15, 16, 17])
def test_tiny_corpora_train_and_each_target_is_scored_once(tokens):
    make_data("data", " ".join(map(str, range(tokens - 1))) + "\n")
    row = run("train data --task masked_lm --max-update 2 --mask-prob 1", TINY).rows()[-1]
    assert row["sample_size"] == row["ntokens"] == tokens + math.ceil(tokens / 15)


def test_updates_without_a_target_have_a_finite_loss():
    make_data("data", "a\nb\nc\nd\n")
    flags = "--max-update 12 --sample-break-mode eos --batch-size 1 --log-interval 1 --arch roberta"
    rows = run("train data --task masked_lm", TINY, flags).rows()
    assert 0 in [row["sample_size"] for row in rows]
    assert all(math.isfinite(row["loss"]) for row in rows)


def test_a_validation_without_targets_is_an_error(train, monkeypatch):
    batch = MaskedLMDataset.batch
    monkeypatch.setattr(
        MaskedLMDataset, "batch", lambda *args: (made := batch(*args)) | {"target": made["target"] * 0 + lmkit.IGNORE}
    )
    assert "no targets to score" in train("--max-update 1", status=2).err


def test_long_lines_are_known_before_the_first_update(train):
    flags = "--max-update 1 --sample-break-mode complete --tokens-per-sample 8 --no-save"
    assert "they are split, and no token is lost" in train(flags).err
    assert "truncate leaves out" in train(flags, "--shorten-method truncate").err


def test_a_datasets_overlong_samples_are_refused_or_counted(train, monkeypatch):
    sizes = lambda self, ids: self.blocks.sizes(ids) + 1 + 9 * (ids == 1) * (not self.training)  # noqa: E731
    monkeypatch.setattr(MaskedLMDataset, "sizes", sizes)
    monkeypatch.setattr(MaskedLMDataset, "max_size", lmkit.Dataset.max_size)
    refused = train("--max-update 1", status=2)
    assert ("sample 1 has 25" in refused.err, refused.out) == (True, "")
    assert "(25 tokens) are longer" in train("--max-update 1 --skip-invalid-size-inputs-valid-test").err


def test_a_causal_criterion_with_a_masked_task_is_an_error(train):
    assert "is for causal language modelling" in train("--criterion cross_entropy", status=2).err


def test_fp16_without_a_gpu_and_no_valid_split():
    Path("a.txt").write_text(prose(20))
    run("preprocess --trainpref a.txt --destdir data")
    command = f"train data --task masked_lm {TINY} --max-update 1 --fp16"
    assert "--disable-validation" in refusal(command)
    assert "computes in fp32" in run(command, "--disable-validation").err


def test_epochs_and_update_freq(train):
    rows = train("--max-epoch 2 --update-freq 3,4 --warmup-updates 0").rows("valid")
    assert [(row["epoch"], row["num_updates"]) for row in rows] == [(1, 3), (2, 5)]
    assert rows[-1]["lr"] == 0
    assert train("--max-epoch 2 --update-freq 3 --skip-remainder-batch --save-dir b").rows()[-1]["num_updates"] == 4


def test_shards_take_turns(data):
    make_data("small", prose(3), flags=f"--srcdict {data}/dict.txt")
    rows = run("train", f"{data}:small", "--task masked_lm --max-epoch 3", TINY).rows("valid")
    assert [row["num_updates"] for row in rows] == [8, 9, 17]
    make_data("other", "x y\n")
    assert "different dictionaries" in refusal("train", f"{data}:other", "--task masked_lm --save-dir b")


def test_a_time_limit_ends_with_a_validation_and_a_checkpoint(train):
    assert (
        train("--stop-time-hours 0.00002").rows()[-1]["num_updates"]
        == saved("checkpoints")["training"]["progress"]["updates"]
    )


def test_early_stopping_and_the_best_checkpoints(train, monkeypatch):
    script_losses(monkeypatch, in_validation=[30, 10, 40, 20, 50, 0])
    flags = "--max-update 99 --validate-interval-updates 1 --batch-size-valid 99 --patience 3 --keep-best-checkpoints 2"
    assert train(flags).rows()[-1]["num_updates"] == 5
    assert saved("checkpoints/checkpoint_best.pt")["training"]["progress"]["updates"] == 2
    assert [name[-5:] for name in names() if name.startswith("checkpoint.best_loss_")] == ["_2.pt", "_4.pt"]
    assert "already finished" in train(flags).err


def test_rotation(train):
    train("--max-update 26 --save-interval-updates 5 --keep-interval-updates 2 --keep-interval-updates-pattern 10",
          "--keep-last-epochs 2")  # fmt: skip
    expected = ["2", "3", "_2_10", "_2_15", "_3_20", "_4_25", "_best", "_last"]
    assert names() == [f"checkpoint{name}.pt" for name in expected]


def test_no_save_keeps_only_the_metrics(train):
    train("--max-update 9 --no-save")
    assert (names(), Path("checkpoints/metrics.jsonl").exists()) == ([], True)


def test_a_misspelt_metric_loses_no_updates(train):
    assert "Did you mean loss" in train("--max-update 3 --best-checkpoint-metric los", status=2).err
    assert saved("checkpoints")["training"]["progress"]["updates"] == 3


def test_one_infinite_loss_is_skipped(train, monkeypatch):
    script_losses(monkeypatch, [0, math.inf])
    result = train("--max-update 4 --log-interval 1")
    assert "Skipped a non-finite loss or gradient in update 2" in result.err
    assert [math.isfinite(row["loss"]) for row in result.rows("train")] == [True] * 4


def test_a_diverged_run_stops_names_its_samples_and_keeps_its_checkpoint(train, monkeypatch):
    script_losses(monkeypatch, [0] * 10 + [math.nan] * 99)
    assert "on the samples " in train("--max-update 50", status=1).err.splitlines()[-1]
    assert saved("checkpoints")["training"]["progress"]["updates"] in (8, 10)
    assert all(weight.isfinite().all() for weight in saved("checkpoints")["model"].values())


def test_a_figure_that_is_not_finite_is_still_json(train, monkeypatch):
    script_losses(monkeypatch, in_validation=[math.inf])
    row = json.loads(train("--max-update 1").out.splitlines()[-1], parse_constant=pytest.fail)
    assert (row["loss"], names()) == (None, ["checkpoint_last.pt"])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["--no-bf16", "--bf16", "--fp16"])
def test_a_gpu_follows_the_cpu(data, precision):
    flags = f"--task masked_lm {TINY} --encoder-embed-dim 64 --max-update 20 --sample-break-mode eos --no-save"
    on_cpu, on_gpu = (run("train", data, flags, where).rows()[-1]["loss"] for where in ("", f"--no-cpu {precision}"))
    assert on_gpu == pytest.approx(on_cpu, rel=0.02)
