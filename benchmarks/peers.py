"""Installing the peers. `python -m benchmarks.peers` installs fairseq alone, for the tests."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def fairseq_bin() -> Path:
    """The folder of fairseq's commands. Its PyPI release no longer installs; conda-forge's build does."""
    prefix = Path(os.environ.get("LMKIT_FAIRSEQ") or ROOT / ".peers" / "fairseq")
    if not (prefix / "bin" / "fairseq-train").exists():
        conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
        if not conda:
            sys.exit("Installing fairseq needs micromamba, mamba or conda. Install one of them.")
        print(f"Installing fairseq into {prefix}", file=sys.stderr)
        packages = ["fairseq=0.12.3", "pytorch=*=cpu*", "sentencepiece"]
        channel = ["--override-channels", "-c", "conda-forge"]
        subprocess.run([conda, "create", "-y", "-q", "-p", prefix, *channel, *packages], check=True)
    return prefix / "bin"


def install_transformers() -> None:
    """Into this environment, so that it runs on the same torch as lmkit. Its Trainer needs accelerate."""
    if missing := [name for name in ("transformers", "accelerate") if not importlib.util.find_spec(name)]:
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", *missing], check=True)


if __name__ == "__main__":
    print(fairseq_bin())
