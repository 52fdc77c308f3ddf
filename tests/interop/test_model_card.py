"""The README.md of an export to Hugging Face."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml

import lmkit
from lmkit.interop.huggingface.model_card import write_card
from lmkit.training.loaded import LoadedModel
from support import TINY, make_data, prose, run, saved

huggingface_hub = pytest.importorskip("huggingface_hub")
markdown_it = pytest.importorskip("markdown_it")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run that has validated after the updates 2 and 4. Its files have absolute paths."""
    folder = tmp_path_factory.mktemp("card")
    make_data(folder / "plays", prose(30))
    flags = "--task masked_lm --max-update 4 --save-interval-updates 2 --lr 0.02"
    run("train", folder / "plays", TINY, flags, "--save-dir", folder, "--log-file", folder / "log.jsonl")
    return folder


def card_of(path, change=lambda checkpoint: None):
    loaded = LoadedModel.of(lmkit.Checkpoint.read(path))
    change(loaded.checkpoint)
    write_card(loaded, Path())
    return huggingface_hub.ModelCard.load("README.md")


def test_the_card_has_the_data_the_settings_and_the_results_of_that_checkpoint(folder):
    for updates in (2, 4):
        path = folder / f"checkpoint_1_{updates}.pt"
        run("convert", path, "exported --to huggingface --overwrite")
        card = huggingface_hub.ModelCard.load("exported/README.md")
        (row,) = run("validate", folder / "plays", "--log-format json --path", path).rows()
        assert f"| `valid` | `loss` | {row['loss']:.5g} |" in card.text
        assert f"for {updates} updates" in card.text
    assert card.data.to_dict() == {"library_name": "transformers", "pipeline_tag": "fill-mask", "tags": ["lmkit"]}
    assert "`train`: 30 sequences" in card.text and "from `plays.train.txt`" in card.text
    settings = yaml.safe_load(card.text.split("```")[1].removeprefix("yaml"))
    assert (settings["optimization"]["lr"], settings["model"]["family"]) == ([0.02], "modernbert")
    assert folder.name not in card.content


def test_weights_that_were_not_measured_claim_no_results(folder):
    run("convert", folder / "checkpoint_1_2.pt", folder / "checkpoint_1_4.pt", "mean.pt --to lmkit --average")
    old = saved(folder)
    del old["training"]["results"], old["training"]["splits"]
    torch.save(old, "old.pt")
    assert "mean of 2 models" in card_of("mean.pt").text
    for path in ("mean.pt", "old.pt"):
        assert "None are recorded" in card_of(path).text

    # A checkpoint from one update after a validation must not have that validation's results.
    flags = "--task masked_lm --validate-interval-updates 7 --validate-interval 9 --max-update 14"
    make_data("data", prose(52))  # 8 updates an epoch
    run("train data", TINY, flags)
    assert saved("checkpoints/checkpoint1.pt")["training"]["progress"]["updates"] == 8
    assert "None are recorded" in card_of("checkpoints/checkpoint1.pt").text


def test_the_base_model_is_named_and_users_text_stays_text(folder):
    def from_hub(checkpoint):
        checkpoint.config["checkpoint"]["finetune_from_model"] = "hf:google-bert/bert-base-cased@v1"

    assert card_of(folder / "checkpoint_last.pt", from_hub).data.base_model == "google-bert/bert-base-cased"
    name = "`<img src=x>` | [a](b)\n# c"

    def with_odd_text(checkpoint):
        checkpoint.config["checkpoint"]["finetune_from_model"] = f"/home/ann/{name}"
        checkpoint.config["task"] |= {"api_key": "hunter2", "lexicon": "/home/ann/words.txt"}
        checkpoint.training |= {"results": {name: {name: 1.0}}, "splits": {name: {"files": [name]}}}

    card = card_of(folder / "checkpoint_last.pt", with_odd_text)
    assert card.data.base_model is None
    assert "hunter2" not in card.content and "/home" not in card.content and "`task.api_key`" in card.text
    html = markdown_it.MarkdownIt("commonmark").enable("table").render(card.text)
    assert html.count("<code>`&lt;img src=x&gt;` | [a](b)\\n# c</code>") == 5
    assert "<img" not in html and "<a " not in html


def test_a_readme_is_replaced_only_if_it_is_an_unedited_card(folder):
    run("convert", folder, "first --to huggingface")
    shutil.copytree("first", "edited")
    mine = "Mine.\n" + Path("first/README.md").read_text()
    Path("edited/README.md").write_text(mine)
    assert "edited/README.md stays as it is" in run("convert first edited --to huggingface --overwrite").err
    assert Path("edited/README.md").read_text() == mine
    Path("edited/README.md").unlink()
    run("convert first edited --to huggingface --overwrite")
    converted = Path("edited/README.md").read_text()
    assert "converted from the local model `first`" in converted and "None are recorded" in converted


def test_files_that_are_left_from_another_model_are_named(folder):
    run("convert", folder, "used --to huggingface")
    assert "also has" not in run("convert", folder, "used --to huggingface --overwrite").err
    Path("used/modules.json").write_text("[]")
    assert "used also has modules.json, which" in run("convert", folder, "used --to huggingface --overwrite").err
