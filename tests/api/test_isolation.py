"""A call leaves the process as it found it, and passes on a signal after saving."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

import lmkit
from support import same_weights, saved
from support.api import TINY, run_script

_SNAPSHOTS = """
import gc, logging, os, random, signal, sys, threading
import numpy as np, torch
from lmkit import memory

def state():
    logger, root = logging.getLogger("lmkit"), logging.getLogger()
    return {
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "random": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "precision": torch.get_float32_matmul_precision(),
        "environment": dict(os.environ),
        "logging": (logger.handlers[:], logger.level, logger.propagate, logger.disabled, root.handlers[:], root.level),
        "threads": threading.enumerate(),
        "files": sorted(os.listdir("/dev/fd")),
        "memory": (gc.get_threshold(), gc.get_freeze_count(), memory.allocator_settings()),
        "streams": (sys.stdout, sys.stderr, os.getcwd()),
        "process group": torch.distributed.is_initialized(),
    }

def mistake():
    try:
        lmkit.train(data, **TINY, max_update=1, save_dir="other", best_checkpoint_metric="none")
    except lmkit.UserError:
        pass

open("a.txt", "w").write("the <mask> eats\\n")
torch.set_default_dtype(torch.float64)
torch.set_grad_enabled(False)
calls = [
    lambda: lmkit.preprocess(trainpref="a.txt", destdir="more"),
    lambda: lmkit.train(data, **TINY, max_update=4, profile=True),
    lambda: lmkit.validate(data, path="checkpoints", cpu=True),
    lambda: lmkit.predict("a.txt", path="checkpoints", cpu=True),
    lambda: lmkit.convert("checkpoints", "model.pt", to="lmkit"),
    mistake,
]
before = state()
for number, call in enumerate(calls):
    call()
    changed = {name: (before[name], now) for name, now in state().items() if now != before[name]}
    assert not changed, (number, changed)
"""


def test_no_state_is_left_behind(data):
    run_script(_SNAPSHOTS, data)


def test_calls_from_other_threads_give_the_same_weights(data):
    def train(folder):
        return lmkit.train(data, **TINY, max_update=3, dropout=0.1, save_dir=folder).last_checkpoint

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(train, ["first", "second"])
    with torch.inference_mode():
        third = train("third")
    assert same_weights(first, third) and same_weights(second, third)


def test_workers_do_not_run_the_script_again(data):
    code = """
print("the script runs")
lmkit.train(data, **TINY, max_update=2, num_workers=1, no_save=True)

class Blocks(lmkit.BlockDataset):
    def item(self, index, rng):
        return {"src_tokens": self.blocks.get(index), "target": self.blocks.get(index)}

@lmkit.register_task("copy", dataclass=lmkit.TextConfig, defaults={"arch": "bert_small", "criterion": "masked_lm"})
class Copy(lmkit.TextTask):
    def load_dataset(self, split):
        return Blocks(self.load_blocks(split), self.dictionary.pad)

lmkit.train(data, **TINY | {"task": "copy"}, max_update=2, num_workers=1, no_save=True)
"""
    done = run_script(code, data)
    assert done.stdout.count("the script runs") == 1
    assert done.stderr.count("so a thread makes its batches") == 1


@dataclass
class SignalConfig:
    signal_number: int = 0
    signal_at: str = "train"


@lmkit.register_reporter("signalling", dataclass=SignalConfig)
class Signalling(lmkit.Reporter):
    def row(self, row):
        if row["split"] == self.cfg.signal_at and row["num_updates"] == 2:
            os.kill(os.getpid(), self.cfg.signal_number)


def signalled(data, number, **options):
    options = {"max_update": 6, "reporter": "signalling", "signal_number": int(number), "log_interval": 1} | options
    return lmkit.train(data, **TINY, **options)


def saved_updates():
    return saved("checkpoints")["training"]["progress"]["updates"]


def test_ctrl_c_saves_and_reaches_the_caller(data):
    with pytest.raises(KeyboardInterrupt):
        signalled(data, signal.SIGINT)
    assert saved_updates() == 2
    resumed, unbroken = (lmkit.train(data, **TINY, max_update=6, save_dir=name) for name in ("checkpoints", "whole"))
    assert same_weights(resumed.last_checkpoint, unbroken.last_checkpoint)


def test_ctrl_c_during_the_last_validation_is_not_swallowed(data):
    with pytest.raises(KeyboardInterrupt):
        signalled(data, signal.SIGINT, max_update=2, signal_at="valid")
    assert saved_updates() == 2


def test_sigterm_saves_and_then_does_what_the_program_has_set_up(data):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: seen.append(saved_updates()))
    try:
        assert signalled(data, signal.SIGTERM).metrics[-1]["num_updates"] == 2
        assert seen == [2]
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with pytest.raises(SystemExit, match="143"):
            signalled(data, signal.SIGTERM, save_dir="other")
    finally:
        signal.signal(signal.SIGTERM, before)
