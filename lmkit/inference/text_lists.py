"""Checking the argument of a method that takes a list of texts."""

from collections.abc import Mapping

from lmkit.errors import UserError


def refuse_table(texts: object, method: str) -> None:
    """Raise a `UserError` for a dict or a data frame, since looping over it gives its keys in place of its texts."""
    if isinstance(texts, Mapping) or hasattr(texts, "columns"):
        raise UserError(
            f"{method} takes a text or a list of texts, not a {type(texts).__name__}. Give one column, as in "
            "list(table['text']), or a dict's values()."
        )
