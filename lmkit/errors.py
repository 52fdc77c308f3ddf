"""The errors that commands report without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UserError(ValueError):
    """A mistake in the input. Its message says what is wrong, where, and what to do. Commands exit 2."""


class RunError(RuntimeError):
    """A run that was set up correctly cannot go on: a full disk, a diverged model. Commands exit 1."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a mistyped word, or nothing."""
    choices = sorted(choices)
    close = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.7)
    close = close or [choice for choice in choices if len(word) > 3 and word in choice]
    return f" Did you mean {close[0]}?" if close else ""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f'{purpose} needs a package that is missing ({error}). In the lmkit checkout, run: pip install ".[{extra}]"'
        ) from None
