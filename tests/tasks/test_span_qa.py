import itertools
import json
import lzma
from pathlib import Path

import numpy as np
import pytest
import torch

import lmkit
from lmkit.criterions.span import SpanCriterion
from lmkit.distributed.device import HOST
from support import SHARED, refusal, run

TASK = "--task span_qa"


def question(name, context, answer, text="where ?"):
    answers = [{"text": answer, "answer_start": context.index(answer)}] if answer else []
    return {"context": context, "qas": [{"id": name, "question": text, "answers": answers}]}


def prepare(paragraphs, flags="", valid=None):
    for name, content in (("train", paragraphs), ("valid", valid or paragraphs)):
        Path(f"{name}.json").write_text(json.dumps({"data": [{"title": "", "paragraphs": content}]}))
    return run("preprocess", TASK, "--trainpref train.json --validpref valid.json --destdir data", flags)


def oracle_figures(**options):
    """The figures of a model that points at each window's target."""
    task = lmkit.SpanQATask.setup(lmkit.SpanQAConfig(data="data", **options))
    dataset = task.load_dataset(lmkit.Split("valid"))
    batch = HOST.put(dataset.batch(np.arange(len(dataset)), 1, 0))
    logits = 9.0 * torch.nn.functional.one_hot(batch["target"], batch["in_passage"].size(1)).mT
    scores = SpanCriterion(None, task).eval()(lambda **_: (logits, {}), batch)
    return task.evaluate(lmkit.Split("valid"), dict(enumerate(scores.predictions)))


@pytest.mark.parametrize(
    "tokenizer",
    ["whitespace", "char", "sentencepiece --vocab-size 512", "vocab.txt",
     pytest.param("hf:distilbert/distilroberta-base", marks=pytest.mark.hub)],
)  # fmt: skip
def test_gold_positions_decode_to_an_exact_match(tokenizer):
    Path("vocab.txt").write_text("[UNK]\ncafe\nfirst\n")
    context = "First words  spaced 😀 smile cafe\u0301 accent\nnext 🦉 line last"
    answers = ["First", "spaced", "😀", "smile", "cafe\u0301", "accent\nnext", "🦉 line", "last"]
    filler = [question("filler", " ".join(map(str, range(500))), "7")]
    prepare(filler if "sentencepiece" in tokenizer else [question("a", context, "last")], f"--tokenizer {tokenizer}",
            [question(answer, context, answer) for answer in answers])  # fmt: skip
    assert oracle_figures() == {"exact_match": 100, "f1": 100}


def test_an_answer_slid_over_windows_is_held_whole_or_not_at_all():
    words = [f"w{number}" for number in range(40)]
    prepare([question(n, " ".join(words) + " ", " ".join(words[n : n + 3]) + " ") for n in range(38)])
    task = lmkit.SpanQATask.setup(lmkit.SpanQAConfig(data="data", tokens_per_sample=16))
    dataset, held = task.load_dataset(lmkit.Split("valid")), set()
    for item in (dataset.item(index, None) for index in range(len(dataset))):
        shown, (first, last) = task.tokenizer.decode(item["src_tokens"].tolist()).split(), item["target"]
        answer = words[item["example"] :][:3]
        assert len(shown) <= 16
        assert shown[first : last + 1] == (answer if set(answer) <= set(shown) else ["<s>"])
        held |= {item["example"]} if first else set()
    assert held == set(range(38))
    assert oracle_figures(tokens_per_sample=16)["exact_match"] == 100


def test_a_long_question_is_truncated_and_counted():
    prepare([question("q", "a b c", "b", text="why " * 30)])
    assert "1 questions are truncated to 6 tokens, and lose 24" in run("inspect data --tokens-per-sample 16", TASK).err


def test_no_answer():
    prepare([question("yes", "a b c", "b"), question("no", "x y z", None), question("empty", "", None)])
    assert oracle_figures() == {"exact_match": 100, "f1": 100, "has_answer_f1": 100, "no_answer_accuracy": 100}
    assert oracle_figures(no_answer=False)["no_answer_accuracy"] < 100


