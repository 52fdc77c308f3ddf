"""Preparing a fairseq plugin's model, which was trained on lmkit's built-in names, for `lmkit-convert --to fairseq`."""

import dataclasses
import json

from lmkit.checkpoint.format import Checkpoint
from lmkit.config.fairseq_options import FAIRSEQ_DEFAULTS, fairseq_has
from lmkit.config.fields import plain
from lmkit.errors import UserError
from lmkit.interop.fairseq.real_parts import ARGS_FILE
from lmkit.interop.fairseq_plugins.bridge.options import TRAINER_SECTIONS, PluginConfig, namespace_of
from lmkit.registry import FAIRSEQ_PREFIX
from lmkit.training.loaded import LoadedModel

_READ_BY_PARTS = ("seed", "batch_size", "max_tokens", "train_subset")  # fairseq would refuse some others' values


def is_plugins_model(loaded: LoadedModel) -> bool:
    """Return whether the model is a class of a fairseq plugin."""
    return isinstance(loaded.cfg.model, PluginConfig)


def as_real_parts(loaded: LoadedModel) -> Checkpoint:
    """Return the checkpoint of a plugin's model as if it had been trained on the real fairseq."""
    cfg, checkpoint = loaded.cfg, loaded.checkpoint
    if not isinstance(cfg.task, PluginConfig) and not fairseq_has("task", cfg.names["task"]):
        raise UserError(f"fairseq has no equivalent of --task {cfg.names['task']}.")
    of_trainer = {name for section in TRAINER_SECTIONS for name in getattr(getattr(cfg, section), "__dict__", ())}
    of_trainer |= FAIRSEQ_DEFAULTS.keys() - vars(cfg.task).keys() - vars(cfg.model).keys()
    args = vars(namespace_of(cfg)) | vars(cfg.model.for_plugin())
    args = {name: value for name, value in args.items() if name not in of_trainer or name in _READ_BY_PARTS}
    args["data"] = args.get("data") or checkpoint.config["task"].get("data") or "."
    if not isinstance(cfg.criterion, PluginConfig) and not fairseq_has("criterion", cfg.names["criterion"]):
        args["criterion"] = None
    return dataclasses.replace(
        checkpoint,
        config=checkpoint.config | {"model": {"_name": FAIRSEQ_PREFIX + cfg.names["model"]}},
        assets=checkpoint.assets | {ARGS_FILE: json.dumps(plain(args)).encode()},
    )
