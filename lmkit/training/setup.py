"""Building a command's task and model, and loading a checkpoint's weights. Every command uses this module."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lmkit.checkpoint.compatibility import warn_of_missing_fork
from lmkit.checkpoint.format import Checkpoint
from lmkit.checkpoint.merging import LORA_RECORD, Adapters, merged
from lmkit.checkpoint.weights import LoadsItself, load_exactly, load_pretrained, new_token_ids
from lmkit.config import Config
from lmkit.config.resolve import TRAINING
from lmkit.criterions.base import Criterion
from lmkit.data.dictionary import is_filler
from lmkit.distributed.device import default_device
from lmkit.errors import UserError
from lmkit.messages import notice, warn
from lmkit.models.base import hooks_of
from lmkit.models.inherited import assets_after_training
from lmkit.modules.allocation import limited_parameters, require_memory
from lmkit.modules.stack import plugin_layers
from lmkit.registry import CRITERIONS, FAIRSEQ_PREFIX, MODEL_TRANSFORMS, TASKS, model_of
from lmkit.tasks.base import Task
from lmkit.training.objective import Objective
from lmkit.training.tuning import add_adapters, choose_adapters, freeze, warn_of_frozen_tokens

_OPTIMIZER_COPIES = {"adam": 2, "adamw": 2, "muon": 1}  # the tensors of a parameter's size in its state, at least


def set_up_task(cfg: Config, checkpoint: Checkpoint | None, exactly: bool) -> Task:
    """Open the data and return the task, which takes over the special tokens and labels of `checkpoint`, if given.

    `exactly` is True if the checkpoint's model is evaluated or resumed as it is, and False if it is fine-tuned.
    """
    _announce_fairseq_parts(cfg)
    task_class = TASKS[cfg.names["task"]].target
    if checkpoint and checkpoint.knows_symbols:
        task_class.offer_tokenizer(cfg.task, checkpoint.source)
    task: Task = task_class.setup(cfg.task)
    if checkpoint:
        warn_of_missing_fork(checkpoint, cfg.common.fairseq_dir)
        task.dictionary.adopt_specials(checkpoint.dictionary)
        task.adopt(checkpoint.assets, checkpoint.source, exactly)
        if _keeps_ids(checkpoint, task):
            task.assets |= assets_after_training(checkpoint.assets, task.dictionary)
    return task


def _announce_fairseq_parts(cfg: Config) -> None:
    """Say which of the run's parts were written for fairseq, and which library they run on."""
    entries = {
        TRAINING.components[section].flag: TRAINING.components[section][name] for section, name in cfg.names.items()
    }
    if used := {flag: entry for flag, entry in entries.items() if entry.runs_on}:
        parts = ", ".join(f"{flag} {entry.name.removeprefix(FAIRSEQ_PREFIX)}" for flag, entry in used.items())
        notice(f"Using {next(iter(used.values())).runs_on} for {parts}.")


def _keeps_ids(checkpoint: Checkpoint, task: Task) -> bool:
    """Return whether the checkpoint's token ids mean the same in the task's data, whose dictionary may have grown."""
    saved, current = checkpoint.dictionary.symbols, task.dictionary.symbols
    pairs = zip(saved, current, strict=False)
    is_kept = len(current) >= len(saved) and all(old == new or is_filler(old) for old, new in pairs)
    return not checkpoint.knows_symbols or is_kept


def build_objective(cfg: Config, task: Task, start: Checkpoint | None, exactly: bool) -> Objective:
    """Return the model and the criterion, with the weights of the checkpoint `start` if one is given.

    With `exactly`, every weight must be there and fit. Without it, the model takes what fits, for fine-tuning.
    """
    model = new_model(cfg, task)
    load_and_transform(model, cfg, task, start, exactly)
    if "optimizer" in cfg.names:
        _check_training_fits(cfg, model)
    return Objective(model, build_criterion(cfg, task, start if exactly else None), task)


def new_model(cfg: Config, task: Task) -> nn.Module:
    """Return the model of `--arch`, with initial weights that depend on `--seed` alone."""
    model_class = model_of(cfg.names["model"]).target
    if callable(task.max_positions):
        raise UserError(f"{type(task).__name__}.max_positions is a method. In lmkit it is a value: add @property.")
    build = getattr(model_class, "build", model_class)  # a plain nn.Module has no `Model.build`
    with _seeded(cfg.common.seed), limited_parameters():
        model: nn.Module = task.build_model(lambda: build(cfg.model, task))
    hooks = hooks_of(model)
    if callable(hooks.max_positions):
        raise UserError(f"{type(model).__name__}.max_positions is a method. In lmkit it is a value: add @property.")
    _check_objective(cfg, task, "--arch", cfg.names["model"], hooks.objective)
    if hooks.max_positions and task.max_positions and task.max_positions > hooks.max_positions:
        raise UserError(
            f"The samples have up to {task.max_positions} tokens, and the model takes at most {hooks.max_positions}. "
            "Lower --tokens-per-sample, or raise the model's positions."
        )
    return model


