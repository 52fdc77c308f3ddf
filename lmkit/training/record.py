"""`run.json`: what a run was made from, so that it can be made again."""

import contextlib
import datetime
import json
import platform
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lmkit.config import Config
from lmkit.files import atomic_write
from lmkit.version import VERSION

RECORD = "run.json"


def record_launch(folder: Path, cfg: Config, updates: int, fingerprint: dict[str, Any]) -> None:
    """The latest launch stands at the top. Of each earlier one, `earlier` keeps what was different."""
    versions = {
        "lmkit": VERSION,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "numpy": np.__version__,
    }
    launch = {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "after_update": updates,
        "threads": torch.get_num_threads(),
        "versions": versions,
        "data_fingerprint": fingerprint,
        "config": cfg.to_dict(),
    }
    earlier = []
    with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        last = json.loads((folder / RECORD).read_bytes())
        earlier = [*last.pop("earlier"), {key: value for key, value in last.items() if value != launch.get(key)}]
    with atomic_write(folder / RECORD) as stream:
        stream.write(json.dumps(launch | {"earlier": earlier}, indent=1).encode() + b"\n")
