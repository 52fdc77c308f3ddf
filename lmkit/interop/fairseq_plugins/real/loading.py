"""Letting the real fairseq library and its plugins open checkpoints, without unpickling arbitrary objects.

They call `torch.load` without `weights_only`, and expect the layout of fairseq's files. Today's torch refuses those
files, since they hold a few of fairseq's objects, and lmkit's own files have another layout.
"""

import argparse
import copy
import functools
import importlib
import os
import pickle
import sys
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from lmkit.checkpoint.format import Checkpoint
from lmkit.checkpoint.merging import merged
from lmkit.errors import UserError
from lmkit.interop.fairseq.expressions import refuse_code
from lmkit.interop.fairseq.safe_pickle import load_fairseq_file, saved_options
from lmkit.interop.fairseq.writing import fairseq_content
from lmkit.interop.native import has_mark
from lmkit.interop.stand_in import PickleStandIn
from lmkit.ownership import note_input

_FAIRSEQ = {"fairseq", "fairseq_cli"}


def read_checkpoints_safely() -> None:
    """Make `torch.load` open the checkpoints of fairseq and of lmkit in fairseq's layout, from now on.

    Nothing changes for a call with `weights_only=True`, as all of lmkit's are, or for one that the user's program makes
    outside lmkit and fairseq. A plugin that passes `weights_only=False` gets what it asks for, but fairseq does not.
    """
    original = torch.load
    if getattr(original, "reads_fairseq", False):
        return

    @functools.wraps(original)
    def load(f: Any, map_location: Any = None, *arguments: Any, **options: Any) -> Any:
        path, callers = _path_of(f), _packages(sys._getframe(1))
        if path is None or options.get("weights_only") or not {"lmkit", *_FAIRSEQ} & set(callers):
            return original(f, map_location, *arguments, **options)
        note_input(path)
        if has_mark(path):
            return _moved(_lmkit_file(path), map_location)
        is_trusted = options.get("weights_only") is False or arguments or "pickle_module" in options
        if is_trusted and callers[0] not in _FAIRSEQ:
            return original(f, map_location, *arguments, **options)
        try:
            with torch.serialization.safe_globals([argparse.Namespace]):
                content = original(f, map_location, weights_only=True, mmap=options.get("mmap"))
        except pickle.UnpicklingError:
            content = _moved(_fairseq_file(path), map_location)
        if isinstance(content, dict):
            refuse_code(saved_options(content), str(path))
        return content

    vars(load)["reads_fairseq"] = True
    torch.load = load


def _path_of(f: Any) -> Path | None:
    """Return the file that is the first argument of `torch.load`, or None if that is a stream in memory."""
    name = f if isinstance(f, str | os.PathLike) else getattr(f, "name", None)
    return Path(name) if isinstance(name, str | os.PathLike) and Path(name).is_file() else None


def _packages(frame: FrameType) -> list[str]:
    """Return the top-level package of a frame's code, and then those of its callers."""
    return [str(each.f_globals.get("__name__")).partition(".")[0] for each, _ in traceback.walk_stack(frame)]


def _lmkit_file(path: Path) -> dict[str, Any]:
    """Return an lmkit checkpoint in fairseq's layout. Real parts have both "args" and "cfg", as plugins read either."""
    content = fairseq_content(merged(Checkpoint.read(path)))
    refuse_code(saved_options(content), str(path))
    if args := content.get("args"):
        if args.criterion not in importlib.import_module("fairseq.criterions").CRITERION_REGISTRY:
            args.criterion = None  # a model can be used without the plugin that had its loss
        is_known = (
            args.arch in importlib.import_module("fairseq.models").ARCH_MODEL_REGISTRY
            and args.task in importlib.import_module("fairseq.tasks").TASK_REGISTRY
        )
        if is_known:
            convert = importlib.import_module("fairseq.dataclass.utils").convert_namespace_to_omegaconf
            content["cfg"] = dict(convert(copy.deepcopy(args)))
    return content


def _fairseq_file(path: Path) -> dict[str, Any]:
    """Return a fairseq checkpoint's dict, without the inert objects that fairseq's code would stumble over."""
    try:
        content = load_fairseq_file(path)
    except UserError as error:
        raise UserError(
            f"torch.load cannot open {path} safely. {error} If you trust the file, and it is a plugin that opens it, "
            "add weights_only=False to the plugin's call."
        ) from None
    if isinstance(state := content.get("task_state"), dict):  # a task loads its dictionaries again if they are absent
        for key, value in list(state.items()):
            if any(isinstance(each, PickleStandIn) for each in (value if isinstance(value, list) else [value])):
                del state[key]
    return content | saved_options(content)


def _moved(content: dict[str, Any], map_location: Any) -> dict[str, Any]:
    """Return a checkpoint with its model's weights on the device that `map_location` names, if it names one."""
    if isinstance(map_location, str | torch.device):
        for name, weight in content["model"].items():
            if isinstance(weight, torch.Tensor):
                content["model"][name] = weight.to(map_location)
    return content
