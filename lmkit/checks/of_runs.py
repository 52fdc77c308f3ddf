"""The checks that compare whole short trainings, each in processes of its own."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lmkit.checkpoint.format import Checkpoint
from lmkit.checkpoint.own_checkpoints import LAST
from lmkit.checks.subject import Failed, NotApplicable, Subject
from lmkit.training.log import METRICS

_UPDATES, _STOP = 4, 2
# A plugin that every process of a run imports. A few updates would leave weights that start at zero close to it.
_FILLING_PLUGIN = "from lmkit.checks.zero_weights import fill_zeros_in_trainings\n\nfill_zeros_in_trainings()\n"


class Runs:
    """The plugin checks that compare short training runs, saved in `folder`. They use the CPU, to be exact."""

    def __init__(self, subject: Subject, folder: Path) -> None:
        self._subject, self._folder = subject, folder
        self._filling_plugin = folder / "lmkit_fills_zeros.py"
        self._filling_plugin.write_text(_FILLING_PLUGIN)

    def a_resume_is_exact(self) -> None:
        """Compare the final weights of an unbroken run with those of a run that was resumed halfway."""
        (self._folder / "resumed").mkdir()
        shutil.copy(next(self._unbroken.glob(f"checkpoint_*_{_STOP}.pt")), self._folder / "resumed" / LAST)
        first, second = (Checkpoint.read(run / LAST).model for run in (self._unbroken, self._train("resumed")))
        if changed := [name for name in first if not torch.equal(first[name], second[name])]:
            raise Failed(
                f"{changed[0]} differs after {_UPDATES} updates when the run is resumed at update {_STOP}. Keep all "
                "state in parameters or buffers, count updates with begin_update(updates), and draw only from torch's "
                "generator or the dataset's `rng`."
            )

    def two_ranks_agree_with_one(self) -> str:
        """Compare the losses and gradient norms of two ranks with those of one rank that takes the same samples."""
        on_two = _rows(self._train("ranks", ranks=2, update_freq=1))
        difference, alone = _first_difference(on_two, _rows(self._unbroken)), "--update-freq 2"
        if difference is None:
            return ""
        if self._subject.replica().objective.criterion.couples_samples:  # it may gather the other rank's samples
            limits = self._subject.cfg.dataset
            if not limits.batch_size or limits.max_tokens:
                raise NotApplicable("for a loss that gathers from the ranks, it needs --batch-size and no --max-tokens")
            alone = f"--batch-size {2 * limits.batch_size}"
            on_one = _rows(self._train("doubled", update_freq=1, batch_size=2 * limits.batch_size))
            if (difference := _first_difference(on_two, on_one)) is None:
                return f"Two ranks equal one with {alone}, since the loss gathers from the ranks."
        raise Failed(
            f"{difference} with {alone}. Let nothing depend on the rank, on the process, or on the batches that came "
            "before."
        )

    @functools.cached_property
    def _unbroken(self) -> Path:
        return self._train("unbroken")

    def _train(self, name: str, ranks: int = 1, update_freq: int = 2, batch_size: int | None = None) -> Path:
        cfg = self._subject.cfg
        config = cfg.to_dict()
        config.pop("reporter", None)
        start = (
            cfg.checkpoint.finetune_from_model if cfg.checkpoint.restore_file == LAST else cfg.checkpoint.restore_file
        )
        config["checkpoint"] = {"save_dir": str(self._folder / name), "finetune_from_model": start}
        config["checkpoint"] |= {"save_interval_updates": _STOP, "no_epoch_checkpoints": True}
        config["common"] = {
            "user_dir": [*cfg.common.user_dir, str(self._filling_plugin)],
            "fairseq_dir": cfg.common.fairseq_dir,
            "seed": cfg.common.seed,
            "log_interval": 1,
            "cpu": True,
        }
        config["dataset"] |= {"disable_validation": True, "batch_size": batch_size or cfg.dataset.batch_size}
        config["distributed_training"] |= {"distributed_world_size": ranks}
        config["optimization"] |= {
            "max_update": _UPDATES,
            "max_epoch": 0,
            "stop_time_hours": 0,
            "update_freq": [update_freq],
        }
        if "warmup_updates" in config["lr_scheduler"]:  # or the weights would hardly move
            config["lr_scheduler"]["warmup_updates"] = 1
        path = self._folder / f"{name}.json"
        path.write_text(json.dumps(config))
        done = subprocess.run(
            [sys.executable, "-P", "-m", "lmkit", "train", "--config", path], capture_output=True, text=True
        )
        if done.returncode:
            raise Failed(f"A training of {_UPDATES} updates failed. Mend this first:\n{done.stderr[-2000:].rstrip()}")
        return self._folder / name


def _first_difference(on_two: list[dict[str, Any]], on_one: list[dict[str, Any]]) -> str | None:
    for together, alone in zip(on_two, on_one, strict=True):
        for key in ("loss", "gnorm"):
            if not np.isclose(alone[key], together[key], rtol=2e-3, atol=1e-5):
                update = alone["num_updates"]
                return f"In update {update}, {key} is {together[key]:.6g} on two ranks and {alone[key]:.6g} on one"
    return None


def _rows(run: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, (run / METRICS).read_text().splitlines()))
