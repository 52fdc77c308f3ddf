"""The ELECTRA example's export to Hugging Face, and its import from there."""

from pathlib import Path

import pytest
import torch

import lmkit
from support import ROOT, random_model, refusal, run
from support.huggingface import transformers

PLUGIN = f"--user-dir {ROOT}/examples/electra"
TEXT = "the bee makes honey"


def opened(auto, folder):
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def test_the_export_is_hugging_faces_electra(data):
    handle = lmkit.load(random_model(data, f"--task electra {PLUGIN}"))
    assert "Left out heads.generator" in run("convert random.pt out --to huggingface", PLUGIN).err
    inputs = transformers.AutoTokenizer.from_pretrained("out")(TEXT, return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == handle.encode(TEXT).tolist()
    expected = handle.model(inputs["input_ids"])[1]["detector"]
    torch.testing.assert_close(opened(transformers.ElectraForPreTraining, "out")(**inputs).logits, expected[..., 0])

    torch.testing.assert_close(lmkit.load("out").model(inputs["input_ids"])[1]["detector"], expected)
    report = run("train", data, "--finetune-from-model out --max-update 1 --no-save --cpu", PLUGIN).err
    assert "heads.generator" in report.partition("Added, at random")[2]


def test_a_classifier_fine_tuned_from_it_exports(data):
    random_model(data, f"--task electra {PLUGIN}")
    Path("rows.tsv").write_text(f"text\tlabel\n{TEXT}\tbee\nthe cow eats grass\tcow\n")
    run(
        "preprocess --task sentence_prediction --trainpref rows.tsv --validpref rows.tsv --destdir rows --tokenizer",
        data,
    )
    run("train rows --task sentence_prediction --finetune-from-model random.pt --max-update 1 --cpu")
    run("convert checkpoints/checkpoint_last.pt out --to huggingface", PLUGIN)
    handle = lmkit.load("checkpoints/checkpoint_last.pt")
    ids = handle.encode(TEXT)[None]
    theirs = opened(transformers.BertForSequenceClassification, "out")
    torch.testing.assert_close(theirs(ids).logits, handle.model(ids)[0])


def test_another_activation_than_the_detectors_is_refused(data):
    model = random_model(data, f"--task electra --activation-fn relu {PLUGIN}")
    assert "--activation-fn relu" in refusal("convert", model, "out --to huggingface", PLUGIN)


@pytest.mark.parametrize(("key", "value"), [("embedding_size", 8), ("hidden_act", "relu")])
def test_an_import_that_the_example_cannot_hold_is_refused(key, value):
    sizes = {"hidden_size": 16, "embedding_size": 16, "num_hidden_layers": 1}
    transformers.ElectraConfig(**sizes | {key: value}).save_pretrained("theirs")
    assert key in refusal("convert theirs out.pt --to lmkit", PLUGIN)
