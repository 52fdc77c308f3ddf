"""Reading the authors' records from WebDataset shards or JSON Lines. Nothing is extracted to disk."""

import json
import lzma
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import lmkit

MAX_RECORD_BYTES = 64 << 20
_SUFFIXES = {".tar", ".tgz"}


def read_records(files: Sequence[lmkit.TextFile], unreadable: lmkit.Findings) -> Iterator[tuple[str, Any]]:
    """Each record with its place."""
    with lmkit.progress_bar("Reading records", len(files)) as advance:
        for file in files:
            if _is_shard(file):
                yield from _members(file, unreadable)
            else:
                lines = lmkit.read_json(file, lambda problem: unreadable.add("records that are no JSON", problem))
                yield from ((f"{file.name}, line {line}", record) for line, record in lines)
            advance(1)


def _is_shard(file: lmkit.TextFile) -> bool:
    with file.path.open("rb") as stream:
        return bool(_SUFFIXES & set(Path(file.name.lower()).suffixes)) or stream.read(262)[257:] == b"ustar"


class _Header(tarfile.TarInfo):
    """`tarfile` takes any header that it cannot read for the end of the archive; only zeros are."""

    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> "_Header":
        try:
            return super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError as error:
            if buf == bytes(tarfile.BLOCKSIZE):
                raise
            raise tarfile.ReadError("it is cut short" if len(buf) < tarfile.BLOCKSIZE else error) from None


def _members(file: lmkit.TextFile, unreadable: lmkit.Findings) -> Iterator[tuple[str, Any]]:
    last, others = "", lmkit.Findings()
    try:
        with tarfile.open(file.path, "r|*", tarinfo=_Header) as shard:
            while member := shard.next():
                shard.members.clear()  # type: ignore[attr-defined]  # or it would remember every header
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
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        unreadable.add("damaged shards", f"{file.name}, {f'after {last}' if last else 'at its start'}: {error}")
    others.report(lmkit.notice, f"Left out of {file.name}")
