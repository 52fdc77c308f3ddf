import csv
import io
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import lmkit
from lmkit.tasks.common.scoring import classification_metrics, regression_metrics
from lmkit.tasks.sentence_prediction.task import SentencePredictionConfig, SentencePredictionTask
from support import TINY, fairseq, make_data, prose, random_model, refusal, run, saved

TASK = "--task sentence_prediction"
ROWS = [("a, b; c", "pos"), ('say "hi" é', "neg"), ("plain", "pos")]


def as_csv(rows, header=("sentence", "label"), **how):
    stream = io.StringIO()
    csv.writer(stream, **how).writerows([header, *rows])
    return stream.getvalue()


def stored(content, name="train.tsv", flags=""):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    shutil.rmtree("data", ignore_errors=True)
    run("preprocess", TASK, "--tokenizer char --destdir data --trainpref", Path(name), flags)
    folder = lmkit.DataFolder("data")
    texts, labels, classes = (
        folder.open("train"),
        folder.open("train.label"),
        json.loads(folder.assets()["labels.json"]),
    )
    named = [labels[n][0] if len(classes) == 1 else classes[labels[n][0]] for n in range(len(labels))]
    return [(folder.tokenizer().decode(texts[n].tolist()), label) for n, label in enumerate(named)]


def animals(path, count, seed=0, names=("wild", "pet")):
    lines = prose(count, seed).splitlines()
    Path(path).write_text(as_csv([(line, names["cat" in line or "dog" in line]) for line in lines], delimiter="\t"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "sentence\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)),
        ("a.tsv", as_csv(ROWS, delimiter="\t")),
        ("a.txt", as_csv(ROWS, delimiter="\t", quoting=csv.QUOTE_ALL).encode("utf-16")),
        ("a.csv", "\ufeff" + as_csv(ROWS, (" Sentence", "LABEL "))),
        ("a.csv", "Reviews of 2020;\n;\n" + as_csv([*ROWS[:2], ("", ""), ROWS[2]], delimiter=";") + "\n"),
        (
            "a.csv",
            as_csv([(n, label, text, "") for n, (text, label) in enumerate(ROWS)], ("idx", "class", "review", "")),
        ),
        ("a.jsonl", "".join(json.dumps({"text": text, "label": label}) + "\r\n\n" for text, label in ROWS)),
        ("a.json", json.dumps([{"Text": text, "label": label} for text, label in ROWS], indent=1)),
    ],
    ids=itertools.count(),
)
def test_a_table_as_people_save_it(name, content):
    assert stored(content, name) == ROWS


def test_quotes_in_glues_files_are_text_and_a_csv_cell_may_have_lines():
    assert stored('sentence\tlabel\n"open\t0\nshut"\t1\n"both"\t1.0\n') == [
        ('"open', "0"),
        ('shut"', "1"),
        ('"both"', "1"),
    ]
    assert stored(as_csv([("a\nb", 10), ("c", 9)]), "a.csv") == [("a b", "10"), ("c", "9")]


def test_a_stray_word_among_numbers_does_not_pass_silently():
    Path("a.csv").write_text("text,score\na,3.5\nb,n/a\nc,0.25\n")
    assert "line 3 (id 1): 'n/a'" in refusal("preprocess --trainpref a.csv", TASK)
    Path("a.csv").write_text("text,label\na,0\nb,1\nsum,total\n")
    assert "WARNING: a.csv, line 4" in run("preprocess --trainpref a.csv", TASK).err


def test_numbers_with_a_decimal_comma():
    assert stored("text;score\na;3,5\nb;-1\nc;2,125\n", "a.csv") == [("a", 3.5), ("b", -1), ("c", 2.125)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text,label\nx7,a,maybe\n", "line 2 (id x7): 'maybe'"),
        ("id,text,label\nx7,a,\n", "line 2 (id x7)"),
        ("text,label\na,pos\nb, c,neg\n", "line 3 has 3 cells"),
        ('text,label\na,pos\n"b,neg\nc,neg\n', "line 3: a quotation mark"),
        ("txt,other,label\na,b,pos\n", "--text-column"),
        ("text,lable\na,pos\n", "Did you mean lable"),
        ("text,text,label\na,b,pos\n", "two columns"),
        ("text,label\n", "no rows"),
        ('{"text": null, "label": "pos"}\n', "line 1 (id 0): text is missing"),
        ('{"text": "a", "label": "pos"}\n{"text": "a"\n{"text": "b"}\n', "line 2 is not valid JSON"),
    ],
    ids=itertools.count(),
)
def test_mistakes_are_named(content, message):
    Path("train.csv").write_text(as_csv(ROWS))
    Path("valid.csv").write_text(content)
    error = refusal("preprocess", TASK, "--trainpref train.csv --validpref valid.csv --destdir data")
    assert ("valid.csv" in error, message in error, Path("data").exists()) == (True, True, False), error


