"""Reading text files. The lines are the same whatever the compression, byte-order mark and line endings."""

import codecs
import contextlib
import dataclasses
import functools
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lmkit.data.readers.file_kinds import COMPRESSED_SUFFIXES, DECOMPRESSION_ERRORS, HEAD, decompressed, text_encoding
from lmkit.data.readers.parquet import parquet_as_json_lines
from lmkit.errors import UserError

MAX_LINE = 1 << 28  # the most characters of a line
CHUNK = 1 << 20  # characters read at a time

OnError = Literal["strict", "replace", "skip"]

# Undecodable bytes become this lone surrogate, which never occurs in valid text, so their line can be found.
_MARK = "\udcff"
codecs.register_error("lmkit.mark", lambda error: (_MARK, error.end))
SURROGATE = re.compile("[\ud800-\udfff]")


@dataclasses.dataclass
class TextFile:
    """A text file that is streamed, whatever its compression, encoding and line endings.

    Attributes:
        path: The file on disk.
        encoding: The encoding of a file that has no byte-order mark. None means UTF-8.
        on_error: What to do about invalid bytes: "strict" raises a `UserError`, "replace" puts U+FFFD in their place,
            and "skip" leaves out their lines.
        name: The file's name in messages. It differs from `path` for a temporary copy of a pipe.
        cure: The hint that ends an error message about the encoding.
        bad_lines: After reading, the number of lines with invalid bytes that were repaired or skipped.
        lone_cr: After reading, whether any line ended in a carriage return without a line feed.
    """

    path: Path
    encoding: str | None = None
    on_error: OnError = "strict"
    name: str = ""
    cure: str = "Save the file as UTF-8."
    bad_lines: int = 0
    lone_cr: bool = False

    def __post_init__(self) -> None:
        self.name = self.name or str(self.path)

    @property
    def is_parquet(self) -> bool:
        """Whether this is a Parquet file. Such a file is read as JSON Lines, with one line for each row."""
        if self.path.is_file():  # a pipe can be read only once
            with contextlib.suppress(OSError), self.path.open("rb") as stream:
                return stream.read(5) == b"PAR1\x15"
        return False

    @property
    def suffix(self) -> str:
        """The file name's suffix in lower case, ignoring compression: ".csv" for `A.CSV.gz`. Parquet has ".jsonl"."""
        if self.is_parquet:
            return ".jsonl"
        path = Path(self.name.lower())
        return path.with_suffix("").suffix if path.suffix in COMPRESSED_SUFFIXES else path.suffix

    @property
    def is_json(self) -> bool:
        """Whether the file is JSON or JSON Lines by its suffix, or is a Parquet file."""
        return self.suffix in (".json", ".jsonl", ".ndjson")

    def place(self, number: int) -> str:
        """Return "FILE, line N" for an error message, or "FILE, row N" for a Parquet file.

        Args:
            number: The number of the line or row, from 1, as `lines` and `lmkit.read_json` give it.
        """
        return f"{self.name}, {self._line_or_row} {number}"

    @functools.cached_property
    def _line_or_row(self) -> str:
        return "row" if self.is_parquet else "line"

    def chunks(self, advance: Callable[[float], None] = lambda _: None) -> Iterator[tuple[int, str]]:
        """Yield (number of the first line, text) for each chunk of whole lines. Every line ends in a line feed.

        Invalid bytes are only marked in the text. Pass each chunk to `checked` to handle them.

        Args:
            advance: Called with the number of bytes that were just read, for a progress bar.
        """
        parts: list[str] = []
        for line, part in self._read(advance, keep_utf8=False):
            parts.append(part)
            if _ends_line(part):
                yield line, _take_joined(parts)

    def checked_chunks(self, advance: Callable[[float], None]) -> Iterator[bytes]:
        """Yield the text as UTF-8, in chunks of whole lines, with invalid bytes handled as `on_error` says.

        This equals `checked` on each of `chunks`, and is twice as fast for a file that is already UTF-8.

        Args:
            advance: Called with the number of bytes that were just read, for a progress bar.
        """
        parts = self._read(advance, keep_utf8=True)
        for line, part in parts:
            if not _ends_line(part):
                yield self._checked_long_line(line, itertools.chain([part], (later for _, later in parts)))
            elif isinstance(part, str):
                yield self.checked(line, part)
            else:
                text = part.decode(errors="lmkit.mark")
                yield self.checked(line, text) if _MARK in text else part

    def _checked_long_line(self, line: int, parts: Iterable[str | bytes]) -> bytes:
        """Return one very long line as UTF-8, with its invalid bytes handled as `on_error` says.

        `parts` is consumed up to the end of the line. To save memory, the parts are never joined into one string.
        """
        decoder = codecs.getincrementaldecoder("utf-8")("lmkit.mark")
        encoded, is_invalid = io.BytesIO(), False
        for part in parts:
            text = part if isinstance(part, str) else decoder.decode(part)
            try:
                encoded.write(text.encode())
            except UnicodeEncodeError as error:
                if self.on_error == "strict":
                    raise self._invalid(line, text, error.start) from None
                is_invalid = True
                encoded.write(_with_replacements(text))
            if _ends_line(part):
                break
        if is_invalid:
            self.bad_lines += 1
            if self.on_error == "skip":
                return b""
        return encoded.getvalue()

    def _read(self, advance: Callable[[float], None], keep_utf8: bool) -> Iterator[tuple[int, Any]]:
        """Yield (number of the first line, piece) for each piece of the file: whole lines, or a part of a long line.

        The pieces are strings. With `keep_utf8`, those of a UTF-8 file are its bytes, not yet checked.
        """
        self.bad_lines = 0
        line, done, line_length = 1, 0, 0
        if self.is_parquet:
            yield from parquet_as_json_lines(self.path, self.name, advance)
            return
        try:
            with self.path.open("rb") as raw, self._decoder(raw) as stream:
                is_raw = keep_utf8 and stream.encoding == "utf-8"
                if is_raw:
                    stream.reconfigure(encoding="latin-1")  # keeps each byte, and still translates line endings
                for text in _parts(stream):
                    if line_length or not _ends_line(text):
                        line_length += len(text.removesuffix("\n"))
                    if line_length > MAX_LINE:
                        raise UserError(
                            f"{self.name}, line {line} is over the limit of {MAX_LINE:,} characters. "
                            "Break it into lines."
                        )
                    if _ends_line(text):
                        line_length = 0
                    part = text.encode("latin-1") if is_raw else text
                    yield line, part
                    line += count_lines(part)
                    advance(raw.tell() - done)
                    done = raw.tell()
                endings = stream.newlines if isinstance(stream.newlines, tuple) else (stream.newlines,)
                self.lone_cr = "\r" in endings
        except DECOMPRESSION_ERRORS as error:
            if isinstance(error, OSError) and error.strerror:
                raise UserError(f"Cannot read {self.name}: {error.strerror}.") from None
            raise UserError(
                f"{self.name} is damaged or cut short after line {line - 1} ({error}). Get a whole copy."
            ) from None
        except UnicodeError as error:
            raise UserError(f"{self.name}, line {line}: {error}. {self.cure}") from None

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line's number, from 1, and its text without the line ending."""
        for first, text in self.chunks():
            if self.on_error == "skip" and SURROGATE.search(text):  # the lines after a skipped one keep their numbers
                for number, line in enumerate(text.split("\n")[:-1], first):
                    if self.checked(number, line + "\n"):
                        yield number, line
            else:
                yield from enumerate(self.checked(first, text).decode().split("\n")[:-1], first)

    def checked(self, first: int, text: str, one_line: bool = False) -> bytes:
        """Return a chunk as UTF-8, with its invalid bytes handled as `on_error` says.

        Args:
            first: The number of the chunk's first line, for error messages.
            text: Whole lines that end in a line feed, as from `chunks`.
            one_line: Whether all the text comes from the file's line `first`, as the text of a JSON record does.
        """
        try:
            return text.encode()
        except UnicodeEncodeError as error:
            if self.on_error == "strict":
                line = first if one_line else first + text.count("\n", 0, error.start)
                raise self._invalid(line, text, error.start) from None
        kept = []
        for line_text in text.split("\n")[:-1]:
            try:
                kept.append(line_text.encode() + b"\n")
            except UnicodeEncodeError:
                self.bad_lines += 1
                if self.on_error == "replace":
                    kept.append(_with_replacements(line_text) + b"\n")
        return b"".join(kept)

    def _invalid(self, line: int, text: str, place: int) -> UserError:
        before = text[max(0, place - 30) : place].rpartition("\n")[2]
        where = f"after {before!r}" if before else "at its start"
        return UserError(f"{self.place(line)}: invalid {self.encoding or 'UTF-8'} {where}. {self.cure}")

    def _decoder(self, raw: io.BufferedReader) -> io.TextIOWrapper:
        stream = decompressed(raw)
        encoding = text_encoding(stream.read(HEAD), self.encoding, self.name, self.cure)
        stream.seek(0)
        try:
            return io.TextIOWrapper(stream, encoding, errors="lmkit.mark", newline=None)
        except LookupError:
            raise UserError(f"There is no text encoding called {encoding!r}. Try utf-8 or cp1252.") from None


