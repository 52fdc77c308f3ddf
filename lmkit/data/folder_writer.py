"""Writing a data folder all at once: a reader sees the old data or the new, and a crash needs no cleaning."""

import contextlib
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from lmkit.data import folder
from lmkit.data.dictionary import Dictionary
from lmkit.data.index_formats import Layout, token_dtype
from lmkit.data.indexed import IndexedArrays, paths_of
from lmkit.data.indexed_writer import IndexedWriter
from lmkit.data.tokenizers import Tokenizer
from lmkit.errors import RunError, UserError
from lmkit.files import exclusive, sync
from lmkit.messages import notice
from lmkit.version import VERSION

_STAGING = ".staging"
_CACHE = ".cache"
_STALE = ".stale"  # lists the old files that the commit removes


class FolderWriter:
    """What a task's preprocessing writes through. Call `use_tokenizer` first, then add the splits."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        self.scratch = path / _STAGING / ".scratch"  # for temporary files; removed with the staging folder
        self.cache = path / _CACHE  # for slow work, which outlives a failed run and is removed after a whole one
        self.splits: dict[str, dict[str, Any]] = {}
        self.tokenizer: Tokenizer | None = None
        self._staging = path / _STAGING
        self._overwrite = overwrite
        self._assets: list[str] = []
        self._keeps_old = False
        self.earlier_assets: dict[str, bytes] = {}  # those that new splits must agree with, such as label names
        self.for_predicting = False  # if so, labels in the input are not needed, and are no reason to refuse it

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Name the tokenizer. Splits that the folder already has are kept if it gives the same ids."""
        self.tokenizer = tokenizer
        if self._overwrite or not (self.path / folder.DICTIONARY).exists():
            return
        old = folder.DataFolder(self.path)
        difference = tokenizer_difference(old, tokenizer)
        if difference:
            raise UserError(
                f"{self.path} already holds data with another dictionary or tokenizer ({difference}). "
                "Choose another --destdir, or add --overwrite to replace it."
            )
        self._keeps_old, self.earlier_assets = True, old.assets()

    def kept_splits(self, written: Iterable[str]) -> list[str]:
        """After `use_tokenizer`: the folder's older splits that stay if the splits `written` are replaced."""
        if not self._keeps_old:
            return []
        return sorted({name.partition(".")[0] for name in folder.DataFolder(self.path).splits()} - set(written))

    @contextlib.contextmanager
    def split(self, name: str, dtype: DTypeLike | None = None, layout: Layout = "mmap") -> Iterator[IndexedWriter]:
        """A writer of token ids, or with `dtype` of a side array such as labels or spans."""
        dtype = token_dtype(len(self._dictionary), layout) if dtype is None else dtype
        with IndexedWriter(self._staging / name, dtype, layout) as writer:
            yield writer
        fingerprint = IndexedArrays(self._staging / name).fingerprint
        self.splits[name] = {"sequences": writer.count, "tokens": writer.total, "fingerprint": fingerprint}

    def add_rows(self, name: str, rows: Iterable[ArrayLike | str], dtype: DTypeLike | None = None) -> None:
        """A whole split or side array. Texts need the dtype uint8, and `IndexedArrays.text` reads them back."""
        with self.split(name, dtype) as writer:
            for row in rows:
                writer.add(row)

    def add_asset(self, name: str, content: bytes) -> None:
        """Store a small file that the task gets back in `Task.assets`, also from a checkpoint."""
        (self._staging / name).write_bytes(content)
        self._assets.append(name)

    @property
    def _dictionary(self) -> Dictionary:
        if self.tokenizer is None:
            raise RuntimeError("a task's preprocess() must call use_tokenizer() before it writes")
        return self.tokenizer.dictionary

    def _finish(self, recipe: Mapping[str, Any]) -> None:
        dictionary = self._dictionary
        assert self.tokenizer is not None
        old = folder.read_manifest(self.path) if self._keeps_old else None
        files, stale = self.tokenizer.files(), self._stale_files()
        kept = {name: split for name, split in (old["splits"] if old else {}).items() if f"{name}.idx" not in stale}
        manifest = {
            "format_version": folder.FORMAT_VERSION,
            "lmkit_version": VERSION,
            "tokenizer": {"name": self.tokenizer.name, "files": sorted(files)},
            "dictionary": {
                "size": len(dictionary),
                "fingerprint": dictionary.fingerprint(),
                "fairseq": dictionary.is_fairseq,
                "specials": dictionary.specials,
            },
            "assets": sorted({*self._assets, *(old["assets"] if old else [])}),
            "splits": kept | self.splits,
            "made_with": recipe,
        }
        files[folder.DICTIONARY] = dictionary.to_text().encode()
        files[folder.MANIFEST] = json.dumps(manifest, indent=1).encode() + b"\n"
        files[_STALE] = json.dumps(stale).encode()
        shutil.rmtree(self.scratch)
        for name, content in files.items():
            (self._staging / name).write_bytes(content)
        for path in [*self._staging.iterdir(), self._staging]:
            sync(path)
        self._staging.rename(self.path / folder.COMMITTING)  # from here on, any later run completes the move
        _commit(self.path)

    def _stale_files(self) -> list[str]:
        """The old splits whose ids the new dictionary would misread."""
        old = [index.with_suffix("") for index in sorted(self.path.glob("*.idx"))]
        rewritten = {name.partition(".")[0] for name in self.splits}
        outdated = [
            p for p in old if p.name not in self.splits and p.name.partition(".")[0] in rewritten
        ]  # side arrays
        others = [prefix for prefix in old if prefix.name.partition(".")[0] not in rewritten]
        if replaced := [prefix.name for prefix in old if prefix.name in self.splits]:
            notice(f"Replacing {', '.join(replaced)} in {self.path}.")
        if others:
            fate = "Removing" if self._overwrite else "Keeping"
            notice(f"{fate} the older {', '.join(prefix.name for prefix in others)} in {self.path}.")
        return [path.name for prefix in outdated + others * self._overwrite for path in paths_of(prefix)]


def tokenizer_difference(old: folder.DataFolder, new: Tokenizer) -> str | None:
    before = old.tokenizer()
    if old.manifest and (before.name, before.files()) != (new.name, new.files()):
        return before.dictionary.difference(new.dictionary) or f"another {before.name} tokenizer"
    return before.dictionary.difference(new.dictionary)


def _commit(path: Path) -> None:
    ready = path / folder.COMMITTING
    if not ready.exists():
        return
    if (ready / _STALE).exists():
        for name in json.loads((ready / _STALE).read_bytes()):
            (path / Path(name).name).unlink(missing_ok=True)
        (ready / _STALE).unlink()
    for file in list(ready.iterdir()):
        file.replace(path / file.name)
    sync(path)
    ready.rmdir()


@contextlib.contextmanager
def write_folder(path: Path, recipe: Mapping[str, Any], overwrite: bool = False) -> Iterator[FolderWriter]:
    """Stage files in a hidden folder, and move them into `path` if the block ends without an error."""
    with exclusive(path, "--destdir"):
        writer = FolderWriter(path, overwrite)
        try:
            _commit(path)
            shutil.rmtree(path / _STAGING, ignore_errors=True)
            writer.scratch.mkdir(parents=True)
            yield writer
            writer._finish(recipe)
            shutil.rmtree(writer.cache, ignore_errors=True)
        except OSError as error:
            raise RunError(f"Cannot write into {path}: {error.strerror or error}. It is unchanged.") from error
        finally:
            shutil.rmtree(path / _STAGING, ignore_errors=True)
