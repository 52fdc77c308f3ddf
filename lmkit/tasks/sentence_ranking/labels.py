"""Finding the choice that a label points at. A label may be a position, a letter, or a choice's name or text."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from lmkit.errors import UserError
from lmkit.messages import excerpt, warn

LabelFormat = Literal["name", "from-0", "from-1", "letter", "text"]


class ChoiceExample(NamedTuple):
    """One multiple-choice question, as read from a table. `where` is its location, for messages."""

    where: str
    id: str
    text: str
    choices: list[str]
    names: list[str]  # the choices' own labels, as in ARC and CommonsenseQA; empty if they have none
    label: str  # empty if the row has no label
    is_numbered_from_1: bool  # the choices are in columns such as option1 and option2
    written: list[str]  # the text and then the choices, with any white space that a JSON file has around them


def position(example: ChoiceExample, label_format: LabelFormat) -> int | None:
    """Return the index of the choice that the example's label means under this `--label-format`, or None if none."""
    label, count = example.label, len(example.choices)
    if label_format in ("name", "text"):
        known = example.names if label_format == "name" else example.choices
        return known.index(label) if label in known else None
    if label_format == "letter":
        index = ord(label.upper()) - ord("A") if re.fullmatch("[A-Za-z]", label) else -1
    else:
        number = _whole_number(label)
        index = -1 if number is None else number - (1 if label_format == "from-1" else 0)
    return index if 0 <= index < count else None


def has_label(example: ChoiceExample) -> bool:
    """Return whether the example has a label. Hugging Face's data sets mark a missing label by -1."""
    return bool(example.label) and (_whole_number(example.label) != -1 or example.label in example.choices)


class FormatSurvey:
    """Evidence about the format of a file's labels, from one pass over its examples.

    Attributes:
        fitting: The formats in which every label points at a choice.
        has_labels: Whether any example has a label.
        has_zero: Whether any label is 0, which suggests counting from 0.
        has_one: Whether any label is 1.
        has_last: Whether any label equals the number of choices, which suggests counting from 1.
        first_number: The first example whose label is a number.
    """

    def __init__(self, examples: Iterable[ChoiceExample]) -> None:
        self.fitting: set[LabelFormat] = {"name", "from-0", "from-1", "letter", "text"}
        self.has_labels = self.has_zero = self.has_one = self.has_last = False
        self.first_number: ChoiceExample | None = None
        for example in filter(has_label, examples):
            self.has_labels = True
            self.fitting = {each for each in self.fitting if position(example, each) is not None}
            if (number := _whole_number(example.label)) is not None:
                self.first_number = self.first_number or example
                self.has_zero |= number == 0
                self.has_one |= number == 1
                self.has_last |= number == len(example.choices)


def choose_formats(surveys: Sequence[FormatSurvey]) -> list[list[LabelFormat]]:
    """Return for each input file the values of `--label-format` that fit its labels, such as "letter" or "from-0".

    `surveys` has what was found in each file. Numeric labels count from 0 in all files, or from 1 in all.
    """
    counting = [survey for survey in surveys if not survey.fitting & {"name", "text"}]
    example = next((survey.first_number for survey in counting if survey.first_number), None)
    numbers: LabelFormat = "from-0"
    if example and not any(survey.has_zero for survey in counting):
        has_last = any(survey.has_last for survey in counting)
        if has_last and (example.is_numbered_from_1 or any(survey.has_one for survey in counting)):
            numbers = "from-1"
        elif example.is_numbered_from_1:
            raise _ambiguous(example, "from-0", "from-1")
        elif not has_last:
            warn(f"No label is 0, and they are counted from 0, as at {example.where}. See --label-format from-1.")
    candidates: list[LabelFormat] = [numbers, "letter", "text"]
    formats: list[list[LabelFormat]] = []
    for survey in surveys:
        fitting = [each for each in candidates if each in survey.fitting]
        # The choices' names take priority. If no format fits a whole file, each row may have its own format.
        if "name" in survey.fitting:
            formats.append(["name"])
        else:
            formats.append(fitting or ["name", *candidates])
    return formats


def right_choice(example: ChoiceExample, formats: Sequence[LabelFormat]) -> int:
    """Return the index of the correct choice, reading the example's label under each `--label-format` in `formats`.

    Raises a `UserError` if no format gives a choice, or if two give different ones.
    """
    found = {index: each for each in reversed(formats) if (index := position(example, each)) is not None}
    if len(found) > 1:
        raise _ambiguous(example, *list(found.values())[:2])
    if not found:
        raise UserError(
            f"{example.where}: the label {excerpt(example.label)} is none of the {len(example.choices)} choices "
            f"(read as --label-format {' or '.join(formats)}). Mend it, or if the choices are counted from 1, add "
            "--label-format from-1."
        )
    return next(iter(found))


def _ambiguous(example: ChoiceExample, *formats: LabelFormat) -> UserError:
    """Return the error for a label that means different choices under these values of `--label-format`."""
    readings = ""
    for label_format in formats:
        index = position(example, label_format)
        meaning = "no choice" if index is None else f"the choice {excerpt(example.choices[index])}"
        readings += f"\n  --label-format {label_format} takes it for {meaning}"
    return UserError(
        f"{example.where}: the label {excerpt(example.label)} is ambiguous. Add the flag that is right:{readings}"
    )


def _whole_number(label: str) -> int | None:
    """Return the whole number that a label is, or None. Spreadsheets also write 1 as 1.0, 1,0 or 1E+00."""
    if not re.fullmatch(r"-?\d{1,9}([.,]0{1,2})?(E\+0[0-2])?", label):
        return None
    return int(float(label.replace(",", ".")))
