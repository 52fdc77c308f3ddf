"""The steps of preprocessing that the tasks on labelled examples share."""

from typing import Any

from lmkit.data.readers.inputs import FilesConfig, input_files
from lmkit.data.readers.text import TextFile
from lmkit.data.storage.folder_writer import FolderWriter
from lmkit.errors import UserError


def required_input_files(cfg: FilesConfig, out: FolderWriter) -> dict[str, list[TextFile]]:
    """Return the input files by split, as `input_files` does, and raise a `UserError` if the flags name none."""
    files = input_files(cfg, out.scratch)
    if not files:
        raise UserError("There is nothing to read. Give --trainpref FILE, and --validpref FILE to validate.")
    return files


def example_id(given: Any, number: int) -> str:
    """Return the id that the input gives an example, or the example's number if the id is missing or null."""
    return str(number if given is None else given)
