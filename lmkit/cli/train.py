"""`lmkit-train`"""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from lmkit.cli.arguments import Arguments
from lmkit.cli.ranks import on_ranks, planned_ranks
from lmkit.config.fields import options_of
from lmkit.config.flags import CommandLine
from lmkit.config.resolve import TRAINING, Schema, resolve
from lmkit.config.schema import CheckpointConfig
from lmkit.config.settings import Setting, last_value

if TYPE_CHECKING:
    from lmkit.distributed.group import Group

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
        from lmkit.checkpoint.shards import deferring_reads
        from lmkit.interop import open_model
        from lmkit.training.launch import Origin, lock_save_folder, train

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
    from lmkit.checkpoint.shards import deferring_reads
    from lmkit.distributed.group import Group
    from lmkit.interop import open_model
    from lmkit.training.dry_run import dry_run
    from lmkit.training.launch import Origin

    job = planned_ranks(early)
    if job.rank:
        return 0
    with deferring_reads():
        origin = Origin.find(checkpoint_options(early, complete), open_model, Group())
    dry_run(complete(origin.inherited(early)), origin, job.size, job.size if job.local_size is None else job.local_size)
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
