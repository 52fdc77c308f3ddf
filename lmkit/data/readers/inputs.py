"""From what a user has named to files: patterns, folders and pipes."""

import dataclasses
import glob
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from lmkit.config import option
from lmkit.config.schema import PluginConfig
from lmkit.data.parallel import usable_cores
from lmkit.data.readers.patterns import expand_braces
from lmkit.data.readers.text import OnError, TextFile
from lmkit.errors import UserError
from lmkit.messages import excerpt, notice
from lmkit.ownership import note_input

_ENCODING_CURE = "Name its encoding (--encoding cp1252, say), or add --encoding-errors replace or skip."
_COMMA_OUTSIDE_BRACES = re.compile(r",(?![^{}]*\})")
_KNOWN = {".txt", ".raw", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".tar", ".tgz"}


@dataclasses.dataclass
class FilesConfig(PluginConfig):
    """Input and output"""

    trainpref: list[str] = option([], "the training files, folders or patterns, joined in order", many=True)
    validpref: list[str] = option([], "the validation files; a comma starts valid1, valid2, ...", many=True)
    testpref: list[str] = option([], "the test files; a comma starts test1, test2, ...", many=True)
    destdir: str = option("data-bin", "the data folder to write")
    overwrite: bool = option(False, "replace data in --destdir that has another dictionary")
    encoding: str | None = option(None, "of files without a byte-order mark (default: UTF-8)")
    encoding_errors: OnError = option("strict", "stop at invalid bytes, replace them, or skip their lines")
    workers: int | None = option(None, "threads; the output does not depend on it (default: all cores)", min=1)
    seed: int = option(1, "for tasks that sample while preprocessing", min=0)

    @property
    def threads(self) -> int:
        return min(self.workers or usable_cores(), 64)


def input_files(cfg: FilesConfig, scratch: Path) -> dict[str, list[TextFile]]:
    """The files of each split. A pipe is copied into `scratch`, because it can be read only once."""
    groups = {"train": [path for group in _groups(cfg.trainpref) for path in group]} if cfg.trainpref else {}
    for split, words in (("valid", cfg.validpref), ("test", cfg.testpref)):
        groups |= {f"{split}{number or ''}": group for number, group in enumerate(_groups(words))}
    return {split: _opened(paths, cfg, scratch) for split, paths in groups.items()}


def named_files(words: Sequence[str], cfg: FilesConfig, scratch: Path) -> list[TextFile]:
    """The files of a task's own flag, which takes the same patterns as `--trainpref`."""
    return _opened([path for group in _groups(words) for path in group], cfg, scratch)


def _opened(paths: Sequence[Path], cfg: FilesConfig, scratch: Path) -> list[TextFile]:
    for path in paths:
        note_input(path)
    sources = [path if path.is_file() else _copy_of_pipe(path, scratch) for path in paths]
    return [
        TextFile(source, cfg.encoding, cfg.encoding_errors, str(path), _ENCODING_CURE)
        for source, path in zip(sources, paths, strict=True)
    ]


def _groups(words: Sequence[str]) -> list[list[Path]]:
    groups: list[list[Path]] = [[]] if words else []
    for word in words:
        for position, part in enumerate([word] if Path(word).exists() else _COMMA_OUTSIDE_BRACES.split(word)):
            if position:
                groups.append([])
            if part or not word:
                names = [part] if Path(part).exists() else expand_braces(part.strip())
                groups[-1] += [path for name in names for path in _expand(name)]
    return [group for group in groups if group]


def _expand(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    paths = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not paths or not pattern:
        raise UserError(f"The input file {pattern!r} does not exist. Check its path.")
    return [file for path in paths for file in (_files_in(path) if path.is_dir() else [path])]


def _files_in(folder: Path) -> list[Path]:
    """At any depth, in the order of their names. Beside files of a known kind, others are taken for notes."""
    found = sorted(path for path in folder.rglob("*") if path.is_file())
    visible = [path for path in found if not any(part[0] in "._" for part in path.relative_to(folder).parts)]
    files = [path for path in visible if path.stem.upper() not in ("README", "LICENSE", "LICENCE")]
    files = [path for path in files if _KNOWN & {suffix.lower() for suffix in path.suffixes}] or files
    if not files or any(folder.glob("*.idx")):
        raise UserError(
            f"The folder {folder} is {'binarized data' if files else 'empty'}. Name raw files, or their folder."
        )
    others = [str(path.relative_to(folder)) for path in sorted(set(found) - set(files))]
    notice(
        f"Reading {len(files):,} files in {folder}{f', and not {excerpt(chr(32).join(others), 200)}' * bool(others)}."
    )
    return files


def _copy_of_pipe(pipe: Path, scratch: Path) -> Path:
    with pipe.open("rb") as source, tempfile.NamedTemporaryFile(dir=scratch, delete=False) as target:
        shutil.copyfileobj(source, target)
    return Path(target.name)
