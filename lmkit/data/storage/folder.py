"""Reading a data folder: `dict.txt`, the splits, the tokenizer, and a manifest, which fairseq's folders lack."""

import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmkit.data.dictionary import Dictionary
from lmkit.data.storage.indexed import IndexedArrays, paths_of
from lmkit.data.tokenizers import Tokenizer, restore_tokenizer
from lmkit.errors import UserError, suggestion
from lmkit.messages import warn

FORMAT_VERSION = 1
PAIRS_FORMAT_VERSION = 2  # of a folder with a dictionary for each language; other folders keep version 1
MANIFEST = "manifest.json"
DICTIONARY = "dict.txt"
COMMITTING = ".committing"  # exists only while finished files are being moved into the folder

_MAX_MANIFEST_BYTES = 64 << 20


class MissingSplit(UserError):
    """Raised when a valid data folder has no split of the requested name."""


class DataFolder:
    """A data folder that `lmkit-preprocess` or `fairseq-preprocess` has written, opened for reading.

    It holds a tokenizer, splits of token ids such as "train", side arrays such as "train.label" with other values for
    each example, and assets, which are small files such as the names of the classes.

    Args:
        path: The folder. A `UserError` is raised if it is not a finished data folder.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        if not self.path.is_dir():
            kind = "is a file" if self.path.exists() else "does not exist"
            raise UserError(
                f"The data folder {path} {kind}. Make one with: lmkit-preprocess --trainpref FILE --destdir FOLDER"
            )
        self.has_dictionary = (self.path / DICTIONARY).exists()
        if (self.path / COMMITTING).exists() or not (self.has_dictionary or self.splits() or languages_in(self.path)):
            raise UserError(
                f"{path} is not a finished data folder: it has no {DICTIONARY}, or lmkit-preprocess was "
                f"interrupted. Run lmkit-preprocess with --destdir {path}."
            )
        self.manifest = read_manifest(self.path)

    def tokenizer(self) -> Tokenizer:
        """Return a new copy of the folder's tokenizer, with its dictionary."""
        languages = [] if self.has_dictionary else languages_in(self.path)
        if not languages:
            return self._tokenizer_of(None)
        first, *others = map(self._tokenizer_of, languages)
        if any(first.dictionary.difference(other.dictionary) for other in others):
            raise UserError(
                f"{self.path} holds pairs of texts, with a dictionary for each of {' and '.join(languages)}. "
                "Only --task translation reads such a folder."
            )
        return first

    def _tokenizer_of(self, language: str | None) -> Tokenizer:
        """Return the tokenizer of one language of parallel text, or with None that of any other data."""
        path, record = self.path / dictionary_name(language), tokenizer_records(self.manifest).get(language)
        if record is None:
            return restore_tokenizer("whitespace", Dictionary.load(path), {})
        recorded = record["dictionary"]
        dictionary = Dictionary.load(path, None if recorded["fairseq"] else recorded["specials"])
        dictionary.specials = dict(recorded["specials"])
        if dictionary.fingerprint(recorded["size"]) != recorded["fingerprint"]:  # appending symbols is harmless
            raise UserError(
                f"{path} is not the dictionary that the ids in {self.path} were made with: "
                f"its symbols or their order differ ({len(dictionary):,} now, {recorded['size']:,} then). "
                "Restore it, or run lmkit-preprocess again."
            )
        files = {name: self._read(tokenizer_file_name(name, language)) for name in record["tokenizer"]["files"]}
        return restore_tokenizer(record["tokenizer"]["name"], dictionary, files)

    def assets(self) -> dict[str, bytes]:
        """Return the files that preprocessing stored with `FolderWriter.add_asset`, by name."""
        return {name: self._read(name) for name in (self.manifest or {}).get("assets", [])}

    def splits(self) -> list[str]:
        """Return the sorted names of all splits, such as "train", and of their side arrays, such as "train.label"."""
        return sorted(path.name.removesuffix(".idx").removesuffix(".None-None") for path in self.path.glob("*.idx"))

    def has(self, split: str) -> bool:
        """Return whether the folder has a split, or a side array (other values of a split, such as its labels).

        Args:
            split: Its name, such as "valid" or "valid.label".
        """
        listed = split in (self.manifest or {}).get("splits", {})
        return listed or any(path.exists() for path in paths_of(self._prefix(split)))

    def parts(self, split: str) -> list[str]:
        """Return a split's name followed by those of its numbered parts, such as `["train", "train1", "train2"]`.

        Args:
            split: The split's name without a number.
        """
        return [split, *itertools.takewhile(self.has, (f"{split}{number}" for number in itertools.count(1)))]

    def open(self, split: str, vocab_size: int | None = None) -> IndexedArrays:
        """Open a split's token ids, or a side array such as its labels, memory-mapped.

        Raises a `UserError` if the files are missing or damaged.

        Args:
            split: Its name, such as "train" or "train.label".
            vocab_size: For token ids, the size of the dictionary, against which they are checked.
        """
        if not self.has(split):
            names = self.splits()
            if "." not in split:  # a split was asked for, so the side arrays of others are no help
                names = [name for name in names if "." not in name or name.partition(".")[0] not in names]
            hint = suggestion(split, names) or f" It has: {', '.join(names) or 'none'}."
            if not self.has_dictionary and languages_in(self.path):
                hint = " It holds pairs of texts, which are for --task translation."
            raise MissingSplit(f"{self.path} has no split {split!r}.{hint}")
        arrays = IndexedArrays(self._prefix(split), vocab_size)
        recorded = (self.manifest or {}).get("splits", {}).get(split, {}).get("fingerprint")
        if recorded and recorded != arrays.fingerprint:
            warn(f"{paths_of(arrays.prefix)[0]} has changed since lmkit-preprocess wrote it.")
        return arrays

    def _prefix(self, split: str) -> Path:
        fairseq_prefix = self.path / f"{split}.None-None"  # what fairseq writes without --only-source
        usual = self.path / split
        return fairseq_prefix if Path(f"{fairseq_prefix}.idx").exists() and not Path(f"{usual}.idx").exists() else usual

    def _read(self, name: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except OSError as error:
            raise UserError(f"Cannot read {self.path / name}: {error.strerror}. Copy the whole folder.") from None


def dictionary_name(language: str | None) -> str:
    """Return the name of a language's dictionary file, or with None that of a folder's only dictionary."""
    return DICTIONARY if language is None else f"dict.{language}.txt"


def tokenizer_file_name(name: str, language: str | None) -> str:
    """Return the name under which a folder stores a tokenizer's file, such as "de.sentencepiece.model"."""
    return name if language is None else f"{language}.{name}"


def languages_in(folder: Path) -> list[str]:
    """Return the sorted names of the languages that have a dictionary in the folder."""
    return sorted(path.name.removeprefix("dict.").removesuffix(".txt") for path in folder.glob("dict.?*.txt"))


def tokenizer_records(manifest: Mapping[str, Any] | None) -> dict[str | None, Any]:
    """Return a manifest's "tokenizer" and "dictionary" for each language, or under None for its only tokenizer."""
    if manifest is None:
        return {}
    return dict(manifest["languages"]) if "languages" in manifest else {None: manifest}


def is_foreign_index(folder: DataFolder, name: str) -> bool:
    """Return whether `NAME.idx` is another program's file: the folder's manifest lacks it, and it cannot be opened."""
    if folder.manifest is None or name in folder.manifest["splits"]:
        return False
    try:
        folder.open(name)
    except UserError:
        return True
    return False


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """Return a folder's parsed manifest.json, or None if there is none. Raises a `UserError` if it is damaged."""
    path = folder / MANIFEST
    if not path.exists():
        return None
    try:
        if path.stat().st_size > _MAX_MANIFEST_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_MANIFEST_BYTES:,} bytes")
        manifest = json.loads(path.read_bytes())
        if manifest["format_version"] > PAIRS_FORMAT_VERSION:
            raise UserError(f"{path} has format {manifest['format_version']}, from a newer lmkit. Upgrade lmkit.")
        _check_shape(manifest)
    except UserError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError, OSError) as error:
        raise UserError(
            f"{path} is damaged ({type(error).__name__}: {error}). Restore it, or run lmkit-preprocess again "
            "with a new --destdir."
        ) from None
    return manifest


