"""Preprocessing for `sentence_prediction`: streaming tables into arrays of texts, labels and example ids."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lmkit.config import option
from lmkit.config.fields import listing_option, split_listing
from lmkit.data.readers.corpus import corpus_of
from lmkit.data.readers.findings import Findings, checked_text
from lmkit.data.readers.inputs import FilesConfig
from lmkit.data.readers.table import Record, TableFile
from lmkit.data.readers.table_format import ID_COLUMNS, TableConfig, column_name
from lmkit.data.readers.text import TextFile
from lmkit.data.storage.folder_writer import FolderWriter
from lmkit.data.storage.row_writers import row_writers
from lmkit.data.tokenizers import Tokenizer, TokenizerFactory
from lmkit.data.tokenizers.offsets import as_one_line
from lmkit.errors import UserError
from lmkit.messages import excerpt, notice, warn
from lmkit.models.heads import LABELS
from lmkit.models.inherited import MULTI_LABEL, PROBLEM_TYPE, problem_type
from lmkit.tasks.common.reading import example_id, required_input_files
from lmkit.tasks.sentence_prediction.label_sets import NO_LABEL, CellFormat, indicator_columns, marked_labels
from lmkit.tasks.sentence_prediction.labels import (
    REGRESSION_CLASSES,
    LabelConfig,
    LabelEncoder,
    LabelSurvey,
    class_name,
    label_text,
)

COLUMNS = "columns.json"  # the asset that records the text columns of the training data

# The normalized names of the columns that are found without a flag. The first that a table has is used.
_LABELS = (
    *("label", "goldlabel", "labels", "class", "target"),
    *("score", "isduplicate", "quality", "category", "sentiment"),
)
_LABEL_LISTS = ("labels", "tags", "categories", "classes", "topics", "genres", "emotions")  # for --multi-label
_TEXTS = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence")),
    *(("text1", "text2"), ("texta", "textb"), ("text", "textpair"), ("#1string", "#2string"), ("sentence",)),
    *(("text", "textb"), ("text",), ("commenttext",)),
)


@dataclasses.dataclass
class SentenceDataConfig(LabelConfig, TableConfig, FilesConfig):
    """Input and output: tables in TSV, CSV, JSON Lines or Parquet. Columns with common names need no flag."""

    text_column: str | None = option(
        None,
        "the column that holds the text (default: found by its name, such as text or sentence)",
        aliases=("text_key",),
    )
    pair_column: str | None = option(
        None,
        "the column that holds the second text of a pair (default: found by its name, such as sentence2)",
        aliases=("text_pair_column",),
    )
    label_column: str | None = listing_option(
        None,
        "the column that holds the class, or the number for a regression; with --multi-label, it may be several "
        "columns of 0 and 1, separated by commas (default: found by its name, such as label)",
        aliases=("label_key",),
    )
    id_column: str | None = option(
        None,
        "the column that holds each example's id, which predictions repeat (default: id, idx or index, or else the "
        "row's number)",
    )


class _Example(NamedTuple):
    """One row of a table. `where` is its location, for messages."""

    where: str
    id: str
    texts: list[str]
    labels: list[str] | None  # None if the row is not labelled; exactly one, except with --multi-label


class _Source(NamedTuple):
    """A table, with the names of its columns for the texts, the labels and the id."""

    table: TableFile
    texts: list[str]
    labels: list[str]  # several if each label has a column of its own
    id: str | None


class _Split:
    """The examples of a split's files. Each iteration reads them again."""

    def __init__(self, name: str, sources: list[_Source], skipped_labels: Sequence[str]) -> None:
        self.name, self.sources, self.is_test = name, sources, name.startswith("test")
        self._skipped = {class_name(label_text(label, "--skip-label")) for label in skipped_labels}
        self.left_out = Findings()  # the rows that --skip-label left out in the last pass
        self.cell_format: CellFormat | None = None  # set with --multi-label

    def label_cells(self) -> Iterator[tuple[str, Any]]:
        """Yield each row's location and the value of its label column, for the tables that have one such column."""
        for table, _, label_columns, _ in self.sources:
            if len(label_columns) == 1:
                for line, record in table.records():
                    yield table.file.place(line), record.get(label_columns[0])

    def _labels(self, source: _Source, record: Record, where: str) -> list[str] | None:
        if not source.labels:
            return None
        if len(source.labels) > 1:
            return marked_labels({source.table.spellings[name]: record.get(name) for name in source.labels}, where)
        value = record.get(source.labels[0])
        if self.cell_format is None:
            label = label_text(value, where)
            return [label] if label else None
        if value is None and source.table.dialect is None:  # in JSON, unlike in a cell, an empty set is written out
            return None
        return self.cell_format.labels(value, where)

    def __iter__(self) -> Iterator[_Example]:
        self.left_out, numbers = Findings(), itertools.count()
        for source in self.sources:
            table, text_columns, label_columns, id_column = source
            for (line, record), number in zip(table.records(), numbers, strict=False):
                name = example_id(record.get(id_column or ""), number)
                where = f"{table.file.place(line)} (id {name})"
                labels = self._labels(source, record, where)
                if self._skipped and label_columns:
                    if skipped := [label for label in labels or [""] if class_name(label) in self._skipped]:
                        self.left_out.add(f"the label {skipped[0]!r}", where)
                        continue
                if self.cell_format and self.is_test and labels == [NO_LABEL]:
                    labels = None
                texts = [checked_text(record.get(column), f"{where}: {column}").strip() for column in text_columns]
                yield _Example(where, name, texts, labels)