def test_decoding_finds_the_best_allowed_span():
    generator = torch.Generator().manual_seed(0)
    logits, allowed = torch.randn(30, 12, 2, generator=generator), torch.arange(12).expand(30, 12) >= 3
    for row, found in enumerate(zip(*lmkit.decode_spans(logits, allowed, 4), strict=True)):
        spans = [(a, b) for a, b in itertools.product(range(3, 12), repeat=2) if 0 <= b - a < 4]
        assert found[:2] == max(spans, key=lambda span: logits[row, span[0], 0] + logits[row, span[1], 1])


@pytest.mark.parametrize(
    ("guess", "golds", "expected"),
    [("The Cat!", ["cat"], (100, 100)), ("a big cat", ["dog", "cat cat"], (0, 50)), ("", [], (100, 100)),
     ("cat", [], (0, 0)), ("", ["cat"], (0, 0))],
)  # fmt: skip
def test_the_official_scores(guess, golds, expected):
    assert lmkit.answer_scores(guess, golds) == expected


def test_wrong_starts_are_reported_by_id_in_one_pass():
    paragraphs = [question(name, "a b c b", "b") for name in ("fine", "off", "gone")]
    paragraphs[1]["qas"][0]["answers"][0]["answer_start"] = 5
    paragraphs[2]["qas"][0]["answers"][0]["text"] = "z"
    Path("a.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    command = f"preprocess {TASK} --trainpref a.json --destdir data --overwrite"
    error = refusal(command)
    assert [f"question {name}" in error for name in ("fine", "off", "gone")] == [False, True, True]
    assert "train: 1 questions" in run(command, "--bad-answers skip").err
    run(command, "--bad-answers relocate")
    assert lmkit.DataFolder("data").open("train.span")[1].tolist() == [0, 3, 3]


@pytest.mark.parametrize(
    "content",
    [
        '{"data": [{"paragraphs": [{"qas": [{}]}]}]}',
        '{"data": 5}',
        '{"context": "a", "question": "b", "answers": [{"text": "a", "answer_start": Infinity}]}',
        "[" * 10**5,
        "{",
        "[]",
    ],
    ids=itertools.count(),
)
def test_another_layout_is_an_error(content):
    Path("a.json").write_text(content)
    assert "a.json" in refusal("preprocess --trainpref a.json", TASK)


@pytest.mark.shared
@pytest.mark.hub
@pytest.mark.parametrize("name", ["mrqa/squad-dev-50.jsonl.xz", "squad/dev-v2.0-part.json.xz"])
def test_real_files_decode_to_their_answers(name):
    run(
        "preprocess",
        TASK,
        "--destdir data --tokenizer hf:google-bert/bert-base-uncased --validpref",
        SHARED / "data" / name,
    )
    assert oracle_figures(tokens_per_sample=256, max_answer_length=64)["f1"] > 99.5


@pytest.mark.shared
@pytest.mark.hub
def test_a_pretrained_reader_answers():
    model = "hf:distilbert/distilbert-base-cased-distilled-squad"
    article = json.loads(lzma.decompress((SHARED / "data/squad/dev-v1.1.json.xz").read_bytes()))["data"][0]
    prepare(article["paragraphs"][:1], f"--tokenizer {model}")
    assert run("validate data", TASK, f"--path {model} --log-format json").rows()[0]["f1"] > 80


def test_a_small_model_learns_predicts_and_is_exported():
    rng = np.random.default_rng(0)

    def made_up(count):
        for number in range(count):
            words = [f"w{n}" for n in rng.integers(9, size=20)]
            words.insert(rng.integers(20), answer := f"key{rng.integers(4)} end")
            yield question(f"q{number}", " ".join(words), answer)

    prepare(list(made_up(200)), valid=list(made_up(20)))
    flags = "--encoder-layers 1 --encoder-embed-dim 32 --tokens-per-sample 20 --lr 0.01 --log-format json"
    assert run("train data", TASK, flags).rows()[-1]["best_f1"] > 95
    Path("new.jsonl").write_text(
        json.dumps({"id": "n", "question": "where ?", "context": "w1  w2 " * 12 + "key2  end w3"})
    )
    (row,) = run("predict --input new.jsonl --path checkpoints/checkpoint_best.pt").rows()
    assert (row["id"], row["answer"], row["answer_start"]) == ("n", "key2  end", 84)
    pytest.importorskip("transformers")
    run("convert checkpoints/checkpoint_best.pt exported --to huggingface")
    assert run("predict new.jsonl --path exported").rows() == [row | {"score": pytest.approx(row["score"], abs=1e-4)}]
