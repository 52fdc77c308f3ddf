"""`--tokenizer FOLDER` and `--tokenizer CHECKPOINT`, which reuse the tokenizer of existing data or of a model."""

from dataclasses import dataclass
from pathlib import Path

from lmkit.config import option
from lmkit.data.readers.corpus import Corpus
from lmkit.data.storage.folder import DICTIONARY, DataFolder, languages_in
from lmkit.data.tokenizers import Tokenizer
from lmkit.data.tokenizers.stored import source_tokenizer_in
from lmkit.errors import UserError
from lmkit.interop import checkpoint_file, open_model
from lmkit.registry import register_tokenizer


@dataclass
class BorrowedConfig:
    tokenizer_source: str = option(
        "", "the data folder or checkpoint whose tokenizer to reuse; --tokenizer PATH is short for this"
    )


@register_tokenizer("borrowed", dataclass=BorrowedConfig)
class BorrowedTokenizer:
    """Loads the tokenizer of a data folder or a checkpoint, so that new text gets the same ids."""

    @staticmethod
    def recognises(source: str) -> bool:
        path = Path(source).expanduser()
        is_save_folder = path.is_dir() and checkpoint_file(path) is not None
        return source.endswith((".pt", ".pt.bak")) or _has_dictionary(path) or is_save_folder

    @staticmethod
    def build(cfg: BorrowedConfig, corpus: Corpus | None, workers: int) -> Tokenizer:
        if not cfg.tokenizer_source:
            raise UserError("Name the data folder or the checkpoint to borrow from: --tokenizer PATH")
        path = Path(cfg.tokenizer_source).expanduser()
        if path.is_dir() and (_has_dictionary(path) or not checkpoint_file(path)):
            return DataFolder(path).tokenizer()
        checkpoint = open_model(path)
        if not checkpoint.knows_symbols:
            raise UserError(f"{path} came without its dictionary. Give that to --srcdict.")
        tokenizer = checkpoint.tokenizer()
        tokenizer._source_side = source_tokenizer_in(checkpoint.assets)
        return tokenizer


def _has_dictionary(folder: Path) -> bool:
    return (folder / DICTIONARY).is_file() or bool(languages_in(folder))
