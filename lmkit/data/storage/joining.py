"""Concatenating data folders that were preprocessed separately with the same dictionary, for `--join`."""

from collections.abc import Sequence

import numpy as np

from lmkit.data.storage.folder import DataFolder
from lmkit.data.storage.folder_writer import FolderWriter, tokenizer_difference
from lmkit.data.storage.index_formats import STEP
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.progress import progress_bar


def join_folders(parts: Sequence[DataFolder], out: FolderWriter) -> None:
    """Merge the data folders `parts` into `out`. Each split is the concatenation of that split in all of them."""
    tokenizer = parts[0].tokenizer()
    for part in parts:
        if difference := tokenizer_difference(part, tokenizer):
            raise UserError(
                f"{part.path} and {parts[0].path} have different dictionaries: {difference}. Make one with "
                "--dict-only, and preprocess every part with --tokenizer THAT_FOLDER."
            )
        if side := [name for name in part.splits() if "." in name]:
            raise UserError(
                f"{part.path} has a task's own arrays, such as {side[0]}. Train on the parts as shards: a:b:c"
            )
    # Identical counts came with a shared dictionary, and are added only once.
    counts = {tuple(part.tokenizer().dictionary.counts) for part in parts}
    tokenizer.dictionary.counts = np.sum(list(counts), axis=0).tolist()
    out.use_tokenizer(tokenizer)
    for split in sorted({name for part in parts for name in part.splits()}):
        _join_split([part for part in parts if part.has(split)], split, len(tokenizer.dictionary), out)


def _join_split(parts: Sequence[DataFolder], split: str, vocab_size: int, out: FolderWriter) -> None:
    files = [part.open(split, vocab_size) for part in parts]
    if len({file.has_end_tokens for file in files}) > 1:
        raise UserError(f"Some parts have {split} in Megatron's layout and others do not. Use one --dataset-impl.")
    with (
        out.split(split, layout="mmap" if files[0].has_end_tokens else "megatron") as writer,
        progress_bar(f"Joining {split}", sum(map(len, files))) as advance,
    ):
        for file in files:
            before = writer.count
            lines = max(STEP * len(file) // max(file.total, 1), 1)  # about STEP tokens are copied at a time
            for first in range(0, len(file), lines):
                sizes = file.sizes[first : first + lines]
                writer.add(file.read(file.start(first), file.start(first + len(sizes))), sizes)
                advance(len(sizes))
            if file.document_index is not None:
                writer.end_documents(before + file.document_index)
    recorded = [(part.manifest or {}).get("splits", {}).get(split, {}) for part in parts]
    if all({"unknown", "bytes", "sources"} <= each.keys() for each in recorded):
        out.splits[split] |= {key: sum(each[key] for each in recorded) for key in ("unknown", "bytes")}
        out.splits[split]["sources"] = [name for each in recorded for name in each["sources"]]
    notice(f"{split}: {writer.count:,} lines, {writer.total:,} tokens, from {len(parts)} parts")
