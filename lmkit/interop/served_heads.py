"""Refusing to predict with a model whose head is not the one that its task reads."""

from lmkit.errors import UserError
from lmkit.models.heads import LABELS
from lmkit.models.language_model import LanguageModel
from lmkit.tasks.base import Task
from lmkit.tasks.language_modeling import LanguageModelingTask
from lmkit.tasks.masked_lm import MaskingTask
from lmkit.tasks.span_qa.task import SpanQATask
from lmkit.tasks.token_classification.task import TokenClassificationTask
from lmkit.training.loaded import LoadedModel


def require_served_head(loaded: LoadedModel) -> None:
    """Raise a `UserError` if the model lacks the output head that its task needs for predicting.

    This happens to an imported multiple-choice model, for example, which gets its family's pretraining task.
    """
    if not isinstance(loaded.model, LanguageModel):
        return
    task, heads, source = loaded.task, loaded.task.heads, loaded.checkpoint.source
    if isinstance(task, SpanQATask):
        is_served = heads.predicts_spans
    elif isinstance(task, TokenClassificationTask):
        is_served = 0 < heads.token_classes == len(task.tagset)
    elif _predicts_from_the_vocabulary(type(task)):
        is_served = heads.vocabulary and not heads.classes and not heads.token_classes
    else:
        return
    if is_served:
        return
    if heads.token_classes and not heads.predicts_spans:
        if LABELS in task.assets:
            raise UserError(f"{source} is a token classifier. Predict with --task token_classification.")
        raise UserError(
            f"{source} is a token classifier whose tags have no names. In Python, "
            "lmkit.load(MODEL).log_probs(text) gives the log-probabilities of each token's classes."
        )
    raise UserError(
        f"{source} has no head that --task {loaded.cfg.names['task']} can predict with. Fine-tune it with "
        "lmkit-train --finetune-from-model, or get its features with lmkit.load(MODEL).extract_features(text)."
    )


def _predicts_from_the_vocabulary(task_class: type[Task]) -> bool:
    """Return whether the task makes its predictions as the built-in masked or causal language modelling task does."""
    built_in = (MaskingTask.predict_line, LanguageModelingTask.predict_line)
    return task_class.predict is Task.predict and task_class.predict_line in built_in
