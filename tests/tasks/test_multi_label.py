"""Multi-label classification: the layouts of its labels, its metrics, and Hugging Face's multi-label models."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import lmkit
from lmkit.tasks.common.scoring import multi_label_metrics
from support import TINY, refusal, run, same_weights, saved
from support.huggingface import read_json, save_model, save_tokenizer, transformers
from support.tables import write_lines

metrics = pytest.importorskip("sklearn.metrics")

SINGLE = "preprocess --task sentence_prediction --destdir data"
SETS = f"{SINGLE} --multi-label"
TRAIN = f"train data --task sentence_prediction {TINY}"
EXPECTED = [["a"], ["a", "c"], [], ["b", "c"]]
NAMES = {0: "warm", 1: "wet", 2: "alive"}
ROWS = [
    {"text": "red sky", "labels": ["warm"]},
    {"text": "blue sea", "labels": ["wet"]},
    {"text": "green leaf sea", "labels": ["alive", "wet"]},
    {"text": "sky", "labels": []},
    {"text": "red leaf", "labels": ["alive", "warm"]},
]


def table(cells, name="a.tsv"):
    Path(name).write_text("text\tlabels\n" + "".join(f"words\t{cell}\n" for cell in cells), "utf-8")
    return name


def stored_sets(split="train"):
    folder = lmkit.DataFolder("data")
    classes, stored = json.loads(folder.assets()["labels.json"]), folder.open(f"{split}.label")
    rows = [stored[index].tolist() for index in range(len(stored))]
    return [None if row == [lmkit.IGNORE] else [classes[index] for index in row] for row in rows]


def colours(flags=""):
    write_lines("rows.jsonl", ROWS)
    run(SETS, "--trainpref rows.jsonl --validpref rows.jsonl", flags)


def sklearn_metrics(true, predicted):
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        true, predicted, average="micro", zero_division=0
    )
    macro = metrics.f1_score(true, predicted, average="macro", zero_division=0)
    found = {"f1": f1, "macro_f1": macro, "precision": precision, "recall": recall}
    return {
        name: 100 * value for name, value in (found | {"accuracy": metrics.accuracy_score(true, predicted)}).items()
    }


@pytest.mark.parametrize(
    ("cells", "flags"),
    [
        (["a", "c,a", "", "b, c,c"], ""),
        (["a", "c;a", "", "b; c;"], ""),
        (["a", '"c\na"', "", '"b\r\nc"'], ""),
        (["a", "c\u3001a", "", "b\uff64c"], ""),
        (["a", "c\u060c a", "", "b\u060cc"], ""),
        (["a", "c|a", "", "b|c"], ""),
        (["a", "c a", "", "b c"], "--label-separator space"),
        (["a", "c/a", "", "b/c"], "--label-separator /"),
        (["['a']", "['c', 'a']", "[]", "['b', 'c']"], ""),
        (["['a']", "['c' 'a']", "[]", "['b' 'c']"], ""),
        (["{'a'}", "('c', 'a')", "set()", "[np.str_('b'), np.str_('c')]"], ""),
        (["[a]", "[c, a]", "[]", '["b","c"]'], ""),
        (["0", "2,0", "", "1,2"], "--labels a,b,c"),
        (["0.0", "2 0", "", "1 2"], "--labels names.txt"),
        (["[0]", "[ 2  0]", "[]", "[1, 2]"], "--labels names.txt"),
        (["[1, 0, 0]", "[1. 0. 1.]", "[0.0, 0.0, 0.0]", "[False, True, True]"], "--labels names.txt"),
        (["1,0,0", "1,0,1", "0,0,0", "0,1,1"], "--labels names.txt"),
    ],
)
def test_each_way_to_write_a_set_into_a_cell(cells, flags):
    Path("names.txt").write_bytes(b"\xef\xbb\xbfa\r\nb\r\nc\r\n\r\n")
    run(SETS, "--trainpref", table(cells), flags)
    assert stored_sets() == EXPECTED


@pytest.mark.parametrize(
    ("save", "kind"), [("to_csv", list), ("to_csv", np.array), ("to_parquet", list), ("to_json", list)]
)
def test_lists_as_pandas_saves_them(save, kind):
    pandas = pytest.importorskip("pandas")
    sets = [["Arts, Crafts", "it's"], [], ["x y"]]
    frame = pandas.DataFrame({"text": ["p", "q", "r"], "tags": [kind(labels) for labels in sets]})
    name = f"a.{save[3:]}"
    getattr(frame, save)(name, **({"orient": "records"} if save == "to_json" else {}))
    run(SETS, "--trainpref", name)
    assert stored_sets() == sets


def test_a_possible_separator_is_pointed_out():
    assert "--label-separator '/' splits it" in run(SETS, "--trainpref", table(["a", "a/b", "c"])).err


def test_python_lists_columns_and_a_spreadsheet_has_its_own_words_for_true():
    Path("a.csv").write_text("text;a, b;c;d\np;WAHR;FALSCH;WAHR\nq;FALSCH;WAHR;WAHR\n")
    options = {"task": "sentence_prediction", "multi_label": True, "trainpref": "a.csv", "destdir": "data"}
    lmkit.preprocess(label_column=["a, b", "c"], **options)
    assert stored_sets() == [["a, b"], ["c"]]
    lmkit.preprocess(overwrite=True, **options)
    assert stored_sets() == [["a, b", "d"], ["c", "d"]]


@pytest.mark.parametrize(("value", "advice"), [("sport", "into one cell"), ("0.4", "Round the values")])
def test_the_advice_fits_a_value_that_is_no_mark(value, advice):
    Path("a.csv").write_text(f"text,label1,label2\np,{value},\n")
    assert advice in refusal(SETS, "--trainpref a.csv")


def test_an_export_warns_that_it_drops_the_threshold():
    colours()
    run(TRAIN, "--max-update 1 --threshold 0.3")
    assert "does not record --threshold 0.3" in run("convert checkpoints/checkpoint_last.pt out --to huggingface").err
    assert "`alive`, `warm`, `wet`." in Path("out/README.md").read_text()


def test_a_column_for_each_label():
    Path("a.csv").write_text("id,comment_text,c,a,b\n7,p,0,1,0\n8,q,1E+00,1.000e+00,\n9,r,0,0,0\n10,s,1.0,FALSE,TRUE\n")
    Path("test.csv").write_text("id,comment_text,A,b,c\n1,p,-1,-1,-1\n2,q,1,0,0\n")
    assert "--multi-label" in refusal(SINGLE, "--trainpref a.csv")
    run(SETS, "--trainpref a.csv --testpref test.csv")
    assert stored_sets() == [["a"], ["c", "a"], [], ["c", "b"]]
    assert stored_sets("test") == [None, ["a"]]
    run(SETS, "--trainpref a.csv --label-column a,b --text-column comment_text --overwrite")
    assert stored_sets() == [["a"], ["a"], [], ["b"]]
    Path("b.csv").write_text("id,comment_text,a,b\n1,p,0,0.4\n2,q,1,0\n3,r,1,1\n")
    assert "line 2 (id 1): b is '0.4'" in refusal(SETS, "--trainpref b.csv")
    Path("b.csv").write_text("id,comment_text,a,b\n1,p,0,1\n")
    assert "a column 'c'" in refusal(SETS, "--trainpref a.csv --validpref b.csv")


@pytest.mark.parametrize(
    ("cells", "flags", "message"),
    [
        (["new york", "paris"], "", "--label-separator none"),
        (["0,1", "3"], "--labels a,b,c", "line 3"),
        (["[1, 0, 0]", "[0, 1]"], "", "line 2"),
        (["[0.2, 0.8]", "[1, 0]"], "", "no set of labels"),
        (["[1, 0, 0]", "[0, 1, 1]"], "--labels a,b", "2 names"),
        (["[0 1 ... 1 0]"], "", "shortened"),
        (["a,b", "B"], "", "differ only in case"),
        (["a,b"], "--label-type number", "contradict"),
        (["a,b"], "--labels names.txt", "not a file"),
    ],
)
def test_doubtful_cells_are_refused(cells, flags, message):
    assert message in refusal(SETS, "--trainpref", table(cells), flags)


@pytest.mark.parametrize("cells", [["a", "a,b"], ["a", "", "a,b"], ["['a']", "[]", "['b']"]])
def test_a_user_who_forgets_the_flag_is_told(cells):
    assert "--multi-label" in refusal(SINGLE, "--trainpref", table(cells))


def test_other_splits():
    write_lines("test.jsonl", [{"text": "p"}, {"text": "q", "labels": []}, {"text": "r", "labels": [-1]}])
    files = f"--trainpref {table(['a, b|c', 'c'])} --validpref {table(['a, b', 'c|d'], 'b.tsv')} --testpref test.jsonl"
    assert "valid has labels that the training data lacks" in run(SETS, files).err
    assert stored_sets("valid") == [["a, b"], ["c", "d"]]
    assert stored_sets("test") == [None, [], None]
    assert "write []" in refusal(SETS, "--trainpref test.jsonl")
    assert "--multi-label" in refusal(SINGLE, "--validpref b.tsv --tokenizer data")
    run(SETS, "--trainpref", table(["a,b", "c,x", "", "c"]), "--skip-label x --overwrite")
    assert stored_sets() == [["a", "b"], [], ["c"]]
    run(SINGLE, "--trainpref", table(["a", "b"]))
    assert "one label for each text" in refusal(TRAIN, "--multi-label")
    assert "--threshold" in refusal(TRAIN, "--threshold 0.3")


@pytest.mark.parametrize("share", [0, 0.3])
def test_metrics_equal_scikit_learns(share):
    rng = np.random.default_rng(0)
    true, predicted = rng.random((50, 4)) < 0.3, rng.random((50, 4)) < share
    true[:, 0] = predicted[:, 0] = False
    assert multi_label_metrics(true, predicted) == pytest.approx(sklearn_metrics(true, predicted))


def test_training_learns_the_sets_and_resumes_with_or_without_the_flag():
    colours()
    train = f"{TRAIN} --lr 2e-2 --lr-scheduler fixed --batch-size 5 --validate-interval 99 --save-interval 99"
    run(train, "--max-update 40 --save-dir whole")
    run(train, "--max-update 3 --multi-label")
    result = run(train, "--max-update 40")
    assert "multi-label" not in result.err
    assert same_weights("whole", "checkpoints")
    assert result.rows("valid")[-1]["best_f1"] == 100
    Path("new.csv").write_text("text\n" + "".join(f"{row['text']}\n" for row in ROWS))
    predict = "predict new.csv --cpu --path checkpoints/checkpoint_best.pt"
    assert [row["labels"] for row in run(predict).rows()] == [row["labels"] for row in ROWS]
    assert run(predict, "--threshold 0").rows()[3]["labels"] == ["alive", "warm", "wet"]
    assert "label: ['" in run("inspect data --task sentence_prediction").out


def test_a_new_classifier_starts_at_the_frequencies_of_the_labels():
    run(SETS, "--trainpref", table(["a", "a,b", "a", "", "a", "a"]))
    once = f"{TRAIN} --max-update 1 --lr 1e-9 --disable-validation"
    run(once)
    assert saved("checkpoints")["model"]["classifier.bias"].tolist() == pytest.approx([math.log(3), -math.log(3)])
    run(once, "--no-label-prior --save-dir plain")
    assert saved("plain")["model"]["classifier.bias"].abs().max() < 0.5


@pytest.mark.parametrize("problem", ["multi_label_classification", None])
def test_a_hugging_face_model_is_scored_as_by_transformers(problem):
    model = save_model("theirs", "bert", "SequenceClassification", problem_type=problem, id2label=NAMES)
    save_tokenizer("theirs")
    colours("--tokenizer theirs")
    inputs = transformers.AutoTokenizer.from_pretrained("theirs")([row["text"] for row in ROWS], padding=True)
    true = torch.tensor([[float(name in row["labels"]) for name in NAMES.values()] for row in ROWS])
    output = model(torch.tensor(inputs["input_ids"]), torch.tensor(inputs["attention_mask"]), labels=true)
    threshold = output.logits.sigmoid().mean().item()
    expected = sklearn_metrics(true.numpy(), (output.logits.sigmoid() > threshold).numpy())
    expected["loss"] = output.loss.item() / math.log(2)
    row = run(f"validate data --path theirs --cpu --log-format json --batch-size 2 --threshold {threshold}").rows()[-1]
    assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("model_type", ["bert", "gpt2"])
def test_a_single_label_model_is_not_scored_on_sets_and_fine_tunes_into_a_multi_label_one(model_type):
    save_model(
        "theirs", model_type, "SequenceClassification", problem_type="single_label_classification", id2label=NAMES
    )
    save_tokenizer("theirs")
    colours("--tokenizer theirs")
    assert "no multi-label classifier" in refusal("validate data --cpu --path theirs")
    assert len(run("predict data --gen-subset valid --cpu --path theirs").rows()) == len(ROWS)
    run("train data --task sentence_prediction --finetune-from-model theirs --max-update 1 --cpu")
    run("convert checkpoints/checkpoint_last.pt out --to huggingface")
    assert read_json("out/config.json")["problem_type"] == "multi_label_classification"
    theirs = transformers.pipeline("text-classification", "out", device="cpu")(ROWS[0]["text"], top_k=None)
    ours = run("predict rows.jsonl --cpu --path checkpoints/checkpoint_last.pt").rows()[0]["probabilities"]
    assert ours == pytest.approx({each["label"]: each["score"] for each in theirs}, abs=1e-4)
