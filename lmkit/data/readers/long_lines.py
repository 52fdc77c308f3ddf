"""Processing a very long line in parts, with little memory.

The line is kept as UTF-8 bytes. As one string it could take four times the memory, and as a list of ids far more.
"""

import codecs
import re
from collections.abc import Iterator

from lmkit.data.readers.text import cut_at_spaces

MAX_CHUNK_BYTES = 1 << 21  # the most bytes of a chunk of a corpus, unless the chunk is a single line

_SPACE = re.compile(rb"\s")


def is_long_line(chunk: bytes) -> bool:
    """Return whether a chunk from `split_chunk` exceeds MAX_CHUNK_BYTES (2 MiB), which only a single line can."""
    return len(chunk) > MAX_CHUNK_BYTES


def split_chunk(chunk: bytes) -> Iterator[bytes]:
    """Split whole lines into chunks that each have at most MAX_CHUNK_BYTES, or else are a single line."""
    start = 0
    while start < len(chunk):
        end = chunk.rfind(b"\n", start, start + MAX_CHUNK_BYTES)
        if end < 0:
            end = chunk.index(b"\n", start)
        yield chunk[start : end + 1]
        start = end + 1


def decoded_parts(chunk: bytes) -> Iterator[str]:
    """Decode UTF-8 bytes, and yield the text in parts. A part may end in the middle of a word."""
    starts = range(0, len(chunk), MAX_CHUNK_BYTES)
    return codecs.iterdecode((chunk[start : start + MAX_CHUNK_BYTES] for start in starts), "utf-8")


def cut_line(line: bytes, limit: int, ending: str = "") -> Iterator[str]:
    """Yield a line's text in parts of at most `limit` characters, cut at spaces. `ending` replaces its line feed."""
    rest = ""
    for text in decoded_parts(line):
        *parts, rest = cut_at_spaces(rest + text.replace("\n", ending), limit)
        yield from parts
    yield rest


def cut_between_words(chunk: bytes) -> Iterator[bytes]:
    """Yield a chunk of UTF-8 lines in parts of about MAX_CHUNK_BYTES, each of which ends in white space."""
    start = 0
    while start < len(chunk):
        space = _SPACE.search(chunk, start + MAX_CHUNK_BYTES)
        end = space.end() if space else len(chunk)
        yield chunk[start:end]
        start = end
