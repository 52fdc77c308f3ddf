"""The options with which `lmkit-preprocess` and `lmkit-predict` read pairs of texts."""

import dataclasses
import re
from typing import Literal

from lmkit.config import option
from lmkit.data.binarize import PreprocessConfig
from lmkit.errors import UserError

Side = Literal["source", "target"]

# Any of these makes `lmkit-preprocess` read pairs, with or without --task translation.
PAIR_OPTIONS = ("source_lang", "target_lang", "source_column", "target_column")
SOURCE_PREFIX = "source_prefix.txt"  # the asset that holds --source-prefix


@dataclasses.dataclass
class PairDataConfig(PreprocessConfig):
    """Input and output: parallel files such as train.de and train.en, or tables with a source and a target column."""

    source_lang: str | None = option(None, "the language to translate from: --trainpref train reads train.LANG")
    target_lang: str | None = option(None, "the language to translate into: --trainpref train reads train.LANG")
    source_column: str | None = option(
        None,
        "a table's column with the source texts; translation.de is the key de inside the column translation "
        "(default: found by its name, such as source or article)",
    )
    target_column: str | None = option(
        None, "a table's column with the target texts (default: found by its name, such as target or summary)"
    )
    target_list: Literal["references", "sentences"] = option(
        "references",
        "what a list in the target column holds: references are alternatives, of which training uses the first and "
        "BLEU and ROUGE use all; sentences are joined into one text",
    )
    source_prefix: str | None = option(
        None, 'a text that goes before every source, such as T5\'s "summarize: "; the data folder records it'
    )
    joined_dictionary: bool | None = option(
        None, "build one vocabulary for both languages (default: on, except with the whitespace and char tokenizers)"
    )
    vocab_size: int | None = option(  # the flag sets the tokenizer's option of this name too
        None, "the size of the joint vocabulary, or of each language's (default: 8000 for sentencepiece)"
    )
    tgtdict: str | None = option(None, "use this dict.txt unchanged for the target language, as --srcdict does")
    nwordstgt: int = option(-1, "keep only the N most frequent symbols of the target language; -1 keeps all")
    thresholdtgt: int = option(0, "keep only the target language's symbols that occur at least N times")
    only_source: bool = option(False, "read only the source language, as for a test set without references")

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag, language in (("--source-lang", self.source_lang), ("--target-lang", self.target_lang)):
            if language is not None and not is_language(language):
                raise UserError(f"{flag} is {language!r}, but takes only letters, digits, _ and -, as in de or pt_BR.")
        if self.source_lang and self.source_lang == self.target_lang:
            raise UserError(
                f"--source-lang and --target-lang are both {self.source_lang}. Give the two sides different names, "
                "such as source and target."
            )

    @property
    def sides(self) -> tuple[Side, ...]:
        """The sides that are to be read."""
        return ("source",) if self.only_source else ("source", "target")

    def check_for_pairs(self) -> None:
        """Raise a `UserError` for an option that only applies to text in one language."""
        hints = {
            "--json-key": (self.json_key, "Name the columns with --source-column and --target-column"),
            "--join": (self.join, "Give all the raw files to --trainpref"),
            "--split-sentences": (self.split_sentences, "Remove it"),
            "--dataset-impl megatron": (self.dataset_impl == "megatron", "Remove it"),
        }
        for flag, (is_given, hint) in hints.items():
            if is_given:
                raise UserError(f"{flag} does not apply to pairs of texts. {hint}.")


def is_language(name: str) -> bool:
    """Return whether a name can stand for a language in the names of a data folder's files."""
    return bool(re.fullmatch(r"\w[\w-]*", name))
