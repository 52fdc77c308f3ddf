"""Labels that are in a file of their own, one on each line, as those of PIQA, Social IQa and WinoGrande are."""

from collections.abc import Iterator
from pathlib import Path

from lmkit.data.readers.inputs import FilesConfig, named_files
from lmkit.data.readers.text import TextFile
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.tasks.sentence_ranking.labels import ChoiceExample


def label_file_beside(table: TextFile, cfg: FilesConfig) -> TextFile | None:
    """Return the file NAME-labels.lst that lies beside the table NAME.jsonl or NAME.jsonl.xz, or None."""
    path = Path(table.name)
    for stem in (path.stem, Path(path.stem).stem):
        if (found := path.with_name(f"{stem}-labels.lst")).is_file():
            notice(f"{table.name}: labels from {found}.")
            return named_files([str(found)], cfg, found.parent)[0]  # only a pipe is copied to the scratch folder
    return None


def with_labels(examples: Iterator[ChoiceExample], table: str, file: TextFile) -> Iterator[ChoiceExample]:
    """Yield the examples of the table named `table`, each with the next label of `file`. Blank lines do not count."""
    labels = ((line, text.strip()) for line, text in file.lines() if text.strip())
    count = 0
    for example in examples:
        found = next(labels, None)
        if found is None:
            raise _mismatch(file, count, table, count + 1 + sum(1 for _ in examples))
        count += 1
        yield example._replace(where=f"{example.where} (with {file.place(found[0])})", label=found[1])
    if left := sum(1 for _ in labels):
        raise _mismatch(file, count + left, table, count)


def _mismatch(file: TextFile, labels: int, table: str, rows: int) -> UserError:
    return UserError(
        f"{file.name} has {labels:,} labels, and {table} has {rows:,} rows. Give --label-file a file with one label "
        "for each row, and no header."
    )
