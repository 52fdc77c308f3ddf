"""Writing the embeddings of `lmkit-predict` as one NumPy array, a row at a time."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lmkit.errors import UserError
from lmkit.files import write_output
from lmkit.messages import notice


def write_embeddings(rows: Iterable[Mapping[str, Any]], output: Path) -> None:
    """Write the `embedding` of each prediction into a .npy file, as a float32 array [predictions, size]."""
    count = size = 0
    with write_output(output, "--output") as stream:
        if not stream.seekable():
            raise UserError(
                f"--output {output} is a pipe, and a .npy file starts with its number of rows. Name a file."
            )
        for row in rows:
            if "embedding" not in row:
                raise UserError(
                    f"A .npy file holds embeddings, and these predictions have {', '.join(row)}. "
                    "Add --task sentence_embedding, or name another --output for JSON Lines."
                )
            vector = np.asarray(row["embedding"], "<f4")
            if not count:
                size = vector.size
                _write_header(stream, 0, size)
                if others := [key for key in row if key not in ("id", "embedding")]:
                    notice(f"{output} gets only the embedding of each prediction, and not {', '.join(others)}.")
            if vector.shape != (size,):
                raise UserError(f"Embedding {count} has the shape {list(vector.shape)}, and {output} needs [{size}].")
            stream.write(vector.tobytes())
            count += 1
        stream.seek(0)
        _write_header(stream, count, size)  # NumPy pads a header, so that its first dimension can grow in place
    notice(f"Wrote {count:,} embeddings of {size:,} numbers to {output}.")


def _write_header(stream: BinaryIO, count: int, size: int) -> None:
    np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": (count, size)})
