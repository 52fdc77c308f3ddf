"""The `huggingface` tokenizer. Importing one needs `transformers`; using it afterwards needs only `tokenizers`."""

import contextlib
import functools
import itertools
import json
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from lmkit.config import option
from lmkit.data.dictionary import Dictionary, storable
from lmkit.data.readers.corpus import Corpus
from lmkit.data.readers.long_lines import cut_line
from lmkit.data.readers.text import cut_at_spaces
from lmkit.data.tokenizers.base import EncodedLines, Tokenizer
from lmkit.data.tokenizers.whitespace import joins_by_marks
from lmkit.errors import UserError, import_extra
from lmkit.messages import notice
from lmkit.registry import register_tokenizer

TOKENIZER_FILE = "tokenizer.json"
VOCABULARY_FILES = (TOKENIZER_FILE, "vocab.txt", "vocab.json", "tokenizer.model", "sentencepiece.bpe.model")
HUB_PREFIX = "hf:"

_ROLES = {"bos": ("cls", "bos"), "eos": ("sep", "eos"), "pad": ("pad",), "unk": ("unk",), "mask": ("mask",)}
_SEGMENT = 1 << 20  # the most characters encoded at once; `tokenizers` needs about 100 bytes for each


@dataclass
class HuggingFaceConfig:
    """The options of the `huggingface` tokenizer."""

    tokenizer_source: str = option(
        "", "hf:NAME on the Hugging Face hub, or a local Hugging Face folder; the same as giving it to --tokenizer"
    )
    keep_newlines: bool = option(
        False, "end each line with a newline token, as in GPT-2's training text, instead of the end-of-sentence token"
    )


@contextlib.contextmanager
def quiet_transformers(source: str) -> Iterator[Any]:
    """Yield the `transformers` module with its logging turned off, and turn errors in the block into `UserError`s.

    Args:
        source: The model or tokenizer that the block loads, such as "hf:NAME" or a folder, for error messages.
    """
    transformers = import_extra("transformers", "huggingface", f"Reading {source}")
    logs = transformers.utils.logging
    level, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    if not (source.startswith(HUB_PREFIX) and sys.stderr.isatty()):  # a download may show its progress
        logs.disable_progress_bar()
    try:
        yield transformers
    except UserError:
        raise
    except Exception as error:  # transformers raises many kinds of error, from several libraries
        reason = " ".join(str(error).split())[:400]
        raise UserError(f"transformers cannot handle {source}: {type(error).__name__}: {reason}") from error
    finally:
        logs.set_verbosity(level)
        if had_bars:
            logs.enable_progress_bar()


def huggingface_location(source: str) -> dict[str, Any]:
    """Return the keyword arguments with which `from_pretrained` loads a model, without running remote code.

    Args:
        source: A local folder or a file in it, or `hf:NAME` or `hf:NAME@REVISION` on the Hugging Face hub.
    """
    if source.startswith(HUB_PREFIX):
        name, _, revision = source.removeprefix(HUB_PREFIX).partition("@")
        return {"pretrained_model_name_or_path": name, "revision": revision or "main", "trust_remote_code": False}
    path = Path(source).expanduser()
    folder = path.parent if path.is_file() else path
    return {"pretrained_model_name_or_path": str(folder), "local_files_only": True, "trust_remote_code": False}


