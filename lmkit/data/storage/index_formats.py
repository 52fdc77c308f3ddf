"""The four layouts of an `.idx` file. fairseq's and Megatron's have the same magic, and differ in length."""

import struct
from typing import Any, Literal, NamedTuple

import numpy as np

IndexFormat = Literal["mmap", "lazy", "cached", "megatron"]

MMAP_MAGIC, MMAP_HEADER = b"MMIDIDX\0\0", struct.Struct("<9sQBQ")
LAZY_MAGIC, LAZY_HEADER = b"TNTIDX\0\0", struct.Struct("<8s5Q")
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f8", 8: "<u2", 9: "<u4", 10: "<u8"}
STEP = 1 << 20  # elements handled at a time, which keeps memory flat


def token_dtype(vocab_size: int, layout: IndexFormat = "mmap") -> np.dtype:
    return np.dtype("<u2" if vocab_size < 65500 else "<i4" if layout == "megatron" else "<u4")


class Index(NamedTuple):
    dtype: np.dtype
    sizes: np.ndarray
    starts: np.ndarray
    unit: int  # what `starts` count for one element
    shift: int  # what was added to each stored value
    documents: np.ndarray | None  # Megatron's: the first sequence of each, and the end of the last


def parse_index(raw: Any) -> Index:
    """Views into the bytes. Raises ValueError with what is wrong."""
    if raw[:9] == MMAP_MAGIC and len(raw) >= MMAP_HEADER.size:
        _, version, code, count = MMAP_HEADER.unpack_from(raw)
        at, documents = _body(raw, MMAP_HEADER.size, 12 * count, modes=count)
        dtype = _dtype(version, code)
        sizes, starts = np.frombuffer(raw, "<i4", count, at), np.frombuffer(raw, "<i8", count, at + 4 * count)
        return Index(dtype, sizes, starts, dtype.itemsize, 0, documents)
    if raw[:8] == LAZY_MAGIC and len(raw) >= LAZY_HEADER.size:
        _, version, code, _, count, _ = LAZY_HEADER.unpack_from(raw)
        at, documents = _body(raw, LAZY_HEADER.size, 24 * count + 16, modes=0)
        starts, sizes = (np.frombuffer(raw, "<i8", count, at + part * 8 * (count + 1)) for part in (1, 2))
        return Index(_dtype(version, code), sizes, starts, 1, int(documents is None), documents)
    raise ValueError("it does not start with the header of a fairseq or Megatron index")


def _body(raw: Any, header: int, size: int, modes: int) -> tuple[int, np.ndarray | None]:
    """Where the arrays of `size` bytes start. Megatron puts a count before them, and its documents after."""
    if len(raw) == header + size:
        return header, None
    documents = int.from_bytes(raw[header : header + 8], "little")
    if len(raw) - (header + 8 + size + 8 * documents) not in (0, modes):
        raise ValueError(f"its {len(raw):,} bytes do not fit the number of entries in its header")
    return header + 8, np.frombuffer(raw, "<i8", documents, header + 8 + size)


def _dtype(version: int, code: int) -> np.dtype:
    if version != 1 or code not in DTYPES:
        raise ValueError(f"its header has version {version} and type code {code}")
    return np.dtype(DTYPES[code])
