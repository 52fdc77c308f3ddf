"""Exports of plugins' models, and imports of models whose head no task serves."""

import contextlib
from pathlib import Path

import pytest
import torch
from torch import nn

import lmkit
from lmkit.interop import open_model
from lmkit.registry import HUGGINGFACE_FAMILIES, TASKS
from support import ROOT, make_data, prose, random_model, refusal, run, saved
from support.huggingface import read_json, save_model, save_tokenizer, transformers

plugins = lmkit.import_user_dir(ROOT / "tests/support/exported_plugins.py")


@pytest.mark.parametrize("tokenizer", ["whitespace", "sentencepiece --vocab-size 90", "theirs"])
@pytest.mark.parametrize("task", ["plain_text", "plain_masked", "plain_language_modeling"])
def test_a_text_task_exports_by_default(task, tokenizer):
    save_tokenizer("theirs", mask_token="<mask>")
    make_data("data", prose(99), flags=f"--tokenizer {tokenizer}")
    handle = lmkit.load(random_model("data", f"--task {task}"))
    run("convert random.pt out --to huggingface")
    text = "the red bee\nmakes honey"
    ids = transformers.AutoTokenizer.from_pretrained("out").encode(text)
    assert ids == handle.encode(text).tolist()
    auto = transformers.AutoModelForCausalLM if "language" in task else transformers.AutoModelForMaskedLM
    logits = auto.from_pretrained("out")(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(logits.log_softmax(-1), handle.log_probs(ids), atol=1e-4, rtol=0)
    again = lmkit.load("out").log_probs(ids)[:, : logits.size(1)]
    torch.testing.assert_close(again, handle.log_probs(ids), atol=1e-4, rtol=0)
    if tokenizer != "theirs":
        run("convert random.pt out.pt --to fairseq")


def test_other_ids_are_shown_with_a_remedy(data):
    handle = lmkit.load(random_model(data, "--task reversed_text"))
    lines = run("convert random.pt out --to huggingface", status=1).err.splitlines()
    ours, theirs = (line.partition(": [")[2].removesuffix("]").split(", ") for line in lines[-3:-1])
    assert ours == theirs[::-1]
    assert ours[0] == str(handle.dictionary.special("eos"))
    assert "ReversedText.special_tokens_around" in lines[-1]


def test_a_plugins_exception_is_its_own(data):
    with pytest.raises(KeyError, match="own fault"):
        run("convert", random_model(data, "--task broken_text"), "out --to huggingface")


@pytest.mark.parametrize(
    ("flags", "layer"),
    [
        (f"--task language_modeling --arch alibi --user-dir {ROOT}/examples/alibi", "AlibiAttention"),
        (
            f"--task language_modeling --arch mixture_of_experts --user-dir {ROOT}/examples/mixture_of_experts",
            "MixtureOfExperts",
        ),
        ("--task nearsighted_language_modeling", "Nearsighted"),
        ("--task nearsighted_masked", "Nearsighted"),
    ],
    ids=["alibi", "experts", "causal", "masked"],
)
def test_a_plugins_layer_is_not_exported_as_the_standard_one(data, flags, layer):
    model = random_model(data, flags)
    for kind in ("huggingface", "fairseq"):
        assert f"plugin's own class {layer}," in refusal("convert", model, f"out --to {kind}")
        assert not Path("out").exists()
    assert layer not in run("convert", model, "own.pt --to lmkit").err


def test_a_family_that_accepts_a_plugins_attention_is_still_compared(data, monkeypatch):
    roberta = HUGGINGFACE_FAMILIES["roberta"].target
    monkeypatch.setattr(roberta, "accepts", classmethod(lambda cls, loaded: cls is roberta))
    model = random_model(data, "--task nearsighted_masked")
    assert "plugin's own class Nearsighted" in run("convert", model, "same --to huggingface").err
    monkeypatch.setattr(plugins.Nearsighted, "reach", 64)
    assert "other outputs for an input of" in run("convert", model, "out --to huggingface", status=1).err


@pytest.mark.parametrize(
    "command",
    ["convert lost.pt out --to huggingface", "validate {} --path lost.pt", "train {} --finetune-from-model lost.pt"],
)
def test_a_plugins_model_does_not_open_without_the_plugin(data, command):
    flags = f"--task language_modeling --arch alibi --user-dir {ROOT}/examples/alibi"
    content = saved(random_model(data, flags))
    content["config"]["model"]["_name"] = "not_imported"  # this process cannot forget a plugin
    torch.save(content, "lost.pt")
    message = refusal(command.format(data))
    assert "'not_imported'" in message
    assert "--user-dir" in message


@pytest.fixture
def detection():
    """A task with named heads, and its family, which other tests must not find."""

    @plugins.register("detection_text", "bert_small")
    class Detection(plugins.PlainMasked):
        def build_model(self, build):
            model, width = build(), 16
            detector = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1))
            model.heads = nn.ModuleDict({"generator": nn.Linear(width, 4), "detector": detector})
            return model

    class Electra(lmkit.BertFamily):
        task, body = "detection_text", "electra"
        output_head, training_only = "detector", ("heads.generator",)

        def config(self, loaded, weights):
            return super().config(loaded, weights) | {"embedding_size": loaded.cfg.model.encoder_embed_dim}

        def head_links(self, kind):
            return [
                lmkit.Link("heads.detector.0", "discriminator_predictions.dense"),
                lmkit.Link("heads.detector.2", "discriminator_predictions.dense_prediction"),
            ]

    with registered("electra", Electra):
        yield Electra
    TASKS.discard("detection_text")


