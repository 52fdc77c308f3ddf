"""The Python functions give what the commands give, and say what is wrong with a call."""

import json
import logging
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import lmkit
from support import prose, run, same_weights, saved
from support.api import TINY

_RUN = lmkit.Run(Path("run"), None, None, [])


def test_the_functions_equal_the_commands(train):
    Path("train.txt").write_text(prose(52))
    Path("valid.txt").write_text(prose(20, seed=1))
    data = lmkit.preprocess(trainpref=[Path("train.txt")], validpref=Path("valid.txt"), destdir=Path("data"))
    result = lmkit.train(data, **TINY, max_update=10, lr=np.float32(0.5) / 512, save_dir=Path("run"), log_interval=5)
    rows = train("--max-update 10 --lr 0.0009765625 --save-dir command --log-interval 5").rows()
    assert same_weights(result.last_checkpoint, "command")
    assert (result.best_checkpoint, result.save_dir) == (Path("run/checkpoint_best.pt"), Path("run"))
    assert result.metrics == [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [row["loss"] for row in result.metrics] == [row["loss"] for row in rows]

    row = lmkit.validate(data, path=result.last_checkpoint, cpu=True)
    assert (row["split"], row["loss"]) == ("valid", rows[-1]["loss"])
    both = lmkit.validate(
        data, path="run", valid_subset=["valid", "train"], model_overrides={"mask_prob": 0.7}, cpu=True
    )
    assert both["other_splits"]["train"]["sample_size"] > both["sample_size"] > 2 * row["sample_size"]

    Path("lines.txt").write_text("the <mask> eats grass .\nthe bee\n")
    predictions = run("predict lines.txt --cpu --path", result.last_checkpoint).rows()
    assert lmkit.predict("lines.txt", path=result.last_checkpoint, cpu=True) == predictions
    assert list(lmkit.predict("lines.txt", path=result.last_checkpoint, cpu=True, output="out.jsonl")) == predictions
    assert lmkit.convert(result.last_checkpoint, Path("model.pt"), to="lmkit") == Path("model.pt")
    assert same_weights("model.pt", "command")


def test_a_second_call_resumes_and_has_all_rows(data):
    lmkit.train(data, **TINY, max_update=2, log_interval=1)
    rows = lmkit.train(data, **TINY, max_update=4, log_interval=1).metrics
    assert [row["num_updates"] for row in rows if row["split"] == "train"] == [1, 2, 3, 4]
    assert lmkit.train(data, **TINY, max_update=4, log_interval=1).metrics == rows


def test_a_sweep_that_keeps_its_save_folder_is_warned(data, caplog):
    with caplog.at_level(logging.INFO, logger="lmkit"):
        for lr in (0.001, 0.001, 0.01):
            assert "Nothing is trained" not in caplog.text
            lmkit.train(data, **TINY, max_update=1, lr=lr)
    assert "Nothing is trained with the changed options" in caplog.text


def test_any_ordered_collection_is_a_list(data):
    lists = {"update_freq": range(1, 3), "adam_betas": np.array([0.5, 0.75])}
    config = saved(lmkit.train([data, data], **TINY, **lists, max_update=1).last_checkpoint)["config"]
    assert config["task"]["data"] == f"{data}:{data}"
    assert (config["optimization"]["update_freq"], list(config["optimizer"]["adam_betas"])) == ([1, 2], [0.5, 0.75])


def test_a_loaded_model_is_not_a_path(trained):
    with pytest.raises(lmkit.UserError, match="path is a loaded model"):
        lmkit.validate(trained / "data", path=lmkit.load(trained / "checkpoint_last.pt"))


def test_a_checkpoint_that_is_not_written_is_none(data):
    assert lmkit.train(data, **TINY, max_update=1, disable_validation=True).best_checkpoint is None
    planned = lmkit.train(data, **TINY, dry_run=True, save_dir="planned")
    assert (planned.metrics, planned.last_checkpoint, Path("planned").exists()) == ([], None, False)
    Path("taken").mkdir()
    Path("taken/metrics.jsonl").write_text("someone else's")
    unsaved = lmkit.train(data, **TINY, max_update=1, no_save=True, save_dir="taken")
    assert ([row["split"] for row in unsaved.metrics], unsaved.last_checkpoint) == (["train_tail", "valid"], None)


def test_keywords_outrank_a_config_file_and_may_be_negated(data):
    Path("run.yaml").write_text("max_update: 5\nseed: 7\nbf16: true\n")
    result = lmkit.train(data, **TINY, config=Path("run.yaml"), max_update=1, no_bf16=True, user_dir=None)
    config = saved(result.last_checkpoint)["config"]
    assert (config["optimization"]["max_update"], config["common"]["seed"], config["common"]["bf16"]) == (1, 7, False)


def test_a_tokenizer_may_be_a_path(trained):
    Path("more.txt").write_text(prose(5))
    data = lmkit.preprocess(trainpref="more.txt", tokenizer=trained / "data", destdir="more")
    assert (data / "dict.txt").read_text() == (trained / "data/dict.txt").read_text()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: lmkit.train(data, **TINY, max_updat=1), "max_updat is not an option. Did you mean max_update?"),
        (lambda data: lmkit.train(data, **TINY, max_update="many"), "max_update is 'many', but must be a whole"),
        (lambda data: lmkit.train(data), "--task is required"),
        (lambda data: lmkit.train(data, task=lmkit.MaskedLMTask), "give its name"),
        (lambda data: lmkit.train("nowhere", **TINY), "nowhere"),
        (lambda data: lmkit.train("x" * 5000, **TINY), "too long"),
        (lambda data: lmkit.train(data, **TINY, config={"lr": 1}), "Pass a dict of options as **options"),
        (lambda data: lmkit.train(data, **TINY, finetune_from_model=_RUN), "finetune_from_model is a Run. Give its"),
        (lambda data: lmkit.convert(_RUN, "b", to="lmkit"), "model is a Run"),
        (lambda data: lmkit.predict(["the <mask>"], path="none.pt"), "For texts in memory, use lmkit.load"),
        (lambda data: lmkit.preprocess(trainpref={"a.txt", "b.txt"}), "trainpref is a set"),
        (lambda data: lmkit.preprocess(trainpre="a.txt"), "Did you mean trainpref?"),
        (lambda data: lmkit.validate(data), "--path MODEL is required"),
        (lambda data: lmkit.predict("a.txt", path="none.pt"), "none.pt does not exist"),
        (lambda data: lmkit.convert("a.pt", "b"), "--to is required"),
        (lambda data: lmkit.convert(None, "b", to="lmkit"), "model is None"),
        (lambda data: lmkit.convert("a.pt", "b", to="lmkit", overwite=True), "Did you mean overwrite?"),
    ],
)
def test_a_mistake_is_a_user_error(data, call, message):
    with pytest.raises(lmkit.UserError) as error:
        call(data)
    assert message in str(error.value)


def test_a_class_that_the_caller_registers_is_used(data):
    @dataclass
    class ScaleConfig:
        scale: float = 1.0

    @lmkit.register_criterion("scaled_by_the_caller", dataclass=ScaleConfig)
    class Scaled(lmkit.Criterion):
        def forward(self, model, batch):
            loss = self.cfg.scale * lmkit.token_loss(model, batch)
            return lmkit.Scores({"loss": lmkit.Mean(loss, lmkit.count_targets(batch["target"]))})

    options = TINY | {"criterion": "scaled_by_the_caller", "max_update": 1, "no_save": True}
    first, second = (lmkit.train(data, **options, scale=scale).metrics[0]["loss"] for scale in (1, 2))
    assert second == pytest.approx(2 * first)


def test_preprocess_does_not_import_torch():
    Path("a.txt").write_text("a\n")
    program = "import sys, lmkit; lmkit.preprocess(trainpref='a.txt', destdir='data'); sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, "Wrote data" in done.stderr) == (0, True), done.stderr
