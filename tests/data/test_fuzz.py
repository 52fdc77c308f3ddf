"""The parsers written here, on mutated input: a result or a UserError, and no crash, hang or huge allocation."""

import contextlib
import os
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import lmkit
from lmkit.data.readers.patterns import expand_braces
from lmkit.data.storage.indexed_writer import IndexedWriter
from lmkit.data.tokenizers._words import WordTable

ROUNDS = int(os.environ.get("LMKIT_FUZZ", 400))
EXTREMES = [
    number.to_bytes(8, "little") for number in (0, 1, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, 2**63, 2**64 - 1)
]


def mutations(raw, pieces=EXTREMES):
    rng = random.Random(0)
    tracemalloc.start()
    for _ in range(ROUNDS):
        changed = bytearray(raw)
        for _ in range(rng.randint(1, 3)):
            at, piece = rng.randrange(len(changed) + 1), rng.choice([*pieces, rng.randbytes(1), b""])
            piece = piece[: rng.choice([4, 99])]
            changed[at : at + rng.choice([len(piece)] * 6 + [0, 1, 99])] = piece
        yield bytes(changed)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", ["mmap", "lazy", "megatron"])
def test_index_files(layout):
    """Nearly any change to an index contradicts another part of it, so sound indexes are tried too."""

    def index_of(sizes):
        with IndexedWriter(Path("sound"), np.uint16, layout) as writer:
            writer.add(np.arange(9), sizes)
        return Path("sound.idx").read_bytes()

    def sizes_in(index):
        Path("a.idx").unlink(missing_ok=True)  # the last one may still be mapped
        Path("a.idx").write_bytes(index)
        arrays = lmkit.IndexedArrays(Path("a"), 10)
        sizes = [len(arrays[number]) for number in range(len(arrays))]
        assert sum(sizes) == arrays.total
        for mode in ("none", "complete", "complete_doc", "eos"):
            blocks = lmkit.TokenBlocks([arrays], 3, mode)
            assert all(0 < len(blocks.get(number)) <= 3 for number in range(len(blocks)))
        return sizes

    whole = index_of([4, 0, 3, 2])
    Path("sound.bin").rename("a.bin")
    rng = np.random.default_rng(0)
    for count in range(20):
        sizes = np.diff([0, *np.sort(rng.integers(0, 10, count)), 9]).tolist()
        assert sizes_in(index_of(sizes)) == sizes
    refused = 0
    for raw in mutations(whole):
        try:
            sizes_in(raw)
        except lmkit.UserError:
            assert raw != whole
            refused += 1
    assert refused > ROUNDS / 2


def test_dictionaries():
    pieces, loaded = (
        [b" ", b"\n", b"\r", b"\t", b" #fairseq:overwrite", b"9" * 30, b"-", b"\xef\xbb\xbf", b"<s> 1\n", b"\0"],
        0,
    )
    for raw in mutations("the 50\ncafé 7\n  2\nthe 1 #fairseq:overwrite\n".encode(), pieces):
        Path("dict.txt").write_bytes(raw)
        try:
            first = lmkit.Dictionary.load(Path("dict.txt"))
        except lmkit.UserError as error:
            assert "dict.txt" in str(error)
            continue
        loaded += 1
        Path("dict.txt").write_text(first.to_text(), encoding="utf-8-sig")
        again = lmkit.Dictionary.load(Path("dict.txt"))
        assert (again.symbols, again.counts) == (first.symbols, first.counts)
    assert ROUNDS / 20 < loaded < ROUNDS * 0.95


def test_brace_patterns():
    pieces = [b"{", b"}", b",", b"..", b"99999999", b"{0..99}", b"{a,b}", b"0"]
    expanded = refused = 0
    for raw in mutations(b"s-{08..10}-{a,b}.tar", pieces):
        pattern = raw.decode("latin-1")
        try:
            names = expand_braces(pattern)
        except lmkit.UserError:
            refused += 1
            continue
        assert 0 < len(names) <= 100_000
        assert all(name.startswith(pattern.partition("{")[0]) for name in names)
        assert all(name.endswith(pattern.rpartition("}")[2]) for name in names)
        expanded += len(names) > 1
    assert expanded > ROUNDS / 2
    assert refused > 0


def test_the_whitespace_tokenizer():
    """On any bytes it must not crash, and on text it must be `str.split`."""
    pieces = [
        b"\xc2",
        b"\xe2\x80",
        b"\xe3",
        b"\n",
        b"\0",
        b"x" * 40,
        *(c.encode() for c in " \x1c\x85\xa0\u2003\u3000\u200b"),
    ]
    compared = 0
    for raw in mutations("one  två\nthree\u2003four fourteen_letters\n".encode(), pieces):
        WordTable().count(raw)  # a character may be cut off by the end
        table = WordTable()
        table.count(raw + b"\n")
        ids, sizes, unknown = table.encode(raw + b"\n", 3, 2)
        assert (len(ids), unknown) == (sizes.sum(), 0)
        with contextlib.suppress(UnicodeDecodeError):
            words = raw.decode().split()
            assert table.to_dict() == {word: words.count(word) for word in words}
            compared += 1
    assert ROUNDS / 10 < compared < ROUNDS * 0.9
