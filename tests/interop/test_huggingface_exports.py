"""An export keeps what the model came with, and gives a user of transformers' pipelines what lmkit predicts."""

from pathlib import Path

import pytest
import torch

import lmkit
from lmkit.interop.huggingface import writing
from support import make_data, refusal, run
from support.huggingface import WORDS, edit_json, read_json, save_model, save_tokenizer, transformers

load_file = pytest.importorskip("safetensors.torch").load_file

TEXTS = ["red sky", "green leaf blue sea red"]
NAMES = {0: "warm", 1: "wet", 2: "alive"}
TEMPLATE = "{{ messages[0].content }} <stop>"
ONE_UPDATE = "--max-update 1 --batch-size 2 --lr 1e-4 --lr-scheduler fixed --tokens-per-sample 16 --cpu"


def classifier(model_type="bert", **changes):
    save_model("theirs", model_type, "SequenceClassification", **changes)
    save_tokenizer("theirs")


def labelled(*labels):
    Path("rows.tsv").write_text("text\tlabel\n" + "".join(f"{TEXTS[n % 2]}\t{each}\n" for n, each in enumerate(labels)))
    run("preprocess --task sentence_prediction --trainpref rows.tsv --validpref rows.tsv --destdir data",
        "--tokenizer theirs")  # fmt: skip


def predictions(model):
    Path("texts.tsv").write_text("\n".join(["text", *TEXTS, ""]))
    return run("predict texts.tsv --cpu --path", model).rows()


def pipeline_scores(folder):
    results = transformers.pipeline("text-classification", folder, device="cpu")(TEXTS, batch_size=2, top_k=None)
    return [pytest.approx({each["label"]: each["score"] for each in result}, abs=1e-4) for result in results]


def test_a_regression_gives_its_scores_in_the_pipeline():
    classifier()
    labelled(3.5, 1.25, 4.75)
    run("train data --task sentence_prediction --finetune-from-model theirs", ONE_UPDATE)
    run("convert checkpoints/checkpoint_last.pt out --to huggingface")
    assert read_json("out/config.json")["problem_type"] == "regression"
    assert [{"score": row["score"]} for row in predictions("checkpoints/checkpoint_last.pt")] == pipeline_scores("out")


@pytest.mark.parametrize(
    ("problem", "labels", "key"),
    [
        ("multi_label_classification", NAMES, "probabilities"),
        ("multi_label_classification", {0: "wet"}, "probabilities"),
        ("regression", NAMES, "scores"),
        ("single_label_classification", NAMES, "probabilities"),
        (None, NAMES, "probabilities"),
    ],
)
def test_each_problem_type_is_predicted_as_by_the_pipeline_and_survives(problem, labels, key):
    classifier(problem_type=problem, id2label=labels)
    expected = pipeline_scores("theirs")
    run("convert theirs ours.pt --to lmkit")
    run("convert ours.pt out --to huggingface")
    rows = predictions("ours.pt")
    assert [row[key] for row in rows] == expected
    assert read_json("out/config.json").get("problem_type") == problem
    assert read_json("out/config.json")["id2label"] == read_json("theirs/config.json")["id2label"]
    if key == "probabilities":
        chances = lmkit.load("ours.pt").log_probs(TEXTS[0]).exp().tolist()
        assert dict(zip(labels.values(), chances, strict=True)) == expected[0]
    if problem == "multi_label_classification":
        assert rows[0]["labels"] == [name for name, chance in rows[0][key].items() if chance > 0.5]


def test_one_output_without_a_problem_type_stays_so():
    classifier(id2label={0: "match"})
    run("convert theirs out --to huggingface")
    scores = [{"match": float(torch.tensor(row["score"]).sigmoid())} for row in predictions("theirs")]
    assert scores == pipeline_scores("out")
    assert "sigmoid" in run("predict texts.tsv --cpu --path theirs").err
    assert read_json("out/config.json").get("problem_type") is None


def test_a_multi_label_model_is_not_scored_on_single_labels_and_fine_tuning_says_what_changes():
    classifier(problem_type="multi_label_classification", id2label=NAMES)
    labelled("warm", "wet", "alive")
    assert "multi-label" in refusal("validate data --cpu --path theirs")
    result = run("train data --task sentence_prediction --finetune-from-model theirs", ONE_UPDATE)
    assert "will predict one label" in result.err
    assert sum(predictions("checkpoints/checkpoint_last.pt")[0]["probabilities"].values()) == pytest.approx(1)
    run("convert checkpoints/checkpoint_last.pt out --to huggingface")
    assert read_json("out/config.json")["problem_type"] == "single_label_classification"


@pytest.mark.parametrize(
    ("model_type", "single"), [("gpt2", "$A"), ("llama", "<s> $A"), ("llama", "$A </s>"), ("bert", "<s> $A </s>")]
)
def test_a_classifier_without_a_padding_token_takes_batches(model_type, single):
    save_model("theirs", model_type, "MaskedLM" if model_type == "bert" else "CausalLM", pad_token_id=None)
    save_tokenizer("theirs", single, pad_token=None, padding_side="left")
    labelled("warm", "wet")
    run("train data --task sentence_prediction --finetune-from-model theirs", ONE_UPDATE)
    run("convert checkpoints/checkpoint_last.pt out --to huggingface")
    assert [row["probabilities"] for row in predictions("checkpoints/checkpoint_last.pt")] == pipeline_scores("out")
    run("validate data --cpu --path out")


