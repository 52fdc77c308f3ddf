"""What `import fairseq` gives a plugin: fairseq's names for lmkit's parts, in that process only.

`api/` has what a plugin sees. The other files register its classes with lmkit.
"""

import importlib
import importlib.machinery
from types import ModuleType
from typing import Any

from lmkit.errors import UserError
from lmkit.interop.fairseq_plugins.names import MODULES

PORTING = "See docs/fairseq.md, which lists what is there and how to port the rest."


class MissingModule(UserError, ImportError):
    pass


class MissingName(UserError, AttributeError):
    pass


class _Loader:
    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        homes = {name: home for home, names in MODULES[module.__name__].items() for name in names.split()}

        def find(name: str) -> Any:
            if name in homes:
                return getattr(importlib.import_module(f"{__name__}.{homes[name]}"), name)
            if f"{module.__name__}.{name}" in MODULES:
                return importlib.import_module(f"{module.__name__}.{name}")
            raise MissingName(f"lmkit does not have {module.__name__}.{name}. {PORTING}")

        vars(module).update(__getattr__=find, __all__=sorted(homes))


def spec_of(name: str) -> importlib.machinery.ModuleSpec:
    if name not in MODULES:
        raise MissingModule(f"lmkit does not have {name}. {PORTING}")
    return importlib.machinery.ModuleSpec(name, _Loader(), is_package=True)  # type: ignore[arg-type]
