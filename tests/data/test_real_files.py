"""The same records, saved in every way that people have them, give the same data."""

import csv
import gzip
import io
import json
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import lmkit
from support import refusal, run

RECORDS = [
    {"text": text, "label": label}
    for text, label in (("a café, please", "yes"), ('she said "no"; twice', "no"), ("x", "no"))
]


def delimited(delimiter, header=("text", "label"), above=(), **how):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter, **how).writerows(
        [*above, header, *(row.values() for row in RECORDS), ["", ""]]
    )
    return stream.getvalue()


def parquet(records):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row | {"picture": b"\xff"} for row in records]), stream)
    return stream.getvalue()


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


SAVED = {
    "array": {"a.json": json.dumps(RECORDS, indent=2).encode("utf-16")},
    "one line": {"a.json.gz": gzip.compress(json.dumps(RECORDS).encode())},
    "capitals": {"a.JSONL": lines({key.title(): value for key, value in row.items()} for row in RECORDS)},
    "csv": {"a.csv": delimited(",", quoting=csv.QUOTE_ALL).encode("utf-8-sig")},
    "excel": {"a.csv": ("sep=;\r\n" + delimited(";", (" Text ", "LABEL"), [["My data", ""], ["", ""]])).encode()},
    "unicode text": {"a.tsv": delimited("\t", lineterminator="\r").encode("utf-16")},
    "parquet": {"a.parquet": parquet(RECORDS)},
    "folder": {
        "b/0.parquet": parquet(RECORDS[:2]),
        "b/1.jsonl": lines(RECORDS[2:]),
        "README.md": b"hi",
        ".DS_Store": b"\0",
    },
}


@pytest.mark.parametrize("task", ["masked_lm", "sentence_prediction"])
@pytest.mark.parametrize("way", SAVED)
def test_every_way_gives_the_clean_files_data(task, way):
    Path("clean.jsonl").write_bytes(lines(RECORDS))
    for name, content in SAVED[way].items():
        Path("mes données", name).parent.mkdir(parents=True, exist_ok=True)
        Path("mes données", name).write_bytes(content)
    run(f"preprocess --task {task} --trainpref clean.jsonl --destdir clean")
    run(f"preprocess --task {task} --destdir other --trainpref", Path("mes données", "" if way == "folder" else name))
    for path in (path for path in Path("clean").iterdir() if path.name != "manifest.json"):
        assert path.read_bytes() == Path("other", path.name).read_bytes()


def test_a_damaged_parquet_file_and_a_missing_extra_are_named(monkeypatch):
    Path("a.parquet").write_bytes(parquet(RECORDS)[:-20])
    assert "a.parquet is damaged" in refusal("preprocess --trainpref a.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install 'pyarrow>=" in refusal("preprocess --trainpref a.parquet")


def test_separators_at_the_ends_of_rows_make_no_column():
    Path("a.csv").write_text("Name;Born;;\nAda;;;\nAlan;1912;;\n")
    assert lmkit.read_grid(lmkit.TextFile(Path("a.csv"))) == [["Name", "Born"], ["Ada", ""], ["Alan", "1912"]]


def test_a_spreadsheet_that_is_read_as_lines_says_so():
    Path("a.csv").write_text("id,body\n1,the cat\n")
    assert "no column `text`" in run("preprocess --trainpref a.csv").err


@pytest.mark.parametrize(
    ("task", "good"),
    [
        ("masked_lm", {"text": "a"}),
        ("sentence_prediction", {"text": "a", "label": 1}),
        ("sentence_ranking", {"text": "a", "choices": ["b", "c"], "label": 0}),
        ("span_qa", {"text": "", "question": "a", "context": "b", "answers": [{"text": "b", "answer_start": 0}]}),
    ],
)
def test_a_mistake_in_a_parquet_file_is_named_by_its_row(task, good):
    bad = good | {"question" if task == "span_qa" else "text": None}
    Path("a.parquet").write_bytes(parquet([good, bad]))
    assert "a.parquet, row 2" in refusal("preprocess --trainpref a.parquet --task", task)
