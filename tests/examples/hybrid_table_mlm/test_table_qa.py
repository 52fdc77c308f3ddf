from pathlib import Path

import numpy as np
import pytest

import lmkit
from support import refusal, run
from support.tables import PLUGIN, linked_tables, table_files, write_lines

plugin = lmkit.import_user_dir(PLUGIN)
USER = f"--user-dir {PLUGIN}"
TASK = f"{USER} --task table_qa"


def load(split="train", **options):
    task = plugin.table_qa.TableQATask.setup(plugin.table_qa.TableQAConfig(data="data", **options))
    return task, task.load_dataset(lmkit.Split(split))


@pytest.mark.parametrize("length", [32, 80, 512])
def test_windows_show_every_token_and_their_targets_score_100(length):
    run("preprocess", TASK, table_files(odd=True, count=3), "--trainpref questions.jsonl --destdir data")
    task, dataset = load(tokens_per_sample=length)
    predictions, shown = {}, {}
    for index, window in enumerate(dataset.windows):
        item, record = dataset.item(index, np.random.default_rng(0)), dataset.record(window.question)
        assert len(item["src_tokens"]) <= length
        number, places = dataset.source(window, record)
        assert item["src_tokens"][item["in_passage"] > 0].tolist() == dataset.evidence[number].tokens[places].tolist()
        shown.setdefault((window.question, number), set()).update(places.tolist())
        first, last = np.maximum(item["target"] + item["shift"], 0).tolist()
        predictions[index] = lmkit.Span(window.question, first, last, float(item["target"][0] > 0), 0)
    assert all(len(places) == dataset.evidence.sizes[number] for (_, number), places in shown.items())
    assert task.evaluate(lmkit.Split("train"), predictions) == {"exact_match": 100, "f1": 100, "cell_accuracy": 100}


def test_questions_are_split_by_table_and_validation_gets_no_help_in_retrieval():
    tables, _, questions = linked_tables(count=12)
    flags = table_files(count=12)
    for table in tables:  # the passage that is asked about comes last, and no word leads to it
        table["data"].reverse()
    for question in questions:
        question["question"] = "What ?"
        node = question["answer-node"][0]
        node[1][0] = len(tables[int(question["table_id"][1:])]["data"]) - 1 - node[1][0]
    write_lines("tables.jsonl", tables)
    write_lines("questions.jsonl", questions)
    err = run(
        "preprocess", TASK, flags, "--questions questions.jsonl --valid-share 0.4 --top-passages 1 --destdir data"
    )
    assert "valid: BM25's recall at 1 passages is 0.0%" in err.err
    train, valid = ([data.record(w.question) for w in data.windows] for data in (load()[1], load("valid")[1]))
    assert {record["table_id"] for record in train}.isdisjoint(record["table_id"] for record in valid)
    assert all(record["places"] for record in train)
    assert not all(record["places"] for record in valid)


def test_bm25_finds_the_passage():
    err = run("preprocess", TASK, table_files(), "--trainpref questions.jsonl --top-passages 1 --destdir data").err
    assert "recall at 1 passages is 100.0% of the 6 answers" in err


def test_a_trained_model_answers_about_a_csv_file():
    files = "--trainpref questions.jsonl --validpref questions.jsonl --destdir data"
    run("preprocess", TASK, table_files(count=2), files)
    flags = "--encoder-embed-dim 32 --max-update 400 --lr 0.002 --dropout 0 --attention-dropout 0 --log-format json"
    assert run("train data --save-interval 999 --validate-interval 999", TASK, flags).rows()[-1]["f1"] > 25
    assert "⟦" in run("inspect data", TASK).out
    tables, _, questions = linked_tables(count=2)
    rows = [[text for text, _ in row] for row in [tables[0]["header"], *tables[0]["data"]]]
    Path("clean.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    excel = "".join(";".join(row) + "\r\n" for row in [["People, by town", "", "", ""], [""] * 4, *rows])
    Path("excel.csv").write_text(excel, encoding="utf-16")
    Path("asked.txt").write_text(questions[0]["question"])
    predict, asked = f"predict {USER} --path checkpoints/checkpoint_last.pt", f"--question '{questions[0]['question']}'"
    (found,) = run(predict, "clean.csv", asked).rows()
    assert found["answer"] == rows[1 + found["row"]][1]
    assert found["column"] == 1  # it has learnt that a place of birth is a town
    assert run(predict, "excel.csv", asked).rows() == [found | {"table_id": "excel"}]
    assert run(predict, "asked.txt --tables clean.csv").rows() == [found]
    assert "--question" in refusal(predict, "clean.csv")


def test_unknown_tables_and_missing_answers_are_named():
    flags = f"preprocess {TASK} {table_files()} --trainpref q.jsonl"
    write_lines("q.jsonl", [{"question": "a", "table_id": "t0", "answer": "x"}, {"question": "b", "table_id": "t9"}])
    assert "q.jsonl, line 2: t9" in refusal(flags)
    write_lines("q.jsonl", [{"question": "a", "table_id": "t0"}])
    assert "q.jsonl, line 1 has no answer" in refusal(flags)
    write_lines("q.jsonl", [{"question": "a", "table_id": "t0", "answer": "nowhere"}])
    assert "in no cell or passage" in run(flags).err
