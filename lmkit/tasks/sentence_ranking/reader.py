"""Preprocessing for `sentence_ranking`: streaming tables whose rows have a text, its choices and the right choice."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lmkit.config import option
from lmkit.data.datasets.base import IGNORE
from lmkit.data.readers.corpus import corpus_of
from lmkit.data.readers.findings import Findings, checked_text
from lmkit.data.readers.inputs import FilesConfig, input_files
from lmkit.data.readers.table import Record, TableFile
from lmkit.data.readers.table_format import TableConfig, column_name
from lmkit.data.readers.text import TextFile
from lmkit.data.storage.folder_writer import FolderWriter
from lmkit.data.storage.row_writers import row_writers
from lmkit.data.tokenizers import Tokenizer, TokenizerFactory
from lmkit.data.tokenizers.offsets import as_one_line
from lmkit.errors import UserError
from lmkit.messages import excerpt, notice, warn
from lmkit.tasks.sentence_ranking.labels import (
    ChoiceExample,
    FormatSurvey,
    LabelFormat,
    choose_formats,
    has_label,
    right_choice,
)

MAX_CHOICES = 256

# The normalized names of the columns that are found without a flag.
# All of these that a table has are joined.
_TEXTS = ("context", "passage", "article", "premise", "text", "sentence", "question")
# Used if the table has none of _TEXTS; only the first is taken.
_OTHER_TEXTS = ("startphrase", "goal", "ctx", "query", "prompt")
_LISTS = ("choices", "options", "endings")
_LABELS = ("label", "answerkey", "answer")
_CHOICES = (r"(?:choice|option|ending)(\d{1,3}|[a-h])", "([a-h])", r"(?:answer|sol|solution)(\d{1,3}|[a-h])")


@dataclasses.dataclass
class RankingDataConfig(TableConfig, FilesConfig):
    """Input and output: tables whose rows have a context or a question, its choices, and a label."""

    text_column: str | None = option(
        None,
        "the column that holds the context or question; several columns, separated by commas, are joined (default: "
        "found by name)",
        aliases=("context_column",),
    )
    choice_columns: str | None = option(
        None,
        "the columns that hold the choices, separated by commas, or one column that holds a list of choices "
        "(default: found by name)",
    )
    label_column: str | None = option(
        None, "the column that says which choice is right (default: label, answerKey or answer)"
    )
    id_column: str | None = option(
        None,
        "the column that holds each example's id, which predictions repeat (default: id, or else the row's number)",
    )
    label_format: LabelFormat | None = option(
        None,
        "how a label points at the right choice: name is the choice's own label in the file, from-0 and from-1 are "
        "its position counted from 0 or 1, letter is A, B, C, ..., and text is its text (default: detected from the "
        "file)",
    )


class _Source:
    """A table, with the names of its columns for the text, the choices, the label and the id."""

    def __init__(self, file: TextFile, cfg: RankingDataConfig, needs_label: bool, predicting: bool) -> None:
        named_texts = _names(cfg.text_column)
        known = set(map(column_name, named_texts)) or {*_TEXTS, *_OTHER_TEXTS}
        self.table = table = TableFile(file, lambda cells: len(cells) > 1 and not known.isdisjoint(cells), cfg)
        self._texts = [table.column(name, "--text-column") for name in named_texts]
        self._texts = self._texts or self._present(_TEXTS) or self._present(_OTHER_TEXTS)[:1]
        if not self._texts:
            raise table.missing_column("no column that is plainly the context or the question.", "--text-column")
        named_choices = [table.column(name, "--choice-columns") for name in _names(cfg.choice_columns)]
        self._lists: list[str] = []  # columns that hold a list of all choices
        self._choices: list[str] = []  # columns that hold one choice each
        if len(named_choices) == 1:
            self._lists = named_choices
        elif named_choices:
            self._choices = named_choices
        else:
            self._lists, self._choices = self._present(_LISTS), _choice_columns(table.columns)
        self._labels = self._present([column_name(cfg.label_column)] if cfg.label_column else _LABELS)
        if needs_label and not self._labels:
            table.column(cfg.label_column or _LABELS[0], "--label-column")
        if predicting:
            self._labels = []
        self._id = table.column(cfg.id_column, "--id-column") if cfg.id_column else "id"
        self.formats: list[LabelFormat] = []  # the formats that this table's labels may have
        self.counts: set[int] = set()  # the numbers of choices that its rows have
        table.report_columns(
            {
                "text": self._texts,
                "choices": self._lists or self._choices,
                "label": self._labels[:1],
                "id": self._present([self._id]),
            }
        )

    def examples(self, numbers: Iterator[int]) -> Iterator[ChoiceExample]:
        """Yield the table's examples. `numbers` gives the ids of rows that have none."""
        for (line, record), number in zip(self.table.records(), numbers, strict=False):
            example = self._example(record, self.table.file.place(line), number)
            self.counts.add(len(example.choices))
            yield example

    def _present(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name in self.table.columns]

    def _example(self, record: Record, where: str, number: int) -> ChoiceExample:
        listed = next((record[name] for name in self._lists if record.get(name)), None)
        if isinstance(record.get("question"), dict):  # CommonsenseQA and ARC
            listed = record["question"].get("choices")
            record = record | {"question": record["question"].get("stem")}
        if isinstance(listed, str):
            raise UserError(
                f"{where}: the choices are the text {excerpt(listed)}, not a list. Save the table as JSON Lines or "
                "Parquet, or give each choice a column and name those with --choice-columns."
            )
        is_numbered_from_1 = False
        if not listed:
            listed = [record.get(name) for name in self._choices]
            while listed and listed[-1] in (None, ""):  # a row with fewer choices than the others
                listed.pop()
            is_numbered_from_1 = bool(listed) and bool(re.fullmatch(r"\D+1", self._choices[0]))
        texts, names = _texts_and_names(listed)
        if not 2 <= len(texts) <= MAX_CHOICES:
            problem = f"{len(texts):,} choices at {where.rpartition(', ')[2]}, and needs from 2 to {MAX_CHOICES}."
            raise self.table.missing_column(problem, "--choice-columns")
        present = [name for name in self._texts if name in record] or self._texts
        label = next((record[name] for name in self._labels if name in record), None)
        return ChoiceExample(
            where,
            str(record.get(self._id, number)),
            " ".join(checked_text(record.get(name), f"{where}: {name}").strip() for name in present),
            [checked_text(text, f"{where}: a choice").strip() for text in texts],
            [str(name).strip() for name in names] if len(names) == len(texts) else [],
            "" if label is None else str(label).strip(),
            is_numbered_from_1,
        )