@contextlib.contextmanager
def registered(model_type, family):
    earlier = HUGGINGFACE_FAMILIES.is_loaded(model_type) and HUGGINGFACE_FAMILIES[model_type]
    HUGGINGFACE_FAMILIES.discard(model_type)
    lmkit.register_huggingface_family(model_type)(family)
    try:
        yield
    finally:
        HUGGINGFACE_FAMILIES.discard(model_type)
        if earlier:
            HUGGINGFACE_FAMILIES.add(earlier, earlier.target.__module__)


def test_a_named_head_goes_out_through_a_plugins_family_and_comes_back(data, detection):
    handle = lmkit.load(random_model(data, "--task detection_text"))
    assert "Left out heads.generator" in run("convert random.pt out --to huggingface").err
    ids = handle.encode("the bee makes honey")
    expected = handle.model.heads["detector"](handle.extract_features(ids))[:, 0]
    torch.testing.assert_close(transformers.ElectraForPreTraining.from_pretrained("out")(ids[None]).logits[0], expected)
    assert list(lmkit.load("out").model.heads) == ["detector"]
    report = run("train", data, "--finetune-from-model out --max-update 1 --no-save --cpu").err
    assert "heads.generator.weight" in report.partition("Added, at random")[2]

    run("convert", random_model(data, "--task masked_lm --arch bert_small", "bert.pt"), "bert --to huggingface")
    assert read_json("bert/config.json")["model_type"] == "bert"


def test_the_named_head_is_compared(data, detection, monkeypatch):
    model = random_model(data, "--task detection_text")
    monkeypatch.setattr(nn.GELU, "forward", lambda self, x: x)  # transformers has a class of its own
    assert "other outputs" in run("convert", model, "out --to huggingface", status=1).err


def test_a_family_that_only_imports_does_not_take_over_exports(data):
    with registered("camembert", type("Camembert", (lmkit.BertFamily,), {"__module__": __name__})):
        run("convert", random_model(data, "--task masked_lm --arch bert_small"), "out --to huggingface")
    assert read_json("out/config.json")["model_type"] == "bert"


@pytest.mark.parametrize(
    ("model_type", "kind", "flags", "message"),
    [
        ("gpt2", "TokenClassification", "--task language_modeling", "Predict with --task token_classification"),
        ("bert", "QuestionAnswering", "--task token_classification", "no head that --task token_classification"),
        ("bert", "TokenClassification", "--task span_qa", "token classifier"),
        ("bert", "MultipleChoice", "", "no head that --task masked_lm"),
        ("bert", "NextSentencePrediction", "", "no head that --task masked_lm"),
    ],
)
def test_prediction_refuses_a_head_that_no_task_serves(model_type, kind, flags, message):
    save_model("theirs", model_type, kind)
    save_tokenizer("theirs")
    Path("texts.txt").write_text("red sky\n")
    assert message in refusal("predict texts.txt --cpu --path theirs", flags)


@pytest.mark.parametrize("kind", ["TokenClassification", "QuestionAnswering"])
def test_two_token_classes_mean_spans_only_for_question_answering(kind):
    save_model("theirs", "bert", kind, num_labels=2)
    save_tokenizer("theirs")
    run("convert theirs ours.pt --to lmkit")
    for source in ("theirs", "ours.pt"):
        heads = open_model(source).heads
        assert (heads.token_classes, heads.predicts_spans) == (2, kind == "QuestionAnswering")
    run("convert ours.pt out --to huggingface")
    assert read_json("out/config.json")["architectures"] == [f"BertFor{kind}"]
