"""Preprocessing for sentence_prediction: from tables with named columns to texts, labels and ids."""

import dataclasses
import json
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lmkit.config import option
from lmkit.data.corpus import corpus_of
from lmkit.data.dataset import IGNORE
from lmkit.data.findings import checked_text, listing
from lmkit.data.folder_writer import FolderWriter
from lmkit.data.inputs import FilesConfig, input_files
from lmkit.data.offsets import as_one_line
from lmkit.data.table import Table, column_name, read_table
from lmkit.data.text import TextFile
from lmkit.data.tokenizers import TokenizerFactory
from lmkit.errors import UserError, suggestion
from lmkit.messages import excerpt, notice, warn
from lmkit.models.heads import LABELS

COLUMNS = "columns.json"  # the asset that remembers the columns of the training data

_IDS = ("id", "idx", "index", "guid", "uid", "pairid")
_LABELS = (
    "label",
    "goldlabel",
    "labels",
    "class",
    "target",
    "score",
    "isduplicate",
    "quality",
    "category",
    "sentiment",
)
_TEXTS = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence")),
    *(("text1", "text2"), ("texta", "textb"), ("text", "textpair"), ("#1string", "#2string"), ("sentence",), ("text",)),
)
_MOST_CLASSES = 100_000


@dataclasses.dataclass
class SentenceDataConfig(FilesConfig):
    """Input and output: TSV, CSV or JSON Lines with named columns. Usual names are found without a flag."""

    text_column: str | None = option(None, "the column of the text", aliases=("text_key",))
    pair_column: str | None = option(None, "the column of a second text", aliases=("text_pair_column",))
    label_column: str | None = option(None, "the column of the class or the number", aliases=("label_key",))
    id_column: str | None = option(None, "the column that names an example (default: id, idx or index, or its number)")
    labels: str | None = option(None, "the classes in their order, separated by commas (default: sorted)")
    regression_target: bool | None = option(
        None, "the label is a number to predict (default: if labels have decimals)", aliases=("regression",)
    )


class _Example(NamedTuple):
    where: str
    id: str
    texts: list[str]
    label: str | None


