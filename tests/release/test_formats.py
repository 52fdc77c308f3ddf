"""Data and checkpoints as a release stored them. The samples are never made again; a new version adds a folder."""

import json
import shutil
from pathlib import Path

import pytest

import lmkit
from lmkit.checkpoint import format as checkpoint
from lmkit.data.storage import folder
from support import run

SAMPLES = sorted(Path(__file__).parent.glob("formats/*"))


def test_there_are_samples_of_the_versions_that_are_written_now():
    assert json.loads((SAMPLES[-1] / "data/text/manifest.json").read_text())["format_version"] == folder.FORMAT_VERSION
    assert SAMPLES[-1].name == f"data-{folder.FORMAT_VERSION}-checkpoint-{checkpoint.FORMAT_VERSION}"


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_they_open_whole_give_the_same_figures_and_resume(sample):
    shutil.copytree(sample, ".", dirs_exist_ok=True)
    data = lmkit.DataFolder("data/text")
    lines = [
        data.tokenizer().decode(data.open("train")[index][:-1].tolist()) for index in range(len(data.open("train")))
    ]
    assert lines == Path("text.txt").read_text().splitlines()
    assert_same_figures_and_resume()


def test_so_do_those_of_tags_label_sets_embeddings_chats_and_lora():
    shutil.copytree(Path(__file__).with_name("fine-tuning-1"), ".", dirs_exist_ok=True)
    assert_same_figures_and_resume()


def test_so_do_runs_that_named_no_architecture_whichever_was_the_default_then():
    shutil.copytree(Path(__file__).with_name("defaults-1"), ".", dirs_exist_ok=True)
    assert_same_figures_and_resume()


def assert_same_figures_and_resume():
    for name, case in json.loads(Path("expected.json").read_text()).items():
        path = f"{case['data']} --path {name}/checkpoint_last.pt --cpu --log-format json"
        assert run("validate", path).rows()[0]["loss"] == pytest.approx(case["loss"], rel=1e-4), name
        rows = run("train", case["data"], case["flags"], f"--save-dir {name} --max-update 4").rows()
        assert rows[-1]["loss"] == pytest.approx(case["loss_after_4"], rel=1e-3), name
