"""The shared index, and joining the parts of a corpus."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import lmkit
from lmkit.data.storage import index_cache
from support import TINY, make_data, prose, refusal, run, same_weights


@pytest.fixture
def cache(monkeypatch):
    monkeypatch.setattr(index_cache, "LARGE", 0)
    monkeypatch.setenv("LMKIT_CACHE", str(Path("cache").resolve()))
    return Path("cache")


def blocks():
    return lmkit.TokenBlocks([lmkit.DataFolder("data").open("train")], 16, "complete")


@pytest.mark.parametrize(
    "flags",
    [
        f"--task masked_lm {TINY} --sample-break-mode complete_doc --tokens-per-sample 8 --shorten-method random_crop",
        f"--task bert_pretraining {TINY} --binary-head nsp --num-workers 1",
        "--task language_modeling --decoder-embed-dim 16 --tokens-per-sample 16 --isolate documents",
    ],
)
def test_the_cache_changes_no_run(flags, request):
    make_data("data", "\n".join(prose(4, seed) for seed in range(9)))
    run("train data --max-update 3 --save-dir plain", flags)
    cache = request.getfixturevalue("cache")
    run("train data --max-update 3", flags)
    assert same_weights("plain", "checkpoints")
    assert list(cache.glob("*.npy"))


def test_the_cache_follows_the_content_and_survives_damage(cache):
    make_data("data", prose(4000))
    expected = blocks().bounds(np.arange(len(blocks())))
    assert len(pickle.dumps(blocks())) < expected.nbytes / 10  # a worker maps the same file
    for path in cache.glob("*.npy"):
        path.write_bytes(path.read_bytes()[:-8])
    assert np.array_equal(pickle.loads(pickle.dumps(blocks())).bounds(np.arange(len(expected))), expected)
    make_data("data", prose(50, seed=2), flags="--overwrite")
    assert blocks().bounds(np.array([len(blocks()) - 1]))[0, 1] == blocks().total


def test_one_of_several_jobs_builds_and_none_needs_a_cache(cache, monkeypatch):
    built, source = [], lmkit.DataFolder(make_data("data", prose(5))).open("train")

    def index(what):
        return index_cache.shared_index([source], what, lambda: built.append(what) or np.arange(10**6)).sum()

    with ThreadPoolExecutor(4) as pool:
        assert (len(set(pool.map(index, "aaaa"))), built) == (1, ["a"])
    monkeypatch.setattr(index_cache, "_KEPT", 2)
    assert len({index(what) for what in "bcd"}) == 1
    assert len(list(cache.glob("*.npy"))) == 2
    monkeypatch.setenv("LMKIT_CACHE", "data/dict.txt")
    assert index("a") == index("b")


@pytest.mark.parametrize("layout", ["mmap", "megatron"])
@pytest.mark.parametrize("tokenizer", ["whitespace", "sentencepiece --vocab-size 100"])
def test_joined_parts_equal_the_corpus_preprocessed_at_once(layout, tokenizer):
    for number in range(3):
        Path(f"{number}.txt").write_text(f"{prose(20, number)}\n{prose(9 + number)}\n")
    everything = f"preprocess --trainpref {{0..2}}.txt --tokenizer {tokenizer} --dataset-impl {layout}"
    run(everything, "--validpref 0.txt --destdir whole")
    run(everything, "--dict-only --destdir shared")
    for number in range(3):
        valid = "--validpref 0.txt" * (number == 1)
        run(
            f"preprocess --trainpref {number}.txt {valid} --tokenizer shared --destdir p{number} --dataset-impl", layout
        )
    run("preprocess --join p{0..2} --destdir joined")
    for path in (path for path in Path("whole").iterdir() if path.name != "manifest.json"):
        assert path.read_bytes() == Path("joined", path.name).read_bytes(), path
    make_data("other", "x y\n")
    assert "--dict-only" in refusal("preprocess --join p0 other --destdir no")
