"""Preprocessing for `sentence_ranking`: streaming tables whose rows have a text, its choices and the right choice."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lmkit.config import option
from lmkit.config.fields import listing_option, split_listing
from lmkit.data.datasets.base import IGNORE
from lmkit.data.readers.corpus import corpus_of
from lmkit.data.readers.findings import Findings, checked_text
from lmkit.data.readers.inputs import FilesConfig, named_files
from lmkit.data.readers.table import Record, TableFile
from lmkit.data.readers.table_format import TableConfig, column_name
from lmkit.data.readers.text import TextFile
from lmkit.data.storage.folder_writer import FolderWriter
from lmkit.data.storage.row_writers import row_writers
from lmkit.data.tokenizers import Tokenizer, TokenizerFactory
from lmkit.data.tokenizers.offsets import as_one_line
from lmkit.errors import UserError
from lmkit.messages import excerpt, notice, warn
from lmkit.tasks.common.reading import example_id, required_input_files
from lmkit.tasks.sentence_ranking.label_files import label_file_beside, with_labels
from lmkit.tasks.sentence_ranking.labels import (
    ChoiceExample,
    FormatSurvey,
    LabelFormat,
    choose_formats,
    has_label,
    right_choice,
)

MAX_CHOICES = 256
PROMPT = "prompt.txt"  # the asset that keeps --prompt for lmkit-predict

# The normalized names of the columns that are found without a flag.
# All of these that a table has are joined.
_TEXTS = ("context", "passage", "article", "premise", "text", "sentence", "question")
# Used if the table has none of _TEXTS; only the first is taken.
_OTHER_TEXTS = ("startphrase", "goal", "ctx", "query", "prompt")
_LISTS = ("choices", "options", "endings")
_LABELS = ("label", "answerkey", "answer")
_CHOICES = (r"(?:choice|option|ending)(\d{1,3}|[a-h])", "([a-h])", r"(?:answer|sol|solution)(\d{1,3}|[a-h])")
_MINIMAL_PAIRS = (("sentencegood", "sentencebad"), ("goodsentence", "badsentence"))
_PLACEHOLDER = re.compile(r"\{\{?([^{}]+)\}?\}")  # {goal}, or {{goal}} as in lm-evaluation-harness
_INDEX = re.compile(r"\[(\d{1,9})\]$")  # at the end of a placeholder such as {choices[0]}


@dataclasses.dataclass
class RankingDataConfig(TableConfig, FilesConfig):
    """Input and output: tables whose rows have a context or a question, its choices, and a label."""

    text_column: str | None = option(
        None,
        "the column that holds the context or question; several columns, separated by commas, are joined (default: "
        "found by name)",
        aliases=("context_column",),
    )
    choice_columns: str | None = listing_option(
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
    label_file: list[str] = option(
        [],
        "files with one label on each line, for tables without a label column: one for each table, in the order of "
        "--trainpref, --validpref and --testpref (default: for NAME.jsonl, NAME-labels.lst if it exists)",
        many=True,
    )
    first_is_right: bool = option(
        False,
        "the first choice of every row is the right one, as in minimal pairs, and the text is optional (default: if "
        "the columns are sentence_good and sentence_bad)",
    )
    prompt: str | None = option(
        None,
        "a template for each row's text, with columns in braces and \\n for a line break, as in "
        "'Question: {goal}\\nAnswer:'; an empty one is for choices that have no text",
    )

    def __post_init__(self) -> None:
        if self.prompt is not None and self.text_column:
            raise UserError("--prompt and --text-column both say what the text is. Name the columns in --prompt.")
        if self.label_file and self.label_column:
            raise UserError("--label-file and --label-column both say where the labels are. Keep one.")
        if self.first_is_right and (self.label_file or self.label_column or self.label_format):
            raise UserError("--first-is-right needs no labels. Drop it, or the flags for labels.")


class _Source:
    """A table, with the names of its columns for the text, the choices, the label and the id."""

    def __init__(
        self, file: TextFile, cfg: RankingDataConfig, label_file: TextFile | None, needs_label: bool, predicting: bool
    ) -> None:
        self._prompt = None if cfg.prompt is None else cfg.prompt.replace("\\n", "\n")
        named_texts = _PLACEHOLDER.findall(self._prompt) if self._prompt else _names(cfg.text_column)
        known = set(map(column_name, named_texts)) or {*_TEXTS, *_OTHER_TEXTS, *itertools.chain(*_MINIMAL_PAIRS)}
        self.table = table = TableFile(file, lambda cells: len(cells) > 1 and not known.isdisjoint(cells), cfg)
        named_choices = [table.column(name, "--choice-columns") for name in _names(cfg.choice_columns)]
        pair = next((list(names) for names in _MINIMAL_PAIRS if len(self._present(names)) == 2), None)
        is_pair = pair is not None and named_choices in ([], pair)
        if pair and is_pair:
            named_choices = pair
        if self._prompt:
            named_texts = list(dict.fromkeys(self._column_and_index(name)[0] for name in named_texts))
        self._texts = [table.column(name, "--prompt" if self._prompt else "--text-column") for name in named_texts]
        if self._prompt is None and not self._texts:
            self._texts = self._present(_TEXTS) or self._present(_OTHER_TEXTS)[:1]
            if cfg.first_is_right:
                self._texts = [name for name in self._texts if name not in named_choices]
            if not (self._texts or is_pair or cfg.first_is_right):
                problem = "no column that is plainly the context or the question. (If there is none, add --prompt ''.)"
                raise table.missing_column(problem, "--text-column")
        self.has_text = bool(self._texts)
        self._lists: list[str] = []  # columns that hold a list of all choices
        self._choices: list[str] = []  # columns that hold one choice each
        if len(named_choices) == 1:
            self._lists = named_choices
        elif named_choices:
            self._choices = named_choices
        else:
            self._lists, self._choices = self._present(_LISTS), _choice_columns(table.columns)
        self._labels = self._present([column_name(cfg.label_column)] if cfg.label_column else _LABELS)
        is_given = bool(cfg.label_column or label_file)
        self.first_is_right = not predicting and (cfg.first_is_right or (is_pair and not is_given))
        if predicting or self.first_is_right or label_file:
            self._labels = []
        elif not self._labels and not is_given:
            label_file = label_file_beside(file, cfg)
        self._label_file = label_file
        if needs_label and not (self._labels or label_file or self.first_is_right):
            if cfg.label_column:
                table.column(cfg.label_column, "--label-column")
            problem = "no column 'label'. (For labels that are elsewhere, see --label-file and --first-is-right.)"
            raise table.missing_column(problem, "--label-column")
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
        examples = (
            self._example(record, self.table.file.place(line), number)
            for (line, record), number in zip(self.table.records(), numbers, strict=False)
        )
        for example in with_labels(examples, self.table.name, self._label_file) if self._label_file else examples:
            self.counts.add(len(example.choices))
            yield example

    def label_of(self, example: ChoiceExample) -> int:
        """Return the index of the example's right choice, or `IGNORE` if it has no label."""
        if self.first_is_right:
            return 0
        return right_choice(example, self.formats) if has_label(example) else IGNORE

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
        label = next((record[name] for name in self._labels if name in record), None)
        written = [self._text(record, where), *(self._cell(text, f"{where}: a choice") for text in texts)]
        return ChoiceExample(
            where,
            example_id(record.get(self._id), number),
            self._text(record, where, strips=True),
            [text.strip() for text in written[1:]],
            [str(name).strip() for name in names] if len(names) == len(texts) else [],
            "" if label is None else str(label).strip(),
            is_numbered_from_1,
            written,
        )

    def _text(self, record: Record, where: str, strips: bool = False) -> str:
        """Return a row's text: the prompt with its columns filled in, or else the text columns, joined."""

        def cell(value: Any, name: str) -> str:
            text = self._cell(value, f"{where}: {name}")
            return text.strip() if strips else text

        if self._prompt is not None:
            return _PLACEHOLDER.sub(lambda found: cell(self._filling(record, found[1], where), found[1]), self._prompt)
        names = [name for name in self._texts if name in record] or self._texts
        return " ".join(cell(record.get(name), name) for name in names)

    def _column_and_index(self, placeholder: str) -> tuple[str, int | None]:
        """Split a placeholder such as "choices[0]" into its column and its index, which may be None."""
        name = placeholder.strip()
        found = _INDEX.search(name)
        if not found or column_name(name) in self.table.columns:
            return name, None
        return name[: found.start()], int(found[1])

    def _filling(self, record: Record, placeholder: str, where: str) -> Any:
        """Return the value that a placeholder of the prompt stands for."""
        name, index = self._column_and_index(placeholder)
        value = record.get(column_name(name))
        items = _texts_and_names(value)[0]
        if index is None:
            if items:
                raise UserError(
                    f"--prompt has {{{name}}}, which is a list at {where}. Name each item, as in "
                    f"'A. {{{name}[0]}}\\nB. {{{name}[1]}}'."
                )
            return value
        if index >= len(items):
            found = f"has {len(items)} items, counted from 0" if items else "is no list"
            raise UserError(f"--prompt has {{{placeholder}}}, and at {where}, {name} {found}. Change the prompt.")
        return items[index]

    def _cell(self, value: Any, where: str) -> str:
        """Return a field's text. White space around it is part of it in JSON, and only layout in a CSV or TSV file."""
        text = checked_text(value, where)
        return text.strip() if self.table.dialect else text