def preprocess_choices(cfg: RankingDataConfig, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
    """Read the tables of all splits, detect the format of their labels, and write the data folder."""
    splits = {
        split: [_Source(file, cfg, not split.startswith("test"), out.for_predicting) for file in files]
        for split, files in input_files(cfg, out.scratch).items()
    }
    if not splits:
        raise UserError("There is nothing to read. Give --trainpref FILE, and --validpref FILE to validate.")
    sources = list(itertools.chain(*splits.values()))
    surveys = [FormatSurvey(source.examples(itertools.count())) for source in sources]
    formats = [[cfg.label_format]] * len(sources) if cfg.label_format else choose_formats(surveys)
    for source, survey, own_formats in zip(sources, surveys, formats, strict=True):
        source.formats = own_formats
        if survey.has_labels:
            notice(f"{source.table.name}: the labels are read as --label-format {' or '.join(own_formats)}.")

    def training_texts() -> Iterator[str]:
        for source in splits["train"]:
            for example in source.examples(itertools.count()):
                yield from (example.text, *example.choices)

    tokenizer = make_tokenizer(corpus_of(training_texts) if "train" in splits else None)
    out.use_tokenizer(tokenizer)
    for split, own_sources in splits.items():
        _write(out, split, own_sources, tokenizer)


def _write(out: FolderWriter, split: str, sources: list[_Source], tokenizer: Tokenizer) -> None:
    """Encode and store a split, and print its size.

    If rows differ in their number of choices, the missing ones are stored as empty texts, and the side array
    SPLIT.choice_count holds each row's real number.
    """
    counts = set().union(*(source.counts for source in sources))
    fewest, most = min(counts), max(counts)
    arrays: dict[str, Any] = {f"{split}.label": np.int64, f"{split}.id": np.uint8, split: None}
    arrays |= dict.fromkeys(f"{split}.choice{number}" for number in range(1, most + 1))
    if fewest < most:
        arrays[f"{split}.choice_count"] = np.int32
    numbers, empty, written = itertools.count(), Findings(), 0
    with row_writers(out, arrays) as (labels, ids, *writers):
        for source in sources:
            for example in source.examples(numbers):
                if not has_label(example) and not split.startswith("test"):
                    raise UserError(f"{example.where} has no label. Label it, or give the file as --testpref.")
                if not example.text or not all(example.choices):
                    empty.add("an empty text or choice", example.where)
                written += 1
                labels.add([right_choice(example, source.formats) if has_label(example) else IGNORE])
                ids.add(example.id)
                texts = [example.text, *example.choices]
                for writer, text in itertools.zip_longest(writers[: most + 1], texts, fillvalue=""):
                    writer.add(tokenizer.encode(as_one_line(text, tokenizer)))  # type: ignore[union-attr]
                if fewest < most:
                    writers[-1].add([len(example.choices)])
    how_many = f"{fewest} to {most}" if fewest < most else str(most)
    notice(f"{split}: {written:,} examples of {how_many} choices")
    empty.report(warn, f"{split} has examples with empty texts")


def _names(flag: str | None) -> list[str]:
    """Split a flag's value at its commas."""
    return [name.strip() for name in (flag or "").split(",") if name.strip()]


def _choice_columns(columns: Sequence[str]) -> list[str]:
    """Return the columns that are named like choices, in the order of their numbers or letters."""
    for pattern in _CHOICES:
        places = {name: found[1].zfill(3) for name in columns if (found := re.fullmatch(pattern, name))}
        if len(places) > 1:
            return sorted(places, key=places.__getitem__)
    return []


def _texts_and_names(listed: Any) -> tuple[list[Any], list[Any]]:
    """Return the choices' texts, and their names such as "A" if they have any, from any common JSON layout."""
    if isinstance(listed, dict) and "text" in listed:  # {"text": [...], "label": [...]}
        texts, names = listed["text"], listed.get("label")
        return texts if isinstance(texts, list) else [], names if isinstance(names, list) else []
    if isinstance(listed, dict):  # {"A": "...", "B": "..."}
        return list(listed.values()), list(listed)
    if not isinstance(listed, list):
        return [], []
    texts = [choice.get("text") if isinstance(choice, dict) else choice for choice in listed]
    return texts, [choice["label"] for choice in listed if isinstance(choice, dict) and "label" in choice]