def _parts(stream: io.TextIOWrapper) -> Iterator[str]:
    """Yield whole lines, about CHUNK characters at a time. A longer line is yielded in several pieces of its own."""
    while text := stream.read(CHUNK):
        if not _ends_line(text):
            rest = stream.readline(CHUNK)
            is_at_end = len(rest) < CHUNK and not _ends_line(rest)
            text += rest + "\n" if is_at_end else rest
        start_of_unfinished = text.rfind("\n") + 1
        if start_of_unfinished:
            yield text[:start_of_unfinished]
        if part := text[start_of_unfinished:]:
            while not _ends_line(part):
                yield part
                part = stream.readline(CHUNK) or "\n"
            yield part


def _ends_line(part: str | bytes) -> bool:
    return part.endswith("\n") if isinstance(part, str) else part.endswith(b"\n")


def _take_joined(parts: list[str]) -> str:
    """Join the parts and empty their list, so that a long line is in memory only once."""
    text = "".join(parts)
    parts.clear()
    return text


def _with_replacements(text: str) -> bytes:
    return SURROGATE.sub("\ufffd", text).encode()


def count_lines(text: str | bytes) -> int:
    """Return the number of line feeds. For bytes, numpy is many times as fast as `bytes.count`."""
    return text.count("\n") if isinstance(text, str) else int(np.count_nonzero(np.frombuffer(text, np.uint8) == 10))


def cut_at_spaces(text: str, limit: int) -> list[str]:
    """Cut a text into parts of at most `limit` characters. Each cut is made just before a space, if possible."""
    parts, start = [], 0
    while len(text) - start > limit:
        space = text.rfind(" ", start + 1, start + limit)
        end = space if space > 0 else start + limit
        parts.append(text[start:end])
        start = end
    return [*parts, text[start:]]
