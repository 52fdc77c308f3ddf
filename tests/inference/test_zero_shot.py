"""`--zero-shot`, and the files of PIQA and BLiMP."""

import json
import lzma
import math
from pathlib import Path

import numpy as np
import pytest

import lmkit
from lmkit.data.storage.folder import DataFolder
from support import SHARED, random_model, refusal, run
from support.ranks import on_ranks
from support.tables import write_lines

PREPROCESS = "preprocess --task sentence_ranking"
ZERO_SHOT = "--task sentence_ranking --zero-shot --cpu --path"
PROMPT = r"--prompt 'the {goal}\nthe'"
ROWS = [
    {"goal": goal, "sol1": first, "sol2": second}
    for goal in ("cat drinks", "bee makes honey", "owl")
    for first, second in [("milk", "dog chews bones"), ("cow eats grass at night", "mice "), ("cat", "owl")]
]
LABELS = [0, 1, 1, 1, 0, 0, 1, 1, 0]


@pytest.fixture(scope="module")
def models(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero_shot")
    flags = {"causal": "--task language_modeling --add-bos-token", "masked": "--task masked_lm"}
    return {name: random_model(data, own, folder / f"{name}.pt") for name, own in flags.items()}


@pytest.fixture
def questions(models):
    write_lines("dev.jsonl", ROWS)
    Path("dev-labels.lst").write_text("".join(f"{label}\n" for label in LABELS))
    run(PREPROCESS, "--validpref dev.jsonl --destdir choices", PROMPT, "--tokenizer", models["causal"])


def expected_scores(path):
    handle = lmkit.load(path)
    return np.array([handle.score([f" {r['sol1']}", f" {r['sol2']}"], f"the {r['goal']}\nthe") for r in ROWS])


@pytest.mark.parametrize("kind", ["causal", "masked"])
def test_the_likeliest_choice_wins(models, questions, kind):
    scores = expected_scores(models[kind])
    lengths = np.array([[len(row["sol1"]), len(row["sol2"])] for row in ROWS])
    row = lmkit.validate("choices", task="sentence_ranking", zero_shot=True, path=models[kind], batch_size=3, cpu=True)
    assert row["accuracy"] == pytest.approx(100 * np.mean(scores.argmax(1) == LABELS))
    assert row["accuracy_norm"] == pytest.approx(100 * np.mean((scores / lengths).argmax(1) == LABELS))
    nats = np.mean(np.logaddexp(*scores.T) - scores[range(9), LABELS])
    assert row["loss"] == pytest.approx(nats / math.log(2), abs=1e-3)
    for source in (f"dev.jsonl {PROMPT}", "choices --gen-subset valid"):
        found = run("predict", source, ZERO_SHOT, models[kind]).rows()
        assert np.array([each["log_probabilities"] for each in found]) == pytest.approx(scores, abs=1e-3)
        assert [each["label"] for each in found] == scores.argmax(1).tolist()


def test_two_ranks_give_the_result_of_one(models, questions):
    commands = [
        f"{name} {ZERO_SHOT} {models['causal']} --log-format json" for name in ("validate choices", "predict dev.jsonl")
    ]
    validated, predicted = on_ranks(2, *commands)
    assert validated.rows() == [pytest.approx(run(commands[0]).rows()[0], abs=1e-4)]
    for found, alone in zip(predicted.rows(), run(commands[1]).rows(), strict=True):
        assert found["log_probabilities"] == pytest.approx(alone["log_probabilities"], abs=1e-4)


def test_minimal_pairs_need_no_flag_and_ties_are_reported(models):
    pairs = [("the cat drinks milk", "the milk drinks cat"), ("the owl hunts", "owl the hunts"), ("the x", "the y")]
    write_lines("a.jsonl", [{"sentence_bad": bad, "sentence_good": good, "pairID": "0"} for good, bad in pairs])
    Path("b.csv").write_text("yes,no\n" + "".join(f"{good}, {bad}\n" for good, bad in pairs))
    handle = lmkit.load(models["causal"])
    right = sum(good >= bad for good, bad in map(handle.score, pairs))
    for name, flags in (("a.jsonl", ""), ("b.csv", "--choice-columns yes,no --first-is-right")):
        said = run(PREPROCESS, f"--validpref {name} --destdir {name[0]} {flags} --tokenizer", models["causal"]).err
        assert "empty" not in said
        result = run("validate", name[0], "--log-format json", ZERO_SHOT, models["causal"])
        assert result.rows()[0]["accuracy"] == pytest.approx(100 * right / 3)
        assert "in 1 of 3 examples the best choices have equal scores" in result.err


def test_a_split_that_has_only_ids_is_decoded(models, questions):
    run(PREPROCESS, "--trainpref dev.jsonl --validpref dev.jsonl --destdir ids --tokenizer", models["causal"])
    result = run("validate ids --valid-subset train,valid --log-format json", ZERO_SHOT, models["causal"])
    assert result.rows("train")[0]["loss"] == result.rows("valid")[0]["loss"]
    assert "train holds only ids" in result.err
    run(PREPROCESS, "--trainpref dev.jsonl --destdir other")
    assert "run lmkit-preprocess again" in refusal("validate other --valid-subset train", ZERO_SHOT, models["causal"])


def test_a_fine_tuned_model_remembers_its_prompt(models, questions):
    run(
        "train choices --task sentence_ranking --train-subset valid --max-update 1 --cpu --finetune-from-model",
        models["masked"],
    )
    command = "predict dev.jsonl --path checkpoints/checkpoint_last.pt"
    assert run(command).rows() == run(command, PROMPT).rows() != run(command, "--text-column goal").rows()
    assert "vocabulary head" in refusal(command, "--zero-shot")


def test_the_length_and_the_prefix_can_be_set(models, questions):
    command = ("predict dev.jsonl --prompt ''", ZERO_SHOT, models["causal"])
    found = run(*command, "--choice-prefix 'the '").rows()[0]["log_probabilities"]
    assert found == pytest.approx(lmkit.load(models["causal"]).score(["the milk", "the dog chews bones"]), abs=1e-3)
    said = run(*command, "--tokens-per-sample 8 --choice-prefix 'a b c '").err
    assert "3 of 18 texts have more than 8 tokens" in said


def test_mistakes(models, questions, data):
    path = models["causal"]
    assert "Add --zero-shot" in refusal("validate choices --task sentence_ranking --path", path)
    assert "add --zero-shot" in refusal("predict dev.jsonl --task sentence_ranking --path", path)
    assert "Add --task sentence_ranking" in refusal("validate choices --zero-shot --path", path)
    assert "--few-shot has no effect" in refusal("validate choices --few-shot 2", ZERO_SHOT, path)
    assert "has no choices" in refusal("validate", data, ZERO_SHOT, path)
    Path("short.txt").write_text("0\n1\n")
    Path("wrong.txt").write_text("0\n7\n" + "1\n" * 7)
    reading = f"{PREPROCESS} --trainpref dev.jsonl"
    assert "short.txt has 2 labels, and dev.jsonl has 9 rows" in refusal(reading, "--label-file short.txt")
    assert "(with wrong.txt, line 2): the label '7'" in refusal(reading, "--label-file wrong.txt")
    assert "no column 'gaol'" in refusal(reading, "--prompt {gaol}")


@pytest.mark.shared
def test_the_published_files_are_read_as_they_are():
    piqa, blimp = SHARED / "data/eval/piqa/valid-500.jsonl.xz", SHARED / "data/eval/blimp/npi_present_1.jsonl.xz"
    run(PREPROCESS, "--trainpref", blimp, "--validpref", piqa, "--destdir data")
    folder = lmkit.DataFolder("data")
    assert np.bincount(folder.open("valid.label").read(0, 500)).tolist() == [247, 253]
    assert folder.open("train.label").read(0, 1000).tolist() == [0] * 1000
    written = [json.loads(line)["sol1"] for line in lzma.decompress(piqa.read_bytes()).splitlines()]
    assert [folder.open("valid.choice1_text").text(index) for index in range(500)] == written


def test_a_prompt_can_show_a_list_of_choices(models):
    write_lines("a.jsonl", [{"question": "the", "choices": ["cat", "owl"], "answer": 0}])
    command = ("predict a.jsonl", ZERO_SHOT, models["causal"], "--prompt")
    found = run(*command, "'{question} {choices[1]} {{choices[0]}}'").rows()[0]["log_probabilities"]
    assert found == pytest.approx(lmkit.load(models["causal"]).score([" cat", " owl"], "the owl cat"), abs=1e-3)
    assert "A. {choices[0]}" in refusal(*command, "{choices}")
    assert "choices has 2 items" in refusal(*command, "{choices[2]}")
    assert "question is no list" in refusal(*command, "{question[0]}")


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"sentence": "the _ hunts"}, "have a blank"),
        ({"premise": "the owl hunts", "question": "cause"}, "as in COPA"),
    ],
)
def test_a_text_that_no_choice_continues_is_warned_of(models, row, warning):
    write_lines("a.jsonl", [row | {"choice1": "cat", "choice2": "owl", "label": 0}])
    run(PREPROCESS, "--validpref a.jsonl --destdir a --tokenizer", models["causal"])
    for command in ("validate a", "predict a.jsonl"):
        assert warning in run(command, ZERO_SHOT, models["causal"]).err
    assert warning not in run("predict a.jsonl --prompt the", ZERO_SHOT, models["causal"]).err