def preprocess_sentences(cfg: SentenceDataConfig, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
    """Read the tables of all splits, decide what their labels are, and write the data folder."""
    files = required_input_files(cfg, out)
    # When predicting, those that the model was trained on.
    columns: list[str] = json.loads(out.earlier_assets.get(COLUMNS, b"[]"))
    splits = {}
    for name, group in files.items():
        sources = []
        for file in group:
            sources.append(_open(file, cfg, columns, not name.startswith("test"), out.for_predicting))
            columns = columns or sources[-1].texts
        splits[name] = _Split(name, sources, cfg.skip_label)
    survey = LabelSurvey() if out.for_predicting else _survey_splits(cfg, splits)

    def training_texts() -> Iterator[str]:
        return (text for example in splits["train"] for text in example.texts)

    tokenizer = make_tokenizer(corpus_of(training_texts) if "train" in splits else None)
    out.use_tokenizer(tokenizer)
    kept = out.kept_splits(splits) if LABELS in out.earlier_assets else []
    if kept and len(earlier := json.loads(out.earlier_assets.get(COLUMNS, b"[]"))) != len(columns):
        raise _disagreement(out, kept, f"{len(earlier)} texts a row, and the new data has {len(columns)}")
    encoder = _label_encoder(cfg, survey, out, kept)
    out.add_asset(LABELS, json.dumps(encoder.classes).encode())
    if encoder.multi_label or PROBLEM_TYPE in out.earlier_assets:  # an earlier one would stay, unless it is replaced
        problem = MULTI_LABEL if encoder.multi_label else problem_type({}, len(encoder.classes))
        out.add_asset(PROBLEM_TYPE, problem.encode())
    out.add_asset(COLUMNS, json.dumps(columns).encode())
    for split in splits.values():
        _write(out, split, tokenizer, encoder, kept)
    if not out.for_predicting:
        notice(f"The label is {encoder}.")


def _open(file: TextFile, cfg: SentenceDataConfig, expected: list[str], needs_label: bool, predicting: bool) -> _Source:
    """Open a table and choose its columns. `expected` are the text columns of earlier data, if there is any."""
    label_names: Sequence[str] = (*_LABEL_LISTS, *_LABELS) if cfg.multi_label else _LABELS
    if cfg.label_column:
        label_names = [column_name(name) for name in (cfg.label_column, *split_listing(cfg.label_column))]
    choices = [[column_name(cfg.text_column)]] if cfg.text_column else [expected, *_TEXTS]
    if cfg.pair_column:
        pair = column_name(cfg.pair_column)
        choices = [[names[0], pair] for names in choices if names and names[0] != pair]

    def text_columns(columns: Sequence[str]) -> list[str] | None:
        return next((list(names) for names in choices if names and set(names) <= set(columns)), None)

    def is_header(cells: Sequence[str]) -> bool:
        return bool(text_columns(cells)) or (len(cells) > 1 and any(name in cells for name in label_names))

    table = TableFile(file, is_header, cfg)
    identifier = next((name for name in ID_COLUMNS if name in table.columns), None)
    if cfg.id_column:
        identifier = table.column(cfg.id_column, "--id-column")
    for name, flag in ((cfg.text_column, "--text-column"), (cfg.pair_column, "--pair-column")):
        if name:
            table.column(name, flag)
    texts = text_columns(table.columns)
    labels = _label_columns(table, cfg, label_names, [identifier, *(texts or [])], needs_label)
    others = [name for name in table.columns if name not in (*labels, identifier)]
    if not texts and len(others) == 1 and (labels or cfg.no_header) and not cfg.pair_column:
        texts = others
    if not texts:
        raise table.missing_column("no column that is plainly the text.", "--text-column")
    if needs_label and not labels:
        table.column(cfg.label_column or _LABELS[0], "--label-column")
    if expected and len(expected) != len(texts):
        raise UserError(
            f"{table.name} has {len(texts)} texts a row, and the other data {len(expected)}. "
            "Name them with --text-column and --pair-column."
        )
    if predicting:
        labels = []
    elif both := [name for name in labels if name in texts]:
        raise UserError(f"{table.name}: the column {both[0]!r} would be both a text and the label. See --label-column.")
    table.report_columns({"text": texts, "label": labels, "id": [identifier]})
    return _Source(table, texts, labels, identifier)


def _label_columns(
    table: TableFile, cfg: SentenceDataConfig, names: Sequence[str], taken: Sequence[str | None], is_needed: bool
) -> list[str]:
    """Return the first of `names` that the table has, or its columns of 0 and 1 if it has one for each label.

    `taken` are the columns of the texts and the id. With `is_needed`, the table must have labels.
    """
    found = [name for name in names if name in table.columns][:1]
    several: list[str] = []
    if cfg.label_column:
        listed = split_listing(cfg.label_column)
        if found and found != [names[0]] and len(listed) > 1:  # the flag is not one column's name with a comma
            several = [table.column(name, "--label-column") for name in listed]
    elif cfg.multi_label or (is_needed and not found):
        several = indicator_columns(table, taken)
        if found and found[0] not in several:
            several = []
        numbered = [name for name in table.columns if re.fullmatch(r"(label|tag|category|class|topic)\d+", name)]
        if cfg.multi_label and is_needed and not found and not several and len(numbered) > 1:
            several = numbered  # they hold no marks, and reading them says what to do about that
    if several and not cfg.multi_label:
        shown = excerpt(", ".join(table.spellings[name] for name in several), 200)
        raise UserError(
            f"{table.name} seems to have a column for each of several labels: {shown}. Add --multi-label to predict "
            "them all, or name one with --label-column."
        )
    return several or found


def _survey_splits(cfg: SentenceDataConfig, splits: dict[str, _Split]) -> LabelSurvey:
    """Check all splits, and return the labels of the training split, or if there is none, those of all splits."""
    survey = LabelSurvey()
    if cfg.multi_label:
        survey.order = _prepare_label_sets(cfg, list(splits.values()))
    for split in splits.values():
        if split.name == "train" or "train" not in splits:
            _survey(split, survey)
            continue
        _survey(split, own := LabelSurvey())
        if cfg.multi_label and not cfg.labels and not survey.order:
            survey.include_rare(own, split.name)
    return survey


def _prepare_label_sets(cfg: SentenceDataConfig, splits: list[_Split]) -> list[str]:
    """Tell the splits how their cells hold sets of labels. Return all labels if the tables' layout lists them."""
    names = cfg.given_names()
    cell_format = CellFormat((cell for split in splits for cell in split.label_cells()), cfg.label_separator, names)
    for split in splits:
        split.cell_format = cell_format
    if cell_format.width:
        if names and len(names) != cell_format.width:
            raise UserError(f"--labels has {len(names):,} names, and each row {cell_format.width:,} marks of 0 or 1.")
        return [str(number) for number in range(cell_format.width)]
    wide = [source for split in splits for source in split.sources if len(source.labels) > 1]
    if not wide:
        return []
    first = wide[0]
    for source in wide:
        if differing := sorted(set(source.labels) ^ set(first.labels)):
            raise UserError(
                f"Only one of {first.table.name} and {source.table.name} has a column {differing[0]!r} of 0 and 1. "
                "Give both the same columns, or name those of the labels with --label-column A,B,C."
            )
        source.table.spellings |= {name: first.table.spellings[name] for name in first.labels}
    return [class_name(label_text(first.table.spellings[name], first.table.name)) for name in first.labels]


def _survey(split: _Split, survey: LabelSurvey) -> None:
    """Make a first pass that collects the labels in `survey` and reports mistakes, before any slow work."""
    unlabelled, has_text, count = Findings(places=20), False, 0
    survey.columns |= {column for source in split.sources for column in source.labels}
    for example in split:
        for label in example.labels or []:
            survey.add(label, example.where)
        count, has_text = count + 1, has_text or any(example.texts)
        if example.labels is None and not split.is_test:
            unlabelled.add("no label", example.where)
    if unlabelled:
        as_empty_set = "write []" if split.cell_format else "add --multi-label"
        raise UserError(
            f"Examples have no label:{unlabelled}\nLabel them, leave them out with --skip-label '', or give the file "
            f"as --testpref. If a text may rightly have none of the labels, or several, {as_empty_set}."
        )
    if not count:
        raise UserError(f"--skip-label leaves no row of {split.sources[0].table.name}:{split.left_out}")
    if not has_text:
        table, texts, *_ = split.sources[0]
        raise UserError(
            f"{table.name}: the column {table.spellings[texts[0]]!r} is empty in every row. "
            "Fill it, or name the column of the text with --text-column."
        )


def _label_encoder(cfg: SentenceDataConfig, survey: LabelSurvey, out: FolderWriter, kept: list[str]) -> LabelEncoder:
    """Return the encoder that turns labels into class indices or numbers. `survey` has the labels in the new files.

    `kept` names the splits that stay in the data folder from earlier preprocessing. If there are any, their classes are
    used, and flags that ask for others raise a `UserError`.
    """
    given = cfg.given_type()
    if not kept and not out.for_predicting:
        encoder = LabelEncoder.of(cfg, survey, given or survey.likely_type())
    else:
        classes = json.loads(out.earlier_assets.get(LABELS, b'["0", "1"]'))
        if problem_type(out.earlier_assets, len(classes)) == MULTI_LABEL:
            encoder = LabelEncoder("class", classes, multi_label=True)
        elif len(classes) == 1:
            encoder = LabelEncoder("number", REGRESSION_CLASSES)
        else:
            encoder = LabelEncoder("combination" if given == "combination" else "class", classes)
    if kept and encoder.multi_label != cfg.multi_label:
        flag = "have" if cfg.multi_label else "lack"
        raise _disagreement(out, kept, f"as its label {encoder}, and the flags {flag} --multi-label")
    if kept and given:
        wants_others = cfg.labels and LabelEncoder.of(cfg, survey, given).classes != encoder.classes
        if wants_others or given != encoder.label_type:
            raise _disagreement(out, kept, f"as its label {encoder}, and the flags ask for another")
    if cfg.multi_label and cfg.labels:
        encoder.accept_ids()
    if encoder.label_type == "number":
        survey.check_commas()
    return encoder


def _disagreement(out: FolderWriter, kept: list[str], what: str) -> UserError:
    """Return the error for new data that does not match the splits `kept` in the folder from earlier preprocessing.

    `what` describes the columns or the labels of those splits, for the message.
    """
    return UserError(
        f"{out.path} keeps the older {', '.join(kept)}, which has {what}. Give the files of all splits, choose "
        "another --destdir, or add --overwrite to remove the older ones."
    )


def _encoded_labels(example: _Example, encoder: LabelEncoder, is_test: bool, unknown: Findings) -> list[float] | None:
    """Return the values to store for a row's labels, or None if it is not labelled. Unknown ones go into `unknown`."""
    if example.labels is None:
        return None
    values = set()
    for label in example.labels:
        if (value := encoder.encode(label)) is not None:
            values.add(value)
        elif is_test and class_name(label) == NO_LABEL:  # as Hugging Face's data sets mark "no label"
            return None
        else:
            unknown.add("such a label", f"{example.where}: {excerpt(label)}")
    return sorted(values)


def _write(out: FolderWriter, split: _Split, tokenizer: Tokenizer, encoder: LabelEncoder, kept: list[str]) -> None:
    """Encode and store a split, and print its size. Raises a `UserError` for labels that the encoder lacks."""
    is_number = encoder.label_type == "number"
    arrays = {f"{split.name}.label": np.float64 if is_number else np.int64, f"{split.name}.id": np.uint8}
    text_arrays = [split.name]
    if len(split.sources[0].texts) == 2:
        text_arrays.append(f"{split.name}.pair")
    unknown, empty, count, unlabelled = Findings(places=20), Findings(), 0, 0
    empty_sets, unknown_tokens, unk = 0, 0, tokenizer.dictionary.specials.get("unk", -1)
    with row_writers(out, arrays | dict.fromkeys(text_arrays)) as (labels, ids, *texts):
        for example in split:
            values = _encoded_labels(example, encoder, split.is_test, unknown)
            if values is None:
                unlabelled += 1
            elif not values:
                empty_sets += 1
            if not all(example.texts):
                empty.add("an empty text", example.where)
            count += 1
            labels.add([encoder.unlabelled] if values is None else values)
            ids.add(example.id)
            for writer, text in zip(texts, example.texts, strict=True):
                tokens = tokenizer.encode(as_one_line(text, tokenizer))
                writer.add(tokens)
                unknown_tokens += tokens.count(unk)
    if unknown:
        problem, hint = "are not plain numbers", "Write them as in 1234.5"
        if not is_number:
            problem = f"are not among the classes {excerpt(', '.join(encoder.classes), 200)}"
            hint = "Mend them, list all classes with --labels"
            if encoder.multi_label:
                hint += " (ids count from 0 in that list)"
        if kept:
            hint = f"The older {', '.join(kept)} in {out.path} has set that. Remove it with --overwrite"
        raise UserError(f"Labels {problem}:{unknown}\n{hint}, or leave their rows out with --skip-label LABEL.")
    summary = f"{split.name}: {count:,} examples"
    if unlabelled and not out.for_predicting:
        summary += f", {unlabelled:,} without a label"
    if empty_sets:
        summary += f", {empty_sets:,} with an empty set of labels"
    if unknown_tokens:
        summary += f", {unknown_tokens:,} unknown tokens"
    notice(summary)
    split.left_out.report(notice, f"{split.name}: left out by --skip-label")
    empty.report(warn, f"{split.name} has examples with empty texts")
