"""Running a task's commands on the two stand-ins for a GPU, and comparing the results with the CPU's in fp32."""

import contextlib
import math
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import lmkit
from lmkit.checks.stand_in import stand_in
from lmkit.distributed.device import Device
from lmkit.kernels.attention.gpu import choose_kernel
from lmkit.training.updater import Updater
from support import randomise, run, saved
from support.every_task import NOISY, PLUGINS

# A large epsilon, since Adam would blow up the rounding in gradients that should be zero.
STEADY = "--lr 0.01 --warmup-updates 0 --adam-eps 1e-3 --log-interval 1 --log-format json"
UPDATES = 2


class EagerGpu(Device):
    """The CPU, taking CUDA's way through an update and computing in the precision that the flags ask for."""

    runs_ahead = True

    @classmethod
    def at(cls, place, cfg):
        return cls(place, torch.float16 if cfg.fp16 else torch.bfloat16 if cfg.bf16 else torch.float32)

    def _mark(self):
        return lambda: None


def with_autocast():
    """The second stand-in: within the block, --bf16 and --fp16 apply on the CPU."""
    return mock.patch.object(Device, "at", EagerGpu.at)


def _as_an_h100_chooses(pattern, dtype, head_width, has_dropout, generation):
    """Flash attention wherever a model of the usual width would get it in bf16. Flex attention needs a compiler."""
    return "flash" if choose_kernel(pattern, torch.bfloat16, 64, has_dropout, 9) == "flash" else "padded"


def _flash_attention(q, k, v, offsets, _, longest, __, dropout, causal, debug, **window):
    """What CUDA's operator computes from packed [tokens, heads, dim], as one masked attention."""
    places = torch.arange(len(q), device=q.device)
    sequences, ahead = (places[:, None] >= offsets).sum(1), places - places[:, None]
    first, last = -window.get("window_size_left", longest), 0 if causal else window.get("window_size_right", longest)
    visible = (sequences[:, None] == sequences) & (ahead >= first) & (ahead <= last)
    q, k, v = (each.transpose(0, 1) for each in (q, k, v))
    return [F.scaled_dot_product_attention(q, k, v, visible, dropout, enable_gqa=True).transpose(0, 1)]


@contextlib.contextmanager
def on_another_device():
    """The first stand-in: commands choose it as their device. Yields a list with the waits of each update."""
    by_update, update = [], Updater.update

    def watched(*arguments):
        device.mode.waits.clear()
        outcome = update(*arguments)
        by_update.append(list(device.mode.waits))
        return outcome

    with (
        stand_in() as device,
        mock.patch.object(Device, "choose", lambda cfg: device),
        mock.patch("lmkit.kernels.attention.gpu.choose_kernel", _as_an_h100_chooses),
        mock.patch.object(torch.ops.aten, "_flash_attention_forward", _flash_attention),
        mock.patch.object(Updater, "update", watched),
    ):
        yield by_update


class Case(NamedTuple):
    """A task's sample data, as `every_task` gives it."""

    name: str
    flags: str
    source: str | None

    @property
    def model(self):
        """The reference run's, which every stand-in validates, predicts and generates with."""
        return f"{self.name}/reference/checkpoint_last.pt"

    def draw_weights(self):
        """Write the weights that every training starts from. A new model's loss would hardly depend on its layers."""
        run(f"train {self.flags} {PLUGINS} --cpu --max-update 1 --disable-validation --save-dir {self.name}/first")
        content = saved(f"{self.name}/first")
        content["model"] = randomise(lmkit.load(f"{self.name}/first/checkpoint_last.pt").model).state_dict()
        model = content["config"]["model"]
        model |= {name: 0.0 for name in model if name.endswith("dropout")}
        torch.save(content, f"{self.name}/start.pt")
        return self

    def commands(self, folder, flags="", batches=2):
        """Training is without dropout, which an accelerator draws in a way of its own."""
        quiet = self.flags.replace(NOISY, "")
        limits = f"--max-update {UPDATES} --update-freq {batches} --save-dir {self.name}/{folder}"
        limits += f" --finetune-from-model {self.name}/start.pt"
        trained = f"{PLUGINS} --path {self.model} {flags}"
        commands = {
            "train": f"train {quiet} {PLUGINS} {STEADY} {limits} {flags}",
            "validate": f"validate {self.flags.split()[0]} {trained} --log-format json",
        }
        if self.source:
            commands["predict"] = f"predict {self.source} {trained}"
        return commands

    def results(self, folder, flags=""):
        """The rows of each command that the task has."""
        rows = {name: run(command).rows() for name, command in self.commands(folder, flags).items()}
        if getattr(lmkit.load(self.model).model, "objective", None) == "causal":
            prompts = "--prompt the --prompt 'the cat drinks' --max-new-tokens 4 --ignore-eos --log-format json"
            generate = f"generate {self.model} {PLUGINS} {prompts} {flags}"
            rows["generate"] = run(generate).rows() + run(generate, "--top-k 3 --seed 1 --repetition-penalty 2").rows()
        return rows


def assert_close(case, found, expected, tolerance, share=1.0):
    """Every loss and gradient norm agrees, and at least `share` of the other values, which a tie may flip."""
    for command, rows in found.items():
        ours, theirs = dict(_values(rows)), dict(_values(expected[command]))
        assert len(rows) == len(expected[command]) > 0, (case.name, command)
        wrong = {}
        for key, value in theirs.items():
            if not _agree(ours.get(key), value, 3 * tolerance if key.endswith("gnorm") else tolerance):
                wrong[key] = (ours.get(key), value)
        message = f"{case.name}, {command}: {wrong}"
        assert not any(key.endswith(("loss", "gnorm")) for key in wrong), message
        assert not any(isinstance(value, float) and math.isnan(value) for value in ours.values()), message
        assert len(wrong) <= (1 - share) * len(theirs), message


def _agree(ours, theirs, tolerance):
    return ours == (pytest.approx(theirs, rel=tolerance, abs=tolerance / 10) if isinstance(theirs, float) else theirs)


def _values(value, path=""):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in ("wps", "gflops"):
                yield from _values(item, f"{path}/{key}")
    else:
        yield path, value