def test_the_figures():
    labels, guesses = np.array([1, 1, 1, 0, 0, 0, 0, 1]), np.array([1, 1, 0, 0, 0, 0, 1, 0])
    assert classification_metrics(labels, guesses, 2) == pytest.approx(
        {"f1": 400 / 7, "mcc": np.corrcoef(labels, guesses)[0, 1]}
    )
    assert classification_metrics(np.array([0, 1, 2, 2]), np.array([0, 2, 2, 2]), 4) == pytest.approx(
        {"f1": 60, "mcc": 5 / 60**0.5}
    )
    assert classification_metrics(labels, labels * 0, 2) == {"f1": 0, "mcc": 0}
    figures = regression_metrics(np.array([1.0, 2, 3, 4]), np.array([1.0, 1, 3, 11]))
    assert figures == pytest.approx({"mse": 12.5, "pearson": 16 / (5 * 68) ** 0.5, "spearman": 0.9**0.5})


@pytest.mark.parametrize("pretrained", ["checkpoint_last.pt", "causal/checkpoint_last.pt"])
def test_fine_tuning_predicting_and_exporting(trained, causal, pretrained):
    animals("train.tsv", 300)
    animals("dev.tsv", 40, seed=1)
    run("preprocess", TASK, "--trainpref train.tsv --validpref dev.tsv --destdir data --tokenizer", trained / "data")
    row = run(
        "train data", TASK, "--lr 0.003 --max-epoch 5 --log-format json --finetune-from-model", trained / pretrained
    ).rows()[-1]
    assert (row["accuracy"], row["f1"], row["mcc"], row["best_accuracy"]) == pytest.approx((100, 100, 1, 100))
    Path("new.csv").write_text("ID,sentence\nq,the dog chews bones .\nr,the bee makes honey .\n")
    run("predict new.csv --path checkpoints/checkpoint_last.pt --output out.jsonl")
    rows = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert [(row["id"], row["label"]) for row in rows] == [("q", "pet"), ("r", "wild")]
    assert len(run("predict data --gen-subset valid --path checkpoints/checkpoint_last.pt").rows()) == 40
    animals("swapped.tsv", 40, seed=1)
    run("preprocess", TASK, "--validpref swapped.tsv --labels wild,pet --destdir other --tokenizer data")
    assert run("validate other --path checkpoints/checkpoint_last.pt --log-format json").rows()[0]["accuracy"] == 100
    transformers = pytest.importorskip("transformers")
    run("convert checkpoints/checkpoint_last.pt exported --to huggingface")
    (found,) = transformers.pipeline("text-classification", "exported")("the dog chews bones .")
    assert (found["label"], found["score"]) == ("pet", pytest.approx(rows[0]["probabilities"]["pet"], abs=1e-4))


def test_regression_on_pairs_with_truncation_and_few_shots():
    rows = [(" ".join("a" * n), "b c", n / 2) for n in range(1, 13)] * 4
    Path("train.tsv").write_text(as_csv(rows, ("sentence1", "sentence2", "score"), delimiter="\t"))
    run("preprocess", TASK, "--trainpref train.tsv --validpref train.tsv --destdir data")
    shown = run("inspect data", TASK, "--tokens-per-sample 9 --sample-ids 11")
    assert "<s> a a a </s> </s> b c </s>\nlabel: 6.0" in shown.out
    assert "36 samples are longer than 9 tokens; truncating leaves out 180" in shown.err
    last = run(
        "train data",
        TASK,
        TINY,
        "--tokens-per-sample 20 --few-shot 24 --max-epoch 40 --lr 0.01 --validate-interval 40 --save-interval 40",
    ).rows()[-1]
    assert (last["num_updates"], last["pearson"] > 0.9) == (240, True)
    assert saved("checkpoints")["config"]["checkpoint"]["best_checkpoint_metric"] == "pearson"
    assert run("predict train.tsv --path checkpoints/checkpoint_last.pt").rows()[5]["score"] == pytest.approx(3, abs=1)


