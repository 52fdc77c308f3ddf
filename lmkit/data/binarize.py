"""From text files to the splits of a data folder."""

import dataclasses
import glob
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lmkit.config import option
from lmkit.config.schema import PluginConfig
from lmkit.data.corpus import Corpus
from lmkit.data.folder_writer import FolderWriter
from lmkit.data.indexed import Layout
from lmkit.data.parallel import threaded_map, usable_cores
from lmkit.data.text import OnError, TextFile
from lmkit.data.tokenizers import Tokenizer, TokenizerFactory
from lmkit.errors import UserError
from lmkit.messages import notice, warn

_ENCODING_CURE = "Name its encoding (--encoding cp1252, say), or add --encoding-errors replace or skip."
_MANY_UNKNOWN = 0.2


@dataclasses.dataclass
class PreprocessConfig(PluginConfig):
    """Input and output"""

    trainpref: list[str] = option([], "the training files or patterns, joined in order", many=True)
    validpref: list[str] = option([], "the validation files; a comma starts valid1, valid2, ...", many=True)
    testpref: list[str] = option([], "the test files; a comma starts test1, test2, ...", many=True)
    destdir: str = option("data-bin", "the data folder to write")
    overwrite: bool = option(False, "replace data in --destdir that has another dictionary")
    json_key: str | None = option(None, 'read JSON Lines and take this key (default for *.jsonl: "text")')
    encoding: str | None = option(None, "of files without a byte-order mark (default: UTF-8)")
    encoding_errors: OnError = option("strict", "stop at invalid bytes, replace them, or skip their lines")
    workers: int | None = option(None, "threads; the output does not depend on it (default: all cores)", min=1)
    dict_only: bool = option(False, "write only the dictionary and the tokenizer")
    dataset_impl: Layout = option("mmap", "the file format")
    only_source: bool = option(True, "there is one language, as always")
    seed: int = option(1, "for tasks that sample while preprocessing", min=0)

    @property
    def threads(self) -> int:
        return min(self.workers or usable_cores(), 64)


def corpora(cfg: PreprocessConfig, scratch: Path) -> dict[str, Corpus]:
    """The text of each split. A pipe is copied into `scratch`, because it can be read only once."""
    groups = {"train": [path for group in _groups(cfg.trainpref) for path in group]} if cfg.trainpref else {}
    for split, words in (("valid", cfg.validpref), ("test", cfg.testpref)):
        groups |= {f"{split}{number or ''}": group for number, group in enumerate(_groups(words))}
    found = {}
    for split, paths in groups.items():
        files = []
        for number, path in enumerate(paths):
            source = path if path.is_file() else _copy_of_pipe(path, scratch / f"{split}-{number}")
            files.append(TextFile(source, cfg.encoding, cfg.encoding_errors, str(path), _ENCODING_CURE))
        found[split] = Corpus(files, cfg.json_key)
    return found


def _groups(words: Sequence[str]) -> list[list[Path]]:
    groups: list[list[Path]] = [[]] if words else []
    for word in words:
        for position, part in enumerate([word] if Path(word).exists() else word.split(",")):
            if position:
                groups.append([])
            if part or not word:
                groups[-1] += _expand(part.strip() if not Path(part).exists() else part)
    return [group for group in groups if group]


def _expand(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    paths = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not paths or not pattern:
        raise UserError(f"The input file {pattern!r} does not exist. Check its path.")
    for path in paths:
        if path.is_dir():
            raise UserError(f"{path} is a folder. Name its files, or a pattern such as '{path}/*.txt'.")
    return paths


def _copy_of_pipe(pipe: Path, copy: Path) -> Path:
    with pipe.open("rb") as source, copy.open("wb") as target:
        shutil.copyfileobj(source, target)
    return copy


def binarize(cfg: PreprocessConfig, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
    """Make the tokenizer from the training text, and write every split as one sequence a line."""
    texts = corpora(cfg, out.scratch)
    if not texts and not cfg.dict_only:
        raise UserError("There is nothing to read. Give --trainpref FILE, and --validpref FILE to validate.")
    tokenizer = make_tokenizer(texts.get("train"))
    out.use_tokenizer(tokenizer)
    notice(f"Dictionary: {len(tokenizer.dictionary):,} symbols ({tokenizer.name})")
    for split, corpus in {} if cfg.dict_only else texts.items():
        counts = write_split(out, split, corpus, tokenizer, cfg)
        if split == "train" and not any(tokenizer.dictionary.counts):
            tokenizer.dictionary.counts = counts.tolist()


def write_split(
    out: FolderWriter, split: str, corpus: Corpus, tokenizer: Tokenizer, cfg: PreprocessConfig
) -> np.ndarray:
    """Encode and store a corpus, and report on it. Returns how often each id occurs."""
    dictionary = tokenizer.dictionary
    counts = np.zeros(len(dictionary), np.int64)
    unknown = 0
    tokenizer.prepare(corpus)
    with out.split(split, layout=cfg.dataset_impl) as writer:
        for lines in threaded_map(tokenizer.encode_lines, corpus.chunks(f"Encoding {split}"), cfg.threads):
            writer.add(lines.ids, lines.sizes)
            unknown += lines.unknown
            if not any(dictionary.counts):
                counts += np.bincount(lines.ids, minlength=len(counts))
    out.splits[split] |= {"unknown": unknown, "bytes": corpus.size, "sources": [file.name for file in corpus.files]}
    notice(f"{split}: {writer.count:,} lines, {writer.total:,} tokens, {unknown / writer.total:.2%} unknown")
    share = unknown / max(writer.total - writer.count, 1)
    if share > _MANY_UNKNOWN:
        warn(
            f"{share:.0%} of the words in {split} are unknown and became <unk>, so its loss will mean little. "
            "Check that the files and the dictionary belong together, or use --tokenizer sentencepiece."
        )
    return counts
