from pathlib import Path

import pytest

import lmkit
from lmkit.tasks.sentence_ranking.task import SentenceRankingConfig, SentenceRankingTask
from support import fairseq, make_data, prose, refusal, run
from support.tables import write_lines

FOODS = {"cat": "milk", "dog": "bones", "bee": "honey"}
PREPROCESS = "preprocess --task sentence_ranking"


def test_it_learns_to_choose_and_any_layout_gives_the_same_data():
    orders = [list(FOODS.values())[turn:] + list(FOODS.values())[:turn] for turn in range(3)]
    rows = [(f"the {animal} likes", order, order.index(food)) for animal, food in FOODS.items() for order in orders]
    write_lines("a.jsonl", [{"context": text, "choices": order, "label": label} for text, order, label in rows])
    nested = [
        ({"stem": text, "choices": [{"text": each} for each in order]}, "ABC"[label]) for text, order, label in rows
    ]
    write_lines("b.jsonl", [{"question": question, "answerKey": key} for question, key in nested])
    lines = "".join(f"{text};{';'.join(order)};{order[label]}\r\n" for text, order, label in rows)
    Path("c.csv").write_text(f"Question;Option 1;Option 2;Option 3;Answer\r\n{lines}")
    for name in ("a.jsonl", "b.jsonl", "c.csv"):
        run(PREPROCESS, f"--trainpref {name} --validpref {name} --destdir {name[0]}")
        assert all(path.read_bytes() == Path(name[0], path.name).read_bytes() for path in Path("a").glob("*.bin"))
    flags = (
        "--task sentence_ranking --encoder-embed-dim 32 --max-update 150 --validate-interval 999 --save-interval 999"
    )
    assert run("train a --log-format json", flags).rows()[-1]["accuracy"] == 100
    found = run("predict c.csv --path checkpoints/checkpoint_last.pt").rows()
    assert [row["label"] for row in found] == [label for *_, label in rows]
    assert "* <s> the cat likes </s> </s> milk </s>" in run("inspect a --task sentence_ranking").out
    write_lines("bad.jsonl", [{"context": "x", "choices": ["a", "b"], "label": 2}])
    assert "line 1: the label '2'" in refusal(PREPROCESS, "--trainpref bad.jsonl")


@pytest.mark.fairseq
def test_fairseqs_folders_give_fairseqs_loss(data):
    Path("race/label").mkdir(parents=True)
    for number in range(3):
        make_data(f"race/input{number}", prose(8, number), flags=f"--srcdict {data}/dict.txt")
    for split in ("train", "valid"):
        Path(f"race/label/{split}.label").write_text("0\n1\n" * 4)
    flags = (
        "race --task sentence_ranking --criterion sentence_ranking --num-classes 2 --init-token 0 --separator-token 2"
    )
    flags += " --batch-size 8 --cpu --log-format json"
    model = "--arch roberta --encoder-layers 1 --encoder-embed-dim 16 --encoder-attention-heads 2 --max-positions 64"
    log = fairseq("fairseq-train", flags, model, "--optimizer adam --lr 0.002 --max-update 30 --no-epoch-checkpoints")
    theirs = float(log.rpartition('"valid_loss": "')[2].partition('"')[0])
    assert run("validate", flags, "--path checkpoints/checkpoint_last.pt").rows()[-1]["loss"] == pytest.approx(
        theirs, abs=1e-3
    )
    assert abs(theirs - 1) > 0.01


def test_truncation_is_reported_once_and_counts_only_real_choices():
    rows = [{"context": "a " * 10, "choices": ["b", "c"]}, {"context": "a", "choices": ["b", "c", "d"]}]
    write_lines("a.jsonl", [row | {"label": 0} for row in rows])
    run(PREPROCESS, "--trainpref a.jsonl --destdir a")
    said = run("inspect a --task sentence_ranking --tokens-per-sample 12").err
    assert said.count("truncating") == 1
    assert "train: 1 samples are longer than 12 tokens; truncating leaves out 6 of all 28 tokens" in said


def fairseq_folder(data):
    """Write the folder race in fairseq's layout, with a text and two choices but no labels."""
    Path("race/label").mkdir(parents=True)
    for number, line in enumerate(["the cat the cat\n", "the dog the dog\n", "the bee the bee\n"]):
        make_data(f"race/input{number}", line, flags=f"--srcdict {data}/dict.txt")


def test_max_option_length_cuts_the_choices_in_both_layouts(data):
    write_lines("a.jsonl", [{"context": "a b c d", "choices": ["e f g", "h"], "label": 0}])
    run(PREPROCESS, "--trainpref a.jsonl --destdir a")
    fairseq_folder(data)
    Path("race/label/train.label").write_text("0\n")
    flags = "--task sentence_ranking --max-option-length 2"
    assert "* <s> a b c d </s> </s> e f </s>" in run("inspect a", flags).out
    assert "* <s> the dog </s> </s> the cat the cat </s>" in run("inspect race", flags).out


def test_fairseqs_labels_are_found_under_a_tilde_and_training_needs_them(data, monkeypatch):
    fairseq_folder(data)
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("race/label/valid.label").write_text("1\n")
    task = SentenceRankingTask.setup(SentenceRankingConfig(data="~/race"))
    assert task.load_dataset(lmkit.Split("valid")).item(0, None)["target"] == 1
    with pytest.raises(lmkit.UserError, match=r"train\.label is missing"):
        task.load_dataset(lmkit.Split("train", training=True))


def test_a_prompt_that_stays_from_earlier_preprocessing_is_named():
    write_lines("a.jsonl", [{"goal": "a", "choices": ["b", "c"], "label": 0}])
    flags = "--trainpref a.jsonl --destdir a"
    run(PREPROCESS, flags, "--prompt {goal}")
    assert "keeps its earlier --prompt '{goal}'" in run(PREPROCESS, flags).err
    assert "earlier --prompt" not in run(PREPROCESS, flags, "--overwrite").err


def test_python_may_list_the_columns_of_the_choices():
    write_lines("rows.jsonl", [{"text": "the cat", "a, b": "drinks", "c": "milk", "label": n % 2} for n in range(4)])
    lmkit.preprocess(task="sentence_ranking", trainpref="rows.jsonl", destdir="data", choice_columns=["c", "a, b"])
    folder = lmkit.DataFolder("data")
    assert folder.tokenizer().decode(folder.open("train.choice2")[0].tolist()) == "drinks"
