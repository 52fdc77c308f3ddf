"""Importing plugins: installed packages with an entry point, and the package, folder or file of `--user-dir`."""

import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from lmkit.bundled import bundled_plugins, locate
from lmkit.errors import UserError, suggestion
from lmkit.messages import notice, warn

ENTRY_POINTS = "lmkit.plugins"

_IMPORTED: dict[Path, ModuleType] = {}
# Files with these names are not imported from a plugin's folder: they are set-up scripts, tests or private.
_NOT_PLUGIN = re.compile(r"setup|conftest|tests?|test_.*|.*_test|[._].*")


@functools.cache
def notice_once(message: str) -> None:
    """Print a notice about a plugin, unless this process has printed the same message before."""
    notice(message)


@functools.cache
def warn_once(message: str) -> None:
    """Print a warning about a plugin once in this process."""
    warn(message)


def imported_user_dirs() -> list[str]:
    """Return the paths of the imported `--user-dir` plugins, in the order in which a worker must import them."""
    return [str(path) for path in _IMPORTED]


@functools.cache
def import_installed() -> None:
    """Import the installed packages that declare an `lmkit.plugins` entry point.

    This is put off until a name might be a plugin's, because plugins import torch, which is slow.
    """
    from importlib import metadata

    for point in metadata.entry_points(group=ENTRY_POINTS):
        _FairseqFinder.install()
        try:
            point.load()
        except Exception as error:  # one broken package must not stop every command
            warn(f"The installed plugin {point.name} failed to import: {type(error).__name__}: {error}")


class _FairseqFinder:
    """An import hook that makes `import fairseq` in a plugin load lmkit's adapter for fairseq plugins."""

    @classmethod
    def install(cls) -> None:
        if not any(isinstance(finder, cls) for finder in sys.meta_path):
            sys.meta_path.insert(0, cls())

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] != "fairseq":
            return None
        return importlib.import_module("lmkit.interop.fairseq_plugins").spec_of(name)


def import_user_dir(user_dir: str | os.PathLike[str]) -> ModuleType:
    """Import a plugin, so that its tasks, models and other parts are registered, and return its module.

    A second call with the same path only returns the module.

    Args:
        user_dir: The plugin's package, folder or .py file, or the name of a plugin that comes with lmkit.
    """
    path = locate(user_dir).resolve()
    if path not in _IMPORTED:
        if not path.exists():
            hint = suggestion(path.name, bundled_plugins()) or " Give a plugin's folder or its .py file."
            raise UserError(f"--user-dir {user_dir} does not exist.{hint}")
        packages = [file.parent for file in path.glob("*/__init__.py") if not _NOT_PLUGIN.fullmatch(file.parent.name)]
        if path.name == "__init__.py":
            return import_user_dir(path.parent)
        is_project = (path / "pyproject.toml").exists() and not (path / "__init__.py").exists()
        if is_project and len(packages) == 1:
            return import_user_dir(packages[0])
        if path.is_file() and path.suffix != ".py":
            raise UserError(f"--user-dir {user_dir} is neither a folder nor a .py file.")
        name = _module_name(path)
        _FairseqFinder.install()
        try:
            _IMPORTED[path] = _import(path, name)
        except (Exception, SystemExit) as error:
            if type(error) is UserError:
                raise
            for module in [module for module in sys.modules if module.partition(".")[0] == name]:
                del sys.modules[module]
            raise UserError(_describe(error, path)) from error
    return _IMPORTED[path]


def _module_name(path: Path) -> str:
    """Return the name to import a plugin under: that of its file or folder, with a suffix if another module has it."""
    name = re.sub(r"\W|^(?=\d)", "_", path.stem if path.is_file() else path.name)
    if name in sys.modules:
        taken = not _lies_at(getattr(sys.modules[name], "__spec__", None), path)
    else:
        spec = importlib.util.find_spec(name)
        taken = spec is not None and not _lies_at(spec, path)
    return f"{name}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}" if taken else name


def _lies_at(spec: importlib.machinery.ModuleSpec | None, path: Path) -> bool:
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(place and Path(place).resolve() == path for place in places)


def _import(path: Path, name: str) -> ModuleType:
    code = path if path.is_file() else path / "__init__.py"
    folder = path.parent if path.is_file() else path
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that a helper module beside the plugin hides nothing
    if name not in sys.modules:
        spec = importlib.machinery.ModuleSpec(name, None)
        if code.exists():
            spec = importlib.util.spec_from_file_location(name, code) or spec
        if path.is_dir():
            spec.submodule_search_locations = [str(path)]
        sys.modules[name] = importlib.util.module_from_spec(spec)
        if spec.loader and code.exists():
            spec.loader.exec_module(sys.modules[name])
    if path.is_dir():
        _import_members(path, name, everything=not code.exists() or not code.read_bytes().strip())
    return sys.modules[name]


def _import_members(path: Path, name: str, everything: bool) -> None:
    """Import the modules in a plugin's tasks/, models/ and criterions/ folders, as fairseq does.

    With `everything`, import its top-level modules too. That is for a plugin whose __init__.py is missing or empty.
    """
    members = [file for folder in ("tasks", "models", "criterions") for file in path.glob(f"{folder}/*.py")]
    if everything:
        members += [*path.glob("*.py"), *(file.parent for file in path.glob("*/__init__.py"))]
        if not members:
            raise UserError(f"--user-dir {path} holds no Python files. Give the folder of the plugin's code.")
    for member in sorted(members):
        parts = member.relative_to(path).with_suffix("").parts
        if _NOT_PLUGIN.fullmatch(member.stem) or _loaded_as(".".join(parts), member):
            continue
        module = importlib.import_module(".".join((name, *parts)))
        # A sibling that says `import helper` must get this module, not a second copy that registers again.
        if len(parts) == 1 and parts[0] not in sys.modules:
            if _lies_at(importlib.util.find_spec(parts[0]), member):
                sys.modules[parts[0]] = module


def _loaded_as(name: str, member: Path) -> bool:
    return _lies_at(getattr(sys.modules.get(name), "__spec__", None), member)


def _describe(error: BaseException, path: Path) -> str:
    """Return the message for a failed import, which names the plugin's innermost line in the traceback."""
    folder = path.parent if path.is_file() else path
    place, detail = str(path), str(error)
    for frame in traceback.extract_tb(error.__traceback__):
        inside = Path(frame.filename).is_relative_to(folder) and "site-packages" not in frame.filename
        if inside and not Path(frame.filename).is_relative_to(Path(__file__).parent):
            place = f"{frame.filename}, line {frame.lineno}"
    if isinstance(error, SyntaxError) and error.filename:
        place, detail = f"{error.filename}, line {error.lineno}", error.msg
    return f"The plugin failed to import at {place}: {type(error).__name__}: {detail}"
