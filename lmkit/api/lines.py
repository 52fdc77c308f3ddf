"""Reading the lines of a command's input, which may be a file, a pipe or standard input."""

import codecs
import contextlib
import io
import itertools
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from lmkit.data.readers.text import CHUNK, SURROGATE, TextFile
from lmkit.errors import UserError
from lmkit.messages import warn
from lmkit.ownership import note_input

_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:')


def name_of(source: str) -> str:
    """Return what a message calls an input at the start of a sentence. "-" is standard input."""
    return "Standard input" if source == "-" else source


def with_places(source: str, lines: Iterable[str], first: int = 1) -> Iterator[tuple[str, str]]:
    """Yield what a message calls each line of an input, as in "a.txt, line 3", and its text."""
    for number, text in enumerate(lines, first):
        yield f"{name_of(source)}, line {number}", text


def require_utf8(place: str, text: str) -> None:
    """Raise a `UserError` if the text was decoded from bytes that are not UTF-8. `place` names it in the message."""
    if SURROGATE.search(text):
        raise UserError(f"{place} is not valid UTF-8. Convert it to that.")


def read_lines(source: str) -> Iterator[str]:
    """Yield the lines of a file as `raw_lines` does, and warn if the file seems to be a table."""
    for number, line in enumerate(raw_lines(source)):
        if not number:
            warn_if_table(source, line)
        yield line


def warn_if_table(source: str, first_line: str) -> None:
    """Warn if an input that is read as plain lines is a table or JSON, by its name or its first line."""
    file = TextFile(Path(source).expanduser())
    if file.suffix in (".csv", ".tsv") or file.is_json or _JSON_START.match(first_line):
        warn(
            f"{name_of(source)} looks like a table or JSON, but whole lines are read as text, with any header. "
            "Give a file with one text on each line. lmkit-predict can read a table's column."
        )


def raw_lines(source: str) -> Iterator[str]:
    """Yield the lines of a file, whatever its compression and line endings. A pipe is first read to its end."""
    path = Path(source).expanduser()
    if source != "-" and (path.is_file() or not path.exists()):
        note_input(path)
        yield from (text for _, text in TextFile(path).lines())
        return
    with tempfile.NamedTemporaryFile() as copy:
        if source == "-":
            shutil.copyfileobj(sys.stdin.buffer, copy)
        else:
            with path.open("rb") as pipe:
                shutil.copyfileobj(pipe, copy)
        copy.flush()
        yield from (text for _, text in TextFile(Path(copy.name), name=name_of(source)).lines())


def line_buffers(source: str, size: int) -> Iterator[list[str]]:
    """Yield the lines of an input in groups of up to `size`. A line of standard input never waits for later ones."""
    for at_hand in arriving_lines() if source == "-" else [read_lines(source)]:
        lines = iter(at_hand)
        while buffer := list(itertools.islice(lines, max(size, 1))):  # fairseq's default is 0, for 1
            yield buffer


def typed_lines() -> Iterator[str]:
    """Yield the lines that the user types after "> ", until Ctrl-D."""
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")


def arriving_lines() -> Iterator[list[str]]:
    """Yield the lines of standard input that have arrived since the last yield, without waiting for more.

    Bytes that are not UTF-8 become lone surrogates, so that the caller can name their line.
    """
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")("surrogateescape"), translate=True)
    unfinished = ""
    while chunk := sys.stdin.buffer.read1(CHUNK):  # type: ignore[union-attr]
        *lines, unfinished = (unfinished + decoder.decode(chunk)).split("\n")
        yield lines
    if last := unfinished + decoder.decode(b"", final=True):
        yield [last.removesuffix("\n")]
