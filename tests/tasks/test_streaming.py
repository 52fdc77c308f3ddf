"""The tasks on labelled data hold neither their input nor all their predictions in memory."""

import json
from pathlib import Path

import pytest

import lmkit
from lmkit.data.loading import batching
from lmkit.tasks.span_qa import reader as span_data
from lmkit.training import validation
from support import TINY, peak_memory, run
from support.tables import write_lines

WORDS = "one two three four five six seven eight nine ten " * 10
ROWS = {
    "sentence_prediction": lambda n: {"text": WORDS, "label": n % 2},
    "sentence_ranking": lambda n: {"context": WORDS, "choices": ["one", "two"], "label": n % 2},
    "span_qa": lambda n: {
        "question": "which",
        "context": f"{WORDS[: 40 + n % 50]} {n % 300}",
        "answers": [{"text": "one", "answer_start": 0}],
        "notes": WORDS,
    },
}


def write(task, count):
    Path("a.jsonl").write_text("".join(json.dumps(ROWS[task](number)) + "\n" for number in range(count)))


@pytest.mark.parametrize("task", ROWS)
def test_preprocessing_takes_no_more_memory_for_more_rows(task, monkeypatch):
    monkeypatch.setattr("lmkit.data.readers.text.CHUNK", 1 << 14)  # so that small files fill the buffers
    monkeypatch.setattr("lmkit.data.storage.row_writers._BUFFERED_VALUES", 1 << 10)
    monkeypatch.setattr(span_data, "_REMEMBERED_TEXTS", 100)
    peaks = []
    for count in (10, 600, 2400):  # the first run makes the tokenizer
        write(task, count)
        tokenizer = "data" if peaks else "whitespace"
        peaks.append(peak_memory(f"preprocess --task {task} --trainpref a.jsonl --destdir data --tokenizer", tokenizer))
    assert peaks[2] - peaks[1] < 0.25 * Path("a.jsonl").stat().st_size


@pytest.mark.parametrize("task", ROWS)
def test_a_row_whose_id_is_null_gets_its_number(task):
    write_lines("a.jsonl", [ROWS[task](number) | {"id": name} for number, name in enumerate(["first", None])])
    run(f"preprocess --task {task} --trainpref a.jsonl --destdir data")
    folder = lmkit.DataFolder("data")
    if task == "span_qa":
        ids = [json.loads(folder.open("train.answers").text(row))["id"] for row in range(2)]
    else:
        ids = [folder.open("train.id").text(row) for row in range(2)]
    assert ids == ["first", "1"]


@pytest.mark.parametrize("task", ROWS)
def test_predicting_in_parts_gives_the_same_rows(task, monkeypatch):
    write(task, 20)
    run(f"preprocess --task {task} --trainpref a.jsonl --validpref a.jsonl --destdir data")
    run(f"train data --task {task} --max-update 1", TINY)
    predict = "predict a.jsonl --path checkpoints --batch-size 1"
    whole = run(predict).rows()
    monkeypatch.setattr(batching, "WINDOW", 7)
    monkeypatch.setattr(validation, "WINDOW", 7)
    assert run(predict).rows() == whole
    assert len(whole) == 20
