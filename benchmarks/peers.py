"""Installing the peers. `python -m benchmarks.peers` installs those that the tests use."""

import importlib.util
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path
from typing import Any
from unittest import mock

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


def fairseq_wheels() -> Path:
    """The folder of the wheels from which the tests run `lmkit-plugin install-fairseq`, without a network."""
    return ROOT / ".peers" / "wheels"


def download_fairseq_wheels() -> None:
    """Fetch the wheels without importing lmkit, which CI is installing at the same time."""
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--dest", str(fairseq_wheels())]
    release = ["--only-binary=:all:", "--python-version=3.8", "--platform=manylinux1_x86_64", "fairseq==0.12.2"]
    subprocess.run([*download, "bitarray", "regex", "tqdm"], check=True)
    subprocess.run([*download, *release], check=True)


def install_transformers() -> None:
    """Into this environment, so that it runs on the same torch as lmkit. Its Trainer needs accelerate."""
    _install_missing("transformers", "accelerate")


def install_ctranslate2() -> None:
    _install_missing("ctranslate2")


def _install_missing(*names: str) -> None:
    if missing := [name for name in names if not importlib.util.find_spec(name)]:
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", *missing], check=True)


def megatron_folder() -> Path:
    return Path(os.environ.get("LMKIT_MEGATRON") or ROOT / ".peers" / "megatron")


def install_megatron() -> None:
    """Without its dependencies, which its data code does not need."""
    if not (megatron_folder() / "megatron").exists():
        options = ["-q", "--no-deps", "--only-binary", ":all:", "--target", str(megatron_folder())]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, "megatron-core==0.16.1"], check=True)


def megatron_module(name: str) -> Any:
    """A module of `megatron.core.datasets`, unchanged. The rest of the package wants a GPU, so it is stood in for."""
    for package in ("megatron", "megatron.core"):
        sys.modules.setdefault(package, types.ModuleType(package))
        sys.modules[package].__path__ = [str(megatron_folder().joinpath(*package.split(".")))]
    for module in ("utils", "tokenizers"):
        sys.modules.setdefault(f"megatron.core.{module}", mock.MagicMock(MegatronTokenizerBase=object))
    return importlib.import_module(f"megatron.core.datasets.{name}")


if __name__ == "__main__":
    install_megatron()
    download_fairseq_wheels()
    fairseq_bin()
