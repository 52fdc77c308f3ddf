"""Reading each row's set of labels for `--multi-label`: from a list, a separated cell, or a column for each label."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lmkit.data.readers.table import TableFile
from lmkit.errors import UserError
from lmkit.messages import excerpt, notice, warn
from lmkit.tasks.sentence_prediction.labels import MAX_CLASSES, class_name, label_text

NO_LABEL = "-1"  # how test files say that a row's labels are not known

# In this order, since a name in "Arts, Crafts|Sport" may hold a comma, and hardly a bar.
_SEPARATORS = {"newline": "\n", "tab": "\t", "bar": "|", "semicolon": ";", "comma": ","}
_OTHER_SCRIPTS = "\u061b\u060c\u3001"  # the Arabic semicolon and comma, and the comma of Chinese and Japanese lists
_OTHER_SEPARATORS = {"space": " ", "none": ""}
_UNSURE_SEPARATORS = "/+&\u00b7\u30fb"  # these are as common inside a name as between two
# A spreadsheet saves true and false in its user's language.
_TRUE = "1 true yes wahr vrai verdadero verdadeiro vero waar prawda \u0438\u0441\u0442\u0438\u043d\u0430"
_FALSE = "0 false no falsch faux falso onwaar fa\u0142sz \u043b\u043e\u0436\u044c"
_MARKS = dict.fromkeys(_TRUE.split(), True) | dict.fromkeys(["", *_FALSE.split()], False)
_QUOTED = re.compile(r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')""")
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")
_SAMPLED_ROWS = 1000


def indicator_columns(table: TableFile, excluded: Sequence[str | None]) -> list[str]:
    """Return the columns whose first rows mostly hold 0 and 1, or true and false, if the table has several such.

    A stray value does not hide a column: it is reported with its line when the labels are read.
    """
    lead = dict.fromkeys((column for column in table.columns if column not in excluded), 0)  # of marks over others
    for _, record in itertools.islice(table.records(), _SAMPLED_ROWS):
        for column in lead:
            if mark := _mark(record.get(column)):
                lead[column] += 1 if mark in _MARKS or mark == NO_LABEL else -1
    columns = [column for column in lead if lead[column] > 0]
    return columns if len(columns) > 1 else []


def marked_labels(marks: Mapping[str, Any], where: str) -> list[str]:
    """Return the names whose value is 1 or true. `where` is the row's location, for error messages."""
    labels = []
    for name, value in marks.items():
        mark = _mark(value)
        if mark == NO_LABEL:
            return [NO_LABEL]
        if mark not in _MARKS:
            hint = (
                "If it means yes or no, replace it by 1 or 0. If it is a label's name, put each row's names into one "
                "cell, as in a;b, and name that column with --label-column."
            )
            if re.fullmatch(r"[01]?[.,]\d+", mark):
                hint = "Round the values."
            raise UserError(
                f"{where}: {name} is {excerpt(str(value))}, and a column for one label must hold 0 or 1. {hint} "
                "If this column holds no label, name the right ones with --label-column A,B,C."
            )
        if _MARKS[mark]:
            labels.append(class_name(label_text(name, where)))
    return labels


def _mark(value: Any) -> str:
    if value is None:
        return ""
    text = str(value).strip().lower()
    return class_name(re.sub(r"^(-?[01])(\.0*)?(e[-+]?0+)?$", r"\1", text))  # NumPy writes 1 as 1. or as 1.000e+00


class CellFormat:
    """How one cell holds a set of labels. It is found from the cells of all splits, so that they are read alike.

    Args:
        cells: Each row's location and the value of its label column.
        separator: The value of `--label-separator`, or None to detect it.
        known: The names of labels that are known beforehand. A cell that is such a name is not split.

    Attributes:
        separator: What stands between the labels of a cell that is not a list. It is empty if cells are not split.
        width: If every list has a 0 or a 1 for each label, the number of labels, and otherwise None.
    """

    def __init__(self, cells: Iterable[tuple[str, Any]], separator: str | None, known: Iterable[str]) -> None:
        self._known = set(known)
        texts: dict[str, str] = {}  # the cells that are not lists, each with its first location
        lengths = set()
        for where, value in cells:
            if (items := _list_items(value, where)) is not None:
                lengths.add(_count_of_marks(items))
            elif not isinstance(value, dict) and len(texts) < MAX_CLASSES:
                texts.setdefault(label_text(value, where), where)
        texts = {text: where for text, where in texts.items() if text and text not in self._known}
        self.separator = _detected_separator(texts) if separator is None else _named_separator(separator)
        lengths |= {_count_of_marks(self._split(text, where)) for text, where in texts.items()}
        lengths.discard(0)
        self.width = lengths.pop() if len(lengths) == 1 and 1 not in lengths else None
        if self.width:
            notice(f"Each row's labels are read as {self.width:,} marks of 0 or 1, one for each label.")

    def labels(self, value: Any, where: str) -> list[str]:
        """Return the labels in a cell. `where` is the row's location, for error messages."""
        if isinstance(value, dict):
            return marked_labels(value, where)
        items = _list_items(value, where)
        if items is None:
            items = self._split(label_text(value, where), where)
        if self.width:
            return marked_labels({str(index): item for index, item in enumerate(items)}, where)
        labels = [class_name(item) for item in items if item]
        if labels.count("0") > 1 or any(re.fullmatch(r"0\.\d+", label) for label in labels):
            raise UserError(
                f"{where}: {excerpt(', '.join(labels))} is no set of labels. List their names or ids, or give every "
                "row a list of the same length, with 0 or 1 for each label."
            )
        return labels

    def _split(self, text: str, where: str) -> list[str]:
        parts = text.split(self.separator) if self.separator and text not in self._known else [text]
        return [label for part in parts if (label := label_text(part, where))]


