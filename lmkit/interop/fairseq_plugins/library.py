"""What `import fairseq` means in this process: lmkit's built-in names at first, and the real library once it is needed.

A process never goes back to the built-in names. When it moves to the real library, its fairseq plugins are imported
again.
"""

import contextlib
import importlib
import importlib.machinery
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import lmkit
from lmkit import plugins
from lmkit.errors import INSTALL_FAIRSEQ, NeedsFairseq, RunError, UserError
from lmkit.interop.fairseq_plugins import names
from lmkit.interop.fairseq_plugins.real import installation
from lmkit.plugin_files import imports_fairseq
from lmkit.registry import MODELS, REGISTRIES

BUILT_IN = "lmkit's built-in versions of fairseq's names"

_MOVE_RUN = (
    "Choose fairseq's parts with --arch fairseq:NAME, as in fairseq:transformer. To keep the weights of a run that has "
    "begun, add --finetune-from-model and a new --save-dir."
)
_LMKIT, _BRIDGE = Path(lmkit.__file__).parent, Path(__file__).parent
_LIBRARY_FOLDERS = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]

_root: Path | None = None  # the folder that holds the real fairseq/, once that is imported


def is_real() -> bool:
    """Return whether this process uses the real fairseq."""
    return _root is not None


def is_available() -> bool:
    """Return whether the real fairseq is in use, or could be."""
    return is_real() or installation.installed() is not None


def in_use() -> str:
    """Return the library in words, for messages."""
    return f"the real fairseq in {_root}" if _root else BUILT_IN


def module(name: str) -> ModuleType:
    """Return a module such as "fairseq.optim", of whichever library is in use."""
    return importlib.import_module(name)


def built_in_spec(name: str) -> importlib.machinery.ModuleSpec | None:
    """Return the import spec of a built-in `fairseq` module, or None if the real library is to answer."""
    return None if is_real() else names.spec_of(name)


def use_real(reason: str) -> None:
    """Move this process to the real fairseq, unless it is there already.

    Args:
        reason: What needs it, as the subject of the error message for when it has not been fetched.
    """
    if is_real():
        return
    if not (root := installation.installed()):
        raise NeedsFairseq(f"{reason} needs the real fairseq. {INSTALL_FAIRSEQ}")
    _move_to(root)


def use_checkout(folder: str) -> None:
    """Move this process to the fairseq of `--fairseq-dir`."""
    root = Path(folder).expanduser().resolve()
    if not is_real():
        _move_to(root)
    elif _root not in (root, root.parent):
        raise UserError(f"--fairseq-dir is {folder}, and this process uses {in_use()}. Start another process.")


def _move_to(root: Path) -> None:
    from lmkit.interop.fairseq_plugins.real import loading, repairs, sources

    global _root
    imported = _forget_fairseq_plugins()
    sources.forget_fairseq()
    _root = root
    try:
        repairs.import_fairseq(root)
    except BaseException:
        _root = None
        sources.forget_fairseq()
        raise
    _root = Path(str(module("fairseq").__file__)).parent.parent
    loading.read_checkpoints_safely()
    if str(Path.cwd()) not in sys.path:  # fairseq's users often start it with `python train.py` in their project
        sys.path.append(str(Path.cwd()))
    register_new_parts()
    for path in imported:
        plugins.import_user_dir(path)


def _forget_fairseq_plugins() -> list[Path]:
    """Undo the imports of the plugins that use fairseq. Returns the paths of those whose import had succeeded."""
    imported, files = [], set()
    paths = []
    for path, modules in plugins.modules_of_plugins().items():
        own = {each: file for each in modules if (file := _file_of(each)) and not file.is_relative_to(_LMKIT)}
        packages = {each.__name__.partition(".")[0] for each, file in own.items() if imports_fairseq(file)}
        if not packages and str(path) in plugins.imported_user_dirs():
            continue
        packages |= {each.__name__.partition(".")[0] for each, file in own.items() if not _is_installed(file)}
        stale = {each for each in modules if each.__name__.partition(".")[0] in packages}
        for name in [name for name, each in sys.modules.items() if isinstance(each, ModuleType) and each in stale]:
            del sys.modules[name]
        files |= {str(own[each]) for each in stale if each in own}
        paths.append(path)
        if plugins.forget_plugin(path):
            imported.append(path)
    for registry in (*REGISTRIES, MODELS):
        for entry in registry.plugin_entries():
            if entry.runs_on or entry.source in files or any(map(Path(entry.source).is_relative_to, paths)):
                registry.discard(entry.name)
    return imported