def test_labels_up_to_the_number_of_choices_count_from_1(models):
    rows = [{"context": "the", "answerA": "cat", "answerB": "owl", "answerC": "dog", "label": n} for n in "132"]
    write_lines("a.jsonl", rows)
    assert "--tokenizer MODEL" in refusal(PREPROCESS, "--validpref a.jsonl --destdir a")
    run(PREPROCESS, "--validpref a.jsonl --destdir a --tokenizer", models["causal"])
    assert DataFolder("a").open("valid.label").read(0, 3).tolist() == [0, 2, 1]


def test_a_data_folder_takes_no_flags_for_raw_files(models, questions):
    command = ("predict choices --gen-subset valid", ZERO_SHOT, models["causal"])
    assert "--prompt is for reading raw files" in refusal(*command, PROMPT)
    assert "WARNING: --encoding is for reading raw files" in run(*command, "--encoding cp1252").err
    assert "raw files" not in run(*command, "--seed 2").err
    assert "--gen-subset is for a data folder" in run("predict dev.jsonl --gen-subset valid", *command[1:]).err


@pytest.mark.parametrize("method", ["embed", "score", "generate"])
def test_a_table_is_not_taken_for_its_column_names(models, method):
    pandas = pytest.importorskip("pandas")
    call = getattr(lmkit.load(models["causal"]), method)
    for table in ({"text": ["the cat"]}, pandas.DataFrame({"text": ["the cat"]})):
        with pytest.raises(lmkit.UserError, match="a list"):
            call(table)
