"""Writing a new plugin, which starts as a renamed copy of the tutorial's."""

import importlib.util
import keyword
import re
from pathlib import Path

from lmkit.bundled import EXAMPLES
from lmkit.errors import UserError
from lmkit.plugins import ENTRY_POINTS
from lmkit.registry import ARCHITECTURES, CRITERIONS, TASKS

_PYPROJECT = """[build-system]
requires = ["setuptools>=77"]
build-backend = "setuptools.build_meta"

[project]
name = "{name}"
version = "0.1.0"
# lmkit is not listed: the package of that name on PyPI is another project. Install it by path or git URL.
dependencies = []

[project.entry-points."{group}"]
{name} = "{name}"

[tool.setuptools]
packages = ["{name}"]
"""
_README = """# {name}

An lmkit plugin. It starts as an encoder that learns to tell which tokens were replaced; make it yours in
`{name}/__init__.py`.

```sh
pip install -e .    # or give every command --user-dir with this folder
lmkit-plugin check DATA --task {name}
lmkit-train DATA --task {name}
pytest
```
"""
_TEST = """import subprocess
import sys
from pathlib import Path

PLUGIN = Path(__file__).resolve().parents[1] / "{name}"


def lmkit(*words):
    done = subprocess.run([sys.executable, "-m", "lmkit", *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_plugin_passes_every_check(tmp_path):
    text, data = tmp_path / "text.txt", tmp_path / "data"
    text.write_text("".join(f"{{n}} and {{n % 7}} make {{n + n % 7}} .\\n" for n in range(99)))
    lmkit("preprocess", "--trainpref", text, "--validpref", text, "--destdir", data)
    small = ["--tokens-per-sample", 16, "--batch-size", 4]
    lmkit("plugin", "check", data, "--user-dir", PLUGIN, "--task", "{name}", *small)
"""


def write_plugin(folder: Path) -> str:
    """Write a new plugin into the folder, and return the name of its package, which is also that of its task."""
    name = re.sub(r"[- ]", "_", folder.name).lower()
    if not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", name) or keyword.iskeyword(name):
        raise UserError(f"{folder.name!r} cannot name a package. Use a letter, then letters, digits, - and _.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} exists. Choose another name; nothing was changed.")
    module = importlib.util.find_spec(name)
    is_module = name == "tests" or (module is not None and module.origin is not None)
    if is_module or any(name in registry for registry in (TASKS, ARCHITECTURES, CRITERIONS)):
        raise UserError(f"{name} is already the name of a module, or of a part of lmkit. Choose another.")
    code = (EXAMPLES / "replaced_tokens" / "__init__.py").read_text(encoding="utf-8")
    code = code.replace(" docs/plugins.md walks through it.", "").replace("replaced_tokens", name)
    code = code.replace('"detector"', f'"{name}"').replace('"detection"', f'"{name}"')
    files = {
        "pyproject.toml": _PYPROJECT.format(name=name, group=ENTRY_POINTS),
        "README.md": _README.format(name=name),
        f"{name}/__init__.py": code.replace("ReplacedTokens", name.title().replace("_", "")),
        f"tests/test_{name}.py": _TEST.format(name=name),
    }
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8")
    return name
