"""`lmkit-train`"""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from lmkit.cli.arguments import Arguments
from lmkit.cli.ranks import on_ranks, ranks_to_start
from lmkit.config.fields import options_of
from lmkit.config.flags import CommandLine
from lmkit.config.resolve import TRAINING, Schema, resolve
from lmkit.config.schema import CheckpointConfig, CommonConfig, DistributedConfig
from lmkit.config.settings import Setting, last_value
from lmkit.training.distributed.job import find_job

if TYPE_CHECKING:
    from lmkit.training.distributed.group import Group

LINE = CommandLine(
    "lmkit-train",
    "Train a model on a data folder. Run the same command again to resume.\n\n"
    "  lmkit-train data --task masked_lm --max-update 1500",
    TRAINING,
    positional="data",
)


def run(argv: Sequence[str]) -> int:
    arguments = Arguments(LINE, argv)
    if arguments.answer_help(default_task="masked_lm"):
        return 0
    return launch(["train", *argv], arguments.early, arguments.settings)


def launch(
    argv: Sequence[str], early: Sequence[Setting], complete: Callable[[Sequence[Setting]], Sequence[Setting]]
) -> int:
    """`complete` gives all of the user's settings, once it is told what a checkpoint hands down."""

    def work(group: "Group") -> int:
        from lmkit.interop import open_model
        from lmkit.training.launch import Origin, lock_save_folder, train
        from lmkit.training.shards import deferring_reads

        options = checkpoint_options(early, complete)
        with contextlib.ExitStack() as stack:
            locked = group.is_first and lock_save_folder(options, stack)
            with deferring_reads():
                origin = Origin.find(options, open_model, group)
            stopped_by = train(complete(origin.inherited(early)), origin, group, keeps_metrics=locked)
        return 128 + stopped_by if stopped_by else 0

    if last_value(early, "checkpoint.dry_run") and checkpoint_options(early, complete).dry_run:
        return _dry_run(early, complete)
    return on_ranks(argv, early, work)


def _dry_run(early: Sequence[Setting], complete: Callable[[Sequence[Setting]], Sequence[Setting]]) -> int:
    """One process stands for all the ranks that the command would have."""
    from lmkit.interop import open_model
    from lmkit.training.distributed.group import Group
    from lmkit.training.dry_run import dry_run
    from lmkit.training.launch import Origin
    from lmkit.training.shards import deferring_reads

    own = [setting for setting in early if setting.name in ("cpu", *options_of(DistributedConfig))]
    common, cfg = resolve(
        Schema({"common": CommonConfig, "distributed_training": DistributedConfig}, {}), own
    ).sections.values()
    job = find_job(cfg.distributed_port)
    started = ranks_to_start(job, cfg.distributed_world_size, not common.cpu)
    if job and job.rank:
        return 0
    ranks = started * (job.size if job else 1)
    on_one_machine = job.local_size or 0 if job and started == 1 else started
    with deferring_reads():
        origin = Origin.find(checkpoint_options(early, complete), open_model, Group())
    dry_run(complete(origin.inherited(early)), origin, ranks, on_one_machine)
    return 0


def checkpoint_options(
    early: Sequence[Setting], complete: Callable[[Sequence[Setting]], Sequence[Setting]]
) -> CheckpointConfig:
    """The checkpoint section alone, unless it refers to other sections."""
    own = [setting for setting in early if setting.name in options_of(CheckpointConfig)]
    if any(setting.interpolate and "${" in str(setting.value) for setting in own):
        return resolve(TRAINING, complete([])).config().checkpoint
    options: CheckpointConfig = resolve(Schema({"checkpoint": CheckpointConfig}, {}), own).sections["checkpoint"]
    return options