def preprocess_sentences(cfg: SentenceDataConfig, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
    files = input_files(cfg, out.scratch)
    if not files:
        raise UserError("There is nothing to read. Give --trainpref FILE, and --validpref FILE to validate.")
    remembered = json.loads(out.earlier_assets.get(COLUMNS, b"[]"))
    splits: dict[str, list[_Example]] = {}
    for split, group in files.items():
        splits[split] = []
        for file in group:
            remembered, examples = _read(file, cfg, remembered, split, len(splits[split]))
            splits[split] += [example._replace(label=None) for example in examples] if out.for_predicting else examples
    train = splits.get("train", [])
    tokenizer = make_tokenizer(corpus_of(lambda: (text for each in train for text in each.texts)) if train else None)
    out.use_tokenizer(tokenizer)
    earlier = json.loads(out.earlier_assets[LABELS]) if LABELS in out.earlier_assets else None
    earlier = earlier or (["0", "1"] if out.for_predicting else None)
    classes = earlier or _classes(cfg, train or [example for examples in splits.values() for example in examples])
    out.add_asset(LABELS, json.dumps(classes).encode())
    out.add_asset(COLUMNS, json.dumps(remembered).encode())
    for split, examples in splits.items():
        labels = _numbers(examples) if len(classes) == 1 else _class_numbers(examples, classes, split)
        out.add_rows(f"{split}.label", labels, np.float64 if len(classes) == 1 else np.int64)
        out.add_rows(f"{split}.id", (example.id for example in examples), np.uint8)
        for number, name in enumerate([split, f"{split}.pair"][: len(remembered)]):
            out.add_rows(
                name, (tokenizer.encode(as_one_line(example.texts[number], tokenizer)) for example in examples)
            )
        unlabelled = sum(example.label is None for example in examples)
        notice(f"{split}: {len(examples):,} examples" + f", {unlabelled:,} without a label" * bool(unlabelled))
        if empty := [example.where for example in examples if not all(example.texts)]:
            warn(f"{split}: {len(empty):,} examples have an empty text, as at {empty[0]}.")
    kind = "a number" if len(classes) == 1 else f"one of {len(classes)} classes: {excerpt(', '.join(classes), 200)}"
    notice(f"From {' and '.join(remembered)}, predict {kind}.")


def _read(
    file: TextFile, cfg: SentenceDataConfig, remembered: list[str], split: str, before: int
) -> tuple[list[str], list[_Example]]:
    named = [column_name(name) for name in (cfg.text_column, cfg.pair_column) if name]
    label_names = [column_name(cfg.label_column)] if cfg.label_column else _LABELS

    def text_columns(columns: Sequence[str]) -> list[str] | None:
        choices = [named] if named else [remembered, *_TEXTS]
        return next((list(names) for names in choices if names and set(names) <= set(columns)), None)

    table = read_table(
        file, lambda columns: bool(text_columns(columns) or (len(columns) > 1 and set(label_names) & set(columns)))
    )
    label = next((name for name in label_names if name in table.columns), None)
    identifier = column_name(cfg.id_column) if cfg.id_column else next((n for n in _IDS if n in table.columns), None)
    others = [name for name in table.columns if name not in (label, identifier)]
    texts = text_columns(table.columns) or named or (others if label and len(others) == 1 else None)
    needs_label = not split.startswith("test")
    for flag, names in (
        ("--text-column", texts or [""]),
        ("--label-column", [label or label_names[0]] * needs_label),
        ("--id-column", [identifier] * bool(identifier)),
    ):
        for name in (name for name in names if name not in table.columns):
            raise UserError(_no_column(table, flag, name or ""))
    if remembered and len(remembered) != len(texts or ()):
        raise UserError(
            f"{table.name} has {len(texts or ())} texts a row, and the other data {len(remembered)}. See --pair-column."
        )
    examples = []
    for number, (line, row) in enumerate(table.rows, before):
        name = str(row.get(identifier or "", number))
        where = f"{table.name}, line {line} (id {name})"
        values = [checked_text(row.get(column), f"{where}: {column}").strip() for column in texts or ()]
        examples.append(_Example(where, name, values, _label(row.get(label or ""), where)))
    if unlabelled := [example.where for example in examples if example.label is None and needs_label]:
        raise UserError(f"Examples have no label:{listing(unlabelled)}Label them, or give the file as --testpref.")
    return remembered or texts or [], examples


def _no_column(table: Table, flag: str, name: str) -> str:
    wanted = f"no column {name!r}.{suggestion(name, table.columns)}" if name else "no column that is plainly the text."
    return f"{table.name} has {wanted} Its header has: {excerpt(', '.join(table.columns), 200)}. Name one with {flag}."


def _label(value: Any, where: str) -> str | None:
    """One spelling for a whole number, which spreadsheets also write as 1.0."""
    text = (
        ""
        if value is None
        else str(value).lower()
        if isinstance(value, bool)
        else checked_text(value, f"{where}: the label")
    )
    return re.sub(r"^([-+]?\d+)[.,]0{1,2}$", r"\1", unicodedata.normalize("NFKC", text).strip()) or None


def _classes(cfg: SentenceDataConfig, examples: list[_Example]) -> list[str]:
    """Their names in order. A regression has the one name `score`."""
    if cfg.labels:
        names = list(dict.fromkeys(filter(None, (_label(name, "--labels") for name in cfg.labels.split(",")))))
    else:
        names = sorted({example.label for example in examples if example.label is not None})
    numbers = [number for number in map(_number, names) if math.isfinite(number)]
    numeric = len(numbers) == len(names)
    # A stray "n/a" among decimals must not turn each number into a class; it is reported as a bad number.
    decimals = 2 * len(numbers) >= len(names) and any(not number.is_integer() for number in numbers)
    if cfg.regression_target or (cfg.regression_target is None and decimals and not cfg.labels):
        return ["score"]
    if not 2 <= len(names) <= _MOST_CLASSES:
        raise UserError(f"The data has {len(names):,} classes, and needs from 2 to {_MOST_CLASSES:,}. See --labels.")
    if len(numbers) >= 2 and not numeric and not cfg.labels:
        stray = next(example for example in examples if example.label and not math.isfinite(_number(example.label)))
        warn(f"{stray.where}: the label {stray.label!r} stands among numbers, and becomes a class of its own.")
    if len(folded := {name.casefold(): name for name in names}) < len(names):
        name = next(name for name in names if folded[name.casefold()] != name)
        raise UserError(f"The labels {name!r} and {folded[name.casefold()]!r} differ only in case. Use one spelling.")
    return sorted(names, key=_number) if numeric and not cfg.labels else names


def _number(text: str) -> float:
    try:
        return float(text.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return math.nan


def _numbers(examples: list[_Example]) -> list[float]:
    labelled = [(example.where, example.label) for example in examples if example.label is not None]
    commas = [(where, label) for where, label in labelled if "," in label]
    bad = [f"{where}: {excerpt(label)}" for where, label in labelled if not math.isfinite(_number(label))]
    if commas and all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", label) for _, label in commas):
        bad += [f"{where}: {label} may have decimals or thousands" for where, label in commas]
    if bad:
        raise UserError(f"Labels are not plain numbers:{listing(bad)}Write them as in 1234.5.")
    return [math.nan if example.label is None else _number(example.label) for example in examples]


def _class_numbers(examples: list[_Example], classes: list[str], split: str) -> list[int]:
    """A test split may mark "no label" by -1, as Hugging Face's data sets do."""
    blank: dict[str | None, int] = {None: IGNORE, **({"-1": IGNORE} if split.startswith("test") else {})}
    numbers = blank | {name: number for number, name in enumerate(classes)}
    if unknown := [
        f"{example.where}: {excerpt(example.label or '')}" for example in examples if example.label not in numbers
    ]:
        raise UserError(
            f"Labels are not among the classes {excerpt(', '.join(classes), 200)}:{listing(unknown)}"
            "Mend them, or list all classes with --labels."
        )
    return [numbers[example.label] for example in examples]
