"""Reading ReasonBERT's records from WebDataset tar shards or JSON Lines. Nothing is extracted to disk."""

import bz2
import contextlib
import gzip
import json
import lzma
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import lmkit

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_RECORD_BYTES = 64 << 20
_SUFFIXES = {".tar", ".tgz"}
_OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
    b"\x28\xb5\x2f\xfd": zstd.open,
    b"\x50\x2a\x4d\x18": zstd.open,  # pzstd starts with a skippable frame
}
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, OSError)


def read_records(files: Sequence[lmkit.TextFile], unreadable: lmkit.Findings) -> Iterator[tuple[str, Any]]:
    """Yield (place in the file, JSON record) from tar shards or JSON Lines. Damage is noted in `unreadable`."""
    with lmkit.progress_bar("Reading records", len(files)) as advance:
        for file in files:
            if _is_shard(file):
                yield from _members(file, unreadable)
            else:
                lines = lmkit.read_json(file, lambda problem: unreadable.add("records that are no JSON", problem))
                yield from ((f"{file.name}, line {line}", record) for line, record in lines)
            advance(1)


@contextlib.contextmanager
def _decompressed(path: Path) -> Iterator[Any]:
    """Open a file and decompress it. Unlike tarfile's own streams, this notices truncated compressed data."""
    with path.open("rb") as raw:
        magic = raw.peek(16)
        opener = next((opener for start, opener in _OPENERS.items() if magic.startswith(start)), contextlib.nullcontext)
        with opener(raw) as stream:
            yield stream


def _is_shard(file: lmkit.TextFile) -> bool:
    """Return whether the file is a tar archive, by its name or else by its content."""
    if _SUFFIXES & set(Path(file.name.lower()).suffixes):
        return True
    try:
        with _decompressed(file.path) as stream:
            return bool(stream.read(262)[257:] == b"ustar")
    except _DAMAGE:
        return False  # the reader of JSON Lines then names the damage


class _TrackedStream:
    """Wraps a stream, and records how many bytes were read and where the last non-zero byte ends."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.length = self.content_end = 0

    def read(self, size: int) -> bytes:
        data: bytes = self._stream.read1(size)
        if content := data.rstrip(b"\0"):
            self.content_end = self.length + len(content)
        self.length += len(data)
        return data


def _whole_archive(path: Path) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    """Yield each member of a tar file with its archive. Raise a `ReadError` unless the file ends properly, in zeros.

    tarfile by itself mistakes a missing, truncated or garbled header for the end of the archive.
    """
    with _decompressed(path) as unpacked:
        stream: Any = _TrackedStream(unpacked)
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            end = 0
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or it would remember every header
                end = archive.offset
                yield archive, member
        while stream.read(1 << 20):
            pass
    if stream.length < end + tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it is cut short")
    if stream.content_end > end:
        raise tarfile.ReadError("a header is garbled, or more data follows the end of the archive")


def _members(file: lmkit.TextFile, unreadable: lmkit.Findings) -> Iterator[tuple[str, Any]]:
    """Yield (location, record) for each `.json` member of a tar shard."""
    last, others = "", lmkit.Findings()
    try:
        for shard, member in _whole_archive(file.path):
            where, name = f"{file.name}, {member.name}", Path(member.name).name
            if not member.isfile() or not name.lower().endswith(".json") or name.startswith("._"):
                if not member.isdir():
                    others.add("members that are no .json file", member.name)
            elif member.size > MAX_RECORD_BYTES:
                unreadable.add(f"records over the limit of {MAX_RECORD_BYTES:,} bytes", where)
            elif stream := shard.extractfile(member):
                content, last = stream.read(), member.name
                try:
                    record = json.loads(content, strict=False)
                except (ValueError, RecursionError) as error:
                    unreadable.add("records that are no JSON", f"{where}: {error}")
                else:
                    yield where, record
    except _DAMAGE as error:
        unreadable.add("damaged shards", f"{file.name}, {f'after {last}' if last else 'at its start'}: {error}")
    others.report(lmkit.notice, f"Left out of {file.name}")