@register_tokenizer("huggingface", dataclass=HuggingFaceConfig)
class HuggingFaceTokenizer(Tokenizer):
    """A pretrained Hugging Face tokenizer, which keeps its own ids and special tokens."""

    keeps_newlines = False  # the value of --keep-newlines; it applies only during preprocessing

    def __init__(self, dictionary: Dictionary, files: Mapping[str, bytes]) -> None:
        super().__init__(dictionary, files)
        tokenizers = import_extra("tokenizers", "huggingface", "This tokenizer")
        try:
            self.backend = tokenizers.Tokenizer.from_str(files[TOKENIZER_FILE].decode())
        except Exception as error:  # `tokenizers` raises plain Exception
            raise UserError(f"{TOKENIZER_FILE} is damaged ({error}). Get a whole copy.") from None
        self.backend.no_truncation()
        self.backend.no_padding()

    @classmethod
    def recognises(cls, source: str) -> bool:
        path = Path(source).expanduser()
        is_folder = not (path / "dict.txt").exists() and any((path / name).is_file() for name in VOCABULARY_FILES)
        return source.startswith(HUB_PREFIX) or path.name == TOKENIZER_FILE or is_folder

    @classmethod
    def build(cls, cfg: HuggingFaceConfig, corpus: Corpus | None, workers: int) -> Self:
        if not cfg.tokenizer_source:
            raise UserError("Name the tokenizer: --tokenizer hf:NAME, or a Hugging Face folder.")
        tokenizer = cls.load(cfg.tokenizer_source)
        tokenizer.keeps_newlines = cfg.keep_newlines
        if cfg.keep_newlines and not tokenizer.encode("\n"):
            raise UserError(f"{cfg.tokenizer_source} has no token for a newline. Drop --keep-newlines.")
        return tokenizer

    @classmethod
    def load(cls, source: str) -> Self:
        """Load the tokenizer of `hf:NAME` or a folder. Its dictionary is padded to the model's vocabulary size."""
        with quiet_transformers(source) as transformers, tempfile.TemporaryDirectory() as folder:
            loaded = _tokenizer_class(transformers, source).from_pretrained(**huggingface_location(source))
            loaded.backend_tokenizer.no_truncation()
            loaded.backend_tokenizer.no_padding()
            loaded.save_pretrained(folder)
            files = {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
            if others := sorted(path.stem for path in Path(folder).glob("*/*.jinja")):
                notice(f"{source}: only the default chat template is kept, and not {', '.join(others)}.")
            size = 0
            with contextlib.suppress(OSError, ValueError):  # a tokenizer may come without a model
                size = getattr(transformers.AutoConfig.from_pretrained(**huggingface_location(source)), "vocab_size", 0)
        files["tokenizer_config.json"] = _portable(files["tokenizer_config.json"])
        specials: dict[str, int] = {}
        for role, names in _ROLES.items():
            found = [index for name in names if (index := getattr(loaded, f"{name}_token_id")) is not None]
            if found:
                specials[role] = found[0]
        return cls(dictionary_of(loaded.get_vocab(), specials, size), files)

    @functools.cached_property
    def special_tokens_around(self) -> tuple[list[int], list[int]]:  # type: ignore[override]
        probe = self.backend.encode("a")
        inner = [place for place, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        return (probe.ids[: inner[0]], probe.ids[inner[-1] + 1 :]) if inner else ([], [])

    @functools.cached_property
    def separator(self) -> list[int]:  # type: ignore[override]
        probe = self.backend.encode("a", "a")
        added = [token for token, sequence in zip(probe.ids, probe.sequence_ids, strict=True) if sequence is None]
        return added[len(self.special_tokens_around[0]) : len(added) - len(self.special_tokens_around[1])]

    @property
    def is_lossless(self) -> bool:
        probe = " Two  Spaces,\té \ufb01 \U0001f600"
        return self.decode(self.encode(probe)) == probe

    def encode(self, text: str) -> list[int]:
        return list(self.backend.encode(text, add_special_tokens=False).ids)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        found = self.backend.encode(text, add_special_tokens=False)
        return found.ids, found.offsets

    def encode_around(self, parts: Sequence[str], special: int) -> list[int]:
        if (token := self.backend.id_to_token(special)) is not None:
            return self.encode(token.join(parts))
        return super().encode_around([*(part.rstrip(" ") for part in parts[:-1]), parts[-1]], special)

    def encode_lines(self, chunk: bytes) -> EncodedLines:
        ending, closing = ("\n", []) if self.keeps_newlines else ("", [self.dictionary.special("eos")])
        parts_by_line = [cut_at_spaces(line + ending, _SEGMENT) for line in chunk.decode().split("\n")[:-1]]
        all_parts = list(itertools.chain.from_iterable(parts_by_line))
        encoded_parts = iter(self.backend.encode_batch_fast(all_parts, add_special_tokens=False))
        lines = []
        for parts in parts_by_line:
            ids: list[int] = []
            for _ in parts:
                ids += next(encoded_parts).ids
            lines.append(ids + closing)
        return self._encoded(lines)

    def _encode_long_line(self, line: bytes) -> Iterator[EncodedLines]:
        for text in cut_line(line, _SEGMENT, ending="\n" if self.keeps_newlines else ""):
            yield self._encoded([self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids])
        if not self.keeps_newlines:
            yield self._encoded([[self.dictionary.special("eos")]])

    def _encoded(self, lines: Sequence[Sequence[int]]) -> EncodedLines:
        ids = np.fromiter(itertools.chain(*lines), np.int32)
        unk = self.dictionary.specials.get("unk")
        unknown = 0 if unk == self.dictionary.specials.get("eos") else int(np.count_nonzero(ids == unk))
        return EncodedLines(ids, np.fromiter(map(len, lines), np.int32), unknown)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=False))

    def word_joins(self) -> np.ndarray:
        prefix = getattr(self.backend.model, "continuing_subword_prefix", None)
        return joins_by_marks(self.dictionary.symbols, "##" if prefix == "##" else None)


def _tokenizer_class(transformers: Any, source: str) -> Any:
    """Return the class that loads the tokenizer: `AutoTokenizer`, or BERT's for TAPAS, whose own takes only tables."""
    named = transformers.models.auto.tokenization_auto.get_tokenizer_config(**huggingface_location(source)).get(
        "tokenizer_class"
    )
    if named is None:
        with contextlib.suppress(OSError, ValueError):
            named = transformers.AutoConfig.from_pretrained(**huggingface_location(source)).model_type
    return transformers.BertTokenizer if named in ("TapasTokenizer", "tapas") else transformers.AutoTokenizer


def dictionary_of(vocabulary: Mapping[str, int], specials: Mapping[str, int], size: int = 0) -> Dictionary:
    """Build a dictionary from a token-to-id mapping. Unused ids, up to at least `size`, get filler symbols."""
    by_id = {index: storable(token) for token, index in vocabulary.items()}
    size = max(size, max(by_id) + 1)
    return Dictionary((by_id.get(index) or f"madeupword{index:04d}" for index in range(size)), specials)


def _portable(config: bytes) -> bytes:
    """Remove from a tokenizer_config.json where it was loaded from, so that two copies of a tokenizer are equal."""
    options = json.loads(config)
    kept = {k: v for k, v in options.items() if k not in ("is_local", "local_files_only", "name_or_path", "revision")}
    return json.dumps(kept, indent=1, sort_keys=True).encode()
