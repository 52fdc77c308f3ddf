"""Parsing an `.idx` file: the mmap and the lazy format, each in fairseq's and in Megatron's variant.

The two variants start with the same magic bytes, and are told apart by the length of the file.
"""

import struct
from typing import Any, Literal, NamedTuple

import numpy as np

IndexFormat = Literal["mmap", "lazy", "cached", "megatron"]

MMAP_MAGIC, MMAP_HEADER = b"MMIDIDX\0\0", struct.Struct("<9sQBQ")
LAZY_MAGIC, LAZY_HEADER = b"TNTIDX\0\0", struct.Struct("<8s5Q")
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f8", 8: "<u2", 9: "<u4", 10: "<u8"}
STEP = 1 << 20  # elements handled at a time, which keeps memory flat


def token_dtype(vocab_size: int, layout: IndexFormat = "mmap") -> np.dtype:
    """Return the type in which fairseq or Megatron stores the ids of a vocabulary of this size."""
    if vocab_size < 65500:
        return np.dtype("<u2")
    return np.dtype("<i4" if layout == "megatron" else "<u4")


class Index(NamedTuple):
    """The contents of an `.idx` file: the type of the values in the `.bin` file, and each array's size and start."""

    dtype: np.dtype
    sizes: np.ndarray
    starts: np.ndarray
    unit: int  # how much `starts` grows for each element: its size in bytes, or 1
    shift: int  # the number that was added to each stored value; 1 in fairseq's lazy format
    # Only in Megatron's files: the index of each document's first array, then the number of arrays.
    documents: np.ndarray | None


def parse_index(raw: Any) -> Index:
    """Parse the bytes of an `.idx` file without copying them. Raises a `ValueError` that says what is wrong."""
    if raw[:9] == MMAP_MAGIC and len(raw) >= MMAP_HEADER.size:
        _, version, code, count = MMAP_HEADER.unpack_from(raw)
        offset, documents = _body(raw, MMAP_HEADER.size, 12 * count, mode_bytes=count)
        dtype = _dtype(version, code)
        sizes, starts = np.frombuffer(raw, "<i4", count, offset), np.frombuffer(raw, "<i8", count, offset + 4 * count)
        return Index(dtype, sizes, starts, dtype.itemsize, 0, documents)
    if raw[:8] == LAZY_MAGIC and len(raw) >= LAZY_HEADER.size:
        _, version, code, _, count, _ = LAZY_HEADER.unpack_from(raw)
        offset, documents = _body(raw, LAZY_HEADER.size, 24 * count + 16, mode_bytes=0)
        starts, sizes = (np.frombuffer(raw, "<i8", count, offset + part * 8 * (count + 1)) for part in (1, 2))
        return Index(_dtype(version, code), sizes, starts, 1, int(documents is None), documents)
    raise ValueError("it does not start with the header of a fairseq or Megatron index")


def _body(raw: Any, header: int, size: int, mode_bytes: int) -> tuple[int, np.ndarray | None]:
    """Return where the arrays of an `.idx` file start, and Megatron's document index (None in fairseq's files).

    `raw` is the file. Its header takes `header` bytes, and its arrays take `size` bytes.

    Megatron puts the number of documents before the arrays, and the document index after them. Its multimodal files end
    in another `mode_bytes` bytes.
    """
    if len(raw) == header + size:
        return header, None
    documents = int.from_bytes(raw[header : header + 8], "little")
    if len(raw) - (header + 8 + size + 8 * documents) not in (0, mode_bytes):
        raise ValueError(f"its {len(raw):,} bytes do not fit the number of entries in its header")
    return header + 8, np.frombuffer(raw, "<i8", documents, header + 8 + size)


def _dtype(version: int, code: int) -> np.dtype:
    if version != 1 or code not in DTYPES:
        raise ValueError(f"its header has version {version} and type code {code}")
    return np.dtype(DTYPES[code])
