import contextlib
import os
import pty
import re
from pathlib import Path

import pytest

from support import TINY, spawn, start


def test_tensorboard_gets_the_rows(train):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    rows = train("--max-update 4 --log-interval 2 --tensorboard-logdir board").rows()
    for split in ("train", "valid"):
        logged = events.EventAccumulator(f"board/{split}").Reload().Scalars("loss")
        expected = [(row["num_updates"], pytest.approx(row["loss"])) for row in rows if row["split"] == split]
        assert [(event.step, event.value) for event in logged] == expected


def test_weights_and_biases_offline(data):
    pytest.importorskip("wandb")
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(Path.cwd())}
    rows = spawn("train", data, "--task masked_lm --max-update 2 --wandb-project tests", TINY, env=env).rows()
    (record,) = Path("checkpoints/wandb").glob("offline-run-*/*.wandb")
    assert Path("checkpoints/wandb_id.txt").read_text() in record.name
    assert b"valid/loss" in record.read_bytes()
    assert str(rows[-1]["loss"])[:8].encode() in record.read_bytes()


def test_a_terminal_shows_loss_speed_and_time_left(data):
    terminal, its_end = pty.openpty()
    flags = "--task masked_lm --max-update 20 --log-format progress"
    process = start("train", data, TINY, flags, stdout=its_end, stderr=its_end, env={"TERM": "xterm", "COLUMNS": "100"})
    os.close(its_end)
    shown = b""
    with contextlib.suppress(OSError):  # the end of a terminal's output
        while part := os.read(terminal, 4096):
            shown += part
    assert process.wait() == 0
    text = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", shown.decode())
    assert re.search(r"20/20 epoch 3, loss [\d.]+, [\d,]+ tokens/s [\d:]+ left", text)
    assert "valid | update 20" in text
