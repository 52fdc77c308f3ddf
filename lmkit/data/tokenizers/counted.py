"""The options of the `whitespace` and `char` tokenizers, whose dictionary is built by counting symbols."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from lmkit.config import option
from lmkit.data.dictionary import Dictionary
from lmkit.data.readers.corpus import Corpus
from lmkit.data.tokenizers.base import needs_corpus
from lmkit.errors import UserError
from lmkit.messages import notice


@dataclass
class CountedConfig:
    """The options for building a dictionary from the counts of the training text's symbols, as in fairseq."""

    srcdict: str | None = option(
        None, "use this dict.txt unchanged, instead of building a dictionary from the training text"
    )
    nwordssrc: int = option(
        -1,
        "keep only the N most frequent symbols in the dictionary, counting the four special tokens; -1 keeps all",
        aliases=("vocab_size",),
    )
    thresholdsrc: int = option(
        0, "keep only the symbols that occur at least N times in the training text; the others become <unk>"
    )
    padding_factor: int = option(
        8, "add unused filler symbols until the dictionary's size is a multiple of N", min=1, max=65536
    )

    def dictionary(self, corpus: Corpus | None, count: Callable[[Corpus], Mapping[str, int]]) -> Dictionary:
        """Load `--srcdict`, or build a dictionary from the symbol counts that `count` finds in the corpus."""
        if self.srcdict:
            if self.nwordssrc > 0 or self.thresholdsrc > 0:
                notice("--nwordssrc and --thresholdsrc change nothing: a --srcdict is used as it is.")
            return Dictionary.load(Path(self.srcdict).expanduser())
        counts = count(needs_corpus(corpus, "--srcdict FILE"))
        dictionary = Dictionary.from_counts(counts, self.thresholdsrc, self.nwordssrc, self.padding_factor)
        if not any(dictionary.counts):
            raise UserError("No symbol is left in the dictionary. Lower --thresholdsrc or raise --nwordssrc.")
        return dictionary