def preprocess_choices(cfg: RankingDataConfig, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
    """Read the tables of all splits, detect the format of their labels, and write the data folder."""
    inputs = required_input_files(cfg, out)
    if out.for_predicting and cfg.prompt is None and not cfg.text_column and PROMPT in out.earlier_assets:
        cfg = dataclasses.replace(cfg, prompt=out.earlier_assets[PROMPT].decode())
    if cfg.prompt is not None:
        out.add_asset(PROMPT, cfg.prompt.encode())
    label_files = iter(_label_files(cfg, inputs, out))
    splits = {
        split: [
            _Source(file, cfg, next(label_files, None), not split.startswith("test"), out.for_predicting)
            for file in files
        ]
        for split, files in inputs.items()
    }
    sources = list(itertools.chain(*splits.values()))
    surveys = [FormatSurvey(source.examples(itertools.count())) for source in sources]
    formats = [[cfg.label_format]] * len(sources) if cfg.label_format else choose_formats(surveys)
    for source, survey, own_formats in zip(sources, surveys, formats, strict=True):
        source.formats = own_formats
        if source.first_is_right:
            notice(f"{source.table.name}: the first choice of each row is taken as the right one.")
        elif survey.has_labels:
            notice(f"{source.table.name}: the labels are read as --label-format {' or '.join(own_formats)}.")

    def training_texts() -> Iterator[str]:
        for source in splits["train"]:
            for example in source.examples(itertools.count()):
                yield from (example.text, *example.choices)

    tokenizer = make_tokenizer(corpus_of(training_texts) if "train" in splits else None)
    out.use_tokenizer(tokenizer)
    if cfg.prompt is None and PROMPT in out.earlier_assets and not out.for_predicting:
        warn(
            f"{out.path} keeps its earlier --prompt {out.earlier_assets[PROMPT].decode()!r} for lmkit-predict, and the "
            "new splits are made without it. Give that flag again, or add --overwrite."
        )
    for split, own_sources in splits.items():
        _write(out, split, own_sources, tokenizer)


def _label_files(cfg: RankingDataConfig, inputs: dict[str, list[TextFile]], out: FolderWriter) -> list[TextFile]:
    """Return the files of `--label-file`. The tables of the test splits, which come last, may go without."""
    if cfg.label_file and out.for_predicting:
        raise UserError("lmkit-predict reads no labels. Drop --label-file.")
    files = named_files(cfg.label_file, cfg, out.scratch)
    tables = sum(map(len, inputs.values()))
    needed = sum(len(own) for split, own in inputs.items() if not split.startswith("test"))
    if files and len(files) not in (needed, tables):
        raise UserError(
            f"--label-file names {len(files)} files, and there are {tables} tables. Give one for each table, in the "
            "order of --trainpref, --validpref and --testpref."
        )
    return files


def _write(out: FolderWriter, split: str, sources: list[_Source], tokenizer: Tokenizer) -> None:
    """Encode and store a split, and print its size.

    If rows differ in their number of choices, the missing ones are stored as empty texts, and the side array
    SPLIT.choice_count holds each row's real number. A split for evaluation also keeps its texts as they are written,
    in SPLIT.text and SPLIT.choiceN_text, for `--zero-shot`.
    """
    counts = set().union(*(source.counts for source in sources))
    fewest, most = min(counts), max(counts)
    arrays: dict[str, Any] = {f"{split}.label": np.int64, f"{split}.id": np.uint8, split: None}
    arrays |= dict.fromkeys(f"{split}.choice{number}" for number in range(1, most + 1))
    if fewest < most:
        arrays[f"{split}.choice_count"] = np.int32
    numbers, empty, written = itertools.count(), Findings(), 0
    text_arrays = [f"{split}.text", *(f"{split}.choice{number}_text" for number in range(1, most + 1))]
    with (
        row_writers(out, arrays) as (labels, ids, *writers),
        row_writers(out, dict.fromkeys([] if split == "train" else text_arrays, np.uint8)) as text_writers,
    ):
        for source in sources:
            for example in source.examples(numbers):
                label = source.label_of(example)
                if label == IGNORE and not split.startswith("test"):
                    raise UserError(f"{example.where} has no label. Label it, or give the file as --testpref.")
                if (source.has_text and not example.text) or not all(example.choices):
                    empty.add("an empty text or choice", example.where)
                written += 1
                labels.add([label])
                ids.add(example.id)
                texts = [example.text, *example.choices]
                for writer, text in itertools.zip_longest(writers[: most + 1], texts, fillvalue=""):
                    writer.add(tokenizer.encode(as_one_line(text, tokenizer)))  # type: ignore[union-attr]
                for writer, text in zip(text_writers, [*example.written, *[""] * most], strict=False):
                    writer.add(text)
                if fewest < most:
                    writers[-1].add([len(example.choices)])
    how_many = f"{fewest} to {most}" if fewest < most else str(most)
    notice(f"{split}: {written:,} examples of {how_many} choices")
    empty.report(warn, f"{split} has examples with empty texts")


def _names(flag: str | None) -> list[str]:
    """Return the names that a flag lists."""
    return [name for name in split_listing(flag) if name]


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
