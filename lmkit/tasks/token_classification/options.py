"""The options of `lmkit-preprocess --task token_classification`."""

import dataclasses
from typing import Literal

from lmkit.config import option
from lmkit.config.fields import listing_option, split_listing
from lmkit.data.readers.inputs import FilesConfig
from lmkit.data.readers.table_format import TableConfig
from lmkit.errors import UserError


@dataclasses.dataclass
class TaggedDataConfig(TableConfig, FilesConfig):
    """Input and output: CoNLL columns, CoNLL-U, tables, or JSON Lines or Parquet with lists of words and tags."""

    input_format: Literal["conll", "conllu", "table", "text"] | None = option(
        None,
        "the format of files that are not JSON or Parquet: conll has a word on each line and an empty line after each "
        "sentence, conllu is that of Universal Dependencies, table is CSV or TSV with a header, and text has one "
        "untagged text on each line (default: detected)",
    )
    word_column: str | None = option(
        None,
        "the column that holds the words or the raw text, by its name or by its number from 1 (default: the first that "
        "holds neither the tags nor the words' numbers; form in CoNLL-U; word, tokens or text in a table or in JSON)",
        aliases=("text_column",),
    )
    tag_column: str | None = option(
        None,
        "the column that holds the tags, by its name or by its number from 1 (default: the one with tags such as "
        "B-PER, or else the very last; upos in CoNLL-U; ner_tags, tags or labels in JSON)",
    )
    labels: str | None = listing_option(
        None,
        "the names of the tags in order, separated by commas, as in O,B-PER,I-PER; a tag that is a number is an index "
        "into them, from 0 (default: the tags of the training data)",
    )
    sentence_column: str | None = option(
        None,
        "in a table with a word in each row, the column whose value changes where a sentence starts (default: found "
        "by its name, such as sentence_id)",
    )

    def describes_table(self) -> bool:
        """Return whether a flag is given that only a table has a use for."""
        return bool(self.sentence_column or self.column_separator or self.no_header or self.header_line)

    def tag_names(self) -> list[str]:
        """Return the names in `--labels`, or an empty list if it is not given."""
        names = split_listing(self.labels)
        if "" in names or len(set(names)) < len(names):
            raise UserError('--labels has an empty or a repeated name. Name each tag once, and quote a comma: ",".')
        return names
