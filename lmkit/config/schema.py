"""The options of a run that belong to no task, model or other registered part. Their names follow fairseq's.

The docstring of each section's class is its heading in `--help`.
"""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any, Literal

from lmkit.config.fields import option, plain
from lmkit.errors import UserError


@dataclass
class PluginConfig:
    """Options for loading plugins"""

    user_dir: list[str] = option([], "import the plugin in this folder or .py file; may be repeated")
    _: dataclasses.KW_ONLY  # so that the fields of subclasses keep their positions
    fairseq_dir: str | None = option(
        None, "use the tasks, models and other parts of this checkout of fairseq 0.12, such as a plugin's own fork"
    )


@dataclass
class CommonConfig(PluginConfig):
    """General options: seed, logging and precision"""

    seed: int = option(1, "the random seed for the initial weights, the order of samples, the masks and dropout", min=0)
    log_format: str | None = option(
        None,
        "how to print the log: json is one JSON object a line, simple is lines of text, progress is a live display, "
        "and none prints only validations (default: progress in a terminal, else simple)",
    )
    no_progress_bar: bool = option(False, "print the log as lines of text instead of a live progress display")
    log_interval: int = option(100, "log the training metrics every N updates", min=1)
    log_file: str | None = option(None, "also append the log's JSON rows to this file")
    tensorboard_logdir: str | None = option(None, "also write TensorBoard logs into this folder")
    wandb_project: str | None = option(None, "also log to this Weights & Biases project")
    cpu: bool = option(False, "use the CPU even if there is a GPU")
    bf16: bool | None = option(
        None,
        "use bfloat16 mixed precision on a GPU (default: on if the GPU supports it)",
        aliases=("memory_efficient_bf16",),
    )
    fp16: bool = option(
        False,
        "use float16 mixed precision on a GPU, with dynamic loss scaling",
        aliases=("amp", "memory_efficient_fp16"),
    )
    compile: bool = option(False, "on a GPU, speed up the model with torch.compile")
    profile: bool = option(False, "profile a few early updates, and print where their time goes after update 7")
    fp16_init_scale: float = option(128.0, "with --fp16, the initial loss scale", min=1e-9, aliases=("amp_init_scale",))
    fp16_scale_window: int | None = option(
        None,
        "with --fp16, double the loss scale after N updates without overflow (default: 16384 / --update-freq)",
        min=1,
        aliases=("amp_scale_window",),
    )
    threshold_loss_scale: float | None = option(None, "with --fp16, never lower the loss scale below this", min=0)
    min_loss_scale: float = option(1e-4, "with --fp16, stop with an error if the loss scale falls to this", min=0)
    log_interval_fraction: float | None = option(
        None, "set --log-interval to this fraction of the run's updates", min=1e-9, max=1
    )

    def __post_init__(self) -> None:
        if self.fp16 and self.bf16:
            raise UserError("--fp16 and --bf16 exclude each other. Keep one.")


