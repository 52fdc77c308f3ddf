"""Reading users' text files: any compression, byte-order mark and line end give the same lines."""

import bz2
import codecs
import contextlib
import dataclasses
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lmkit.data.parquet import parquet_as_json_lines
from lmkit.errors import UserError

MAX_LINE = 1 << 28  # characters
CHUNK = 1 << 20  # characters read at a time

OnError = Literal["strict", "replace", "skip"]

_OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_FOREIGN = {
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Pipe it in, as in <(zstdcat FILE)",
    b"PK\x03\x04": "a zip archive or an Office document. Unpack it, or save it as plain text",
    b"%PDF-": "a PDF. Extract its text first",
    b"PAR1\x15": "a compressed Parquet file. Unpack it",
}
_COMPRESSED = (".gz", ".xz", ".bz2")
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)

# Undecodable bytes become a lone surrogate, which no valid text holds, so that their line can be found.
_MARK = "\udcff"
codecs.register_error("lmkit.mark", lambda error: (_MARK, error.end))


@dataclasses.dataclass
class TextFile:
    """A text file, read in chunks. After a pass, its counters say what was irregular."""

    path: Path
    encoding: str | None = None  # None: UTF-8, or what a byte-order mark says
    on_error: OnError = "strict"
    name: str = ""  # for messages, where `path` is a temporary copy
    cure: str = "Save the file as UTF-8."
    bad_lines: int = 0
    lone_cr: bool = False

    def __post_init__(self) -> None:
        self.name = self.name or str(self.path)

    @property
    def is_parquet(self) -> bool:
        """If so, it reads as JSON Lines, with a line for each row."""
        if self.path.is_file():  # a pipe can be read only once
            with contextlib.suppress(OSError), self.path.open("rb") as stream:
                return stream.read(5) == b"PAR1\x15"
        return False

    @property
    def suffix(self) -> str:
        """In lower case, and without that of its compression."""
        path = Path(self.name.lower())
        return (
            ".jsonl" if self.is_parquet else path.with_suffix("").suffix if path.suffix in _COMPRESSED else path.suffix
        )

    @property
    def is_json(self) -> bool:
        return self.suffix in (".json", ".jsonl", ".ndjson")

    def chunks(self, advance: Callable[[float], None] = lambda _: None) -> Iterator[tuple[int, str]]:
        """Whole lines, each ending in LF, with the number of the first. `advance` gets the bytes read."""
        return self._read(advance, keep_utf8=False)

    def checked_chunks(self, advance: Callable[[float], None]) -> Iterator[bytes]:
        """`checked` of each chunk. Valid UTF-8 is passed on as it is, which takes half the time."""
        for line, chunk in self._read(advance, keep_utf8=True):
            text = chunk if isinstance(chunk, str) else chunk.decode(errors="lmkit.mark")
            yield chunk if isinstance(chunk, bytes) and _MARK not in text else self.checked(line, text)

    def _read(self, advance: Callable[[float], None], keep_utf8: bool) -> Iterator[tuple[int, Any]]:
        """Text, or with `keep_utf8` the unchecked bytes of a file in that encoding."""
        self.bad_lines = 0
        line, done = 1, 0
        if self.is_parquet:
            yield from parquet_as_json_lines(self.path, self.name, advance)
            return
        try:
            with self.path.open("rb") as raw, self._decoder(raw) as stream:
                if is_raw := keep_utf8 and stream.encoding == "utf-8":
                    stream.reconfigure(encoding="latin-1")
                while text := stream.read(CHUNK):
                    if not text.endswith("\n"):
                        rest = stream.readline(MAX_LINE)
                        if len(rest) == MAX_LINE:
                            raise UserError(
                                f"{self.name}, line {line + text.count(chr(10))} is over the limit of "
                                f"{MAX_LINE:,} characters. Break it into lines."
                            )
                        text += rest if rest.endswith("\n") else rest + "\n"
                    yield line, (chunk := text.encode("latin-1") if is_raw else text)
                    line += count_lines(chunk)
                    advance(raw.tell() - done)
                    done = raw.tell()
                self.lone_cr = stream.newlines == "\r" or (
                    isinstance(stream.newlines, tuple) and "\r" in stream.newlines
                )
        except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
            if isinstance(error, OSError) and error.strerror:
                raise UserError(f"Cannot read {self.name}: {error.strerror}.") from None
            raise UserError(
                f"{self.name} is damaged or cut short after line {line - 1} ({error}). Get a whole copy."
            ) from None
        except UnicodeError as error:
            raise UserError(f"{self.name}, line {line}: {error}. {self.cure}") from None

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line without its end, with its number."""
        for first, text in self.chunks():
            yield from enumerate(self.checked(first, text).decode().split("\n")[:-1], first)

    def checked(self, first: int, text: str, one_line: bool = False) -> bytes:
        """Lines as UTF-8, with `on_error` applied to the invalid ones. `one_line`: all are from line `first`."""
        try:
            return text.encode()
        except UnicodeEncodeError as error:
            if self.on_error == "strict":
                line = first if one_line else first + text.count("\n", 0, error.start)
                before = text[max(0, error.start - 30) : error.start].rpartition("\n")[2]
                raise UserError(
                    f"{self.name}, line {line}: invalid {self.encoding or 'UTF-8'} "
                    f"{f'after {before!r}' if before else 'at its start'}. {self.cure}"
                ) from None
        kept = []
        for line_text in text.split("\n")[:-1]:
            try:
                kept.append(line_text.encode() + b"\n")
            except UnicodeEncodeError:
                self.bad_lines += 1
                if self.on_error == "replace":
                    mended = "".join("\ufffd" if "\ud800" <= char <= "\udfff" else char for char in line_text)
                    kept.append(mended.encode() + b"\n")
        return b"".join(kept)

    def _decoder(self, raw: io.BufferedReader) -> io.TextIOWrapper:
        magic = raw.peek(16)
        stream = next((opener(raw) for start, opener in _OPENERS.items() if magic.startswith(start)), raw)
        head = stream.read(1024)
        stream.seek(0)
        for start, kind in _FOREIGN.items():
            if head.startswith(start):
                raise UserError(f"{self.name} is {kind}.")
        encoding = self.encoding or "utf-8"
        wide = head.count(0) * 4 > len(head) >= 8
        if head.startswith(_BOMS) or (wide and not self.encoding):
            encoding = json.detect_encoding(head)
            if encoding == "utf-8":
                raise UserError(f"{self.name} holds binary data, not text. If it is an archive, unpack it.")
        try:
            return io.TextIOWrapper(stream, encoding, errors="lmkit.mark", newline=None)
        except LookupError:
            raise UserError(f"There is no text encoding called {encoding!r}. Try utf-8 or cp1252.") from None


def count_lines(text: str | bytes) -> int:
    """numpy counts bytes many times as fast as `bytes.count`."""
    return text.count("\n") if isinstance(text, str) else int(np.count_nonzero(np.frombuffer(text, np.uint8) == 10))


def cut_at_spaces(text: str, limit: int) -> list[str]:
    """Parts of at most `limit` characters; each but the first starts with a space where the text has one."""
    parts, start = [], 0
    while len(text) - start > limit:
        space = text.rfind(" ", start + 1, start + limit)
        end = space if space > 0 else start + limit
        parts.append(text[start:end])
        start = end
    return [*parts, text[start:]]