@pytest.mark.parametrize(
    ("model_type", "file", "fault"),
    [("bert", "config.json", {"problem_type": None}),
     ("bert", "config.json", {"id2label": {0: "wet", 1: "warm", 2: "alive"}}),
     ("bert", "tokenizer_config.json", {"model_input_names": ["input_ids", "attention_mask"]}),
     ("bert", "tokenizer_config.json", {"padding_side": "left"}),
     ("gpt2", "config.json", {"pad_token_id": 4})],
)  # fmt: skip
def test_the_check_catches_what_only_a_pipeline_shows(model_type, file, fault, monkeypatch):
    classifier(model_type, problem_type="multi_label_classification", id2label=NAMES)
    check = writing.check_export

    def check_with_fault(loaded, folder, *more):
        edit_json(folder / file, **fault)
        check(loaded, folder, *more)

    monkeypatch.setattr(writing, "check_export", check_with_fault)
    assert "pipeline, gives" in run("convert theirs out --to huggingface", status=1).err
    assert not Path("out").exists()


def chat_model(dtype=torch.bfloat16):
    """After `red` it says: green blue <stop> sky sea sky sea ..."""
    model = save_model("theirs", "llama", "CausalLM", eos_token_id=[2, 4], num_hidden_layers=1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_(float("norm" in name))
        model.model.embed_tokens.weight.copy_(torch.eye(len(WORDS), 16))
        for token, follower in {5: 6, 6: 7, 7: 4, 4: 8, 8: 9, 9: 8}.items():
            model.lm_head.weight[follower, token] = 9
    model.to(dtype).save_pretrained("theirs")
    edit_json("theirs/generation_config.json", do_sample=True, temperature=0.25, top_p=0.5, note="mine")
    save_tokenizer("theirs", "<s> $A", chat_template=TEMPLATE, extra_special_tokens=["<stop>"])


def test_generation_stops_at_any_stop_token():
    chat_model()
    model = lmkit.load("theirs")
    assert model.generate(["red", "green"]) == ["red green blue", "green blue"]
    assert "".join(model.stream("red")) == " green blue"
    assert run("generate theirs --prompt red --log-format json").rows()[0]["ids"] == [6, 7, 4]
    assert "".join(model.stream("red", ignore_eos=True, max_new_tokens=5)) == " green blue <stop> sky sea"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_chat_model_goes_out_as_it_came(dtype):
    chat_model(dtype)
    run("convert theirs ours.pt --to lmkit")
    run("convert ours.pt out --to huggingface")
    for file in ("config.json", "generation_config.json"):
        assert read_json("theirs", file).items() <= read_json("out", file).items()
    torch.testing.assert_close(
        load_file("out/model.safetensors"), load_file("theirs/model.safetensors"), atol=0, rtol=0
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert (tokenizer.chat_template, "<stop>" in tokenizer.all_special_tokens) == (TEMPLATE, True)
    assert "extra_special_tokens" not in read_json("out/tokenizer_config.json")  # version 4 cannot take it as a list


@pytest.mark.parametrize("flags", ["", "--add-bos-token"])
def test_fine_tuning_keeps_the_generation_config_and_the_template_and_all_of_the_update(flags):
    chat_model()
    edit_json("theirs/generation_config.json", eos_token_id=4)
    make_data("data", "red sky\ngreen leaf\n" * 9, flags="--tokenizer theirs")
    command = ("train data --finetune-from-model theirs", ONE_UPDATE, flags)
    run(*command)
    run(*command, "--max-update 2")  # resumes
    assert "came in bfloat16" in run("convert checkpoints/checkpoint_last.pt out --to huggingface").err
    expected = read_json("theirs/generation_config.json") | {"eos_token_id": [4, 2]}  # the data's lines end with 2
    assert read_json("out/generation_config.json") == expected
    assert read_json("out/config.json")["dtype"] == "float32"
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == TEMPLATE


def test_training_text_can_start_as_prompts_do_and_a_notice_says_so():
    chat_model()
    make_data("data", "red sky\ngreen leaf sea\nblue\n", flags="--tokenizer theirs")
    command = "validate data --path theirs --cpu --log-format json"
    assert "--start-as-prompts" in run(command).err
    result = run(command, "--start-as-prompts --isolate lines")
    assert "--start-as-prompts" not in result.err
    lines = [
        lmkit.load("theirs").task.predict_line(line, lmkit.load("theirs"))
        for line in ("red sky", "green leaf sea", "blue")
    ]
    nats = -sum(line["log_probability"] for line in lines) / sum(line["tokens"] for line in lines)
    assert result.rows()[0]["loss_nats"] == pytest.approx(nats, rel=1e-4)
    make_data("plain", "a b\n" * 9)
    assert "--start-as-prompts needs" in refusal("train plain --task language_modeling --start-as-prompts")
