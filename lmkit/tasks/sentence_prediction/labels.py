"""The labels of sentence_prediction: deciding whether they are classes or numbers, and encoding them."""

import dataclasses
import functools
import math
import re
import unicodedata
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, Literal

from lmkit.config import option
from lmkit.config.fields import listing_option, split_listing
from lmkit.data.datasets.base import IGNORE
from lmkit.data.readers.findings import checked_text
from lmkit.data.readers.text import TextFile
from lmkit.errors import UserError
from lmkit.messages import excerpt, warn
from lmkit.ownership import note_input

LabelType = Literal["class", "number", "combination"]

MAX_CLASSES = 100_000
_FEW_LABELS = 100  # with at most this many different numbers, the labels may be codes of classes
REGRESSION_CLASSES = ["score"]  # the list of class names that marks a regression
_PLACEHOLDERS = ("-", "--", "?", "n/a", "na", "nan", "null")  # what data sets write where they have no label
_NAMES_OF_NUMBERS = ("score", "rating", "similarity")  # a column whose name ends like this holds numbers


@dataclasses.dataclass(kw_only=True)
class LabelConfig:
    """The options that say how the labels of `sentence_prediction` are read."""

    label_type: LabelType | None = option(
        None,
        "how to read the labels: class takes each label as the name of a class; number trains a regression; "
        "combination reads a label as a list, and makes each different set one class (default: number if the labels "
        "have decimals, else class)",
    )
    labels: str | None = listing_option(
        None,
        'the names of the classes in order, separated by commas; quote a name that holds a comma, as in "a, b". '
        "Or a file with one name on each line. With --multi-label, the data may hold their numbers, from 0 "
        "(default: the labels of the training data, sorted)",
    )
    regression_target: bool | None = option(
        None,
        "the same as --label-type number; --no-regression-target is the same as --label-type class",
        aliases=("regression",),
    )
    skip_label: list[str] = option(
        [], "leave out the rows that have this label, such as - or -1, and report their number; may be repeated"
    )
    multi_label: bool = option(
        False, "give each text a set of labels, from a list, from a separated cell, or from a 0/1 column for each label"
    )
    label_separator: str | None = option(
        None,
        "with --multi-label, what separates the labels in a cell: comma, semicolon, bar, newline, space, tab, none, "
        "or the characters themselves (default: detected)",
    )

    def given_names(self) -> list[str]:
        """Return the names of the classes that `--labels` lists, or that the file which it names does."""
        if not self.labels:
            return []
        names = split_listing(self.labels)
        if len(names) == 1:  # one class is too few, so this is a file
            names = _names_in(Path(self.labels).expanduser())
        return [name for written in names if (name := class_name(label_text(written, "--labels")))]

    def given_type(self) -> LabelType | None:
        """Return the type of label that the flags ask for, or None if they leave it open."""
        asked: dict[str, LabelType] = {}
        if self.label_type:
            asked[f"--label-type {self.label_type}"] = self.label_type
        if self.regression_target is not None:
            flag = "--regression-target" if self.regression_target else "--no-regression-target"
            asked[flag] = "number" if self.regression_target else "class"
        if self.labels:
            asked["--labels"] = "class"
        if self.multi_label:
            asked["--multi-label"] = "class"
        elif self.label_separator is not None:
            raise UserError("--label-separator is for rows that have several labels. Add --multi-label.")
        if len(set(asked.values())) > 1:
            raise UserError(f"{' and '.join(asked)} contradict each other. Keep one.")
        return next(iter(asked.values()), None)


def _names_in(path: Path) -> list[str]:
    """Read a file that has the name of one class on each line."""
    if not path.is_file():
        raise UserError(f"--labels {path} is not a file. Name one, or list at least two classes, separated by commas.")
    note_input(path)
    lines = [line.strip() for _, line in TextFile(path).lines()]
    while lines and not lines[-1]:
        lines.pop()
    seen = set()
    for number, line in enumerate(lines, 1):
        if not line or "\t" in line or line in seen:
            raise UserError(f"{path}, line {number} is {excerpt(line)}. Each line must hold the name of another class.")
        seen.add(line)
    return lines


def label_text(value: Any, where: str) -> str:
    """Return the value of a table's label column as text: "" for None, and "[a, b]" for a list of several.

    `where` is the value's location in its file, for error messages.
    """
    if isinstance(value, list):
        items = [label_text(item, where) for item in value]
        return items[0] if len(items) == 1 else f"[{', '.join(items)}]"
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).lower()
    return unicodedata.normalize("NFKC", checked_text(value, f"{where}: the label")).strip()


def class_name(label: str) -> str:
    """Return a label with one spelling for whole numbers: 1.0 and 1,0, which spreadsheets write, become 1."""
    return re.sub(r"^([-+]?\d+)[.,]0{1,2}$", r"\1", label)


