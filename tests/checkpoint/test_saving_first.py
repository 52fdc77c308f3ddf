"""Whatever stops a run, it saves if it can, and its best model is never lost."""

import json
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest

from lmkit.criterions.masked_lm import MaskedLMCriterion
from lmkit.training.updater import Updater
from lmkit.training.validation import Validation
from support import TINY, make_data, prose, refusal, run, same_weights, saved, spawn, start

BEST = Path("checkpoints/checkpoint_best.pt")


def updates_in(path="checkpoints"):
    return saved(path)["training"]["progress"]["updates"]


def before_update(monkeypatch, number, action):
    update = Updater.update

    def acting(self, parts, filler, rate, updates):
        if updates + 1 == number:
            action()
        return update(self, parts, filler, rate, updates)

    monkeypatch.setattr(Updater, "update", acting)


def failure(error):
    def fail(*arguments):
        raise error

    return fail


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, None])
def test_a_run_whose_reader_has_left_saves(data, number):
    """As with Ctrl-C on `2>&1 | tee log`, a closed terminal, and `| head`."""
    flags = "--task masked_lm --max-update 99999 --log-interval 1 --save-interval 9999 --disable-validation"
    process = start("train", data, TINY, flags)
    process.stdout.readline()
    if number:
        process.send_signal(number)
    process.stdout.close()
    process.stderr.close()
    assert process.wait() == 128 + (number or signal.SIGPIPE)
    assert updates_in() == json.loads(Path("checkpoints/metrics.jsonl").read_text().splitlines()[-1])["num_updates"]


def test_a_full_disk_under_standard_output_costs_no_save(data):
    with Path("/dev/full").open("w") as full:
        flags = "--task masked_lm --max-update 3 --log-interval 1"
        assert "No space left" in spawn("train", data, TINY, flags, stdout=full).err
        assert updates_in() == 3
        assert "standard output: No space" in spawn("validate", data, "--path checkpoints", stdout=full, status=2).err


def test_a_log_that_cannot_be_written_stops_the_run_after_a_save(train):
    assert "Cannot write /dev/full" in train("--max-update 9 --log-interval 2 --log-file /dev/full", status=1).err
    assert updates_in() == 2


@pytest.mark.parametrize("error", [ZeroDivisionError(), KeyboardInterrupt()])
def test_an_error_saves_the_last_whole_update(train, monkeypatch, error):
    flags = "--max-update 10 --dropout 0.1"
    train(flags, "--save-dir whole")
    with monkeypatch.context() as patch:
        before_update(patch, 4, failure(error))
        if isinstance(error, KeyboardInterrupt):
            train(flags, status=130)
        else:
            with pytest.raises(ZeroDivisionError):
                train(flags)
    assert updates_in() == 3
    train(flags)
    assert same_weights("whole", "checkpoints")


def test_a_validation_that_failed_is_made_up_for(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Validation, "run", failure(ZeroDivisionError()))
        with pytest.raises(ZeroDivisionError):
            train("--max-update 8")
    assert (updates_in(), BEST.exists()) == (8, False)
    assert [row["num_updates"] for row in train("--max-update 8").rows("valid")] == [8]
    assert updates_in(BEST) == updates_in("checkpoints/checkpoint1.pt") == 8


def test_without_a_last_checkpoint_a_stopped_run_still_resumes(train, monkeypatch):
    train("--max-update 12 --save-dir whole")
    train("--max-update 1")  # leaves an older checkpoint_last.pt
    flags = "--max-update 12 --no-last-checkpoints --save-interval-updates 12"
    with monkeypatch.context() as patch:
        before_update(patch, 5, lambda: os.kill(os.getpid(), signal.SIGINT))
        train(flags, status=130)
    assert "after update 5" in train(flags).err
    assert same_weights("whole", "checkpoints/checkpoint_2_12.pt")


@pytest.mark.parametrize(
    "flags",
    [
        "--restore-file checkpoints/checkpoint1.pt --max-update 9",
        "--reset-optimizer --max-update 2 --lr 1 --lr-scheduler fixed",
    ],
)
def test_a_run_that_is_set_back_leaves_the_best_model(train, flags):
    train("--max-epoch 4 --lr 0.01 --keep-last-epochs 4")
    best, first = BEST.read_bytes(), Path("checkpoints/checkpoint1.pt").read_bytes()
    assert "stays until this run beats" in train(flags).err
    assert (BEST.read_bytes(), Path("checkpoints/checkpoint1.pt").read_bytes()) == (best, first)


def test_forgetting_the_best_score_keeps_the_best_model(train):
    train("--max-epoch 2 --lr 0.01")
    best = BEST.read_bytes()
    assert "kept as checkpoint_best.kept1.pt" in train("--max-update 18 --lr 1 --lr-scheduler fixed --reset-meters").err
    assert (Path("checkpoints/checkpoint_best.kept1.pt").read_bytes(), updates_in(BEST)) == (best, 18)


