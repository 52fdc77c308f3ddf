"""Reading Hugging Face's `TrainingArguments`, with their defaults for what a file leaves out."""

import math
from typing import Any, Literal

from lmkit.config.layouts import keys
from lmkit.config.layouts.config_file import ConfigFile
from lmkit.config.layouts.intervals import read_logging, read_saving, read_validation
from lmkit.config.layouts.schedules import read_schedule
from lmkit.config.layouts.script_arguments import read_script_arguments

_OFF = ("false", "no", "off", "0", "0.0", "-1", "[]")
_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_apex_fused", "adamw_torch_xla", "adamw_torch_npu_fused")
# These are AdamW too, with another precision or place of the state, or with epsilon before the bias correction.
_NEARLY_ADAMW = (
    "adamw_hf", "adamw_anyprecision", "adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "adamw_torch_4bit",
    "paged_adamw_8bit", "paged_adamw_32bit",
)  # fmt: skip


def read_training_arguments(file: ConfigFile) -> None:
    """Set lmkit's options from the keys of `TrainingArguments`, and from those of transformers' example scripts."""
    read_script_arguments(file)
    file.set("batch_size", 8, unless=["max_tokens"])
    for key, (option, kind, default) in keys.RENAMED.items():
        file.set(option, file.get(key, kind, default), key)
    _read_length(file)
    _read_optimizer(file)
    read_schedule(file)
    read_validation(file)
    read_saving(file)
    read_logging(file)
    _read_precision(file)
    _read_ranks(file)
    _read_sampling(file)
    for key, option in keys.SWITCHES.items():
        if file.get(key, bool):
            file.set(option, True, key)
    for reason, names in keys.REFUSED.items():
        for key in names.split():
            if _is_on(file, key):
                file.refuse(key, reason)
    for reason, names in keys.HARMLESS.items():
        for key in names.split():
            file.ignore(key, reason)


def _is_on(file: ConfigFile, key: str) -> bool:
    return str(file.get(key, Any, False)).lower() not in _OFF


def _read_length(file: ConfigFile) -> None:
    """Set the length of the run. As in transformers, `max_steps` wins over the epochs, and a flag over both."""
    if (steps := file.get("max_steps", int, -1)) > 0:
        file.set("max_update", steps, "max_steps", unless=["max_epoch"])
        return
    epochs = file.get("num_train_epochs", float, 3.0)
    if epochs <= 0:
        file.refuse("num_train_epochs", "It must be above 0, unless max_steps is.")
    file.set("max_epoch", math.ceil(epochs), "num_train_epochs", unless=["max_update"])
    if fraction := round(epochs % 1, 12):
        file.set("last_epoch_fraction", fraction, "num_train_epochs", unless=["max_update", "max_epoch"])


def _read_optimizer(file: ConfigFile) -> None:
    cure = "lmkit has AdamW and Muon. Remove the key, or give --optimizer."
    name = file.get("optim", str, "adamw_torch").lower().removeprefix("optimizernames.")
    if name in _NEARLY_ADAMW:
        file.ignore("optim", f"lmkit uses torch's AdamW in place of {name}")
    elif name not in _ADAMW:
        file.refuse("optim", cure, unless="optimizer")
    if file.get("adafactor", bool):
        file.refuse("adafactor", cure, unless="optimizer")
    file.set("optimizer", "adamw")

    betas = {"adam_beta1": file.get("adam_beta1", float, 0.9), "adam_beta2": file.get("adam_beta2", float, 0.999)}
    for key, beta in betas.items():
        if not 0 <= beta < 1:
            file.refuse(key, "It must be at least 0, and below 1.")
    file.set("adam_betas", list(betas.values()), "adam_beta1" if file.get("adam_beta1") else "adam_beta2")
    # In transformers, null turns clipping off, as 0 does.
    default_norm = 0.0 if "max_grad_norm" in file else 1.0
    file.set("clip_norm", max(file.get("max_grad_norm", float, default_norm), 0), "max_grad_norm")
    if smoothing := file.get("label_smoothing_factor", float):
        file.set("label_smoothing", smoothing, "label_smoothing_factor")
    else:
        file.set("label_smoothing", 0.0)  # some architectures have another default


def _read_precision(file: ConfigFile) -> None:
    """Set fp16 or bf16. Without them transformers computes in fp32, where lmkit would choose bf16 on a GPU."""
    file.set("bf16", False)
    for key, other in (("fp16", "bf16"), ("bf16", "fp16")):
        if file.get(key, bool):
            file.set(key, True, key, unless=[other])


def _read_ranks(file: ConfigFile) -> None:
    backend = file.get("ddp_backend")
    if backend in ("nccl", "gloo", "mpi", "ccl", "xccl", "hccl", "cncl", "mccl"):
        file.set("distributed_backend", backend, "ddp_backend")
    else:
        file.set("ddp_backend", backend, "ddp_backend")  # lmkit's own option of that name

    sharding = str(file.get("fsdp", Any)).lower() if _is_on(file, "fsdp") else "no_shard"
    if "offload" in sharding:
        file.refuse("fsdp", "lmkit does not offload to the CPU. Remove that word.", unless="ddp_backend")
    if "no_shard" not in sharding:
        file.set("ddp_backend", "hybrid_sharded" if "hybrid_shard" in sharding else "fully_sharded", "fsdp")
    if _is_on(file, "deepspeed"):
        cure = "In place of ZeRO, give --ddp-backend fully_sharded. Copy what else DeepSpeed's file sets into this one."
        file.refuse("deepspeed", cure, unless="ddp_backend")

    accelerator = file.get("accelerator_config", Any, {})
    if not isinstance(accelerator, dict):
        file.refuse("accelerator_config", "lmkit reads it only as a section of this file. Write it so, or remove it.")
    for key in ("accelerator_config.split_batches", "accelerator_config.gradient_accumulation_kwargs.num_steps"):
        if _is_on(file, key):
            file.refuse(key, "Only per_device_train_batch_size and gradient_accumulation_steps size an update.")
    file.ignore("accelerator_config", "lmkit sets up its ranks itself")


def _read_sampling(file: ConfigFile) -> None:
    if file.get("dataloader_drop_last", bool):
        file.set("drop_last_batch", True, "dataloader_drop_last", unless=["max_tokens"])
    if file.get("train_sampling_strategy", Literal["random", "group_by_length"]) == "group_by_length":
        file.ignore("train_sampling_strategy", "lmkit's models skip padding, so batches are not grouped by length")
