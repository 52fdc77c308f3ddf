"""Preprocessing for `sentence_embedding`: streaming lines and tables into arrays of texts, scores and ids."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lmkit.data.readers.corpus import corpus_of
from lmkit.data.readers.findings import Findings, checked_text
from lmkit.data.readers.inputs import FilesConfig
from lmkit.data.readers.json_records import report_invalid_bytes
from lmkit.data.readers.table import TableFile
from lmkit.data.readers.table_format import column_name
from lmkit.data.storage.folder_writer import FolderWriter
from lmkit.data.storage.row_writers import row_writers
from lmkit.data.tokenizers import Tokenizer, TokenizerFactory
from lmkit.errors import UserError
from lmkit.messages import excerpt, notice, warn
from lmkit.tasks.common.reading import example_id, required_input_files
from lmkit.tasks.sentence_embedding.dataset import encode_texts
from lmkit.tasks.sentence_embedding.sources import ColumnsConfig, Source, choose_columns, open_table
from lmkit.tasks.sentence_prediction.labels import REGRESSION_CLASSES, LabelEncoder, LabelSurvey, label_text

_AT_ONCE = 256  # the samples that are tokenized together
# A list or a dict as pandas writes it into a cell of a CSV file.
_SAVED_LIST = re.compile(r"""\[\]|\[\s*['"].*['"]\s*\]|\[?\{'.*\}\]?""", re.DOTALL)


@dataclasses.dataclass
class EmbeddingDataConfig(ColumnsConfig, FilesConfig):
    """Input and output: plain lines, or pairs, triplets or scored pairs in TSV, CSV, JSON Lines or Parquet."""


class _Sample(NamedTuple):
    """One line, or one row of a table. `where` is its location, for messages."""

    where: str
    id: str
    texts: list[str]
    score: str


def preprocess_texts(cfg: EmbeddingDataConfig, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
    """Read the files of all splits, and write the data folder. Each split may be of another kind."""
    files = required_input_files(cfg, out)
    opened = {name: [(file, open_table(file, cfg)) for file in group] for name, group in files.items()}
    _check_named_columns(cfg, [table for group in opened.values() for _, table in group if table])
    splits = {}
    for name, group in opened.items():
        sources = [choose_columns(table, cfg, out.for_predicting) if table else Source(file) for file, table in group]
        if other := next((source for source in sources if source.kind != sources[0].kind), None):
            raise UserError(
                f"{sources[0].file.name} has {sources[0].kind}, and {other.file.name} has {other.kind}. "
                "The files of one split must be of one kind."
            )
        if not any(out.for_predicting or any(sample.texts) for sample in _samples(sources)):
            raise UserError(f"{sources[0].file.name} has no text: it is empty or all blank. Give a file with text.")
        splits[name] = sources

    def training_texts() -> Iterator[str]:
        return (text for sample in _samples(splits["train"]) for text in sample.texts)

    tokenizer = make_tokenizer(corpus_of(training_texts) if "train" in splits else None)
    out.use_tokenizer(tokenizer)
    for name, sources in splits.items():
        _write(out, name, sources, tokenizer)


def _check_named_columns(cfg: ColumnsConfig, tables: Sequence[TableFile]) -> None:
    """Raise a `UserError` for a flag whose column is in none of the tables."""
    for flag, name in cfg.named_columns():
        if not tables:
            raise UserError(f"{flag} is for tables, and the input is read as plain lines. See --column-separator.")
        if not any(column_name(name) in table.columns for table in tables):
            tables[0].column(name, flag)


def _samples(sources: Sequence[Source]) -> Iterator[_Sample]:
    numbers = itertools.count()
    for source in sources:
        if source.table is None:
            for line, text in source.file.lines():
                yield _Sample(source.file.place(line), str(next(numbers)), [text.strip()], "")
            continue
        for line, record in source.table.records():
            where = source.file.place(line)
            texts = [_text(record.get(column), f"{where}: {column}") for column in source.texts]
            if source.table.dialect and (listed := next(filter(_SAVED_LIST.fullmatch, texts), None)):
                raise UserError(
                    f"{where}: {excerpt(listed)} looks like a list or a dict that was saved as text. Put one text into "
                    "each cell, or save the table as JSON Lines or Parquet."
                )
            score = label_text(record.get(source.score or ""), where)
            yield _Sample(where, example_id(record.get(source.id or ""), next(numbers)), texts, score)


def _text(cell: Any, where: str) -> str:
    if isinstance(cell, list):
        if len(cell) != 1:
            raise UserError(
                f"{where} is a list of {len(cell)} texts. Give each positive a row of its own, and each negative a "
                "column: negative_1, negative_2, ..."
            )
        cell = cell[0]
    return checked_text(cell, where).strip()


def _write(out: FolderWriter, name: str, sources: Sequence[Source], tokenizer: Tokenizer) -> None:
    """Encode and store a split, and print its size. Blank lines are kept only for predicting."""
    arrays: dict[str, Any] = {name: None, f"{name}.raw": np.uint8, f"{name}.id": np.uint8}
    if sources[0].score:
        arrays[f"{name}.score"] = np.float64
    blank, empty, bad_scores, survey = Findings(), Findings(), Findings(places=10), LabelSurvey()
    count, unknown, unk = 0, 0, tokenizer.dictionary.specials.get("unk", -1)
    read_score = LabelEncoder("number", REGRESSION_CLASSES).encode

    def kept() -> Iterator[_Sample]:
        for sample in _samples(sources):
            has_text = list(map(bool, sample.texts))
            if not any(has_text) and not out.for_predicting:
                blank.add("a line or row without text", sample.where)
                continue
            if not all(has_text):
                empty.add("an empty text", sample.where)
            yield sample

    samples = kept()
    with row_writers(out, arrays) as (tokens, raw, ids, *scores):
        while chunk := list(itertools.islice(samples, _AT_ONCE)):
            count += len(chunk)
            texts = [text for sample in chunk for text in sample.texts]
            for text, encoded in zip(texts, encode_texts(tokenizer, texts), strict=True):
                raw.add(text)
                tokens.add(encoded)
                unknown += encoded.count(unk)
            for sample in chunk:
                ids.add(sample.id)
                if not scores:
                    continue
                survey.add(sample.score, sample.where)
                if (score := read_score(sample.score)) is None:
                    bad_scores.add("such a score", f"{sample.where}: {excerpt(sample.score)}")
                scores[0].add([score or 0.0])
    if bad_scores:
        raise UserError(f"Scores are not plain numbers:{bad_scores}\nWrite them as in 3.5, or see --score-column.")
    survey.check_commas()
    if len(survey.places) == 1 and count > 1 and not name.startswith("test"):
        raise UserError(
            f"{sources[0].file.name}: all pairs have the same score, so there is no order to learn or to measure. "
            f"For pairs that all match, remove the column {sources[0].score!r}."
        )
    for source in sources:
        if source.table is None:
            report_invalid_bytes(source.file)
    notice(f"{name}: {count:,} {sources[0].kind}" + (f", {unknown:,} unknown tokens" if unknown else ""))
    blank.report(notice, f"{name}: left out")
    empty.report(warn, f"{name} has empty texts, which are embedded like any other")
