"""Hydra's overrides and config groups, on files that start as fairseq's do."""

from pathlib import Path

import pytest

from lmkit import UserError
from lmkit.config.composition import compose_jobs
from lmkit.messages import showing_notices

BASE = "checkpoint:\n  save_dir: runs\n  save_interval: 3\ncommon:\n  seed: 7\n"
VALUES = {"checkpoint.save_dir": "runs", "checkpoint.save_interval": 3, "common.seed": 7}


def composed(base, *overrides):
    Path("conf/checkpoint").mkdir(parents=True, exist_ok=True)
    Path("conf/checkpoint/often.yaml").write_text("save_interval: 1\nkeep_last_epochs: 2\n")
    Path("conf/base.yaml").write_text(base)
    (job,) = compose_jobs(Path("conf"), "base", overrides, multirun=False)
    return {setting.key: setting.value for setting in job.settings}


@pytest.mark.parametrize("header", ["", "# @package _group_\n"])
@pytest.mark.parametrize("key", ["checkpoint.restore_file", "restore_file", "task.data"])
@pytest.mark.parametrize("name", ["model.pt", "model.yaml"])
def test_the_path_of_a_file_that_exists_changes_one_key(header, key, name):
    Path(name).write_text("a: 1\n")
    path = str(Path(name).resolve())
    assert composed(header + BASE, f"{key}={path}") == VALUES | {key: path}


def test_a_folder_that_is_named_as_an_option_is_no_config_group():
    Path("conf/data").mkdir(parents=True)
    Path("conf/data/corpus").touch()
    assert composed(BASE, "data=corpus") == VALUES | {"data": "corpus"}


@pytest.mark.parametrize("header", ["", "# @package _group_\n"])
@pytest.mark.parametrize("choice", ["checkpoint=often", "+checkpoint=often.yaml"])
def test_a_config_group_is_merged_into_its_section(header, choice):
    changed = {"checkpoint.save_interval": 1, "checkpoint.keep_last_epochs": 2}
    assert composed(header + BASE, choice) == VALUES | changed


@pytest.mark.parametrize("header", ["", "# @package _group_\n"])
def test_a_default_group_is_merged_into_its_section(header):
    found = composed(f"{header}defaults:\n  - _self_\n  - checkpoint: often\n{BASE}")
    assert found == VALUES | {"checkpoint.save_interval": 1, "checkpoint.keep_last_epochs": 2}


def test_defaults_must_be_a_list():
    with pytest.raises(UserError, match="base.yaml.*defaults must be a list"):
        composed(f"defaults:\n  checkpoint: often\n{BASE}")


def test_deleting_a_key_that_no_file_has_gets_a_notice(capsys):
    with showing_notices():
        assert composed(BASE, "~checkpoint", "~seed") == {"common.seed": 7}
    (notice,) = capsys.readouterr().err.splitlines()
    assert notice.startswith("~seed changes nothing")