def is_lmkit_manifest(path: Path) -> bool:
    """Return whether lmkit wrote a file, even if it is damaged. Many other programs write a manifest.json too."""
    return path.is_file() and path.stat().st_size <= _MAX_MANIFEST_BYTES and b'"lmkit_version"' in path.read_bytes()


def _check_shape(manifest: dict[str, Any]) -> None:
    """Raise an exception if a field of the manifest is missing, has the wrong type, or is out of range."""
    _check_types((manifest["assets"], list), (manifest["splits"], dict), (manifest.get("found", []), list))
    _check_types((manifest.get("languages", {}), dict), *((split, dict) for split in manifest["splits"].values()))
    names = [*manifest["assets"], *manifest["splits"], *manifest.get("languages", {})]
    for record in tokenizer_records(manifest).values():
        dictionary, tokenizer = record["dictionary"], record["tokenizer"]
        _check_types((tokenizer, dict), (dictionary, dict))
        _check_types((dictionary["size"], int), (dictionary["fairseq"], bool), (dictionary["fingerprint"], str))
        _check_types((dictionary["specials"], dict), (tokenizer["name"], str), (tokenizer["files"], list))
        if not all(0 <= index < dictionary["size"] for index in dictionary["specials"].values()):
            raise ValueError("a special id lies outside the dictionary")
        names += tokenizer["files"]
    for name in names:
        if Path(name).name != name or name.startswith("."):
            raise ValueError(f"{name!r} is not a file of this folder")


def _check_types(*expected: tuple[Any, type]) -> None:
    for value, kind in expected:
        if not isinstance(value, kind):
            raise TypeError(f"{value!r} should be a {kind.__name__}")


def shard_paths(data: str) -> list[str]:
    """Split `a:b:c` into the paths of its data shards, the folders that take turns in the epochs of training.

    A path that exists is never split, even if it has a colon.
    """
    if Path(data).exists():
        return [data]
    return [path for path in data.split(":") if path] or [data]
