"""Writing a data folder all at once: a reader sees the old data or the new, and a crash needs no cleaning."""

import contextlib
import filecmp
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from lmkit.data.dictionary import Dictionary
from lmkit.data.storage import folder
from lmkit.data.storage.folder_commit import SCRATCH, STAGING, commit, finish_earlier_command, recorded_files
from lmkit.data.storage.index_formats import IndexFormat, token_dtype
from lmkit.data.storage.indexed import fingerprint_of, paths_of
from lmkit.data.storage.indexed_writer import IndexedWriter
from lmkit.data.tokenizers import Tokenizer
from lmkit.errors import RunError, UserError
from lmkit.files import exclusive
from lmkit.messages import notice, warn
from lmkit.ownership import make_working_folder, not_ours, remove_working_folder
from lmkit.version import VERSION

_CACHE = ".lmkit-cache"


class FolderWriter:
    """What a task's preprocessing writes through. Call `use_tokenizer` first, then add the splits."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        self.scratch = path / STAGING / SCRATCH  # for temporary files; removed with the staging folder
        self.splits: dict[str, dict[str, Any]] = {}
        self.tokenizer: Tokenizer | None = None
        self._staging = path / STAGING
        self._overwrite = overwrite
        self._assets: list[str] = []
        self._keeps_old = False
        self.earlier_assets: dict[str, bytes] = {}  # those that new splits must agree with, such as label names
        self.for_predicting = False  # if so, labels in the input are not needed, and are no reason to refuse it

    @property
    def cache(self) -> Path:
        """A folder for slow work, which outlives a failed run and is removed after a whole one."""
        make_working_folder(self.path / _CACHE, "--destdir")
        return self.path / _CACHE

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Name the tokenizer. Splits that the folder already has are kept if it gives the same ids."""
        self.tokenizer = tokenizer
        if not (self.path / folder.DICTIONARY).exists():
            return
        is_ours = folder.DICTIONARY in self._owned()
        if self._overwrite and is_ours:
            return
        try:
            old = folder.DataFolder(self.path)
            difference = tokenizer_difference(old, tokenizer)
        except UserError:
            if is_ours:
                raise
            raise not_ours(self.path / folder.DICTIONARY, "--destdir") from None
        if difference:
            hint = "add --overwrite to replace it" if is_ours else f"move its {folder.DICTIONARY} and its splits away"
            raise UserError(
                f"{self.path} already holds data with another dictionary or tokenizer ({difference}). "
                f"Choose another --destdir, or {hint}."
            )
        if not self._overwrite:
            self._keeps_old, self.earlier_assets = True, old.assets()

    def kept_splits(self, written: Iterable[str]) -> list[str]:
        """After `use_tokenizer`: the folder's older splits that stay if the splits `written` are replaced."""
        if not self._keeps_old:
            return []
        return sorted({name.partition(".")[0] for name in folder.DataFolder(self.path).splits()} - set(written))

    @contextlib.contextmanager
    def split(self, name: str, dtype: DTypeLike | None = None, layout: IndexFormat = "mmap") -> Iterator[IndexedWriter]:
        """A writer of token ids, or with `dtype` of a side array such as labels or spans."""
        dtype = token_dtype(len(self._dictionary), layout) if dtype is None else dtype
        for path in paths_of(self.path / name):  # the commit checks this too, but only after all the work
            if os.path.lexists(path) and path.name not in self._owned():
                raise not_ours(path, "--destdir")
        with IndexedWriter(self._staging / name, dtype, layout) as writer:
            yield writer
        fingerprint = fingerprint_of(self._staging / name)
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

    def _owned(self) -> set[str]:
        return recorded_files(folder.read_manifest(self.path))

    def _finish(self, recipe: Mapping[str, Any]) -> None:
        dictionary = self._dictionary
        assert self.tokenizer is not None
        old, owned = folder.read_manifest(self.path), self._owned()
        kept = self._kept_arrays(old["splits"] if old else {})
        files = self.tokenizer.files()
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
            "assets": sorted({*self._assets, *(old["assets"] if old and self._keeps_old else [])}),
            "splits": kept | self.splits,
            "made_with": recipe,
        }
        files[folder.DICTIONARY] = dictionary.to_text().encode()
        for name, content in files.items():
            (self._staging / name).write_bytes(content)
        found = {name for name in [*files, *self._assets] if name not in owned and self._is_there(name)}
        for name in found:
            (self._staging / name).unlink()
        if old and self._keeps_old:
            found.update(old.get("found", []))
        if found:
            manifest["found"] = sorted(found)
        (self._staging / folder.MANIFEST).write_bytes(json.dumps(manifest, indent=1).encode() + b"\n")
        shutil.rmtree(self.scratch)
        commit(self.path, owned, stale=owned - recorded_files(manifest))
        self._report(old["splits"] if old else {}, kept)

    def _is_there(self, name: str) -> bool:
        """Return whether the folder already has a file that serves in place of the staged one, and so stays."""
        path = self.path / name
        if name == folder.DICTIONARY:  # `use_tokenizer` has compared their symbols
            return path.is_file()
        return path.is_file() and filecmp.cmp(path, self._staging / name, shallow=False)

    def _kept_arrays(self, old: Mapping[str, Any]) -> dict[str, Any]:
        """Return the manifest's entries for the older splits that stay, with their side arrays."""
        if not self._keeps_old:
            return {}
        rewritten = {name.partition(".")[0] for name in self.splits}
        return {name: entry for name, entry in old.items() if name.partition(".")[0] not in rewritten}

    def _report(self, old: Mapping[str, Any], kept: Mapping[str, Any]) -> None:
        replaced = [name for name in old if name in self.splits]
        removed = [name for name in old if name not in self.splits and name not in kept]
        for verb, names in (("Replacing", replaced), ("Keeping the older", kept), ("Removing the older", removed)):
            if names:
                notice(f"{verb} {', '.join(names)} in {self.path}.")
        others = sorted({index.stem for index in self.path.glob("*.idx")} - {*kept, *self.splits})
        if others and self._keeps_old:
            notice(f"Keeping {', '.join(others)} in {self.path}, which lmkit did not write.")
        elif others:
            warn(f"{self.path} also holds {', '.join(others)}, which lmkit did not write. Their ids may not suit it.")


def tokenizer_difference(old: folder.DataFolder, new: Tokenizer) -> str | None:
    before = old.tokenizer()
    if old.manifest and (before.name, before.files()) != (new.name, new.files()):
        return before.dictionary.difference(new.dictionary) or f"another {before.name} tokenizer"
    return before.dictionary.difference(new.dictionary)


@contextlib.contextmanager
def write_folder(path: Path, recipe: Mapping[str, Any], overwrite: bool = False) -> Iterator[FolderWriter]:
    """Stage files in a hidden folder, and move them into `path` if the block ends without an error."""
    with exclusive(path, "--destdir"):
        writer = FolderWriter(path, overwrite)
        try:
            finish_earlier_command(path)
            if os.path.lexists(path / folder.MANIFEST) and not folder.is_lmkit_manifest(path / folder.MANIFEST):
                raise not_ours(path / folder.MANIFEST, "--destdir")
            make_working_folder(path / STAGING, "--destdir")
            writer.scratch.mkdir()
            yield writer
            writer._finish(recipe)
            remove_working_folder(path / _CACHE)
        except OSError as error:
            raise RunError(f"Cannot write into {path}: {error.strerror or error}. It is unchanged.") from error
        finally:
            with contextlib.suppress(OSError):
                remove_working_folder(path / STAGING)
