"""The loss of a causal language model."""

from lmkit.criterions.base import TokenCriterion
from lmkit.registry import register_criterion


@register_criterion("cross_entropy")
class CrossEntropyCriterion(TokenCriterion):
    """The cross-entropy of each next token."""

    objective = "causal"
