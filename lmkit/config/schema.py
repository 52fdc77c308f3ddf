"""The options that belong to no task, model or other component. Sections and names are fairseq's."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from lmkit.config.fields import option, plain
from lmkit.errors import UserError


@dataclass
class PluginConfig:
    """Plugins"""

    user_dir: list[str] = option([], "a plugin's folder or .py file; may be repeated")


@dataclass
class CommonConfig(PluginConfig):
    """The run"""

    seed: int = option(1, "seeds the weights, the order of samples, masks and dropout", min=0)
    log_format: str | None = option(
        None, "json, simple, progress or none (default: progress in a terminal, else simple)"
    )
    no_progress_bar: bool = option(False, "print lines instead of a live display")
    log_interval: int = option(100, "log every N updates", min=1)
    log_file: str | None = option(None, "also append the log's JSON rows to this file")
    tensorboard_logdir: str | None = option(None, "also write TensorBoard logs into this folder")
    wandb_project: str | None = option(None, "also log to this Weights & Biases project")
    cpu: bool = option(False, "use the CPU even if there is a GPU")
    bf16: bool | None = option(
        None, "compute in bfloat16 on a GPU (default: if it can)", aliases=("memory_efficient_bf16",)
    )
    fp16: bool = option(
        False, "compute in float16 on a GPU, with loss scaling", aliases=("amp", "memory_efficient_fp16")
    )
    compile: bool = option(False, "on a GPU, fuse the steps between matrix products with torch.compile")
    profile: bool = option(False, "say where an update's time goes, after the seventh")
    fp16_init_scale: float = option(128.0, "the first loss scale", min=1e-9, aliases=("amp_init_scale",))
    fp16_scale_window: int | None = option(
        None,
        "double the loss scale after N updates without overflow (default: 16384 / update-freq)",
        min=1,
        aliases=("amp_scale_window",),
    )
    threshold_loss_scale: float | None = option(None, "never lower the loss scale below this", min=0)
    min_loss_scale: float = option(1e-4, "stop when the loss scale would fall to this", min=0)

    def __post_init__(self) -> None:
        if self.fp16 and self.bf16:
            raise UserError("--fp16 and --bf16 exclude each other. Keep one.")


@dataclass
class DistributedConfig:
    """Many devices"""

    distributed_world_size: int | None = option(
        None,
        "start N ranks here, or across an srun's nodes if each has one task (default: one for each GPU)",
        min=1,
        max=1 << 16,
    )
    ddp_backend: Literal["pytorch_ddp", "c10d", "legacy_ddp", "no_c10d", "fully_sharded", "hybrid_sharded"] = option(
        "pytorch_ddp",
        "fully_sharded shards the model across all ranks with FSDP2; hybrid_sharded shards it within each machine and "
        "replicates it across machines; the others are all DDP",
    )
    ranks_per_replica: int | None = option(
        None, "with hybrid_sharded, shard each copy of the model across N ranks (default: a machine's)", min=1
    )
    distributed_backend: str | None = option(None, "between accelerators (default: torch's choice, such as nccl)")
    distributed_port: int = option(-1, "where the ranks of a SLURM job meet (default: from its number)", max=65535)
    bucket_cap_mb: int = option(25, "DDP sends gradients in buckets of this size", min=1)
    heartbeat_timeout: float = option(20.0, "stop when a rank gives no sign of life for this many seconds; 0 is off")

    def __post_init__(self) -> None:
        if self.ranks_per_replica and self.ddp_backend != "hybrid_sharded":
            raise UserError("--ranks-per-replica is for --ddp-backend hybrid_sharded. Add that, or drop the flag.")

    @property
    def is_sharded(self) -> bool:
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
    """Batches and validation"""

    batch_size: int | None = option(None, "at most N samples a batch, on each rank", min=1, aliases=("max_sentences",))
    max_tokens: int | None = option(
        None, "at most N tokens a batch, padding included (default without --batch-size: 4096)", min=1
    )
    required_batch_size_multiple: int = option(1, "round batch sizes above N down to a multiple of N", min=1)
    num_workers: int = option(0, "processes that make batches; with 0, a thread makes them", min=0, max=256)
    data_buffer_size: int = option(10, "batches made ahead of their use", min=0)
    train_subset: str = option("train", "the split to train on")
    valid_subset: str = option("valid", "the splits to validate on, separated by commas")
    combine_valid_subsets: bool = option(False, "score valid, valid1, ... as one split", aliases=("combine_val",))
    ignore_unused_valid_subsets: bool = option(False, "do not mention that valid1, ... go unused")
    batch_size_valid: int | None = option(None, "--batch-size for validation", min=1, aliases=("max_sentences_valid",))
    max_tokens_valid: int | None = option(None, "--max-tokens for validation", min=1)
    validate_interval: int = option(1, "validate every N epochs", min=1)
    validate_interval_updates: int = option(0, "also validate every N updates", min=0)
    validate_after_updates: int = option(0, "do not validate before update N", min=0)
    max_valid_steps: int | None = option(None, "score only the first N batches", min=1, aliases=("nval",))
    fixed_validation_seed: int | None = option(None, "seeds the masks of validation (default: 1)", min=0)
    disable_validation: bool = option(False, "never validate")
    skip_invalid_size_inputs_valid_test: bool = option(
        False, "in validation, leave out and count the samples that a task cannot fit to the model"
    )

    @property
    def validation_seed(self) -> int:
        return 1 if self.fixed_validation_seed is None else self.fixed_validation_seed


@dataclass
class OptimizationConfig:
    """Optimisation"""

    max_update: int = option(0, "stop after update N (default without any other limit: 2000)", min=0)
    max_epoch: int = option(0, "stop after epoch N", min=0)
    stop_time_hours: float = option(0.0, "stop after this much training time, over all launches", min=0)
    lr: list[float] = option([5e-4], "the peak learning rate; a list gives one for each epoch", min=0)
    clip_norm: float = option(1.0, "clip the gradient to this norm; 0 is off", min=0)
    update_freq: list[int] = option([1], "batches in an update; a list gives one for each epoch", min=1)
    skip_remainder_batch: bool = option(False, "leave out an epoch's last update if it has too few batches")
    max_skipped_updates: int = option(10, "stop after N non-finite updates in a row", min=1)

    def __post_init__(self) -> None:
        if not self.lr or not self.update_freq:
            raise UserError("--lr and --update-freq each need at least one value.")


@dataclass
class CheckpointConfig:
    """Checkpoints"""

    save_dir: str = option("checkpoints", "the folder of checkpoints and metrics.jsonl")
    dry_run: bool = option(False, "print the run's size and an estimate of each rank's memory, and train nothing")
    restore_file: str = option("checkpoint_last.pt", "resume from this file instead of the save folder's last")
    finetune_from_model: str | None = option(None, "start from this model's weights and architecture")
    reset_optimizer: bool = option(False, "on resuming, forget the optimizer, schedule and update count")
    reset_lr_scheduler: bool = option(False, "on resuming, forget what the schedule has stored")
    reset_dataloader: bool = option(False, "on resuming, start again at epoch 1, on any data")
    reset_meters: bool = option(False, "on resuming, forget the best score and the running sums")
    save_interval: int = option(1, "save every N epochs", min=1)
    save_interval_updates: int = option(0, "also validate and save every N updates", min=0)
    save_interval_minutes: float = option(30.0, "also refresh checkpoint_last.pt this often; 0 is off", min=0)
    keep_interval_updates: int = option(-1, "keep the last N update checkpoints; -1 keeps all", min=-1)
    keep_interval_updates_pattern: int = option(-1, "but keep those at multiples of N updates", min=-1)
    keep_last_epochs: int = option(5, "keep the last N epoch checkpoints; -1 keeps all", min=-1)
    keep_best_checkpoints: int = option(-1, "also keep the N best checkpoints under their scores", min=-1)
    no_save: bool = option(False, "write no checkpoints")
    no_epoch_checkpoints: bool = option(False, "write no checkpointN.pt")
    no_last_checkpoints: bool = option(False, "write no checkpoint_last.pt")
    no_save_optimizer_state: bool = option(False, "write smaller checkpoints that cannot resume exactly")
    best_checkpoint_metric: str = option(
        "loss", "the validation figure that picks checkpoint_best.pt, unless the task has its own"
    )
    maximize_best_checkpoint_metric: bool = option(
        False, "higher is better for that figure (default for accuracy, F1 and the like)"
    )
    patience: int = option(-1, "stop after N validations without a better figure; -1 is off", min=-1)

    def __post_init__(self) -> None:
        resets = self.reset_optimizer or self.reset_lr_scheduler or self.reset_dataloader or self.reset_meters
        if self.finetune_from_model and resets:
            raise UserError("--finetune-from-model already resets everything. Drop the --reset-* flags.")
        if self.finetune_from_model and self.restore_file != "checkpoint_last.pt":
            raise UserError("--finetune-from-model and --restore-file exclude each other. Keep one.")


@dataclass
class Config:
    """Everything about a run. A component's section is the dataclass that it was registered with."""

    common: CommonConfig
    dataset: DatasetConfig
    task: Any
    model: Any
    criterion: Any
    names: dict[str, str]  # the registered name behind each component's section
    given: frozenset[str]  # "section.option" for all that the user set
    distributed_training: DistributedConfig = dataclasses.field(default_factory=DistributedConfig)
    optimization: OptimizationConfig = dataclasses.field(default_factory=OptimizationConfig)
    checkpoint: CheckpointConfig = dataclasses.field(default_factory=CheckpointConfig)
    optimizer: Any = None
    lr_scheduler: Any = None
    reporter: Any = None
    model_transform: Any = None

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Plain nested dicts in the layout of a config file, with `_name` selecting each component."""
        sections = {}
        for field in dataclasses.fields(self):
            section = getattr(self, field.name)
            if dataclasses.is_dataclass(section):
                chosen = {"_name": self.names[field.name]} if field.name in self.names else {}
                sections[field.name] = chosen | plain(section)
        return sections
