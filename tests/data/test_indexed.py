import struct
from pathlib import Path

import numpy as np
import pytest

from lmkit import UserError
from lmkit.data.storage.index_formats import token_dtype
from lmkit.data.storage.indexed import IndexedArrays
from lmkit.data.storage.indexed_writer import IndexedWriter

PREFIX, BIN, IDX = Path("train"), Path("train.bin"), Path("train.idx")


def write(lines, dtype=np.uint16, layout="mmap"):
    with IndexedWriter(PREFIX, dtype, layout) as writer:
        for line in lines:
            writer.add(line)


@pytest.mark.parametrize("layout", ["mmap", "lazy"])
@pytest.mark.parametrize("symbols", [65_499, 65_500, 65_536, 65_537, 70_000])
def test_round_trip(symbols, layout):
    lines = [[0, symbols - 1], [], [5]]
    write(lines, token_dtype(symbols), layout)
    arrays = IndexedArrays(PREFIX, symbols)
    assert [arrays[index].tolist() for index in range(3)] == lines


def test_offsets_past_two_to_the_31_in_a_sparse_file():
    long = 2**30 + 5
    IDX.write_bytes(struct.pack("<9sQBQ2i2q", b"MMIDIDX", 1, 8, 2, long, 2, 0, 2 * long))
    with BIN.open("wb") as stream:
        stream.seek(2 * long)
        stream.write(struct.pack("<2H", 7, 9))
    assert IndexedArrays(PREFIX)[1].tolist() == [7, 9]


@pytest.mark.parametrize("layout", ["mmap", "lazy"])
@pytest.mark.parametrize("path", [BIN, IDX])
def test_a_file_cut_anywhere_is_named(path, layout):
    write([[4, 5, 2], [6, 2]], layout=layout)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match=path.name):
            IndexedArrays(PREFIX)


@pytest.mark.parametrize("layout", ["mmap", "lazy"])
def test_a_damaged_index_is_refused_or_still_reads_the_same(layout):
    write([[4, 5, 2], [6, 2]], layout=layout)
    whole, refused = IDX.read_bytes(), 0
    for place in range(len(whole)):
        IDX.write_bytes(whole[:place] + b"\xff" + whole[place + 1 :])
        try:
            arrays = IndexedArrays(PREFIX, 10)
        except UserError:
            refused += 1
        else:
            assert [arrays[0].tolist(), arrays[1].tolist()] == [[4, 5, 2], [6, 2]]
    assert refused > len(whole) / 2


def test_ids_beyond_the_dictionary_are_refused_on_opening():
    write([[4, 99, 2]])
    with pytest.raises(UserError, match="train.bin holds the id 99"):
        IndexedArrays(PREFIX, 99)
