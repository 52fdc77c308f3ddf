"""Reading JSON Lines and JSON files, with the line number of each record."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from lmkit.data.readers.text import TextFile
from lmkit.errors import UserError
from lmkit.messages import notice

MAX_CHARACTERS = 1 << 30  # of a text that is held in memory
_DECODER = json.JSONDecoder(strict=False)
_GAP = re.compile(r"[\s\ufeff]*")


def whole_text(file: TextFile) -> str:
    """Return all of a file's text, or raise a `UserError` if it is too large to hold in memory."""
    parts, size = [], 0
    for first, text in file.chunks():
        parts.append(file.checked(first, text).decode())
        size += len(text)
        _check_size(file, size)
    report_invalid_bytes(file)
    return "".join(parts)


def report_invalid_bytes(file: TextFile) -> None:
    """After a pass over the file, say how many lines `--encoding-errors` has changed or skipped."""
    if file.bad_lines:
        notice(f"{file.name}: {file.bad_lines:,} lines had invalid bytes (--encoding-errors {file.on_error}).")


def json_values(text: str, name: str, first: int = 1) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value in a text with its line number. The text starts on line `first` of the file `name`."""
    place, line = 0, first
    while (start := _GAP.match(text, place).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", place, start)
        try:
            value, place = _DECODER.raw_decode(text, start)
        except RecursionError:
            raise UserError(f"{name}, line {line} is nested too deeply (the limit is about 1,000 levels).") from None
        except ValueError as error:
            is_one_line = text.startswith("\n{", text.find("\n", start))
            if isinstance(error, json.JSONDecodeError) and not is_one_line:
                line = first - 1 + error.lineno
            reason = getattr(error, "msg", error)
            raise UserError(f"{name}, line {line} is not valid JSON ({reason}). Mend it.") from None
        yield line, value
        line += text.count("\n", start, place)


def read_json(file: TextFile, on_bad_line: Callable[[str], None] | None = None) -> Iterator[tuple[int, Any]]:
    """Yield the records of JSON Lines, which is streamed, or of a JSON array, each with the number of its line.

    If `on_bad_line` is given, it gets the message about a line that is not JSON, and reading goes on.
    """
    yield from json_records(file, on_bad_line)
    report_invalid_bytes(file)


def json_records(file: TextFile, on_bad_line: Callable[[str], None] | None = None) -> Iterator[tuple[int, Any]]:
    """Do what `read_json` does without printing anything, for a reader that makes several passes."""
    held: list[str] = []  # the lines of a value that does not fit on one line
    held_from = held_size = 0
    is_one_document: bool | None = None  # an array or an indented object, in which a line's `{` starts no new record
    for number, line in file.lines():
        if held and line.startswith("{") and not is_one_document:
            yield from _values_of(held, file, held_from, is_one_document)
            held = []
        if held:
            held.append(line)
            held_size += len(line)
            _check_size(file, held_size)
            continue
        if not line.strip("\ufeff \t"):
            continue
        if is_one_document is None:
            is_one_document = line.strip() == "{" or line.lstrip().startswith("[")
        if not is_one_document:
            try:
                values = list(json_values(line, file.name, number))
            except UserError as error:
                if on_bad_line:
                    on_bad_line(str(error))
                    continue
            else:
                yield from values
                continue
        held, held_from, held_size = [line], number, len(line)
    yield from _values_of(held, file, held_from, is_one_document)


def _values_of(lines: list[str], file: TextFile, first: int, unpack_arrays: bool | None) -> Iterator[tuple[int, Any]]:
    text = "\n".join(lines)
    lines.clear()  # frees their memory
    for line, value in json_values(text, file.name, first):
        for item in value if unpack_arrays and isinstance(value, list) else [value]:
            yield line, item


def _check_size(file: TextFile, size: int) -> None:
    if size > MAX_CHARACTERS:
        raise UserError(f"{file.name} is over the limit of {MAX_CHARACTERS:,} characters. Split it into files.")
