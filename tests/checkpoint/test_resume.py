import errno
import json
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch

from lmkit.checkpoint.format import Checkpoint
from lmkit.distributed.device import HOST, Device
from lmkit.training.updater import Updater
from support import TINY, make_data, prose, refusal, run, same_weights, saved, spawn, start

NOISY = "--dropout 0.1 --attention-dropout 0.1 --update-freq 3 --log-interval 2"
LAST = Path("checkpoints/checkpoint_last.pt")


def curve(folder):
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [(row["num_updates"], row["loss"], row.get("loss_scale")) for row in rows if row["split"] == "train"]


def snapshot():
    return {path.name: path.read_bytes() for path in Path("checkpoints").iterdir()}


@pytest.mark.parametrize("stop", [5, 6])  # the second is the end of an epoch
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--arch roberta --optimizer adam --lr 0.01",
        "--max-tokens 40 --sample-break-mode eos --checkpoint-activations",
    ],
)
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(train, flags, stop):
    if "adam" not in flags:  # whose schedule has no end
        flags += " --total-num-update 12"
    train(NOISY, flags, "--max-update 12 --save-dir whole")
    train(NOISY, flags, f"--max-update {stop}")
    assert not same_weights("whole", "checkpoints")
    assert f"--max-update changes from {stop} to 12" in train(NOISY, flags, "--max-update 12").err
    assert same_weights("whole", "checkpoints")
    assert curve("whole") == curve("checkpoints")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_same_command_resumes_after_a_signal(data, train, number):
    flags = f"{NOISY} --max-update 90"
    process = start("train", data, "--task masked_lm", TINY, flags)
    while json.loads(process.stdout.readline())["num_updates"] < 8:
        pass
    process.send_signal(number)
    process.communicate()
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert "Resuming from" in train(flags).err
    train(flags, "--save-dir whole")
    assert same_weights("whole", "checkpoints")
    assert curve("whole") == curve("checkpoints")


def test_the_loss_scales_go_on_after_an_overflow(train, monkeypatch):
    monkeypatch.setattr(Device, "choose", lambda cfg: Device(HOST.place, torch.float16))
    flags = "--fp16-init-scale 65536 --fp16-scale-window 3 --log-interval 1 --total-num-update 12"
    train(flags, "--max-update 12 --save-dir whole")
    assert "overflowed" in train(flags, "--max-update 5").err
    train(flags, "--max-update 12")
    assert curve("whole") == curve("checkpoints")
    assert len({scale for *_, scale in curve("whole")}) > 1


def test_another_batch_size_loses_and_repeats_no_sample(train, monkeypatch):
    seen, update = [], Updater.update

    def record(self, batches, *rest):
        seen.extend(index for part in batches for index in part.batch["id"].tolist())
        return update(self, batches, *rest)

    monkeypatch.setattr(Updater, "update", record)
    train("--max-update 3")
    assert "--batch-size changes from 4 to 7" in train("--max-epoch 1 --batch-size 7").err
    assert sorted(seen) == list(range(len(seen)))
    assert len(seen) > 28


def test_a_finished_command_says_so_and_changes_nothing(train):
    first, before = train("--max-update 3"), snapshot()
    again = train("--max-update 3")
    assert "already finished" in again.err
    assert [(row["split"], row["loss"]) for row in again.rows()] == [("valid", first.rows()[-1]["loss"])]
    assert snapshot() == before


@pytest.mark.parametrize("damage", [lambda raw: raw[:-99], lambda raw: b"", lambda raw: raw[:999] + b"?" + raw[1000:]])
def test_a_damaged_last_checkpoint_gives_way_to_a_whole_one(train, damage):
    flags = "--no-epoch-checkpoints --disable-validation --total-num-update 20"
    train(flags, "--max-update 20 --save-dir whole")
    train(flags, "--max-update 10")
    LAST.write_bytes(damage(LAST.read_bytes()))
    assert "checkpoint_last.pt is damaged. Using" in train(flags, "--max-update 20").err
    assert same_weights("whole", "checkpoints")
    assert "train_tail" in Path("checkpoints/metrics.superseded.jsonl").read_text()


def test_only_damaged_checkpoints_are_never_a_fresh_start(train):
    train("--max-update 1 --disable-validation")
    LAST.write_bytes(b"PK")
    assert "no whole one" in train("--max-update 2", status=2).err


