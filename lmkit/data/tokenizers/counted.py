"""The options of tokenizers whose dictionary is the training text's symbols, by falling count."""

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
    srcdict: str | None = option(None, "use this dict.txt as it is, instead of building one")
    nwordssrc: int = option(
        -1, "keep the N commonest symbols, the four specials included; -1 keeps all", aliases=("vocab_size",)
    )
    thresholdsrc: int = option(0, "keep the symbols seen at least N times")
    padding_factor: int = option(8, "add filler words up to a multiple of N symbols", min=1, max=65536)

    def dictionary(self, corpus: Corpus | None, count: Callable[[Corpus], Mapping[str, int]]) -> Dictionary:
        if self.srcdict:
            if self.nwordssrc > 0 or self.thresholdsrc > 0:
                notice("--nwordssrc and --thresholdsrc change nothing: a --srcdict is used as it is.")
            return Dictionary.load(Path(self.srcdict).expanduser())
        counts = count(needs_corpus(corpus, "--srcdict FILE"))
        dictionary = Dictionary.from_counts(counts, self.thresholdsrc, self.nwordssrc, self.padding_factor)
        if not any(dictionary.counts):
            raise UserError("No symbol is left in the dictionary. Lower --thresholdsrc or raise --nwordssrc.")
        return dictionary
