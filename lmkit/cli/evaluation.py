"""What the commands that run a trained model on data have in common."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lmkit.cli.arguments import Arguments, required_model
from lmkit.config import Config, option
from lmkit.config.resolve import EVALUATION, Schema, resolve
from lmkit.config.settings import Setting, last_value, settings_from
from lmkit.errors import UserError
from lmkit.tasks.base import Task

if TYPE_CHECKING:
    from lmkit.checkpoint.format import Checkpoint
    from lmkit.distributed.group import Group
    from lmkit.distributed.replicas import Replica
    from lmkit.training.log import Log


@dataclasses.dataclass
class ModelSource:
    """The model"""

    path: str = option("", "the model; the task and its options default to those of its training")
    model_overrides: dict[str, Any] = option({}, "options as a Python dict; typing them as flags does the same")


def evaluation_schema(**sections: type) -> Schema:
    return dataclasses.replace(EVALUATION, sections={"common_eval": ModelSource, **sections, **EVALUATION.sections})


@dataclasses.dataclass
class Evaluation:
    cfg: Config
    sections: Mapping[str, Any]  # also those of the command itself
    checkpoint: "Checkpoint"
    task: Task
    replica: "Replica"

    @classmethod
    def set_up(cls, arguments: Arguments, group: "Group", fixed: Sequence[Setting] = ()) -> "Evaluation":
        """The model of `--path` on the data of DATA. `fixed` are settings that the command implies."""
        source = required_model(last_value(arguments.early, "common_eval.path"))
        from lmkit.checkpoint.compatibility import check_architecture, dictionary_difference
        from lmkit.checkpoint.inheritance import for_evaluation
        from lmkit.checkpoint.shards import deferring_reads
        from lmkit.distributed.device import Device
        from lmkit.interop import open_model
        from lmkit.training.parallelize import build_for_ranks, is_sharded, parallelize
        from lmkit.training.setup import build_objective, set_up_task

        with deferring_reads():
            checkpoint = open_model(source)
        command_schema = arguments.line.command_schema
        user = [*fixed, *arguments.settings(for_evaluation(checkpoint, arguments.early))]
        own = [setting for setting in user if setting.name == "model_overrides"]
        overrides = resolve(Schema({"common_eval": ModelSource}, {}), own).sections["common_eval"].model_overrides
        user = [*settings_from(overrides, "--model-overrides"), *user]
        resolved = resolve(command_schema, user, for_evaluation(checkpoint, user))
        cfg = resolved.config()
        check_architecture(checkpoint, cfg)
        device = Device.choose(cfg.common)
        task = set_up_task(cfg, checkpoint, exactly=True)
        if difference := dictionary_difference(checkpoint, task.dictionary):
            raise UserError(f"{source}: {difference}. Preprocess with its own: --tokenizer {source}")

        build = functools.partial(build_objective, cfg, task, checkpoint, exactly=True)
        objective = build_for_ranks(build, checkpoint, is_deferred=is_sharded(cfg.distributed_training, group))
        replica = parallelize(objective, cfg.distributed_training, device, group, training=False)
        return cls(cfg, resolved.sections, checkpoint, task, replica)

    def log(self) -> "Log":
        from lmkit.training.log import Log

        return Log(self.cfg, is_first=self.replica.group.is_first)