def test_scores_on_other_validation_data_are_not_compared():
    make_data("data", prose(52), "the the the\n")
    command = f"train data --task masked_lm {TINY} --lr 0.01 --patience 1 --max-epoch"
    run(command, "1")
    best = BEST.read_bytes()
    make_data("data", prose(52), "café bones owl year grass\n")
    result = run(command, "3")
    assert "since the validation data has changed" in result.err
    first, second = result.rows("valid")
    assert (
        first["best_loss"]
        == first["loss"]
        > saved("checkpoints/checkpoint_best.kept1.pt")["training"]["progress"]["best"]
    )
    assert (second["epoch"], Path("checkpoints/checkpoint_best.kept1.pt").read_bytes()) == (3, best)


def test_scores_of_another_metric_are_not_ranked_together(train):
    train("--max-epoch 1 --keep-best-checkpoints 1")
    train("--max-epoch 3 --keep-best-checkpoints 1 --best-checkpoint-metric ppl")
    assert sorted(path.name.split("_")[1] for path in Path("checkpoints").glob("checkpoint.best_*")) == ["loss", "ppl"]


@pytest.mark.parametrize(
    ("folder", "train_text", "valid_text", "flags"),
    [
        ("b", prose(9, seed=1), None, "--tokenizer char --overwrite"),
        ("a", prose(9), "the cat\n", "--tokenizer a"),
    ],
    ids=["shard", "valid"],
)
def test_data_that_is_rewritten_during_training_is_named(monkeypatch, folder, train_text, valid_text, flags):
    make_data("a", prose(9))
    make_data("b", prose(9, seed=1), flags="--tokenizer a")
    before_update(monkeypatch, 1, lambda: make_data(folder, train_text, valid_text, flags))
    assert f"The data folder {folder} has changed" in refusal("train a:b --task masked_lm --max-epoch 2", TINY)
    assert updates_in() > 0


def test_data_that_is_rewritten_as_it_was_does_no_harm(monkeypatch):
    make_data("a", prose(9))
    before_update(monkeypatch, 1, lambda: make_data("a", prose(9)))
    assert run("train a --task masked_lm --max-epoch 2", TINY).rows()[-1]["epoch"] == 2


def test_fine_tuning_resumes_however_its_start_is_named(train):
    train("--max-update 2 --save-dir pre")
    train("--max-update 3 --save-dir other")
    train("--max-update 1 --finetune-from-model pre/checkpoint_last.pt")
    assert "Resuming" in train("--max-update 2 --finetune-from-model ./pre/checkpoint_last.pt").err
    shutil.move("pre", "moved")
    assert "Resuming" in train("--max-update 3 --finetune-from-model moved/checkpoint_last.pt").err
    assert "another run" in train("--max-update 4 --finetune-from-model other/checkpoint_last.pt", status=2).err


def test_a_run_without_one_finite_update_fails(train, monkeypatch):
    forward = MaskedLMCriterion.forward

    def not_finite(self, model, batch):
        scores = forward(self, model, batch)
        scores.losses = {name: mean._replace(total=mean.total * float("nan")) for name, mean in scores.losses.items()}
        return scores

    monkeypatch.setattr(MaskedLMCriterion, "forward", not_finite)
    assert "without a single update" in train("--max-epoch 1 --batch-size 16", status=1).err
    assert not list(Path("checkpoints").glob("*.pt"))


def test_a_converted_last_checkpoint_is_no_traceback(train):
    train("--max-update 1")
    run("convert checkpoints/checkpoint_last.pt model.pt --to lmkit")
    Path("model.pt").replace("checkpoints/checkpoint_last.pt")
    assert "without the state of its training" in train("--max-update 2", status=2).err


def test_a_huge_number_of_epochs_starts_at_once(train):
    assert train("--max-epoch 1000000000000 --stop-time-hours 1e-9").rows()[-1]["num_updates"] == 1


def test_the_schedule_ends_with_the_last_of_many_epochs_over_shards():
    make_data("a", prose(30))
    make_data("b", prose(9), flags="--tokenizer a")
    flags = "--max-epoch 7 --update-freq 3,1,2 --lr-scheduler polynomial_decay --log-interval 1 --disable-validation"
    rows = run("train a:b --task masked_lm", TINY, flags).rows()
    assert rows[-1]["lr"] == 0 < rows[-2]["lr"]


@pytest.mark.parametrize("target", ["lmkit", "fairseq", "huggingface"])
def test_converting_onto_a_full_disk_is_a_message(train, target, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python would keep a .pyc file that the limit has cut
    train("--max-update 1 --arch roberta --encoder-attention-heads 2")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, before[1]))
    try:
        message = refusal("convert checkpoints out --to", target)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "Cannot write out" in message
    assert [path.name for path in Path().iterdir()] == ["checkpoints"]
