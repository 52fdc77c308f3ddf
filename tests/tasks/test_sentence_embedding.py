"""The task sentence_embedding: its files, its losses, its metrics and its predictions."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

import lmkit
from lmkit.criterions.sentence_embedding import _cosent, _in_batch_negatives
from lmkit.data.storage.folder import DataFolder
from support import make_data, prose, random_model, refusal, run, same_weights
from support.tables import write_lines

PREPROCESS = "preprocess --task sentence_embedding --destdir data"
TRAIN = "train data --task sentence_embedding --encoder-layers 1 --encoder-embed-dim 16 --cpu --log-format json"
STS = 'main-news\tMSRpar\t2012test\t0001\t4.5\t"a b\tc\nmain-news\tMSRpar\t2012test\t0002\t1\td\te\tsource\tother\n'


def stored(split):
    folder = DataFolder("data")
    raw = folder.open(f"{split}.raw")
    scores = folder.open(f"{split}.score").read(0, 2).tolist() if folder.has(f"{split}.score") else None
    return [raw.text(index) for index in range(len(raw))], scores


@pytest.mark.parametrize(
    ("name", "content", "flags", "texts", "scores"),
    [
        ("a.txt", "a, b\n\n c\n", "", ["a, b", "c"], None),
        ("a.csv", "Answer,Question\nb,a\n", "", ["a", "b"], None),
        ("a.csv", "sent0,sent1,hard_neg\na,b,c\n", "", ["a", "b", "c"], None),
        ("a.jsonl", '{"query":"a","pos":["b"],"negative_1":"c","negative_2":"d"}\n', "", ["a", "b", "c", "d"], None),
        ("a.tsv", "a\tb\tc\n", "--no-header", ["a", "b", "c"], None),
        ("a.txt", "a\tb\t1\nc\td\t0\n", "--no-header", ["a", "b", "c", "d"], [1, 0]),
        ("a.csv", "sentence1;sentence2;score\na;b;3,5\nc;d;0\n", "", ["a", "b", "c", "d"], [3.5, 0]),
        ("a.txt", "sentence_A\tsentence_B\trelatedness_score\na\tb\t2\nc\td\t1\n", "", ["a", "b", "c", "d"], [2, 1]),
        ("sts.csv", STS, "", ['"a b', "c", "d", "e"], [4.5, 1]),
        ("a.csv", "x,y,z\na,b,c\n", "--text-column z --pair-column x --negative-column y", ["c", "a", "b"], None),
        ("a.csv", "anchor,positive\na,b\n", "--text-column positive", ["b"], None),
        ("a.csv", "text1,text2,label\na,b,2\nc,d,0\n", "--score-column label", ["a", "b", "c", "d"], [2, 0]),
        ("a.csv", "text1,text2,score\n[a],b,2\nc,d,0\n", "", ["[a]", "b", "c", "d"], [2, 0]),
    ],
)
def test_the_usual_layouts_are_read(name, content, flags, texts, scores):
    Path(name).write_text(content)
    run(PREPROCESS, "--trainpref", name, flags)
    assert stored("train") == (texts, scores)


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.txt", "\n \n", "", "no text"),
        ("a.txt", "a\n", "--pair-column b", "plain lines"),
        ("a.csv", "x,y\na,b\n", "", "--text-column and --pair-column"),
        ("a.csv", "anchor,positive\na,b\n", "--negative-column n", "no column 'n'"),
        ("a.csv", "premise,hypothesis,label\na,b,0\nc,d,2\n", "", "natural language inference"),
        ("a.csv", "sentence1,sentence2,label\na,b,-1\nc,d,2.0\n", "", "natural language inference"),
        ("a.csv", "sentence1,sentence2,gold_label\na,b,-\nc,d,neutral\n", "", "natural language inference"),
        ("a.csv", "text1,text2,gold\na,b,neutral\n", "--score-column gold", "natural language inference"),
        ("a.csv", "query,pos\na,['b']\n", "", "line 2: \"['b']\" looks like a list"),
        ("a.csv", "query,pos,neg\na,b,['c' 'd']\n", "", "looks like a list"),
        ("a.csv", "text1,text2,score\na,b,1\nc,d,high\n", "", "line 3: 'high'"),
        ("a.csv", "text1,text2,label\na,b,1\nc,d,1\n", "", "the same score"),
        ("a.jsonl", '{"query": "a", "pos": ["b", "c"]}\n', "", "line 1: pos is a list of 2"),
        ("a.jsonl", '{"query": "a", "pos": "b"}\n{"query": "a"}\n', "", "line 2: pos is missing"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(name, content, flags, message):
    Path(name).write_text(content)
    assert message in refusal(PREPROCESS, "--trainpref", name, flags)


def test_an_unused_column_that_may_hold_scores_is_warned_of():
    header = "query_id,query,passage,Human score,valid,topic"
    Path("a.csv").write_text(f"{header}\n7,a,b,0.5,True,x\n8,c,d,3,False,y\n9,e,f,1,n/a,4\n")
    warnings = [line for line in run(PREPROCESS, "--trainpref a.csv").err.splitlines() if "WARNING" in line]
    assert [line.partition("--score-column ")[2] for line in warnings] == ["'Human score'.", "'valid'."]
    assert "WARNING" not in run(PREPROCESS, "--trainpref a.csv --score-column 'Human score'").err


def test_splits_may_differ_in_kind_and_the_files_of_one_may_not():
    Path("sts.csv").write_text(STS)
    Path("pairs.csv").write_text("x,y\na,b\n")
    flags = "--text-column x --pair-column y"
    run(PREPROCESS, "--trainpref pairs.csv --validpref sts.csv", flags)
    assert (stored("train"), stored("valid")[1]) == ((["a", "b"], None), [4.5, 1])
    run(PREPROCESS, "--trainpref pairs.csv --validpref pairs.csv --overwrite", flags)
    assert stored("valid") == (["a", "b"], None)
    assert "of one kind" in refusal(PREPROCESS, "--trainpref pairs.csv sts.csv", flags)


def test_the_losses_follow_their_definitions():
    units = torch.nn.functional.normalize(torch.randn(3, 3, 4, generator=torch.Generator().manual_seed(0)), dim=2)
    hashes = torch.tensor([[1, 2, 3], [1, 4, 5], [6, 7, 2]])  # a first text twice, and a positive as a negative
    candidates = [[(0, 1), (2, 1), (0, 2), (1, 2)], [(1, 1), (2, 1), (0, 2), (1, 2), (2, 2)]]
    candidates.append([(2, 1), (0, 1), (1, 1), (0, 2), (1, 2), (2, 2)])
    logits = [torch.stack([5 * units[row, 0] @ units[each] for each in own]) for row, own in enumerate(candidates)]
    total, count = _in_batch_negatives(units, hashes, 5).losses["loss"]
    assert (float(total), count) == (pytest.approx(-sum(float(row.log_softmax(0)[0]) for row in logits), rel=1e-5), 3)
    loss = _cosent(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([5.0, 0.0, 5.0]))
    assert float(loss) == pytest.approx(math.log(1 + math.exp(2 - 1) + math.exp(2 - 4)))


def test_triplets_raise_spearman_and_a_run_resumes_exactly():
    stats = pytest.importorskip("scipy.stats")
    facts = [("cat", "milk"), ("dog", "bones"), ("bee", "honey"), ("cow", "grass")]
    triplets = [{"anchor": a, "positive": b, "negative": facts[n - 1][1]} for n, (a, b) in enumerate(facts)]
    pairs = [{"text1": a, "text2": b, "score": int((a, b) in facts)} for a, _ in facts for _, b in facts]
    write_lines("train.jsonl", triplets * 5)
    write_lines("valid.jsonl", pairs)
    run(PREPROCESS, "--trainpref train.jsonl --validpref valid.jsonl")
    train = f"{TRAIN} --batch-size 2 --update-freq 2 --dropout 0.1 --lr 0.01 --total-num-update 15"
    last = run(train, "--max-update 15 --save-dir run").rows("valid")[-1]
    assert last["best_spearman"] > 0.7  # with these ties, 0.75 is the most
    rows = lmkit.predict("valid.jsonl", path="run/checkpoint_last.pt")
    expected = stats.spearmanr([row["similarity"] for row in rows], [pair["score"] for pair in pairs])
    assert last["spearman"] == pytest.approx(expected.statistic, abs=1e-3)
    for updates in (7, 15):
        run(train, f"--max-update {updates} --save-dir resumed")
    assert same_weights("run", "resumed")


def test_the_two_views_of_a_line_differ_by_their_dropout(monkeypatch):
    Path("lines.txt").write_text(prose(4))
    run(PREPROCESS, "--trainpref lines.txt")
    seen = []

    def recording(units, *others):
        seen.append(units.detach())
        return _in_batch_negatives(units, *others)

    monkeypatch.setattr("lmkit.criterions.sentence_embedding._in_batch_negatives", recording)
    train = f"{TRAIN} --max-update 1 --disable-validation --no-save --few-shot 3 --tokens-per-sample 8"
    assert "Add --dropout" in run(train).err
    assert "Add --dropout" not in run(train, "--dropout 0.1").err
    differences = [(units[:, 0] - units[:, 1]).norm(dim=1) for units in seen]
    assert (differences[0].max() < 1e-5, differences[1].min() > 1e-2) == (True, True)


@pytest.mark.parametrize("task", ["masked_lm", "language_modeling"])
def test_a_plain_model_embeds_every_line_in_order(task):
    path = random_model(make_data("text", prose(9)), f"--task {task}")
    lines = ["the cat drinks milk .", "", "the owl " * 60, " ", "the dog", ""]
    Path("lines.txt").write_text("".join(f"{line}\n" for line in lines))
    done = run("predict lines.txt --task sentence_embedding --output out.npy --batch-size 4 --path", path)
    assert "1 of 6 texts are longer than 96 tokens" in done.err
    handle = lmkit.load(path)
    around = [handle.dictionary.bos], [handle.dictionary.eos]
    inputs = [around[0] + handle.task.tokenizer.encode(line)[:94] + around[1] for line in lines]
    expected = torch.stack([handle.extract_features(ids).mean(0) for ids in inputs])
    torch.testing.assert_close(torch.from_numpy(np.load("out.npy")), expected)
    torch.testing.assert_close(handle.embed(lines), expected)
    torch.testing.assert_close(handle.embed(lines[0]), expected[0])
    assert handle.embed([]).shape == (0, 16)
    rows = lmkit.predict("lines.txt", path=path, task="sentence_embedding", output="again.npy")
    torch.testing.assert_close(torch.tensor([row["embedding"] for row in rows]), expected)
    with pytest.raises(lmkit.UserError, match="got a NoneType"):
        handle.embed(["the cat", None])
    assert "--task sentence_embedding" in refusal("validate text --task sentence_embedding --path", path)
    Path("lines.txt").write_text("the cat <mask>\n")
    assert "holds embeddings" in refusal("predict lines.txt --output other.npy --path", path)
    assert not Path("other.npy").exists()