def _count_of_marks(items: Sequence[str]) -> int | None:
    """Return how many items there are if each is 0 or 1, and else None. A row that is not labelled has 0."""
    marks = set(map(_mark, items))
    if marks == {NO_LABEL}:
        return 0
    return len(items) if marks <= {"0", "1", "true", "false"} else None


def _list_items(value: Any, where: str) -> list[str] | None:
    """Return the items of a list, also of one that JSON, Python or NumPy has printed into a cell, or else None."""
    if isinstance(value, str):
        text = _NUMPY_SCALAR.sub(r"\1", value.strip())
        if text == "set()":
            return []
        if text[:1] + text[-1:] not in ("[]", "()", "{}") or text[0] in _QUOTED.sub("", text[1:]):
            return None
        value = _printed_items(text[1:-1], where)
    if not isinstance(value, list):
        return None
    if any(isinstance(item, list | dict) for item in value):
        raise UserError(f"{where}: the list of labels holds lists or objects. List only their names or ids.")
    return [label_text(item, where) for item in value]


def _printed_items(inner: str, where: str) -> Sequence[str]:
    """Split what stands between the brackets of a printed list. NumPy puts no commas there."""
    rest = _QUOTED.sub("", inner)
    if "..." in rest:
        raise UserError(f"{where}: the list of labels was shortened with '...' when it was saved. Save it as JSON.")
    if not rest.replace(",", "").strip():
        return [_unquoted(item) for item in _QUOTED.findall(inner)]
    if rest != inner and ":" in rest:
        raise UserError(f"{where}: the cell of labels holds a printed dict. Save the table as JSON Lines.")
    if all(re.fullmatch(r"[-\d.]+|True|False", word) for word in inner.split()):
        return inner.split()
    return [item for part in re.split("[,;|]", inner) if (item := part.strip(" '\""))]


def _unquoted(item: str) -> str:
    try:
        return str(json.loads(item))
    except ValueError:  # Python's quoting
        return re.sub(r"\\(['\"\\])", r"\1", item[1:-1])


def _named_separator(name: str) -> str:
    separator = (_SEPARATORS | _OTHER_SEPARATORS).get(name.lower(), name)
    if separator == name and (not name or name.isalnum()):
        names = ", ".join(_SEPARATORS | _OTHER_SEPARATORS)
        raise UserError(f"--label-separator is {name!r}, but must be {names}, or the separating characters.")
    return separator


def _detected_separator(texts: Mapping[str, str]) -> str:
    """Return the separator of the labels in these cells, and print it. `texts` has each cell's first location."""
    candidates = _SEPARATORS | {mark: mark for mark in _OTHER_SCRIPTS}
    present = {name: mark for name, mark in candidates.items() if any(mark in text for text in texts)}
    spaced = {text: text.split() for text in texts if " " in text}
    if present:
        name, *others = present
        for other in others:
            text = next(text for text in texts if present[other] in text)
            warn(f"{texts[text]}: the {other} in {excerpt(text)} is read as part of a name. See --label-separator.")
    elif any(all(word.isdigit() or word in texts for word in words) for words in spaced.values()):
        name = "space"
    elif spaced:
        text = next(iter(spaced))
        raise UserError(
            f"{texts[text]}: {excerpt(text)} may be one label or several. Add --label-separator space to split it, "
            "or --label-separator none to keep it whole."
        )
    else:
        for text, mark in itertools.product(texts, _UNSURE_SEPARATORS):
            if mark in text and any(part in texts for part in text.split(mark)):
                warn(f"{texts[text]}: {excerpt(text)} is read as one label. --label-separator '{mark}' splits it.")
                break
        return ""
    notice(f"Cells of labels are split with --label-separator {name}.")
    return _named_separator(name)