class LabelSurvey:
    """The distinct labels in the input files, each with the file and line where it first occurs.

    Once it holds more than `MAX_CLASSES` labels, it ignores new ones.
    """

    def __init__(self) -> None:
        self.places: dict[str, str] = {}
        self.columns: set[str] = set()  # the names of the columns that the labels come from
        self.order: list[str] = []  # all labels, if the layout of the table lists them, as a column for each does

    def add(self, label: str, where: str) -> None:
        """Record a label and its location, unless the label is empty or already known."""
        if label and label not in self.places and len(self.places) <= MAX_CLASSES:
            self.places[label] = where

    def likely_type(self) -> LabelType:
        """Guess whether the labels are classes or numbers. Raises a `UserError` if an example seems to have several."""
        numbers = [number for number in map(_number, self.places) if math.isfinite(number)]
        if several := self._with_several_labels():
            as_numbers = ""
            if math.isfinite(_number(several)):
                as_numbers = "\n  --label-type number (or --regression-target) reads the comma as a decimal point"
            raise UserError(
                f"{self.places[several]}: rows seem to have several labels, as in {excerpt(several)}. Add the flag "
                "that is right:"
                "\n  --multi-label predicts any number of labels for each text"
                "\n  --label-type combination takes each set of labels as one class, whatever their order"
                f"\n  --label-type class (or --no-regression-target) takes each label as it is written{as_numbers}"
            )
        # A stray "n/a" among decimals must not turn each number into a class; it is reported as a bad number.
        has_decimals = any(not number.is_integer() for number in numbers)
        if not has_decimals or 2 * len(numbers) < len(self.places):
            return "class"
        spellings: dict[float, str] = {}
        for label in self.places:
            number = _number(label)
            other = spellings.setdefault(number, label)
            if other != label and not number.is_integer() and len(self.places) <= _FEW_LABELS:
                warn(
                    f"{self.places[label]}: the labels {other} and {label} are read as the same number. "
                    "If they are the codes of classes, add --label-type class."
                )
                break
        return "number"

    def include_rare(self, other: "LabelSurvey", split: str) -> None:
        """Add the labels that only another split has, with a warning, unless they are most of that split's."""
        new = {label: where for label, where in other.places.items() if label not in self.places}
        if new and 2 * len(new) <= len(other.places):
            warn(
                f"{next(iter(new.values()))}: {split} has labels that the training data lacks, so the model cannot "
                f"learn them: {excerpt(', '.join(new), 200)}."
            )
            self.places |= new

    def check_commas(self) -> None:
        """Raise a `UserError` for numbers such as 1,234, unless another label shows that the comma is decimal."""
        commas = [label for label in self.places if "," in label]
        if commas and all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", label) for label in commas):
            raise UserError(
                f"{self.places[commas[0]]}: {commas[0]} may have decimals or thousands. Write numbers as in 1234.5."
            )

    def _with_several_labels(self) -> str | None:
        """Return a label that seems to be a list of labels, if there is one."""
        if "[]" in self.places:
            return "[]"
        lists = {label: parts for label in self.places if len(parts := _parts(label)) > 1}
        if not lists or self._has_decimal_commas(lists):
            return None
        labels_with: dict[str, int] = {}  # for each part, the number of labels that have it
        for part in (part for label in self.places for part in set(_parts(label))):
            labels_with[part] = labels_with.get(part, 0) + 1
        seen_sets = set()
        for label, parts in lists.items():
            if label.startswith("[") or all(part.isdigit() for part in parts):
                return label
            if re.search("[,;|]", label):
                # The name of one class may hold a comma, but its words then seldom turn up in other labels.
                is_list = "labels" in self.columns or any(labels_with[part] > 1 for part in parts)
            else:  # parts separated by spaces: "very good" is one label, even if "good" is another
                is_list = all(part in self.places for part in parts) or frozenset(parts) in seen_sets
            if is_list:
                return label
            seen_sets.add(frozenset(parts))
        return None

    def _has_decimal_commas(self, lists: Collection[str]) -> bool:
        """Return whether labels that look like lists, such as 3,5, are numbers with a decimal comma."""
        if not all(re.fullmatch(r"[-+\u2212]?\d+,\d+", label) for label in lists):
            return False
        # A list of ids has no sign, no leading zero, and no id twice.
        no_list = any(re.fullmatch(r"\D.*|\d+,0\d+|(\d+),\1", label) for label in lists)
        whole_numbers = all(label.endswith(",0") for label in self.places)
        return no_list or whole_numbers or all(column.endswith(_NAMES_OF_NUMBERS) for column in self.columns)