@dataclass
class DistributedConfig:
    """Options for distributed training"""

    distributed_world_size: int | None = option(
        None,
        "the total number of ranks (worker processes) to start, on this machine or, under srun with one task a node, "
        "across the nodes (default: one for each GPU)",
        min=1,
        max=1 << 16,
    )
    ddp_backend: Literal["pytorch_ddp", "c10d", "legacy_ddp", "no_c10d", "fully_sharded", "hybrid_sharded"] = option(
        "pytorch_ddp",
        "how ranks share the model: pytorch_ddp keeps a full copy on each rank (DDP); fully_sharded shards it across "
        "all ranks (FSDP2); hybrid_sharded shards it within each machine and replicates it across machines; c10d, "
        "legacy_ddp and no_c10d are fairseq's names, and mean pytorch_ddp",
    )
    ranks_per_replica: int | None = option(
        None,
        "with --ddp-backend hybrid_sharded, shard each copy of the model across N ranks "
        "(default: the ranks of one machine)",
        min=1,
    )
    distributed_backend: str | None = option(
        None, "the torch.distributed backend for communication between GPUs (default: torch's choice, such as nccl)"
    )
    distributed_port: int = option(
        -1, "the TCP port for the rendezvous of a SLURM job's ranks; -1 derives it from the job's id", max=65535
    )
    bucket_cap_mb: int = option(25, "the size in MB of the buckets in which DDP all-reduces gradients", min=1)
    heartbeat_timeout: float = option(
        20.0, "stop the run if a rank sends no heartbeat for this many seconds; 0 turns this off"
    )

    def __post_init__(self) -> None:
        if self.ranks_per_replica and self.ddp_backend != "hybrid_sharded":
            raise UserError("--ranks-per-replica is for --ddp-backend hybrid_sharded. Add that, or drop the flag.")

    @property
    def is_sharded(self) -> bool:
        """Whether the model's parameters are sharded across ranks with FSDP2."""
        return self.ddp_backend in ("fully_sharded", "hybrid_sharded")

    def shard_count(self, ranks: int, ranks_per_machine: int) -> int:
        """Return the number of ranks across which one copy of the model is sharded."""
        if self.ddp_backend != "hybrid_sharded":
            return ranks if self.is_sharded else 1
        count = self.ranks_per_replica or ranks_per_machine
        if not count:
            raise UserError(
                "--ddp-backend hybrid_sharded needs the same number of consecutive ranks on every machine. "
                "Start the job so, or give --ranks-per-replica."
            )
        if ranks % count:
            raise UserError(f"--ranks-per-replica {count} does not divide the number of ranks, {ranks}. Change one.")
        return count


@dataclass
class DatasetConfig:
    """Options for batching and validation"""

    batch_size: int | None = option(
        None, "put at most N samples in a batch, on each rank", min=1, aliases=("max_sentences",)
    )
    max_tokens: int | None = option(
        None,
        "put at most N tokens in a batch, padding included (default: 4096 if there is no batch size either)",
        min=1,
    )
    required_batch_size_multiple: int = option(
        1, "round the number of samples in a batch down to a multiple of N, unless it is below N", min=1
    )
    num_workers: int = option(
        0, "the number of processes that prepare batches; with 0, a background thread does it", min=0, max=256
    )
    data_buffer_size: int = option(10, "the number of batches to prefetch", min=0)
    train_subset: str = option("train", "the split to train on")
    valid_subset: str = option("valid", "the splits to validate on, separated by commas")
    combine_valid_subsets: bool = option(
        False, "validate on the splits valid, valid1, valid2 and so on, joined into one", aliases=("combine_val",)
    )
    ignore_unused_valid_subsets: bool = option(
        False, "do not warn that the splits valid1, valid2 and so on exist but are not used"
    )
    batch_size_valid: int | None = option(
        None,
        "put at most N samples in a validation batch (default: as in training)",
        min=1,
        aliases=("max_sentences_valid",),
    )
    max_tokens_valid: int | None = option(
        None, "put at most N tokens in a validation batch (default: as in training)", min=1
    )
    validate_interval: int = option(1, "validate every N epochs; 0 turns this off", min=0)
    validate_interval_updates: int = option(0, "also validate every N updates; 0 turns this off", min=0)
    validate_after_updates: int = option(0, "do not validate before update N", min=0)
    max_valid_steps: int | None = option(None, "validate on only the first N batches", min=1, aliases=("nval",))
    fixed_validation_seed: int | None = option(
        None, "the random seed for the masks of validation samples (default: 1)", min=0
    )
    disable_validation: bool = option(False, "never validate")
    skip_invalid_size_inputs_valid_test: bool = option(
        False, "in validation, skip and count the samples that are too long for the model, instead of failing"
    )
    validate_interval_fraction: float | None = option(
        None, "set --validate-interval-updates to this fraction of the run's updates", min=1e-9, max=1
    )
    drop_last_batch: bool = option(
        False, "in each epoch, leave out the last samples if they do not fill a batch of --batch-size on every rank"
    )

    @property
    def validation_seed(self) -> int:
        """The seed for the masks of validation samples."""
        return 1 if self.fixed_validation_seed is None else self.fixed_validation_seed


