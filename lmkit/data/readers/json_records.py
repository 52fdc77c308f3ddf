"""Reading JSON Lines and JSON files, with the line number of each record."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from lmkit.data.readers.text import TextFile
from lmkit.errors import UserError
from lmkit.messages import notice

MAX_CHARACTERS = 1 << 30  # the most characters of a file that is read into memory whole
_DECODER = json.JSONDecoder(strict=False)
_GAP = re.compile(r"[\s\ufeff]*")


def whole_text(file: TextFile) -> str:
    """Return all of a file's text, or raise a `UserError` if it has more than 2^30 characters.

    Args:
        file: The file, as from `input_files` or `named_files`.
    """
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
    """Yield the line number and the value of each record of a JSON Lines, JSON or Parquet file.

    JSON Lines and Parquet are streamed. A JSON array is read into memory, and each of its elements is a record.

    Args:
        file: The file, as from `input_files` or `named_files`.
        on_bad_line: Called with the error message for each line that is not valid JSON, after which reading goes on. By
            default such a line raises a `UserError`.
    """
    yield from json_records(file, on_bad_line)
    report_invalid_bytes(file)


def json_records(file: TextFile, on_bad_line: Callable[[str], None] | None = None) -> Iterator[tuple[int, Any]]:
    """Do what `read_json` does without printing anything, for a reader that makes several passes."""
    pending: list[str] = []  # the lines of a value that does not fit on one line
    pending_from = pending_size = 0
    # Whether the file is an array or an indented object, in which a line that starts with `{` is no new record.
    is_one_document: bool | None = None
    for number, line in file.lines():
        if pending and line.startswith("{") and not is_one_document:
            yield from _values_of(pending, file, pending_from, is_one_document)
            pending = []
        if pending:
            pending.append(line)
            pending_size += len(line)
            _check_size(file, pending_size)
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
        pending, pending_from, pending_size = [line], number, len(line)
    yield from _values_of(pending, file, pending_from, is_one_document)


def _values_of(lines: list[str], file: TextFile, first: int, unpack_arrays: bool | None) -> Iterator[tuple[int, Any]]:
    text = "\n".join(lines)
    lines.clear()  # frees their memory
    for line, value in json_values(text, file.name, first):
        for item in value if unpack_arrays and isinstance(value, list) else [value]:
            yield line, item


def _check_size(file: TextFile, size: int) -> None:
    if size > MAX_CHARACTERS:
        raise UserError(f"{file.name} is over the limit of {MAX_CHARACTERS:,} characters. Split it into files.")
