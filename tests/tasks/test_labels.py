"""Which columns and labels sentence_prediction and sentence_ranking take from a table."""

import json
from pathlib import Path

import pytest

import lmkit
from support import TINY, refusal, run
from support.tables import write_lines

CLASSIFY = "preprocess --task sentence_prediction --tokenizer char --destdir data"
RANK = "preprocess --task sentence_ranking --destdir data --overwrite"


def labelled(labels, name="a.tsv", column="label"):
    Path(name).write_text(f"text\t{column}\n" + "".join(f"words\t{label}\n" for label in labels))
    return f"--trainpref {name}"


def stored_labels(split="train"):
    folder = lmkit.DataFolder("data")
    classes, stored = json.loads(folder.assets().get("labels.json", b"[]")), folder.open(f"{split}.label")
    values = stored.read(0, stored.total).tolist()
    return [classes[value] for value in values] if len(classes) > 1 else values


@pytest.mark.parametrize(
    "labels",
    [
        ["2", "5,13", "13,5"],
        ["2", "5;13", "13;5"],
        ["2", "5 13", "13 5"],
        ["[2]", "[5, 13]", "[13, 5]"],
        ["['2']", "['5', '13']", "['13', '5']"],
    ],
)
def test_several_labels_in_a_cell_are_not_guessed_at(labels):
    message = refusal(CLASSIFY, labelled(labels))
    assert "several labels" in message
    assert "--label-type combination" in message
    run(CLASSIFY, labelled(labels), "--label-type combination")
    assert stored_labels() == ["2", "5,13", "5,13"]
    run(CLASSIFY, labelled(labels), "--label-type class")
    assert stored_labels() == labels


def test_several_named_labels_and_json_lists():
    assert "line 3" in refusal(CLASSIFY, labelled(["red", "red,blue", "green"]))
    write_lines("a.jsonl", [{"text": "a", "labels": ["up", "left"]}, {"text": "b", "labels": ["down"]}])
    assert "several labels" in refusal(CLASSIFY, "--trainpref a.jsonl")
    run(CLASSIFY, "--trainpref a.jsonl --label-type combination")
    assert stored_labels() == ["left,up", "down"]
    assert "several labels" in refusal(CLASSIFY, labelled(["0", "1", "1,0"]), "--overwrite")


@pytest.mark.parametrize("labels", [["Arts, Crafts", "Sport"], ["good", "very good", "very bad"], ["-1", "0", "1"]])
def test_labels_that_only_look_unusual_are_classes(labels):
    assert "WARNING" not in run(CLASSIFY, labelled(labels)).err
    assert stored_labels() == labels


def test_decimal_commas_need_a_sign_or_a_flag():
    assert "--regression-target" in refusal(CLASSIFY, labelled(["4,25", "3"]))
    for flags in (labelled(["4,25", "3"], "b.tsv") + " --regression-target", labelled(["4,25", "3"], column="score")):
        assert "The label is a number" in run(CLASSIFY, flags).err
        assert stored_labels() == [4.25, 3]


@pytest.mark.parametrize(("labels", "missing"), [(["yes", "no", "-", "maybe"], "-"), (["0", "1", "-1", "2"], "-1")])
def test_a_mark_for_no_label_is_warned_of_and_can_be_left_out(labels, missing):
    warned = run(CLASSIFY, labelled(labels)).err
    assert f"WARNING: a.tsv, line 4 (id 2): the label '{missing}'" in warned
    assert f"--skip-label={missing}" in warned
    skipped = run(CLASSIFY, labelled(labels), "--skip-label", missing).err
    assert f"1 x the label '{missing}':\n    a.tsv, line 4" in skipped
    assert stored_labels() == [label for label in labels if label != missing]
    ids = lmkit.DataFolder("data").open("train.id")
    assert [ids.text(number) for number in range(3)] == ["0", "1", "3"]


def test_the_columns_that_are_used_and_those_that_are_not_are_named():
    Path("a.csv").write_text(",text,text_b,Source,label\n0,a,b,web,1\n1,c,d,web,0\n")
    said = run(CLASSIFY, "--trainpref a.csv").err
    assert "text from columns 'text', 'text_b'; label from column 'label'." in said
    assert "Not used: 'Source', column 1 (no name)." in said
    said = run(CLASSIFY, "--trainpref a.csv --pair-column source --overwrite").err
    assert "text from columns 'text', 'Source'" in said