class LabelEncoder:
    """Converts a label's text into the value that is stored: the index of its class, or its number in a regression."""

    def __init__(self, label_type: LabelType, classes: list[str], multi_label: bool = False) -> None:
        self.label_type, self.classes, self.multi_label = label_type, classes, multi_label
        self.unlabelled = math.nan if label_type == "number" else IGNORE
        self._numbers = {name: number for number, name in enumerate(classes)}
        self.encode = functools.lru_cache(4096)(self._encode)

    def accept_ids(self) -> None:
        """Let the data give a class by its number, from 0, unless some class has a number as its name."""
        if not any(name.isdigit() for name in self.classes):
            self._numbers |= {str(number): number for number in range(len(self.classes))}

    @classmethod
    def of(cls, cfg: LabelConfig, survey: LabelSurvey, label_type: LabelType) -> "LabelEncoder":
        """Return a label encoder for the classes in `--labels`, or else for those found in the data (`survey`).

        If `label_type` is "number", the encoder is for a regression, and has no classes.
        """
        if label_type == "number":
            return cls(label_type, REGRESSION_CLASSES)
        if cfg.labels:
            places = dict.fromkeys(cfg.given_names(), "--labels")
        elif survey.order:
            places = dict.fromkeys(survey.order, "The header")
        else:
            places = {_name(label, label_type, where): where for label, where in reversed(survey.places.items())}
            _warn_of_placeholders(places)
        names = list(places) if cfg.labels or survey.order else _sorted(places)
        if not 2 <= len(names) <= MAX_CLASSES:
            found = f"over {MAX_CLASSES:,}" if len(names) > MAX_CLASSES else len(names)
            raise UserError(f"The data has {found} classes, and needs from 2 to {MAX_CLASSES:,}. See --labels.")
        spellings: dict[str, str] = {}
        for name in names:
            if (other := spellings.setdefault(name.casefold(), name)) != name:
                raise UserError(
                    f"{places[name]}: the labels {other!r} and {name!r} differ only in case. Use one spelling."
                )
            if (bare := name.rstrip(".!")) != name and bare in places:
                warn(f"{places[name]}: the labels {name!r} and {bare!r} become two classes. Did you mean one?")
        return cls(label_type, names, cfg.multi_label)

    def _encode(self, label: str) -> float | None:
        """Return the value to store, or None if the label is not a number or not one of the classes."""
        if self.label_type == "number":
            number = _number(label)
            return number if math.isfinite(number) else None
        return self._numbers.get(_name(label, self.label_type, "A row"))

    def __str__(self) -> str:
        if self.label_type == "number":
            return "a number (--label-type number)"
        names = excerpt(" | ".join(self.classes), 200)
        if self.multi_label:
            return f"any set of {len(self.classes):,} classes (--multi-label): {names}"
        return f"one of {len(self.classes):,} classes (--label-type {self.label_type}): {names}"


def _name(label: str, label_type: LabelType, where: str) -> str:
    """Return the class name for a label. With `--label-type combination`, the label "b,a" is a set named "a,b"."""
    if label_type != "combination":
        return class_name(label)
    parts = _parts(label)
    if len(set(parts)) < len(parts):
        raise UserError(f"{where}: {excerpt(label)} has a label twice, so it is no set. Use --label-type class.")
    return ",".join(_sorted(parts)) or "[]"


def _parts(label: str) -> list[str]:
    """Split a label that may be a list: at commas, semicolons and bars, or at spaces if it has none of those."""
    inner = label[1:-1] if label.startswith("[") and label.endswith("]") else label
    parts = re.split("[,;|]", inner) if re.search("[,;|]", inner) else inner.split()
    return [stripped for part in parts if (stripped := part.strip(" '\""))]


def _sorted(names: Iterable[str]) -> list[str]:
    """Sort names by value if all are numbers, and otherwise alphabetically."""
    names = sorted(names)
    return sorted(names, key=_number) if all(math.isfinite(_number(name)) for name in names) else names


def _number(text: str) -> float:
    """Parse a number, which may have a decimal comma. Return NaN if the text is no number."""
    try:
        return math.nan if "_" in text else float(text.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return math.nan


def _warn_of_placeholders(places: dict[str, str]) -> None:
    """Warn of each class that may stand for a missing label. `places` has each class's first location."""
    numbers = {name for name in places if math.isfinite(_number(name))}
    suspects = [name for name in places if name.casefold() in _PLACEHOLDERS and "+" not in places]
    if "-1" in places and not places.keys() <= {"-1", "0", "1", "+1"}:
        if not any(_number(name) < -1 for name in numbers):
            suspects.append("-1")
    if len(numbers) >= 2 and not any("," in name for name in places):  # a word among numbers
        suspects += sorted(places.keys() - numbers - set(suspects))[:1]
    for name in suspects:
        warn(
            f"{places[name]}: the label {name!r} becomes a class of its own. If it means that a row has no label, "
            f"leave such rows out with --skip-label={name if re.fullmatch(r'[-/A-Za-z0-9]+', name) else repr(name)}"
        )
