"""Detecting from a file's first bytes how it is compressed and encoded, and whether it is text at all."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import sys
import unicodedata
import zlib
from collections.abc import Callable
from typing import Any

from lmkit.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD = 4096  # the number of first bytes that are examined
COMPRESSED_SUFFIXES = (".gz", ".xz", ".bz2", ".zst", ".zstd")
DECOMPRESSION_ERRORS = (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, OSError)


def _open_zstd(raw: io.BufferedReader) -> Any:
    """Open a zstd stream, allowing the largest compression window (2 GiB), which `zstd --long=31` uses."""
    return zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: 31})


_OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
    b"\x28\xb5\x2f\xfd": _open_zstd,
    **{b"%c\x2a\x4d\x18" % first: _open_zstd for first in range(0x50, 0x60)},  # skippable frames, as pzstd writes
}
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Office document. Unpack it, or save it as plain text",
    b"%PDF-": "a PDF. Extract its text first",
    b"PAR1\x15": "a compressed Parquet file. Unpack it",
}
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_CONTROL = re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f]")  # control characters, except white space and escape
_MOST_CONTROLS = 0.04  # the largest share of control characters in a text; random bytes have 0.1
_MOST_ODD = 0.02  # the largest share of characters in a text that `_is_plausible_text` finds odd


def decompressed(raw: io.BufferedReader) -> Any:
    """Return a stream of the file's unpacked bytes, or the file itself if it is not compressed."""
    magic = raw.peek(16)
    for start, opener in _OPENERS.items():
        if magic.startswith(start):
            return opener(raw)
    return raw


def text_encoding(head: bytes, given: str | None, name: str, hint: str) -> str:
    """Return the encoding in which to read a file that starts with `head`. Raises a `UserError` if it is not text.

    `given` is the encoding that the user named, if any. `name` and `hint`, on how to name one, are for error messages.
    """
    for start, kind in _FOREIGN.items():
        if head.startswith(start):
            raise UserError(f"{name} is {kind}.")
    if head.startswith(_BOMS):
        return json.detect_encoding(head)

    # Token ids below 256 have the same bytes as UTF-16 or UTF-32 text, so only the file's name reveals them.
    is_named_binary = name.lower().endswith(".bin")
    first_bytes = head[:1024]
    is_wide = not given and first_bytes.count(0) * 4 > len(first_bytes) >= 8
    if is_wide:
        detected = json.detect_encoding(head)
        if detected != "utf-8" and not is_named_binary and _is_plausible_text(_decoded(head, detected)):
            return detected

    encoding = given or "utf-8"
    text = _decoded(head, encoding)
    controls = len(_CONTROL.findall(text))
    if controls < 3 or controls <= _MOST_CONTROLS * len(text):
        return encoding

    is_invalid = "\ufffd" in text
    readings = [] if is_named_binary else [_decoded(head, wide) for wide in _WIDE_ENCODINGS]
    wide_texts = [reading for reading in readings if _is_plausible_text(reading)]
    if not given and any("\n" in reading for reading in wide_texts):
        raise UserError(f"{name} seems to be UTF-16 or UTF-32 text without a byte-order mark. {hint}")
    if not wide_texts and (is_wide or is_invalid or is_named_binary):
        raise UserError(
            f"{name} holds binary data, not text. If it is an archive, unpack it. "
            "If it holds token ids, as nanoGPT's files do, give the text that they were made from."
        )
    return encoding


def _decoded(head: bytes, encoding: str) -> str:
    """Decode the start of a file, without a last character that is cut short."""
    try:
        return head.decode(encoding, "replace").removesuffix("\ufffd")
    except LookupError:
        raise UserError(f"There is no text encoding called {encoding!r}. Try utf-8 or cp1252.") from None


def _is_plausible_text(text: str) -> bool:
    """Return whether `text` looks like real writing, and not like binary numbers decoded as characters.

    Such numbers give control characters, unassigned characters, and adjacent letters of different scripts.
    """
    odd, previous_script = 0, None
    for character in text:
        script = _script(character)
        is_unwritten = unicodedata.category(character) in ("Cc", "Cn") and character not in "\t\n\v\f\r\x1b\x85"
        if is_unwritten or character == "\ufffd" or (script and previous_script and script != previous_script):
            odd += 1
        previous_script = script
    return odd <= max(1, _MOST_ODD * len(text)) and odd < len(text) / 2


def _script(character: str) -> str | None:
    """Return the script of a letter or mark, or None for ASCII and for what any script uses.

    The scripts of East Asia are mixed freely, so they count as one.
    """
    if character.isascii() or unicodedata.category(character) not in ("Lu", "Ll", "Lo", "Mn", "Mc"):
        return None
    if unicodedata.east_asian_width(character) in ("W", "F", "H"):
        return "CJK"
    script = unicodedata.name(character, "").partition(" ")[0]
    return None if script in ("COMBINING", "VARIATION") else script