def test_a_file_without_a_header():
    Path("a.tsv").write_text("x1\t1\t\tThe lamp is lit.\nx1\t0\t*\tLamp the lit is.\n")
    for flags in ("", "--text-column 4 --label-column 2"):
        assert "header seems to be missing" in refusal(CLASSIFY, "--trainpref a.tsv", flags)
    flags = "--trainpref a.tsv --validpref a.tsv --no-header --label-column 2"
    assert "--text-column a number from 1 to 4" in refusal(CLASSIFY, flags)
    run(CLASSIFY, flags, "--text-column 4")
    assert stored_labels() == ["1", "0"]
    run("train data --task sentence_prediction --max-update 1", TINY)
    assert len(run("predict a.tsv --no-header --path checkpoints/checkpoint_last.pt").rows()) == 2


def test_uneven_rows_without_a_header_say_so_too():
    Path("a.csv").write_text('news\t4.5\tA "dog" barks.\nforum\t1.0\tA cat naps.\tsource\n')
    assert "header seems to be missing" in refusal(CLASSIFY, "--trainpref a.csv")


def test_a_row_like_the_header_gets_its_prediction():
    run(CLASSIFY, labelled("01"), "--validpref a.tsv")
    run("train data --task sentence_prediction --max-update 1", TINY)
    Path("new.csv").write_text("text\nup\nText\ndown\n")
    assert [row["id"] for row in run("predict new.csv --path checkpoints").rows()] == ["0", "1", "2"]


def test_an_empty_column_is_named():
    Path("a.csv").write_text("sentence,label\n ,a\n,b\n")
    assert "the column 'sentence' is empty" in refusal(CLASSIFY, "--trainpref a.csv")


def test_preprocessing_again_follows_the_new_flags_or_is_refused():
    run(CLASSIFY, labelled("121"))
    run(CLASSIFY, labelled("121"), "--regression-target")
    assert stored_labels() == [1.0, 2.0, 1.0]
    run(CLASSIFY, labelled("xyx"), "--labels y,x --validpref a.tsv")
    assert lmkit.DataFolder("data").assets()["labels.json"] == b'["y", "x"]'
    for flags in ("--labels x,y", "--regression-target"):
        assert "keeps the older valid" in refusal(CLASSIFY, labelled("xyx"), flags)
    assert "older valid" in refusal(CLASSIFY, labelled("xyz"))
    run(CLASSIFY, labelled("xyx"))
    assert stored_labels() == stored_labels("valid") == list("xyx")
    assert "contradict" in refusal(CLASSIFY, labelled("121"), "--labels 1,2 --regression-target")


def test_the_choices_own_labels_decide():
    def question(names, key):
        choices = [{"label": name, "text": text} for name, text in zip(names, ("oak", "cod", "elk"), strict=True)]
        return {"question": {"stem": "Which swims?", "choices": choices}, "answerKey": key}

    flat = {"question": "Which grows?", "choices": {"label": list("123"), "text": ["oak", "cod", "elk"]}}
    write_lines("a.jsonl", [question("ABC", "B"), question("123", "2"), flat | {"answerKey": "1"}])
    run(RANK, "--trainpref a.jsonl")
    assert stored_labels() == [1, 1, 0]


def test_a_label_that_is_both_a_position_and_a_text_needs_a_flag():
    write_lines("a.jsonl", [{"question": "Half of four?", "choices": ["1", "2", "8"], "answer": "2"}])
    assert "line 1: the label '2' is ambiguous" in refusal(RANK, "--trainpref a.jsonl")
    for label_format, right in (("text", 1), ("from-0", 2), ("from-1", 1)):
        run(RANK, "--trainpref a.jsonl --label-format", label_format)
        assert stored_labels() == [right]
    write_lines("a.jsonl", [{"question": "?", "choices": ["1", "2", "8"], "label": label} for label in (2, 0)])
    run(RANK, "--trainpref a.jsonl")
    assert stored_labels() == [2, 0]


