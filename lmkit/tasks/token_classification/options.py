"""The options of `lmkit-preprocess --task token_classification`."""

import csv
import dataclasses
from typing import Literal

from lmkit.config import option
from lmkit.data.readers.inputs import FilesConfig
from lmkit.errors import UserError


@dataclasses.dataclass
class TaggedDataConfig(FilesConfig):
    """Input and output: CoNLL columns, CoNLL-U, or JSON Lines or Parquet with a list of words and a list of tags."""

    input_format: Literal["conll", "conllu", "text"] | None = option(
        None,
        "the format of files that are not JSON or Parquet: conll has a word on each line and an empty line after each "
        "sentence, conllu is that of Universal Dependencies, and text has one untagged text on each line (default: "
        "detected)",
    )
    word_column: str | None = option(
        None,
        "the column that holds the words, by its name or by its number from 1 (default: the first that holds "
        "neither the tags nor the words' numbers; form in CoNLL-U; tokens or words in JSON)",
    )
    tag_column: str | None = option(
        None,
        "the column that holds the tags, by its name or by its number from 1 (default: the last with tags such as "
        "B-PER, or else the very last; upos in CoNLL-U; ner_tags, tags or labels in JSON)",
    )
    labels: str | None = option(
        None,
        "the names of the tags in order, separated by commas, as in O,B-PER,I-PER; a tag that is a number is an index "
        "into them, from 0 (default: the tags of the training data)",
    )

    def tag_names(self) -> list[str]:
        """Return the names in `--labels`, or an empty list if it is not given."""
        names = [name.strip() for name in next(csv.reader((self.labels or "").splitlines(), skipinitialspace=True), [])]
        if "" in names or len(set(names)) < len(names):
            raise UserError('--labels has an empty or a repeated name. Name each tag once, and quote a comma: ",".')
        return names
