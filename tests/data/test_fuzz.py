"""The parsers written here, on mutated input: a result or a UserError, and no crash, hang or huge allocation."""

import contextlib
import os
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import lmkit
from lmkit.data.indexed_writer import IndexedWriter
from lmkit.data.patterns import expand_braces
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
    with IndexedWriter(Path("a"), np.uint16, layout) as writer:
        writer.add(np.arange(9), [4, 0, 3, 2])
    opened = 0
    for raw in mutations(Path("a.idx").read_bytes()):
        Path("a.idx").unlink()  # the last one may still be mapped
        Path("a.idx").write_bytes(raw)
        with contextlib.suppress(lmkit.UserError):
            arrays = lmkit.IndexedArrays(Path("a"), 10)
            assert sum(len(arrays[index]) for index in range(len(arrays))) == arrays.total
            for mode in ("none", "complete", "complete_doc", "eos"):
                blocks = lmkit.TokenBlocks([arrays], 3, mode)
                assert all(0 < len(blocks.get(index)) <= 3 for index in range(len(blocks)))
            opened += 1
    assert 0 < opened < ROUNDS


def test_dictionaries():
    pieces, loaded = (
        [b" ", b"\n", b"\r", b"\t", b" #fairseq:overwrite", b"9" * 30, b"-", b"\xef\xbb\xbf", b"<s> 1\n", b"\0"],
        0,
    )
    for raw in mutations("the 50\ncafé 7\n  2\nthe 1 #fairseq:overwrite\n".encode(), pieces):
        Path("dict.txt").write_bytes(raw)
        with contextlib.suppress(lmkit.UserError):
            first = lmkit.Dictionary.load(Path("dict.txt"))
            loaded += 1
            Path("dict.txt").write_text(first.to_text(), encoding="utf-8-sig")
            assert lmkit.Dictionary.load(Path("dict.txt")).symbols == first.symbols
    assert 0 < loaded < ROUNDS


def test_brace_patterns():
    pieces = [b"{", b"}", b",", b"..", b"99999999", b"{0..99}", b"{a,b}", b"0"]
    for raw in mutations(b"s-{08..10}-{a,b}.tar", pieces):
        with contextlib.suppress(lmkit.UserError):
            assert 0 < len(expand_braces(raw.decode("latin-1"))) <= 100_000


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
    for raw in mutations("one  två\nthree\u2003four fourteen_letters\n".encode(), pieces):
        WordTable().count(raw)  # a character may be cut off by the end
        table = WordTable()
        table.count(raw + b"\n")
        ids, sizes, unknown = table.encode(raw + b"\n", 3, 2)
        assert (len(ids), unknown) == (sizes.sum(), 0)
        with contextlib.suppress(UnicodeDecodeError):
            words = raw.decode().split()
            assert table.to_dict() == {word: words.count(word) for word in words}