def test_a_full_disk_leaves_the_checkpoints_whole(train, monkeypatch):
    train("--max-update 2")

    def fill(self, stream):
        stream.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "write", fill)
        assert "No space left" in train("--max-update 4", status=1).err
    assert not list(Path("checkpoints").glob("*.partial"))
    assert "after update 2" in train("--max-update 4").err


def test_a_write_that_fails_inside_torch_is_reported(data):
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))  # noqa: E731
    env = {"PYTHONDONTWRITEBYTECODE": "1"}  # Python would keep a .pyc file that the limit has cut
    result = spawn("train", data, "--task masked_lm --max-update 1", TINY, status=1, preexec_fn=limit, env=env)
    assert "checkpoint_best.pt: File too large" in result.err


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        ("--arch roberta", "--arch is masked_small there and roberta here"),
        ("--encoder-attention-heads 2", "--encoder-attention-heads is 1 there and 2 here"),
        ("--tokens-per-sample 12", "--tokens-per-sample is 16 there and 12 here"),
        ("--optimizer adam", "--optimizer muon"),
        ("--finetune-from-model other.pt", "started from random weights"),
        ("--restore-file missing.pt", "missing.pt does not exist"),
    ],
)
def test_another_runs_folder_is_refused_and_left_alone(train, flags, difference):
    train("--max-update 1")
    before = snapshot()
    assert difference in train("--max-update 2", flags, status=2).err
    assert snapshot() == before


def test_other_data_is_refused_unless_the_data_starts_anew(train, data):
    train("--max-update 1")
    make_data("other", prose(40, seed=3), flags=f"--srcdict {data}/dict.txt")
    command = f"train other --task masked_lm {TINY} --max-update 2"
    assert "other data" in refusal(command)
    assert run(command, "--reset-dataloader").rows()[-1]["num_updates"] == 2


@pytest.mark.parametrize("how", ["", "--save-dir new --finetune-from-model checkpoints/checkpoint_last.pt"])
def test_a_reordered_dictionary_is_refused(train, data, how):
    train("--max-update 1")
    first, second, *rest = (data / "dict.txt").read_text().splitlines(keepends=True)
    Path("swapped.txt").write_text("".join([second, first, *rest]))
    make_data("other", prose(52), flags="--srcdict swapped.txt")
    assert "id 4 is 'the' against '.'" in refusal("train other --task masked_lm", TINY, how)


def test_a_foreign_checkpoint_in_the_folder_is_not_overwritten(train):
    LAST.parent.mkdir()
    torch.save({"model": {}}, LAST)
    assert "not a checkpoint that lmkit wrote" in train("--max-update 1", status=2).err


def test_moved_data_and_checkpoints_resume(train, data):
    train("--max-update 1")
    shutil.copytree(data, "moved")
    Path("checkpoints").rename("elsewhere")
    assert run("train moved --task masked_lm --max-update 2 --save-dir elsewhere", TINY).rows()[-1]["num_updates"] == 2


def test_fine_tuning_takes_the_architecture_and_then_resumes(trained):
    command = ("train", trained / "data", "--task masked_lm --sample-break-mode eos --mask-prob 0.25 --log-format json")
    command += ("--finetune-from-model", trained / "checkpoint_last.pt")
    pretrained = json.loads((trained / "stdout.jsonl").read_text().splitlines()[-1])["loss"]
    row = run(*command, "--max-update 1").rows()[-1]
    assert (row["num_updates"], row["loss"]) == (1, pytest.approx(pretrained, abs=0.02))
    assert "Resuming from checkpoints" in run(*command, "--max-update 2").err


def test_reset_optimizer_starts_the_count_again_and_warns(train):
    train("--max-update 4 --save-dir first")
    result = train("--max-update 2 --restore-file first/checkpoint_last.pt --reset-optimizer")
    assert "every launch" in result.err
    assert saved("checkpoints")["training"]["position"]["samples"] == 6 * 4


def test_the_checkpoint_opens_without_lmkit_and_ties_its_weights(train):
    train("--max-update 1")
    content = saved("checkpoints")
    assert {"format_version", "model", "config", "dictionary", "tokenizer", "training"} <= content.keys()
    assert content["model"]["head.weight"].data_ptr() == content["model"]["stack.embeddings.tokens.weight"].data_ptr()
    torch.save(content | {"format_version": 99}, LAST)
    assert "Upgrade lmkit" in train("--max-update 2", status=2).err
