"""Preprocessing for sentence_ranking: a text, its choices, and which of them is right."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lmkit.data.corpus import corpus_of
from lmkit.data.dataset import IGNORE
from lmkit.data.findings import checked_text
from lmkit.data.folder_writer import FolderWriter
from lmkit.data.inputs import FilesConfig, input_files
from lmkit.data.offsets import as_one_line
from lmkit.data.table import read_table
from lmkit.data.tokenizers import TokenizerFactory
from lmkit.errors import UserError
from lmkit.messages import excerpt, notice

_TEXTS = ("context", "passage", "article", "premise", "text", "sentence", "question")
_LISTS, _LABELS = ("choices", "options", "endings"), ("label", "answerkey", "answer")
_CHOICE = re.compile(r"(?:choice|option|ending)(\d{1,3}|[a-z])|[a-h]")


@dataclasses.dataclass
class RankingDataConfig(FilesConfig):
    """Input and output: a table with a context or a question, choices, and a label (from 0, or a letter)"""


class _Example(NamedTuple):
    where: str
    id: str
    text: str
    choices: list[str]
    label: int


def preprocess_choices(cfg: RankingDataConfig, make_tokenizer: TokenizerFactory, out: FolderWriter) -> None:
    splits: dict[str, list[_Example]] = {}
    for split, files in input_files(cfg, out.scratch).items():
        examples = splits[split] = []
        for file in files:
            for line, row in read_table(
                file, lambda columns: bool(set(_TEXTS) & set(columns)) and len(columns) > 1
            ).rows:
                examples.append(_example(row, f"{file.name}, line {line}", len(examples), not out.for_predicting))
        for each in examples:
            if len(each.choices) != len(examples[0].choices):
                raise UserError(
                    f"{each.where} has {len(each.choices)} choices, and {examples[0].where} has another number."
                )
            if each.label == IGNORE and not split.startswith("test"):
                raise UserError(f"{each.where} has no label. Label it, or give the file as --testpref.")
    if not splits:
        raise UserError("There is nothing to read. Give --trainpref FILE, and --validpref FILE to validate.")
    texts = [text for each in splits.get("train", []) for text in (each.text, *each.choices)]
    out.use_tokenizer(tokenizer := make_tokenizer(corpus_of(lambda: texts) if texts else None))
    for split, examples in splits.items():
        out.add_rows(split, (tokenizer.encode(as_one_line(each.text, tokenizer)) for each in examples))
        for number in range(len(examples[0].choices)):
            choices = (tokenizer.encode(as_one_line(each.choices[number], tokenizer)) for each in examples)
            out.add_rows(f"{split}.choice{number + 1}", choices)
        out.add_rows(f"{split}.label", (each.label for each in examples), np.int64)
        out.add_rows(f"{split}.id", (each.id for each in examples), np.uint8)
        notice(f"{split}: {len(examples):,} examples of {len(examples[0].choices)} choices")


def _example(row: Mapping[str, Any], where: str, number: int, labelled: bool) -> _Example:
    if isinstance(row.get("question"), dict):  # CommonsenseQA
        row = {**row, "question": row["question"].get("stem"), "choices": row["question"].get("choices")}
    listed = next((row[name] for name in _LISTS if name in row), None)
    listed = listed.get("text") if isinstance(listed, dict) else listed
    listed = listed or [value for name, value in row.items() if _CHOICE.fullmatch(name)]
    parts = [checked_text(row[name], f"{where}: {name}").strip() for name in _TEXTS if name in row]
    if not parts or not isinstance(listed, list) or len(listed) < 2:
        raise UserError(f"{where} needs a context or a question, and a list `choices` or columns choice1, choice2, ...")
    choices = [checked_text(c.get("text") if isinstance(c, dict) else c, f"{where}: a choice").strip() for c in listed]
    label = next((row[name] for name in _LABELS if name in row), None) if labelled else None
    return _Example(where, str(row.get("id", number)), " ".join(parts), choices, _label(label, choices, where))


def _label(value: Any, choices: Sequence[str], where: str) -> int:
    text = re.sub(r"^(\d+)[.,]0$", r"\1", "" if value is None else str(value).strip())
    names = {"": IGNORE, "-1": IGNORE} | {choice: number for number, choice in enumerate(choices) if choice}
    for number in range(len(choices)):
        names |= dict.fromkeys([str(number), *[chr(65 + number), chr(97 + number)] * (number < 26)], number)
    if text not in names:
        raise UserError(f"{where}: the label {excerpt(text)} is none of the {len(choices)} choices. Count them from 0.")
    return names[text]
