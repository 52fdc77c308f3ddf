"""Importing plugins: those that are installed, and a `--user-dir`, which is a package, a folder or a file."""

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
from lmkit.messages import warn

ENTRY_POINTS = "lmkit.plugins"

_IMPORTED: dict[Path, ModuleType] = {}
# In a folder without __init__.py, these are not the plugin, and running them could do anything.
_NOT_PLUGIN = re.compile(r"setup|conftest|tests?|test_.*|.*_test|[._].*")


def imported_user_dirs() -> list[str]:
    """The plugins of this process, in the order in which a worker process must import them."""
    return [str(path) for path in _IMPORTED]


@functools.cache
def import_installed() -> None:
    """Those that name themselves by entry point. It waits until a name is unknown, since plugins import torch."""
    from importlib import metadata

    for point in metadata.entry_points(group=ENTRY_POINTS):
        _FairseqFinder.install()
        try:
            point.load()
        except Exception as error:  # one broken package must not stop every command
            warn(f"The installed plugin {point.name} failed to import: {type(error).__name__}: {error}")


class _FairseqFinder:
    """Once this process has a plugin, `import fairseq` is answered by the adapter."""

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
    """Import a plugin, which registers its parts. A second call with the same path does nothing."""
    path = locate(user_dir).resolve()
    if path not in _IMPORTED:
        if not path.exists():
            hint = suggestion(path.name, bundled_plugins()) or " Give a plugin's folder or its .py file."
            raise UserError(f"--user-dir {user_dir} does not exist.{hint}")
        packages = [file.parent for file in path.glob("*/__init__.py") if not _NOT_PLUGIN.fullmatch(file.parent.name)]
        if path.name == "__init__.py" or (
            (path / "pyproject.toml").exists() and len(packages) == 1 and not (path / "__init__.py").exists()
        ):
            return import_user_dir(packages[0] if packages else path.parent)  # a project's folder means its package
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
    """The plugin's own name, so that it can import itself, unless that would hide another module."""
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
    """A package imports what it needs itself, except for fairseq's conventional sub-folders."""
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
    """The error, at the innermost line that belongs to the plugin."""
    folder = path.parent if path.is_file() else path
    place, detail = str(path), str(error)
    for frame in traceback.extract_tb(error.__traceback__):
        inside = Path(frame.filename).is_relative_to(folder) and "site-packages" not in frame.filename
        if inside and not Path(frame.filename).is_relative_to(Path(__file__).parent):
            place = f"{frame.filename}, line {frame.lineno}"
    if isinstance(error, SyntaxError) and error.filename:
        place, detail = f"{error.filename}, line {error.lineno}", error.msg
    return f"The plugin failed to import at {place}: {type(error).__name__}: {detail}"
