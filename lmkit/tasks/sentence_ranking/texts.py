"""Reading a data folder's questions and choices as texts, which any model's tokenizer can encode."""

import itertools
import re
from typing import NamedTuple

from lmkit.data.dictionary import Dictionary
from lmkit.data.storage.folder import DataFolder
from lmkit.errors import UserError
from lmkit.messages import notice, warn

_BLANK = re.compile(r"(?<!\w)_+(?!\w)")
_SURVEYED = 200  # the first questions, from which a split's layout is judged


class Question(NamedTuple):
    """A stored example. `label` is the index of the right choice, or `IGNORE` if that is not known."""

    id: str
    text: str
    choices: list[str]
    label: int


def choice_arrays(folder: DataFolder, split: str) -> list[str]:
    """Return the names of the arrays that hold a split's choices, such as train.choice1 and train.choice2."""
    return list(itertools.takewhile(folder.has, (f"{split}.choice{number}" for number in itertools.count(1))))


class Questions:
    """The examples of a split that `lmkit-preprocess --task sentence_ranking` has written.

    A training split, or any split of the first release, holds only token ids, which are then decoded.

    Args:
        folder: The data folder.
        split: The name of the split.
        dictionary: The dictionary of the model that will score the texts.
    """

    def __init__(self, folder: DataFolder, split: str, dictionary: Dictionary) -> None:
        ids = folder.open(split)
        names = choice_arrays(folder, split)
        if len(names) < 2:
            raise UserError(f"{folder.path} has no choices. Make it with lmkit-preprocess --task sentence_ranking.")
        self._ids, self.labels = folder.open(f"{split}.id"), folder.open(f"{split}.label").read(0, len(ids))
        self._counts = folder.open(f"{split}.choice_count") if folder.has(f"{split}.choice_count") else None
        if folder.has(f"{split}.text"):
            self._tokenizer = None
            self._arrays = [folder.open(f"{split}.text"), *(folder.open(f"{name}_text") for name in names)]
            return
        self._tokenizer, self._arrays = folder.tokenizer(), [ids, *map(folder.open, names)]
        symbols = self._tokenizer.dictionary.symbols
        hint = "run lmkit-preprocess again, with the file as --validpref or --testpref"
        if dictionary.symbols[: len(symbols)] != symbols:
            raise UserError(f"{folder.path}: {split} holds no texts, only the ids of another tokenizer. So {hint}.")
        notice(f"{folder.path}: {split} holds only ids, which are decoded. To score the texts as written, {hint}.")

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Question:
        arrays = self._arrays if self._counts is None else self._arrays[: 1 + self._counts[index][0]]
        if self._tokenizer is None:
            text, *choices = (array.text(index) for array in arrays)
        else:
            text, *choices = (self._tokenizer.decode(array[index].tolist()) for array in arrays)
        return Question(self._ids.text(index), text, choices, int(self.labels[index]))


def warn_of_unfit_texts(questions: Questions, name: str) -> None:
    """Warn if the texts are not ones that a choice continues, as in WinoGrande and COPA. `name` is their source."""
    texts = [questions[index].text for index in range(min(len(questions), _SURVEYED))]
    if 2 * sum(bool(_BLANK.search(text)) for text in texts) > len(texts):
        warn(
            f"{name}: the texts have a blank (_), which --zero-shot does not fill: it scores each choice after the "
            "whole text. Write the filled sentences as the choices, with --prompt '', or use lmkit-harness."
        )
    elif texts and all(text.rstrip().endswith((" cause", " effect")) for text in texts):
        warn(
            f"{name}: every text ends in the word 'cause' or 'effect', as in COPA, and each choice is scored right "
            "after that word. Word the question with --prompt, as in '{premise} What was the {question}?', or use "
            "lmkit-harness."
        )
