"""Reading a Parquet file as JSON Lines, so that every reader of records accepts Parquet too."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lmkit.errors import UserError, import_extra

_ROWS_PER_CHUNK = 1024
MAX_GROUP_BYTES = 4 << 30  # the most bytes of a row group after decompression


def parquet_as_json_lines(path: Path, name: str, advance: Callable[[float], None]) -> Iterator[tuple[int, str]]:
    """Read a Parquet file in chunks. Yield each chunk's first row number, and its rows as JSON Lines text.

    `name` is the file's name in messages. `advance` is called with the bytes just read, for a progress bar.
    """
    arrow, parquet = (import_extra(module, "parquet", f"Reading {name}") for module in ("pyarrow", "pyarrow.parquet"))
    line = 1
    try:
        with parquet.ParquetFile(path) as file:
            groups = (file.metadata.row_group(number) for number in range(file.num_row_groups))
            if any(group.total_byte_size > MAX_GROUP_BYTES for group in groups):
                raise UserError(
                    f"{name} has a row group over the limit of {MAX_GROUP_BYTES:,} bytes. Write smaller ones."
                )
            for batch in file.iter_batches(_ROWS_PER_CHUNK):
                lines = (json.dumps(row, ensure_ascii=False, default=_text) + "\n" for row in batch.to_pylist())
                yield line, "".join(lines)
                line += len(batch)
                advance(path.stat().st_size * len(batch) / file.metadata.num_rows)
    except (arrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise UserError(f"{name} is damaged or cut short after row {line - 1} ({error}). Get a whole copy.") from None


def _text(value: Any) -> str | None:
    """Convert a value that JSON lacks a type for into text. Bytes that are not UTF-8, such as a picture, give None."""
    try:
        return value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeDecodeError:
        return None