@dataclass
class OptimizationConfig:
    """Options for the learning rate and the length of training"""

    max_update: int = option(0, "stop after N updates; with 0 and no other limit, pretraining stops after 2000", min=0)
    max_epoch: int = option(0, "stop after N epochs; 0 sets no limit", min=0)
    stop_time_hours: float = option(
        0.0, "stop after this many hours of training, counted across resumes; 0 sets no limit", min=0
    )
    stop_min_lr: float = option(
        -1.0, "stop after the first epoch that ends with a learning rate of at most this; -1 sets no limit"
    )
    lr: list[float] = option(
        [5e-4],
        "the peak learning rate, which a task may scale down for fine-tuning unless it is given; "
        "with --lr-scheduler fixed, a list gives one for each epoch",
        min=0,
    )
    clip_norm: float = option(1.0, "clip the gradients to this global norm; 0 turns clipping off", min=0)
    update_freq: list[int] = option(
        [1],
        "accumulate the gradients of this many batches for each update; a list gives one number for each epoch",
        min=1,
    )
    skip_remainder_batch: bool = option(False, "skip an epoch's last update if it has fewer batches than --update-freq")
    max_skipped_updates: int = option(
        10, "stop with an error after N updates in a row whose loss or gradients are NaN or infinite", min=1
    )
    last_epoch_fraction: float = option(
        1.0, "stop after this fraction of the updates in the last epoch of --max-epoch", min=1e-9, max=1
    )

    def __post_init__(self) -> None:
        if not self.lr or not self.update_freq:
            raise UserError("--lr and --update-freq each need at least one value.")


@dataclass
class TuningConfig:
    """Options for training only some of the weights: LoRA and freezing"""

    lora_rank: int = option(
        0,
        "freeze the pretrained weights, and train LoRA adapters of this rank, the task's head and new tokens; "
        "0 turns LoRA off",
        min=0,
        max=4096,
    )
    lora_alpha: float | None = option(
        None, "multiply each adapter's output by this number divided by the rank (default: twice the rank)", min=1e-9
    )
    lora_targets: list[str] = option(
        [],
        "the linear layers that get adapters, as patterns like those of --freeze, such as q,v "
        "(default: all in the transformer blocks)",
    )
    freeze: list[str] = option(
        [],
        "do not train the weights whose names contain these dot-separated words, such as embeddings or "
        "'blocks.[0-5]'; repeat the flag or use commas for several patterns",
    )

    def __post_init__(self) -> None:
        self.lora_targets, self.freeze = _patterns(self.lora_targets), _patterns(self.freeze)
        if not self.lora_rank and (self.lora_alpha or self.lora_targets):
            raise UserError("--lora-alpha and --lora-targets need --lora-rank. Add it, as in --lora-rank 8.")


def _patterns(values: list[str]) -> list[str]:
    """Split each value at the commas that are not inside brackets."""
    return [pattern.strip() for value in values for pattern in re.split(r",(?![^[]*])", value) if pattern.strip()]


