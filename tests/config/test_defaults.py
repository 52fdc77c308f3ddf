"""Whatever defaults a plugin registers, a run that trains can be opened and resumed."""

import dataclasses
import enum
import logging
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import lmkit
from lmkit import registry
from lmkit.config.resolve import TRAINING, resolve
from lmkit.config.settings import settings_from
from support import TINY, run, saved

LAST = "checkpoints/checkpoint_last.pt"
PARTS = {"arch": "modernbert_small", "criterion": "masked_lm"}


class Choice(enum.Enum):
    WHOLE_LINES = "complete"
    SCHEDULE = "fixed"
    TWO = 2


FORMS = {
    "lr": 1e-3,
    "--max-epoch": np.int64(9),
    "update_freq": np.array([1, 2]),
    "clip_norm": 2,
    "optimizer": "muon",
    "lr_scheduler": Choice.SCHEDULE,
    "adam_betas": (0.8, np.float32(0.5)),
    "warmup_updates": Choice.TWO,
    "log_file": Path("log.jsonl"),
    "sample_break_mode": Choice.WHOLE_LINES,
    "checkpoint": {"no_epoch_checkpoints": np.True_},
    "power": 2,  # an option of a schedule that is not chosen
}


@pytest.fixture(autouse=True)
def _own_registries(monkeypatch):
    for choices in (*registry.REGISTRIES, registry.MODELS):
        monkeypatch.setattr(choices, "_from_plugins", {})


def register_task(defaults):
    @lmkit.register_task("mine", dataclass=lmkit.MaskedLMConfig, defaults=PARTS | defaults)
    class Mine(lmkit.MaskedLMTask):
        pass


def trains_opens_and_resumes(data, flags):
    loss = run("train", data, flags, TINY, "--max-update 2").rows()[-1]["loss"]
    assert run("validate", data, "--cpu --log-format json --path", LAST).rows()[0]["loss"] == loss
    assert run("train", data, flags, TINY, "--max-update 3").rows()[-1]["num_updates"] == 3
    return lmkit.load(LAST)


@pytest.mark.parametrize("part", ["task", "model", "architecture", "criterion"])
def test_defaults_in_every_form_that_a_flag_takes(part, data):
    class Mine(lmkit.Encoder):
        pass

    flags = "--task masked_lm --arch mine"
    if part == "task":
        register_task(FORMS)
        flags = "--task mine"
    elif part == "model":
        lmkit.register_model("mine", base_arch="modernbert_small", defaults=FORMS)(Mine)
    elif part == "architecture":
        lmkit.register_model_architecture("encoder", "mine")(lambda given: FORMS | {"encoder_attention_heads": 2.0})
    else:
        lmkit.register_criterion("mine", defaults=FORMS)(registry.CRITERIONS["masked_lm"].target)
        flags = "--task masked_lm --criterion mine"
    trains_opens_and_resumes(data, flags)
    config = saved(LAST)["config"]
    expected = {"lr": [1e-3], "max_epoch": 9, "update_freq": [1, 2], "clip_norm": 2.0}
    assert expected.items() <= config["optimization"].items()
    assert (config["optimizer"]["_name"], config["optimizer"]["adam_betas"]) == ("muon", [0.8, 0.5])
    assert (config["lr_scheduler"]["_name"], config["lr_scheduler"]["warmup_updates"]) == ("fixed", 2)
    assert config["task"]["sample_break_mode"] == "complete"
    assert config["checkpoint"]["no_epoch_checkpoints"] is True
    assert Path("log.jsonl").exists()


def test_field_defaults_that_the_flag_would_convert_or_refuse(data):
    @dataclasses.dataclass
    class Options(lmkit.EncoderConfig):
        scales: list[int] = 2
        ratio: int = 0.5
        limit: float = math.inf
        every: int = lmkit.option(0, "0 stands for never", min=1)
        gain: float = np.float32(0.1)
        label: str = 5
        folder: str = Path("a")
        choice: str = Choice.TWO
        dtype: torch.dtype = torch.float32

    @lmkit.register_model("mine", dataclass=Options, base_arch="modernbert_small")
    class Mine(lmkit.Encoder):
        def __init__(self, cfg, task):
            super().__init__(cfg, task)
            self.options = cfg

    options = trains_opens_and_resumes(data, "--task masked_lm --arch mine").model.options
    for name in Options.__annotations__:
        assert getattr(options, name) == getattr(Options(), name), name
    run("validate", data, "--cpu --scales 2 --gain 0.1 --path", LAST)


@pytest.mark.parametrize(
    ("defaults", "message"),
    [
        ({"lrr": 1}, "the default lrr of mine is not an option. Did you mean lr"),
        ({"lr": "fast"}, "the default lr of mine is 'fast', but must be a number"),
        ({"optimization.max_update": 1.5}, "the default optimization.max_update of mine is '1.5', but must be a whole"),
        ({"optimizer": "adamv"}, "the default optimizer of mine is 'adamv', and there is no such optimizer"),
    ],
)
def test_a_wrong_default_names_the_plugin(defaults, message):
    register_task(defaults)
    with pytest.raises(lmkit.UserError, match=f"test_defaults.py: {message}"):
        resolve(TRAINING, settings_from({"task": "mine"}, "test"))


def test_an_architecture_that_returns_nothing_is_named():
    lmkit.register_model_architecture("encoder", "mine")(lambda given: None)
    with pytest.raises(lmkit.UserError, match="test_defaults.py: the function of mine returns NoneType"):
        resolve(TRAINING, settings_from({"task": "masked_lm", "arch": "mine"}, "test"))


def test_a_misspelt_default_in_a_section_still_runs_with_a_warning(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lmkit"), "propagate", True)
    register_task({"optimisation.lr": 1e-3})
    resolve(TRAINING, settings_from({"task": "mine"}, "test"))
    assert "changes nothing. Did you mean optimization.lr?" in caplog.text


@pytest.mark.parametrize(
    ("flags", "flag", "default"),
    [
        ("", "--lr X", "0.003"),
        ("", "--arch NAME", "masked_small"),
        ("", "--criterion NAME", "masked_lm"),
        ("", "--optimizer NAME", "muon"),
        ("--arch roberta", "--optimizer NAME", "adamw"),
        ("", "--tokens-per-sample N", "128"),
        ("", "--dropout X", "0.0"),
        ("--arch roberta", "--tokens-per-sample N", "1024"),
        ("--encoder-embed-dim 96", "--encoder-attention-heads N", "3"),
        ("--optimizer adam", "--clip-norm X", "0.0"),
        ("--optimizer adam", "--lr-scheduler NAME", "fixed"),
        ("--optimizer adam --no-such-flag", "--bf16", "off"),
    ],
)
def test_the_help_shows_the_defaults_that_apply(flags, flag, default):
    entries = [" ".join(entry.split()) for entry in run("train --help", flags).out.split("\n  --")]
    (entry,) = [entry for entry in entries if f"--{entry}".startswith(flag)]
    assert entry.count("(default") == 1
    assert f"(default: {default})" in entry
