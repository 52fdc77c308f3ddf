"""Finding the plugins and recipes of `examples/`. An installed lmkit carries a copy of that folder."""

import os
from pathlib import Path

_INSTALLED = Path(__file__).with_name("examples")
EXAMPLES = _INSTALLED if _INSTALLED.is_dir() else Path(__file__).parents[1] / "examples"


def locate(path: str | os.PathLike[str]) -> Path:
    """Return the path itself if it exists, and otherwise the bundled example that `examples/NAME` or `NAME` means.

    A folder that has a bundled plugin's name and holds no Python file also means that plugin.
    """
    given = Path(path).expanduser()
    if ".." in given.parts:
        return given
    parts = given.parts[1:] if given.parts[:1] == ("examples",) else given.parts
    bundled = EXAMPLES.joinpath(*parts)
    if not given.exists():
        return bundled if bundled.exists() else given
    # A folder without code, such as a save folder, may well be named after the plugin that made it.
    is_namesake = given.is_dir() and (bundled / "__init__.py").exists() and not any(given.rglob("*.py"))
    return bundled if is_namesake else given


def bundled_plugins() -> list[str]:
    """Return the names of the plugins that come with lmkit."""
    return sorted(path.parent.name for path in EXAMPLES.glob("*/__init__.py"))