@dataclass
class CheckpointConfig:
    """Options for saving and resuming"""

    save_dir: str = option(
        "checkpoints", "the folder for checkpoints and metrics.jsonl; a run that is already there is resumed"
    )
    dry_run: bool = option(False, "print the run's size and an estimate of each rank's memory, and train nothing")
    restore_file: str = option(
        "checkpoint_last.pt", "resume from this checkpoint instead of the latest one in --save-dir"
    )
    finetune_from_model: str | None = option(
        None, "start a new run from the weights and architecture of this model: a checkpoint, a folder or hf:NAME"
    )
    reset_optimizer: bool = option(
        False, "when resuming, reset the optimizer's state, the learning-rate schedule and the update count"
    )
    reset_lr_scheduler: bool = option(False, "when resuming, reset the saved state of the learning-rate schedule")
    reset_dataloader: bool = option(
        False, "when resuming, start again at epoch 1; the data may then differ from the checkpoint's"
    )
    reset_meters: bool = option(False, "when resuming, reset the best validation score and the log's running averages")
    save_interval: int = option(1, "save a checkpoint every N epochs", min=1)
    save_interval_updates: int = option(
        0, "also validate and save a checkpoint every N updates; 0 turns this off", min=0
    )
    save_interval_minutes: float = option(
        30.0, "also save checkpoint_last.pt every this many minutes; 0 turns this off", min=0
    )
    keep_interval_updates: int = option(
        -1, "keep only the last N checkpoints from --save-interval-updates; -1 keeps all", min=-1
    )
    keep_interval_updates_pattern: int = option(
        -1,
        "with --keep-interval-updates, also keep the checkpoints at multiples of N updates; -1 turns this off",
        min=-1,
    )
    keep_last_epochs: int = option(5, "keep only the last N end-of-epoch checkpoints; -1 keeps all", min=-1)
    keep_best_checkpoints: int = option(
        -1,
        "also keep the N best checkpoints, with their validation scores in the file names; -1 turns this off",
        min=-1,
    )
    no_save: bool = option(False, "write no checkpoints")
    no_epoch_checkpoints: bool = option(
        False, "do not write the end-of-epoch checkpoints checkpoint1.pt, checkpoint2.pt and so on"
    )
    no_last_checkpoints: bool = option(False, "do not write checkpoint_last.pt")
    no_save_optimizer_state: bool = option(
        False, "leave the optimizer's state out of checkpoints, which makes them smaller but resuming inexact"
    )
    best_checkpoint_metric: str = option(
        "loss",
        "the validation metric that picks checkpoint_best.pt; unless this is given, a task may choose its own, "
        "such as accuracy",
    )
    maximize_best_checkpoint_metric: bool = option(
        False, "treat a higher --best-checkpoint-metric as better; this is automatic for accuracy, F1 and the like"
    )
    patience: int = option(
        -1,
        "stop early after N validations in a row without a better --best-checkpoint-metric; -1 turns this off",
        min=-1,
    )
    save_interval_fraction: float | None = option(
        None, "set --save-interval-updates to this fraction of the run's updates", min=1e-9, max=1
    )

    def __post_init__(self) -> None:
        resets = self.reset_optimizer or self.reset_lr_scheduler or self.reset_dataloader or self.reset_meters
        if self.finetune_from_model and resets:
            raise UserError("--finetune-from-model already resets everything. Drop the --reset-* flags.")
        if self.finetune_from_model and self.restore_file != "checkpoint_last.pt":
            raise UserError("--finetune-from-model and --restore-file exclude each other. Keep one.")


@dataclass
class Config:
    """All options of a run, in sections such as `dataset`, `task` and `model`. Each section is a dataclass."""

    common: CommonConfig
    dataset: DatasetConfig
    task: Any
    model: Any
    criterion: Any
    names: dict[str, str]  # the registered name of each part, by section, such as {"task": "masked_lm"}
    given: frozenset[str]  # "section.option" for every option that the user has set
    distributed_training: DistributedConfig = dataclasses.field(default_factory=DistributedConfig)
    optimization: OptimizationConfig = dataclasses.field(default_factory=OptimizationConfig)
    checkpoint: CheckpointConfig = dataclasses.field(default_factory=CheckpointConfig)
    optimizer: Any = None
    lr_scheduler: Any = None
    reporter: Any = None
    model_transform: Any = None
    tuning: TuningConfig = dataclasses.field(default_factory=TuningConfig)

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Return the options as nested dicts, as in a config file. `_name` holds the chosen task, model and so on."""
        sections = {}
        for field in dataclasses.fields(self):
            section = getattr(self, field.name)
            if dataclasses.is_dataclass(section):
                chosen = {"_name": self.names[field.name]} if field.name in self.names else {}
                sections[field.name] = chosen | plain(section)
        return sections


SECTIONS = tuple(field.name for field in dataclasses.fields(Config) if field.name not in ("names", "given"))
