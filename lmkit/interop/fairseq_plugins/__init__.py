"""The adapter that runs fairseq plugins: it answers a plugin's `import fairseq`, in that process only.

`api/` has the classes and functions that a plugin imports. The other files register a plugin's classes with lmkit.
"""

import importlib
import importlib.machinery
from types import ModuleType
from typing import Any

from lmkit.errors import UserError
from lmkit.interop.fairseq_plugins.names import MODULES

PORTING = "See docs/fairseq.md, which lists what is there and how to port the rest."


class MissingModule(UserError, ImportError):
    """Raised when a plugin imports a fairseq module for which lmkit has no replacement."""


class MissingName(UserError, AttributeError):
    """Raised when a plugin uses a name that lmkit's replacement for a fairseq module lacks."""


class _Loader:
    """Creates a `fairseq.*` module whose attributes are imported from this package when they are first used."""

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        defined_in = {name: file for file, names in MODULES[module.__name__].items() for name in names.split()}

        def find(name: str) -> Any:
            if name in defined_in:
                return getattr(importlib.import_module(f"{__name__}.{defined_in[name]}"), name)
            if f"{module.__name__}.{name}" in MODULES:
                return importlib.import_module(f"{module.__name__}.{name}")
            raise MissingName(f"lmkit does not have {module.__name__}.{name}. {PORTING}")

        vars(module).update(__getattr__=find, __all__=sorted(defined_in))


def spec_of(name: str) -> importlib.machinery.ModuleSpec:
    """Return the import spec of lmkit's replacement for the fairseq module `name`, or raise `MissingModule`."""
    if name not in MODULES:
        raise MissingModule(f"lmkit does not have {name}. {PORTING}")
    return importlib.machinery.ModuleSpec(name, _Loader(), is_package=True)  # type: ignore[arg-type]