def test_counting_from_one():
    rows = [{"sentence": "_ won.", "option2": "Bo", "option1": "Al", "answer": answer} for answer in "12"]
    write_lines("a.jsonl", rows)
    assert "--label-format from-1" in run(RANK, "--trainpref a.jsonl").err
    assert stored_labels() == [0, 1]
    assert "* <s> _ won. </s> </s> Al </s>" in run("inspect data --task sentence_ranking --samples 1").out
    write_lines("a.jsonl", rows[:1])
    assert "ambiguous" in refusal(RANK, "--trainpref a.jsonl")


def test_columns_of_choices_by_flag_and_by_usual_name():
    Path("a.csv").write_text("story,ask,left,right,gold\nIt is dark.,Why?,night,noon,0\n")
    assert "--text-column" in refusal(RANK, "--trainpref a.csv")
    run(RANK, "--trainpref a.csv --text-column story,ask --choice-columns left,right --label-column gold")
    assert "* <s> It is dark. Why? </s> </s> night </s>" in run("inspect data --task sentence_ranking").out
    Path("a.csv").write_text("goal,sol1,sol2,label\nTo see,sleep,look,1\nTo rest,sleep,run,0\n")
    assert "choices from columns 'sol1', 'sol2'" in run(RANK, "--trainpref a.csv").err
    assert stored_labels() == [1, 0]


def test_a_row_with_fewer_choices_scores_as_it_would_alone():
    Path("all.csv").write_text("question,A,B,C,D,answer\nwho,ant,bee,cat,dog,D\nwhat,egg,fig,,,B\n")
    Path("short.csv").write_text("question,A,B,answer\nwhat,egg,fig,B\n")
    assert "2 examples of 2 to 4 choices" in run(RANK, "--trainpref all.csv --validpref all.csv").err
    run("train data --task sentence_ranking --max-update 3 --lr 0.01", TINY)
    both, alone = (run(f"predict {name}.csv --path checkpoints/checkpoint_last.pt").rows() for name in ("all", "short"))
    assert [len(row["probabilities"]) for row in both] == [4, 2]
    assert both[1]["probabilities"] == pytest.approx(alone[0]["probabilities"], abs=1e-5)


def test_a_row_that_holds_a_columns_number_is_not_taken_for_the_header():
    Path("a.tsv").write_text("Good one.\t7\nBad one.\t3\n1\t2\nFine.\t3\nOdd.\t7\n")
    assert "line 1 looks like a row" in refusal(CLASSIFY, "--trainpref a.tsv --text-column 1 --label-column 2")


def test_classes_with_commas_codes_and_unknown_tokens():
    run(CLASSIFY, labelled(["Food, drink", "Art"]), """--labels '"Food, drink",Art'""")
    assert lmkit.DataFolder("data").assets()["labels.json"] == b'["Food, drink", "Art"]'
    assert "3.1 and 3.10 are read as the same number" in run(CLASSIFY, labelled(["3.1", "3.10", "4.2"])).err
    Path("b.tsv").write_text("text\tlabel\nwörds\t1\n")
    assert "valid: 1 examples, 1 unknown tokens" in run(CLASSIFY, labelled("01"), "--validpref b.tsv").err


def test_what_pandas_saves_in_its_own_ways_is_named():
    Path("a.json").write_text('{"text":{"0":"a","1":"b"},"label":{"0":1,"1":0}}')
    assert 'orient="records"' in refusal(CLASSIFY, "--trainpref a.json")
    Path("a.csv").write_text("question,choices,answer\nwhy,\"['a', 'b']\",0\n")
    assert "not a list" in refusal(RANK, "--trainpref a.csv")


def test_a_total_row_and_a_class_with_a_full_stop_do_not_pass_silently():
    Path("a.csv").write_text("text,label\nup,yes\ndown,yes.\nTotal,no\n")
    said = run(CLASSIFY, "--trainpref a.csv").err
    assert "looks like a spreadsheet's total, kept:\n    line 4" in said
    assert "'yes.' and 'yes' become two classes" in said
