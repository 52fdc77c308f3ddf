"""The loss of a masked language model."""

from lmkit.criterions.base import TokenCriterion
from lmkit.registry import register_criterion


@register_criterion("masked_lm")
class MaskedLMCriterion(TokenCriterion):
    """The cross-entropy of the masked tokens."""

    objective = "masked"