def _file_of(imported: ModuleType) -> Path | None:
    file = getattr(imported, "__dict__", {}).get("__file__")
    return Path(file) if isinstance(file, str) and file.endswith(".py") else None


def _is_installed(file: Path) -> bool:
    return "site-packages" in file.parts or any(map(file.is_relative_to, _LIBRARY_FOLDERS))


def real_may_import(path: Path) -> bool:
    """Return whether a plugin that has failed to import is worth another try, on the real fairseq."""
    if is_real() or not is_available():
        return False
    has_imported_it = any(each.__name__ == "fairseq" for each in plugins.modules_of_plugins()[path])
    return has_imported_it or imports_fairseq(path)


def hint_at_fork(plugin: Path) -> str:
    """Return a sentence about a copy of fairseq that lies near a plugin and is not in use, or "" if there is none."""
    for folder in plugin.parents[:3]:
        for root in (folder, folder / "fairseq"):
            is_fork = (root / "fairseq" / "trainer.py").is_file() and not _is_installed(root)
            if is_fork and root not in (_root, installation.installed()):
                return f"{root} has its own copy of fairseq, which is not in use. To use it, add --fairseq-dir {root}"
    return ""


def find_example(relative: Path) -> Path | None:
    """Return the folder of one of fairseq's own plugins, such as examples/rxf, which fairseq finds from anywhere."""
    root = _root or installation.installed()
    found = [folder / relative for folder in (root / "fairseq", root)] if root else []
    return next((path for path in found if path.exists()), None)


def register_new_parts() -> None:
    """Add what has been registered with the real fairseq to lmkit's registries."""
    if is_real():
        from lmkit.interop.fairseq_plugins.bridge.real_registries import copy_registries

        copy_registries()


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """Turn an exception in fairseq's code, a fairseq plugin's or the bridge's into a `UserError` that says where."""
    try:
        yield
    except NeedsFairseq as error:
        if is_available() and INSTALL_FAIRSEQ in str(error):
            error.args = (str(error).replace(INSTALL_FAIRSEQ, _MOVE_RUN),)
        raise
    except (UserError, RunError, BrokenPipeError, MemoryError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        bridged = [number for number, frame in enumerate(frames) if _is_bridge(frame)]
        if not bridged or os.environ.get("LMKIT_TRACEBACK"):
            raise
        raise UserError(_describe(error, frames[bridged[0] :])) from error


def _is_bridge(frame: traceback.FrameSummary) -> bool:
    path = Path(frame.filename)
    if _root and (path.is_relative_to(_root / "fairseq") or path.is_relative_to(_root / "fairseq_cli")):
        return True
    return path.is_relative_to(_BRIDGE) and path.name not in ("library.py", "choosing.py")


def _describe(error: Exception, frames: list[traceback.FrameSummary]) -> str:
    """Return the message for an exception. It names the innermost line of the plugin, and that of fairseq."""
    folders = [path if path.is_dir() else path.parent for path in map(Path, plugins.imported_user_dirs())]
    places: dict[str, str] = {}
    for frame in frames:
        path = Path(frame.filename)
        if path.is_relative_to(_LMKIT) or not path.is_file():
            continue
        in_plugin = any(map(path.is_relative_to, folders))
        if not in_plugin and _is_bridge(frame):
            places["fairseq"] = f"{path}, line {frame.lineno}"
        elif not _is_installed(path) or (in_plugin and any(map(_is_installed, folders))):
            places = {"the plugin": f"{path}, line {frame.lineno}"}
    where = ", which calls ".join(f"{owner} at {place}" for owner, place in places.items())
    what = f"{type(error).__name__}: {str(error).strip() or frames[-1].line}".rstrip(".")
    remedy = _MOVE_RUN if is_available() else INSTALL_FAIRSEQ
    hint = "" if is_real() else f" If it works under fairseq, it needs the real library. {remedy}"
    return (
        f"There is an error in {where or 'what the fairseq plugin has returned'}: {what}.{hint} "
        "LMKIT_TRACEBACK=1 shows the whole traceback."
    )
