"""Which precision each command computes in on a GPU."""

from unittest import mock

import pytest
import torch

import lmkit
from lmkit.distributed.device import Device
from lmkit.kernels import Linear
from lmkit.metrics import Mean, Sums
from lmkit.training.objective import Objective
from support import refusal, run, saved
from support.rehearsal import EagerGpu

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
GPU = torch.device("cuda", 0)


@pytest.fixture
def as_on_a_gpu():
    """Once it is called, commands choose their precision as for an H100. It returns the dtypes that layers put out."""
    at, seen = Device.at, set()

    def watch(module, inputs, output):
        if isinstance(module, Linear):
            seen.add(output.dtype)

    def start():
        mock.patch.object(Device, "at", lambda place, cfg: EagerGpu(place, at(GPU, cfg).dtype)).start()
        mock.patch("torch.cuda.is_bf16_supported", return_value=True).start()
        return seen

    with torch.nn.modules.module.register_module_forward_hook(watch):
        yield start
    mock.patch.stopall()


@pytest.mark.parametrize(
    ("training", "flags", "expected"),
    [
        (None, "", FP32),  # on a CPU, whose config does not say fp32
        ("--no-bf16", "", FP32),
        ("", "", BF16),
        ("--fp16", "", FP32),
        (None, "--bf16", BF16),
        (None, "--fp16", FP16),
        ("--fp16", "--bf16", BF16),
        ("", "--no-bf16", FP32),
        ("", "--fp16", FP16),
    ],
)
def test_a_model_is_used_in_bf16_only_if_it_was_trained_so_or_a_flag_asks(data, as_on_a_gpu, training, flags, expected):
    train = f"train {data} --task language_modeling --decoder-embed-dim 16 --tokens-per-sample 16 --max-update 1 --cpu"
    if training is None:
        run(train)
    seen = as_on_a_gpu()
    if training is not None:
        run(train, training)
    for command in (f"validate {data}", f"predict {data}.valid.txt", "generate --prompt the --max-new-tokens 2"):
        seen.clear()
        run(command, "--path checkpoints/checkpoint_last.pt --cpu", flags)
        assert seen == {expected}, command


def test_a_checkpoint_without_a_record_is_used_in_fp32_unless_load_is_told_otherwise(train, as_on_a_gpu):
    train("--max-update 1 --bf16")
    content = saved("checkpoints")
    del content["training"]["dtype"]
    torch.save(content, "old.pt")
    seen = as_on_a_gpu()
    for options, expected in (({}, FP32), ({"bf16": True}, BF16)):
        seen.clear()
        assert lmkit.load("old.pt", **options).log_probs("the cat").dtype == FP32
        assert seen == {expected}


def test_generation_refuses_two_precisions():
    assert "exclude each other" in refusal("generate model.pt --prompt the --bf16 --fp16")


@pytest.mark.parametrize(
    ("place", "dtype", "is_supported", "expected"),
    [(GPU, FP32, True, True), (GPU, FP32, False, False), (GPU, BF16, True, False), ("cpu", FP32, True, False)],
)
def test_tf32_is_for_fp32_runs_on_recent_gpus(place, dtype, is_supported, expected):
    with mock.patch("torch.cuda.is_tf32_supported", return_value=is_supported):
        assert Device(torch.device(place), dtype).uses_tf32 == expected


def test_tf32_is_on_in_updates_and_off_in_validation(train, monkeypatch):
    seen, forward = set(), Objective.forward

    def watched(self, batch):
        seen.add((self.training, torch.get_float32_matmul_precision()))
        return forward(self, batch)

    monkeypatch.setattr(Objective, "forward", watched)
    monkeypatch.setattr(Device, "uses_tf32", True)
    assert "NVIDIA_TF32_OVERRIDE=0" in train("--max-update 1").err
    assert seen == {(True, "high"), (False, "highest")}


def test_sums_need_no_float64_on_an_apple_gpu():
    class OnApple(torch.Tensor):
        device = torch.device("mps")

        def cpu(self):
            return self.as_subclass(torch.Tensor)

        def double(self):
            raise TypeError("MPS has no float64")

    sums = Sums()
    for total in (2.0**30, 1.0):  # float32 would lose the second
        sums.add({"loss": Mean(torch.tensor(total).as_subclass(OnApple), 1)})
    assert sums.read() == {"loss": (2**30 + 1, 2)}