def load_and_transform(model: nn.Module, cfg: Config, task: Task, start: Checkpoint | None, exactly: bool) -> None:
    """Load the weights of the checkpoint `start` into the model, and apply `--model-transform`, LoRA and `--freeze`.

    With `exactly`, every weight must be there and fit. Without it, the model takes what fits, for fine-tuning.

    The transform comes first if `start` was saved after it, because it may have added weights. A LoRA run that
    resumes gets its adapters back. Everywhere else, those of `start` are merged into its weights.
    """
    is_transformed = start is not None and start.name("model_transform") == cfg.names.get("model_transform")
    if is_transformed:
        _transform(model, cfg)
    adapters = None
    if start and exactly and cfg.tuning.lora_rank:
        start = start.unmerged or start
        if not (adapters := Adapters.of(start.assets)):
            raise UserError(f"{start.source} has no adapters to resume. Start from it with --finetune-from-model.")
        _add_adapters(model, cfg, adapters)
    elif start:
        start = merged(start)
    pretrained = _load(model, task, start, exactly) if start else set(model.parameters())
    if not is_transformed:
        _transform(model, cfg)
    if cfg.tuning.freeze and start and not adapters:
        warn_of_frozen_tokens(model, cfg, new_token_ids(task.dictionary, start), task.dictionary)
    if cfg.tuning.lora_rank and not adapters:
        new_ids = new_token_ids(task.dictionary, start) if start else []
        adapters = choose_adapters(model, cfg, pretrained, new_ids, task.dictionary)
        _add_adapters(model, cfg, adapters)
    if adapters:
        task.assets[LORA_RECORD] = adapters.to_bytes()
    else:
        task.assets.pop(LORA_RECORD, None)
        freeze(model, cfg)
    if start and start.plugin_layers and not plugin_layers(model):
        problem = (
            f"{start.source} was trained with a plugin's {', '.join(start.plugin_layers)}, and this model has the "
            "standard layers instead."
        )
        if exactly:
            raise UserError(f"{problem} Leave out the --arch, --task or --model-transform that differs from its own.")
        warn(problem)


def _load(model: nn.Module, task: Task, start: Checkpoint, exactly: bool) -> set[nn.Parameter]:
    """Load the checkpoint's weights, and return the model's parameters that now have pretrained values."""
    versions = {weight: weight._version for weight in model.parameters() if not nn.parameter.is_lazy(weight)}
    if isinstance(model, LoadsItself):
        model.load_checkpoint(start, exactly)
    elif exactly:
        load_exactly(model, start.model, start.source)
    else:
        load_pretrained(model, start, task)
    written = [weight for weight in model.parameters() if not nn.parameter.is_lazy(weight)]
    loaded = {weight for weight in written if weight._version != versions.get(weight)}  # a write raises the version
    if isinstance(model, LoadsItself):
        return loaded
    # `adapt_pretrained` may fill weights that the checkpoint lacks. Only copies of linear layers count as pretrained.
    known = {weight for name, weight in model.named_parameters(remove_duplicate=False) if name in start.model}
    linear = {weight for layer in model.modules() if isinstance(layer, nn.Linear) for weight in layer.parameters()}
    return loaded & (known | linear)


def _add_adapters(model: nn.Module, cfg: Config, adapters: Adapters) -> None:
    with _seeded(cfg.common.seed + 3):
        add_adapters(model, adapters)


def _transform(model: nn.Module, cfg: Config) -> None:
    if name := cfg.names.get("model_transform"):
        with _seeded(cfg.common.seed + 2):
            result = MODEL_TRANSFORMS[name].target(cfg.model_transform, model)
        if result is not None and result is not model:
            raise UserError(f"--model-transform {name} returns a new object. It must change the model in place.")


def build_criterion(cfg: Config, task: Task, start: Checkpoint | None) -> Criterion:
    """Build the criterion. If the checkpoint `start` was trained with the same one, load its parameters from there."""
    name = cfg.names["criterion"]
    with _seeded(cfg.common.seed + 1):
        criterion: Criterion = CRITERIONS[name].target(cfg.criterion, task)
    if (criterion.objective, task.objective) != ("causal", "seq2seq"):  # a decoder predicts next tokens too
        _check_objective(cfg, task, "--criterion", name, criterion.objective)
    if start and start.name("criterion") == name:
        load_exactly(criterion, start.criterion, start.source)
    return criterion


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _check_training_fits(cfg: Config, model: nn.Module) -> None:
    """Refuse a run on the CPU whose gradients and optimizer state would not fit beside the weights."""
    if default_device(cfg.common.cpu).type != "cpu" or cfg.distributed_training.is_sharded:
        return
    trained = [each for each in model.parameters() if each.requires_grad and not nn.parameter.is_lazy(each)]
    copies = 1 + _OPTIMIZER_COPIES.get(cfg.names["optimizer"], 0)
    require_memory(copies * sum(each.nbytes for each in trained), "The model's gradients and optimizer state")


def _check_objective(cfg: Config, task: Task, flag: str, name: str, objective: Any) -> None:
    if objective and task.objective and objective != task.objective:
        raise UserError(
            f"{flag} {name} is for {_described(objective)}, and --task {cfg.names['task']} is "
            f"{_described(task.objective)}: its loss would mean nothing. Leave out {flag}, or choose another."
        )


def _described(objective: str) -> str:
    return "sequence-to-sequence modelling" if objective == "seq2seq" else f"{objective} language modelling"
