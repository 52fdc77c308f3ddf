"""Deciding whether a training can do with lmkit's own parts and the built-in names, or needs the real fairseq."""

import ast
import contextlib
import functools
import gc
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from lmkit.config import Config
from lmkit.config.fairseq_options import fairseq_has
from lmkit.config.resolve import TRAINING, Schema, resolve
from lmkit.config.selection import ON_FAIRSEQ, is_on_fairseq
from lmkit.config.settings import Setting, last_value
from lmkit.data.loading.batching import Position
from lmkit.distributed.device import is_out_of_memory
from lmkit.distributed.group import Group
from lmkit.distributed.replicas import Replica
from lmkit.errors import NeedsFairseq, UserError
from lmkit.interop.fairseq.expressions import refuse_code
from lmkit.interop.fairseq.real_parts import has_real_parts
from lmkit.interop.fairseq_plugins import library
from lmkit.interop.fairseq_plugins.bridge import views
from lmkit.interop.fairseq_plugins.real.patches import patched_parts
from lmkit.messages import notice, unless_repeated
from lmkit.registry import model_of
from lmkit.training import launch
from lmkit.training.data_watch import DataWatch
from lmkit.training.parallelize import build_for_ranks
from lmkit.training.train_loader import TrainLoader
from lmkit.training.updater import Updater
from lmkit.training.validation import validations

_HINT = re.compile(r" (That needs|Remove it|If it works under|LMKIT_TRACEBACK)")  # how an error's hint starts
_SECTIONS = ("task", "model", "criterion")


def settings_on_best_library(
    settings_with: Callable[[Sequence[Setting]], list[Setting]],
    early: Sequence[Setting],
    origin: launch.Origin,
    schema: Schema,
) -> list[Setting]:
    """Return a training's settings, with `ON_FAIRSEQ` among them if only the real fairseq's parts can run it.

    A resumed run stays with the library that its checkpoint names.

    Args:
        settings_with: Returns the given settings, followed by the user's.
        early: The user's settings that choose the parts.
        origin: The checkpoints that the training starts from.
        schema: The command's sections.
    """
    if origin.resumed:
        user = settings_with([])
        if has_real_parts(origin.resumed):  # the options that the user leaves out come from the checkpoint
            given, saved = {setting.name for setting in user}, origin.resumed.config["model"]
            refuse_code({name: saved[name] for name in saved.keys() - given}, origin.resumed.source)
        return user
    if not library.is_available() or not _fairseq_has_all([*origin.inherited(early), *early]):
        return settings_with([])
    with unless_repeated(True):
        problem = _problem(settings_with, origin, schema)
    if "fairseq" in sys.modules:
        gc.collect()  # frees the model of a trial
    if problem is None:
        return settings_with([])
    notice(f"This run moves to the real fairseq's parts, after this problem with lmkit's own: {problem}")
    library.use_real("This run")
    return settings_with([ON_FAIRSEQ])


def _fairseq_has_all(settings: Sequence[Setting]) -> bool:
    """Return whether the named task, model and criterion would exist on the real fairseq, and are not yet its own."""
    if is_on_fairseq(TRAINING, settings) or not last_value(settings, "model._name"):
        return False
    for section in _SECTIONS:
        choices, name = TRAINING.components[section], last_value(settings, f"{section}._name")
        if (
            name in choices
            and not choices[name].runs_on
            and not (choices.is_built_in(name) and fairseq_has(section, name))
        ):
            return False
    return True


def _problem(
    settings_with: Callable[[Sequence[Setting]], list[Setting]], origin: launch.Origin, schema: Schema
) -> str | None:
    """Return why the run cannot do without the real fairseq, or None if it can."""
    if "fairseq" in sys.modules and (patched := patched_parts()):
        return f"The plugin replaces {patched[0]}, which lmkit's own parts do not use."
    has_plugin = any(entry.runs_on for choices in TRAINING.components.values() for entry in choices.plugin_entries())
    try:
        user = settings_with([])
        cfg = resolve(schema, user, origin.inherited(user)).config()
        if any(TRAINING.components[section][name].runs_on == library.BUILT_IN for section, name in cfg.names.items()):
            if found := _look_into_model(cfg):
                return found
            if cfg.checkpoint.dry_run or cfg.distributed_training.is_sharded:  # the whole model may not fit
                return None
            with library.reporting_errors():
                return _try_a_step([each for each in user if each.name != "num_workers"], origin)
    except Exception as error:
        if isinstance(error, NeedsFairseq) or (has_plugin and not is_out_of_memory(error)):
            return _HINT.split(str(error))[0]
        if not isinstance(error, UserError):
            raise
    return None


def _look_into_model(cfg: Config) -> str | None:
    """Describe a line of the plugin's task or criterion that depends on how fairseq's models are built, if any.

    A trial would miss a line that runs only after a warm-up.
    """
    entries = {section: TRAINING.components[section][cfg.names[section]] for section in _SECTIONS}
    if not model_of(cfg.names["model"]).is_built_in:
        return None
    for source in (entry.source for entry in entries.values() if entry.runs_on and Path(entry.source).is_file()):
        for node in ast.walk(ast.parse(Path(source).read_bytes())):
            if (
                isinstance(node, ast.Attribute)
                and node.attr in views.INNER_PARTS
                and ast.unparse(node.value).endswith("model")
            ):
                return f"{source}, line {node.lineno} uses {ast.unparse(node)}."
            if isinstance(node, ast.Constant) and node.value in ("attn", "inner_states"):
                return f"{source}, line {node.lineno} reads the model's {node.value!r}."
    return None


def _try_a_step(user: Sequence[Setting], origin: launch.Origin) -> str | None:
    """Make one update and score one validation batch, with a model that is then thrown away.

    Returns a problem that the plugin has noticed and passed over, as it does with `hasattr(model, "decoder")`.
    """
    views.missed.clear()
    cfg, task, device = launch.prepare(user, origin)
    build = functools.partial(launch.starting_objective, cfg, task, origin)
    replica = Replica(build_for_ranks(build, origin.pretrained, is_deferred=False), device, Group())
    longest = replica.objective.max_positions
    updater = Updater(cfg, replica)
    rate = _first_rate(cfg, updater.optimizer)
    loader = TrainLoader(cfg, task, longest, Group(), DataWatch(task, ()))
    task._begin_epoch(1)
    with contextlib.closing(loader.steps(Position(cfg.common.seed), device.stage)) as steps:
        step = next(steps)
    updater.update(step.micro_batches[:1], step.filler, rate, 0)
    if not cfg.dataset.disable_validation:
        cfg.dataset.max_valid_steps = 1
        task._begin_validation(1)
        validations(cfg, task, longest)[0].score(replica, lambda _: None)[0].log_row()
    return views.missed[0] if views.missed else None


def _first_rate(cfg: Config, optimizer: object) -> float:
    kind = TRAINING.components["lr_scheduler"][cfg.names["lr_scheduler"]].target
    schedule = kind(cfg.lr_scheduler, cfg.optimization.lr, cfg.optimization.max_update or launch.DEFAULT_MAX_UPDATE)
    schedule._attach(optimizer)
    return float(schedule.rate(0, 1))
