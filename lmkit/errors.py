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
        packages = " ".join(f"'{requirement}'" for requirement in _requirements(extra))
        hint = f"pip install {packages}" if packages else f'pip install ".[{extra}]"'
        raise UserError(f"{purpose} needs lmkit's `{extra}` extra ({error}). Run: {hint}") from None


def _requirements(extra: str) -> list[str]:
    """The extra's own packages. `pip install lmkit[...]` could fetch another project of that name."""
    from importlib import metadata

    try:
        listed = [line.partition(";")[0].strip() for line in metadata.requires("lmkit") or () if f'"{extra}"' in line]
    except metadata.PackageNotFoundError:
        return []
    inner = [name for line in listed if line.startswith("lmkit[") for name in line[6:-1].split(",")]
    return [line for line in listed if not line.startswith("lmkit[")] + [
        r for name in inner for r in _requirements(name)
    ]
