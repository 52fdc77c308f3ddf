"""Warning of the ways in which an export that has passed its checks still predicts otherwise than lmkit does."""

from lmkit.data.dictionary import storable
from lmkit.data.tokenizers.sentencepiece import SPACE
from lmkit.messages import warn
from lmkit.tasks.base import Task
from lmkit.tasks.sentence_prediction.task import DEFAULT_THRESHOLD, SentencePredictionTask
from lmkit.tasks.token_classification.task import TokenClassificationTask

_BYTE_LEVEL_SPACE = "\u0120"


def warn_of_differences(task: Task) -> None:
    """Print a warning for each part of the task's predictions that a Hugging Face folder does not carry."""
    if isinstance(task, SentencePredictionTask) and task.cfg.threshold != DEFAULT_THRESHOLD:
        warn(
            f"The export does not record --threshold {task.cfg.threshold:g}, since transformers has no such setting. "
            "Give the flag again when lmkit opens the export, and compare a pipeline's scores with it yourself."
        )
    if isinstance(task, TokenClassificationTask) and _has_lone_spaces(task):
        warn(
            "This tokenizer can make a token of the space before a word. transformers' token-classification pipeline "
            "takes such a token for a word, although no tag was trained there, and may then find empty or broken "
            "entities. Use lmkit-predict on the export, or read each word's tag at its first token that is not a space."
        )


def _has_lone_spaces(task: Task) -> bool:
    """Return whether a space is a token of its own before some words, as it is before a rare character."""
    spaces = (SPACE, _BYTE_LEVEL_SPACE, storable(" "))
    return any(task.dictionary[token] in spaces for token in task.tokenizer.encode("a \u0294 \ua66e 7 \u9f98"))
