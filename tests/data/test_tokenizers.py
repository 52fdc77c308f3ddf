import collections
import sys
from pathlib import Path

import numpy as np
import pytest

from lmkit import DataFolder
from lmkit.data.tokenizers._words import WordTable
from support import make_data, prose, refusal, run

ODD = "  two  spaces\tand a tab, naïve 😀 中文 ﬁ e\u0301 \u2028 end "


def test_compiled_words_are_those_of_str_split():
    spaces = [chr(code) for code in range(sys.maxunicode) if chr(code).isspace()]
    letters = [*"ab\0\x7f¡é\u1681\u200b\u2060\u3001😀", "longer-than-8-bytes"]
    rng = np.random.default_rng(0)
    for _ in range(200):
        pool = spaces + letters * 6
        text = "".join(pool[index] for index in rng.integers(len(pool), size=rng.integers(200))) + "\n"
        table = WordTable()
        table.count(text.encode())
        assert table.to_dict() == collections.Counter(text.split())
        ids = {word: 10 + index for index, word in enumerate(sorted(set(text.split()))[::2])}
        lines = [[ids.get(word, 3) for word in line.split()] + [2] for line in text.split("\n")[:-1]]
        found, sizes, unknown = WordTable(ids).encode(text.encode(), 3, 2)
        assert [part.tolist() for part in np.split(found, np.cumsum(sizes)[:-1])] == lines
        assert unknown == (found == 3).sum()


@pytest.mark.parametrize(("flags", "seen"), [("sentencepiece --vocab-size 512", ""), ("char", ODD)])
def test_nothing_is_lost(flags, seen):
    folder = DataFolder(make_data("data", prose(200) + seen + "\n", ODD + "\n", f"--tokenizer {flags}"))
    tokenizer, stored = folder.tokenizer(), folder.open("valid")[0].tolist()
    assert stored == [*tokenizer.encode(ODD), 2]
    assert tokenizer.decode(stored[:-1]) == ODD


def test_a_line_longer_than_a_segment_gets_the_ids_of_sentencepiece():
    line = prose(4000).replace("\n", " ").strip()
    folder = DataFolder(make_data("data", prose(99), line, "--tokenizer sentencepiece --vocab-size 90"))
    assert folder.open("valid")[0].tolist() == [*folder.tokenizer().processor.encode(line), 2]


def test_the_trained_model_is_a_plain_bpe_of_hugging_faces_tokenizers():
    tokenizers = pytest.importorskip("tokenizers")
    ours = DataFolder(make_data("data", prose(200), flags="--tokenizer sentencepiece --vocab-size 512")).tokenizer()
    ids = ours.dictionary.indices
    splits = [(piece[:cut], piece[cut:]) for piece in ours.dictionary.symbols[260:] for cut in range(1, len(piece))]
    merges = [(left, right) for left, right in splits if left in ids and right in ids]
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
    for text in [*prose(20, seed=5).splitlines(), ODD, "the honeycat"]:
        assert theirs.encode("▁" + text.replace(" ", "▁")).ids == ours.encode(text)


@pytest.mark.parametrize("source", ["data/sentencepiece.model", "data", "checkpoint_last.pt"])
def test_a_given_tokenizer_gives_the_same_ids(trained, source):
    run("preprocess --validpref", trained / "data.valid.txt", "--destdir new --tokenizer", trained / source)
    assert Path("new/valid.bin").read_bytes() == (trained / "data/valid.bin").read_bytes()


def test_mistakes_with_sentencepiece():
    Path("a.txt").write_text(prose(30))
    Path("broken.model").write_text("nonsense")
    assert "too small" in refusal("preprocess --trainpref a.txt --tokenizer sentencepiece --vocab-size 10")
    assert "broken.model is damaged" in refusal("preprocess --trainpref a.txt --tokenizer broken.model")
    assert "Did you mean sentencepiece" in refusal("preprocess --trainpref a.txt --tokenizer sentencepeice")
    assert "too small for 8,000" in run("preprocess --trainpref a.txt --tokenizer sentencepiece").err


def test_wordpiece_asks_for_its_vocabulary():
    Path("in.txt").write_text("a b\n")
    assert "--tokenizer vocab.txt" in refusal("preprocess --trainpref in.txt --tokenizer wordpiece")
