"""The plugins and recipes of `examples/`, which an installed lmkit has inside it."""

import os
from pathlib import Path

_INSTALLED = Path(__file__).with_name("examples")
EXAMPLES = _INSTALLED if _INSTALLED.is_dir() else Path(__file__).parents[1] / "examples"


def locate(path: str | os.PathLike[str]) -> Path:
    """The path as it is, if it exists. Otherwise `examples/NAME`, or `NAME` alone, may mean one that is bundled."""
    given = Path(path).expanduser()
    inside = EXAMPLES.joinpath(*given.parts[given.parts[:1] == ("examples",) :])
    return inside if not given.exists() and ".." not in given.parts and inside.exists() else given


def bundled_plugins() -> list[str]:
    return sorted(path.parent.name for path in EXAMPLES.glob("*/__init__.py"))