def test_few_shot_samples_follow_their_seed_and_nest():
    animals("train.tsv", 50)
    run("preprocess", TASK, "--trainpref train.tsv --destdir data")

    def drawn(count, seed):
        task = SentencePredictionTask.setup(SentencePredictionConfig(data="data", few_shot=count))
        return set(task.load_dataset(lmkit.Split("train", training=True, seed=seed)).indices)

    assert drawn(4, 1) < drawn(16, 1) == drawn(16, 1) != drawn(16, 2)


def test_fairseqs_regression_folder_needs_labels_only_for_training(monkeypatch):
    Path("glue/label").mkdir(parents=True)
    make_data("glue/input0", "the cat\n")
    Path("glue/label/train.label").write_text("0.5\n")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    task, train = SentencePredictionTask.setup(SentencePredictionConfig(data="~/glue")), lmkit.Split("train", True)
    assert task.load_dataset(train).item(0, None)["target"] == 0.5
    assert np.isnan(task.load_dataset(lmkit.Split("valid")).item(0, None)["target"])
    Path("glue/label/train.label").unlink()
    with pytest.raises(lmkit.UserError, match=r"train\.label is missing"):
        task.load_dataset(train)


@pytest.mark.fairseq
def test_fairseqs_glue_folder_with_its_flags(data):
    for name, lines in {
        "input0": "the cat\nthe bee\nowl\n",
        "input1": "milk\nhoney .\nmice\n",
        "label": "no\nyes\nyes\n",
    }.items():
        Path(name).write_text(lines)
        given = f"--srcdict {data}/dict.txt" * (name != "label")
        run(f"preprocess --only-source --trainpref {name} --validpref {name} --destdir glue/{name} {given}")
        Path(f"glue/{name}/manifest.json").unlink()
    flags = f"glue {TASK} --criterion sentence_prediction --init-token 0 --separator-token 2 --num-classes 2"
    assert "<s> the cat </s> </s> milk </s>\nlabel: no" in run("inspect", flags).out
    run("convert", random_model(data, "--task masked_lm --arch roberta"), "roberta.pt --to fairseq")
    flags += " --arch roberta --encoder-layers 2 --encoder-embed-dim 16 --encoder-attention-heads 4"
    flags += " --encoder-ffn-embed-dim 24"
    flags += " --max-positions 96 --restore-file roberta.pt --reset-optimizer --reset-dataloader --reset-meters --cpu"
    flags += " --optimizer adam --lr 0.01 --batch-size 4 --max-update 5 --log-format json --num-workers 0"
    assert run("train", flags, "--save-dir ours").rows()[-1]["nsentences"] == 3
    log = fairseq("fairseq-train", flags, "--save-dir theirs")
    theirs = json.loads([line for line in log.splitlines() if "valid_loss" in line][-1].partition("| valid | ")[2])
    row = run("validate glue --path theirs/checkpoint_last.pt --log-format json").rows()[0]
    assert row["loss"] == pytest.approx(float(theirs["valid_loss"]), abs=1e-3)


@pytest.mark.hub
def test_a_pair_gets_the_ids_and_segments_of_the_pretrained_tokenizer():
    import transformers

    Path("a.tsv").write_text("premise\thypothesis\tlabel\nA man, tall.\tHe isn't.\t0\nx\ty\t1\n")
    for name in ("google-bert/bert-base-uncased", "distilbert/distilroberta-base"):
        run("preprocess", TASK, f"--trainpref a.tsv --destdir data --overwrite --tokenizer hf:{name}")
        item = (
            SentencePredictionTask.setup(SentencePredictionConfig(data="data"))
            .load_dataset(lmkit.Split("train"))
            .item(0, None)
        )
        theirs = transformers.AutoTokenizer.from_pretrained(name)("A man, tall.", "He isn't.")
        assert item["src_tokens"].tolist() == theirs["input_ids"]
        assert torch.tensor(item["src_segments"]).tolist() == theirs.get(
            "token_type_ids", item["src_segments"].tolist()
        )
