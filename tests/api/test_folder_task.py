"""Commands without --task, on a data folder that was made for another task than the model's."""

from pathlib import Path

import pytest

import lmkit
from lmkit.api.folder_task import _task_of
from support import random_model, run
from support.tables import write_lines

ROWS = {
    "sentence_embedding": {"anchor": "the cat", "positive": "milk", "negative": "the owl"},
    "sentence_ranking": {"question": "the cat drinks", "choices": ["milk", "owl"], "label": 0},
    "sentence_prediction": {"text": "the cat", "label": "a"},
    "token_classification": {"tokens": ["the", "cat"], "tags": ["O", "B-PET"]},
    "instruction_tuning": {"prompt": "the cat", "completion": "milk"},
    "span_qa": {"id": "1", "context": "the cat", "question": "the", "answers": {"text": ["cat"], "answer_start": [4]}},
}


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    return random_model(data, "--task language_modeling", tmp_path_factory.mktemp("folder_task") / "model.pt")


def preprocess(task, model):
    second = {"label": "b"} if task == "sentence_prediction" else {"id": "2"}
    write_lines("a.jsonl", [ROWS[task], ROWS[task] | second])
    run(f"preprocess --task {task} --trainpref a.jsonl --validpref a.jsonl --destdir made --tokenizer", model)


@pytest.mark.parametrize("task", ROWS)
def test_each_tasks_folder_is_recognised(task, model):
    preprocess(task, model)
    assert _task_of(Path("made")) == task


def test_a_newer_task_is_taken_from_the_folder(model):
    preprocess("sentence_embedding", model)
    named = lmkit.validate("made", path=model, task="sentence_embedding")
    assert lmkit.validate("made", path=model)["loss"] == pytest.approx(named["loss"])
    assert "embedding" in lmkit.predict("made", path=model, gen_subset="valid")[0]
    said = run("train made --max-update 1 --embedding-pooling last --cpu --finetune-from-model", model).err
    assert said.count("Using --task sentence_embedding") == 1
    assert lmkit.load("checkpoints/checkpoint_last.pt").cfg.names["task"] == "sentence_embedding"


def test_a_named_task_wins_and_a_resumed_run_keeps_it(model):
    preprocess("sentence_embedding", model)
    for flags in ("--max-update 1 --task language_modeling", "--max-update 2"):
        assert "Using --task" not in run("train made --cpu", flags, "--finetune-from-model", model).err
    assert lmkit.load("checkpoints/checkpoint_last.pt").cfg.names["task"] == "language_modeling"


def test_a_task_of_the_first_release_is_only_suggested(model, data):
    preprocess("sentence_ranking", model)
    result = run("validate made --log-format json --path", model)
    assert "Add --task sentence_ranking" in result.err
    assert "ppl" in result.rows()[0]
    assert "--task" not in run("validate", data, "--path", model).err
