"""The registries, which map names such as `--task masked_lm` to classes and functions, and the `register_*` decorators.

Plugins and built-in parts register in the same way. A built-in part is imported when it is first looked up.
"""

import dataclasses
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from lmkit import released
from lmkit.errors import UserError, suggestion
from lmkit.plugins import fairseq_library, import_installed, notice_once
from lmkit.redefined import separate_redefined_fields

FAIRSEQ_PREFIX = "fairseq:"  # of the name of a part that runs on the real fairseq library

T = TypeVar("T")
Defaults = Mapping[str, Any]  # values by option name, such as {"lr": 1e-3, "task.tokens_per_sample": 128}
Preset = Callable[[Mapping[str, Any]], Defaults]  # takes the options that the user has set, and returns defaults


@dataclasses.dataclass
class NoOptions:
    """The empty config of a registered task, model or other component that has no flags of its own."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """One registered part, such as a task or an optimizer."""

    name: str
    target: Any  # the registered class or function; for an architecture, the name of its model
    options: Callable[[], type]  # returns the config dataclass
    defaults: Preset  # takes the part's options that the user has set, and returns defaults for any option of the run
    source: str  # the file that defines the part
    is_built_in: bool = False
    runs_on: str = ""  # for a part that was written for fairseq: which library serves it, in words


class Registry:
    """A table from names to the registered classes or functions of one kind, such as all tasks or all optimizers.

    A plugin may not reuse a built-in name of lmkit's first release. If it reuses a newer one, the plugin's entry wins.
    A part of the real fairseq library is named `fairseq:NAME`. It answers to `NAME` too, unless lmkit has that name.

    Args:
        kind: What the parts are called in messages, such as "task".
        flag: The flag that chooses one, such as "--task".
        builtins: For each module that registers built-in parts, their names, separated by spaces.
    """

    def __init__(self, kind: str, flag: str, builtins: Mapping[str, str]) -> None:
        self.kind = kind
        self.flag = flag
        self._modules = {name: module for module, names in builtins.items() for name in names.split()}
        self._built_in: dict[str, Entry] = {}
        self._from_plugins: dict[str, Entry] = {}
        self._from_fairseq: dict[str, Entry] = {}  # by the names without the prefix
        self._from_notebook: set[str] = set()  # names that a notebook's cell, which may run again, has registered

    def names(self) -> list[str]:
        """Return the built-in names and those of the imported plugins, sorted."""
        return sorted({*self._modules, *self._from_plugins})

    def __contains__(self, name: object) -> bool:
        if isinstance(name, str) and name.startswith(FAIRSEQ_PREFIX):
            fairseq_library().use_real(f"The {self.kind} {name}")
            return name.removeprefix(FAIRSEQ_PREFIX) in self._from_fairseq
        if name and name not in self._from_plugins and not released.had_name(self.kind, str(name)):
            import_installed()
        return name in self._modules or name in self._from_plugins or name in self._from_fairseq

    def is_built_in(self, name: str) -> bool:
        """Return whether lmkit itself registers this name, and no imported plugin has replaced it."""
        return name in self._modules and name not in self._from_plugins

    def is_loaded(self, name: str) -> bool:
        """Return whether the class or function registered under this name has been imported already."""
        is_fairseqs = name.removeprefix(FAIRSEQ_PREFIX) in self._from_fairseq and name not in self._modules
        return name in self._built_in or name in self._from_plugins or is_fairseqs

    def plugin_entries(self) -> list[Entry]:
        """Return what the imported plugins have added to this registry, such as their tasks or their optimizers."""
        return list(self._from_plugins.values())

    def __getitem__(self, name: str) -> Entry:
        if name not in self:
            known = {*self.names(), *self._from_fairseq}
            raise UserError(
                f"There is no {self.kind} called {name!r}.{suggestion(name.removeprefix(FAIRSEQ_PREFIX), known)} "
                f"{self.flag} takes: {', '.join(self.names())}. If it comes from a plugin, add --user-dir."
            )
        if name not in self._from_plugins:
            if name in self._modules:
                return self.built_in(name)
            return self._from_fairseq[name.removeprefix(FAIRSEQ_PREFIX)]
        entry = self._from_plugins[name]
        if name in self._modules:
            notice_once(f"The {self.kind} {name!r} is the plugin's, from {entry.source}, not lmkit's own of that name.")
        return entry

    def built_in(self, name: str) -> Entry:
        """Return lmkit's own task, model or other entry of this name, even if a plugin has replaced it."""
        if name not in self._built_in:
            importlib.import_module(self._modules[name])
        return self._built_in[name]

    def add(self, entry: Entry, module: str) -> None:
        """Register an entry. `module` is the name of the module that registers it."""
        name = entry.name
        is_built_in = self._modules.get(name) == module
        entries = self._built_in if is_built_in else self._from_plugins
        if module == "__main__" and not hasattr(sys.modules[module], "__file__"):  # a notebook or a prompt
            if name in self._from_notebook:
                self.discard(name)
            if name not in entries:
                self._from_notebook.add(name)
        is_reserved = not is_built_in and released.had_name(self.kind, name)
        if name in entries or (is_reserved and not entry.runs_on):  # a fairseq plugin cannot know lmkit's names
            first = entries.get(name) or self.built_in(name)
            raise UserError(
                f"The {self.kind} {name!r} is registered twice, in {first.source} and in {entry.source}. "
                "Rename one of them."
            )
        entries[name] = dataclasses.replace(entry, is_built_in=is_built_in)

    def add_from_fairseq(self, entry: Entry, is_plugins: bool) -> None:
        """Register a part of the real fairseq library, or one of a plugin on it, unless it is registered already."""
        name = entry.name.removeprefix(FAIRSEQ_PREFIX)
        if name not in self._from_fairseq:
            self._from_fairseq[name] = entry
            if is_plugins:
                self._from_plugins.setdefault(name, entry)

    def discard(self, name: str) -> None:
        """Unregister the task, model or other entry that a plugin has registered under this name, if there is one."""
        self._from_plugins.pop(name, None)

    def register(self, name: str, *, dataclass: type = NoOptions, defaults: Defaults | None = None) -> Callable[[T], T]:
        """Return a decorator that registers a class or a function. `register_task` describes the arguments."""
        if not isinstance(name, str):
            raise TypeError(f'a {self.kind} is registered under a name, as in ("my_{self.kind}")')
        if not dataclasses.is_dataclass(dataclass):
            raise TypeError(f"the config of the {self.kind} {name!r} needs the @dataclass decorator")
        if not isinstance(defaults or {}, Mapping):
            raise TypeError(f'the defaults of the {self.kind} {name!r} must be a dict, as in {{"lr": 1e-3}}')
        separate_redefined_fields(dataclass)

        def decorate(target: T) -> T:
            module, source = _origin(target)
            self.add(Entry(name, target, lambda: dataclass, lambda given: defaults or {}, source), module)
            return target

        return decorate


def _origin(target: Any) -> tuple[str, str]:
    """Return the module name and the file path that define `target`, a class or function being registered.

    If a plugin registers one of lmkit's own classes or functions under a new name, they are the plugin's.
    """
    frame = sys._getframe()
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    caller = frame.f_globals.get("__name__", "")
    if target.__module__.startswith("lmkit.") and not caller.startswith("lmkit."):
        return caller, frame.f_code.co_filename
    try:
        return target.__module__, inspect.getfile(target)
    except (TypeError, OSError):
        return target.__module__, str(target.__module__)


TASKS = Registry(
    "task",
    "--task",
    {
        "lmkit.tasks.masked_lm": "masked_lm",
        "lmkit.tasks.language_modeling": "language_modeling",
        "lmkit.tasks.bert_pretraining": "bert_pretraining",
        "lmkit.tasks.sentence_prediction.task": "sentence_prediction",
        "lmkit.tasks.sentence_ranking.task": "sentence_ranking",
        "lmkit.tasks.sentence_embedding.task": "sentence_embedding",
        "lmkit.tasks.span_qa.task": "span_qa",
        "lmkit.tasks.token_classification.task": "token_classification",
        "lmkit.tasks.translation.task": "translation",
        "lmkit.tasks.denoising": "denoising",
        "lmkit.tasks.span_corruption": "span_corruption",
        "lmkit.tasks.instruction_tuning.task": "instruction_tuning",
    },
)
MODELS = Registry(
    "model",
    "--arch",
    {f"lmkit.models.{name}.model": name for name in ("encoder", "decoder", "encoder_decoder")},
)
ARCHITECTURES = Registry(
    "architecture",
    "--arch",
    {
        "lmkit.models.encoder.presets": "masked_small masked_medium masked_base masked_large "
        "modernbert_small modernbert_medium modernbert_base modernbert_large "
        "roberta roberta_base roberta_large roberta_prenorm xlm bert_small bert_base bert_large distilbert "
        "bert_overlap longformer longformer_small longformer_base longformer_large",
        "lmkit.models.decoder.presets": "causal_small causal_medium causal_base causal_large "
        "llama_small llama_medium llama_base llama_large gpt2 gpt2_medium gpt2_large "
        "gpt2_xl transformer_lm transformer_lm_big transformer_lm_gpt "
        + " ".join(f"transformer_lm_gpt2_{size}" for size in ("tiny", "small", "medium", "big", "big_wide", "bigger"))
        + "".join(f" transformer_lm_gpt3_{size}" for size in ("small", "medium", "large", "xl", "2_7", "6_7")),
        "lmkit.models.encoder_decoder.presets": "transformer_small transformer_medium transformer transformer_tiny "
        "transformer_iwslt_de_en transformer_wmt_en_de transformer_wmt_en_de_big transformer_wmt_en_de_big_t2t "
        "transformer_vaswani_wmt_en_de_big transformer_vaswani_wmt_en_fr_big bart_small bart_base bart_large "
        + " ".join(f"{version}_{size}" for version in ("t5", "t5_v1_1") for size in ("mini", "small", "base", "large")),
    },
)
MODEL_TRANSFORMS = Registry("model transform", "--model-transform", {"lmkit.models.transforms": "none"})
CRITERIONS = Registry(
    "criterion",
    "--criterion",
    {
        f"lmkit.criterions.{name}": name
        for name in (
            "masked_lm",
            "cross_entropy",
            "label_smoothed_cross_entropy",
            "bert_pretraining",
            "sentence_prediction",
            "sentence_ranking",
            "sentence_embedding",
            "span",
            "token_classification",
        )
    },
)
OPTIMIZERS = Registry(
    "optimizer", "--optimizer", {"lmkit.optim.adamw": "adamw", "lmkit.optim.muon": "muon", "lmkit.optim.adam": "adam"}
)
LR_SCHEDULERS = Registry(
    "learning-rate schedule",
    "--lr-scheduler",
    {
        f"lmkit.optim.lr_schedulers.{name}": name
        for name in ("fixed", "polynomial_decay", "inverse_sqrt", "cosine", "wsd")
    },
)
TOKENIZERS = Registry(
    "tokenizer",
    "--tokenizer",
    {
        "lmkit.data.tokenizers.whitespace": "whitespace",
        "lmkit.data.tokenizers.character": "char",
        "lmkit.data.tokenizers.sentencepiece": "sentencepiece",
        "lmkit.data.tokenizers.huggingface": "huggingface",
        "lmkit.data.tokenizers.marian": "marian",
        "lmkit.data.tokenizers.wordpiece": "wordpiece",
        "lmkit.interop.borrowed_tokenizer": "borrowed",
    },
)
REPORTERS = Registry(
    "reporter",
    "--reporter",
    {
        "lmkit.training.reporters.streams": "json simple none",
        "lmkit.training.reporters.live": "progress",
        "lmkit.training.reporters.services": "tensorboard wandb",
    },
)
CONVERTERS = Registry(
    "model format",
    "--to",
    {
        "lmkit.interop.native": "lmkit",
        "lmkit.interop.fairseq.converter": "fairseq",
        "lmkit.interop.huggingface": "huggingface",
        "lmkit.interop.peft": "peft",
    },
)
HUGGINGFACE_FAMILIES = Registry(
    "Hugging Face model type",
    "model_type",
    {
        "lmkit.interop.huggingface.bert": "bert roberta xlm-roberta",
        "lmkit.interop.huggingface.distilbert": "distilbert",
        "lmkit.interop.huggingface.modernbert": "modernbert",
        "lmkit.interop.huggingface.longformer": "longformer",
        "lmkit.interop.huggingface.decoders": "gpt2 llama mistral ministral qwen2 qwen3",
        "lmkit.interop.huggingface.bart": "bart marian m2m_100 fsmt",
        "lmkit.interop.huggingface.t5": "t5 mt5",
    },
)
PIPELINES = Registry("pipeline", "lmkit-predict", {})  # each one is chosen by a flag of its own name

REGISTRIES = (
    TASKS,
    ARCHITECTURES,
    MODEL_TRANSFORMS,
    CRITERIONS,
    OPTIMIZERS,
    LR_SCHEDULERS,
    TOKENIZERS,
    REPORTERS,
    CONVERTERS,
    HUGGINGFACE_FAMILIES,
)


def register_task(name: str, *, dataclass: type = NoOptions, defaults: Defaults | None = None) -> Callable[[T], T]:
    """Return a decorator that registers a `Task` subclass as `--task NAME`.

    Args:
        name: The name for `--task`.
        dataclass: A dataclass whose fields become flags, usually a subclass of `TaskConfig`. The task receives an
            instance as `cfg`. By default, the task has the options of its base class.
        defaults: Defaults for any other options of the run, such as `{"arch": "llama_small", "lr": 1e-3}`. A key is a
            flag's name or "section.option", and a value is whatever that flag takes. The user's own options win.
            A subclass of a registered task keeps that task's "arch" and "criterion", unless it names others.
    """
    TASKS.register(name, dataclass=dataclass, defaults=defaults)  # this only checks the arguments

    def decorate(task: Any) -> Any:
        config = task._inherited_config() if dataclass is NoOptions else dataclass
        return TASKS.register(name, dataclass=config, defaults={**_inherited_parts(task), **(defaults or {})})(task)

    return decorate


def _inherited_parts(task: type) -> Defaults:
    """Return the default architecture and criterion of the nearest registered base class of a task."""
    entries = [TASKS.built_in(name) for name in TASKS.names() if TASKS.is_built_in(name) and TASKS.is_loaded(name)]
    by_class = {entry.target: entry for entry in [*entries, *TASKS.plugin_entries()]}
    for base in task.__mro__:
        if base in by_class:
            return {key: value for key, value in by_class[base].defaults({}).items() if key in ("arch", "criterion")}
    return {}


def register_criterion(name: str, *, dataclass: type = NoOptions, defaults: Defaults | None = None) -> Callable[[T], T]:
    """Return a decorator that registers a `Criterion` subclass, which computes the loss, as `--criterion NAME`.

    Args:
        name: The name for `--criterion`.
        dataclass: A dataclass whose fields become flags. The criterion receives an instance as `cfg`.
        defaults: Defaults for any other options of the run, as in `register_task`.
    """
    return CRITERIONS.register(name, dataclass=dataclass, defaults=defaults)


def register_model_transform(
    name: str, *, dataclass: type = NoOptions, defaults: Defaults | None = None
) -> Callable[[T], T]:
    """Return a decorator that registers a function `(cfg, model)` as `--model-transform NAME`.

    The function changes the built model in place, for example to freeze layers or to add adapters. It runs after
    pretrained weights are loaded and before the model is distributed. A checkpoint records the transform, and
    applies it again when it is opened.

    Args:
        name: The name for `--model-transform`.
        dataclass: A dataclass whose fields become flags. The function receives an instance as `cfg`.
        defaults: Defaults for any other options of the run, as in `register_task`.
    """
    return MODEL_TRANSFORMS.register(name, dataclass=dataclass, defaults=defaults)


def register_optimizer(name: str, *, dataclass: type = NoOptions, defaults: Defaults | None = None) -> Callable[[T], T]:
    """Return a decorator that registers a function `(cfg, module) -> torch.optim.Optimizer` as `--optimizer NAME`.

    `module` holds the parameters of the model and the criterion. lmkit sets the learning rate before each update.

    Args:
        name: The name for `--optimizer`.
        dataclass: A dataclass whose fields become flags. The function receives an instance as `cfg`.
        defaults: Defaults for any other options of the run, as in `register_task`.
    """
    return OPTIMIZERS.register(name, dataclass=dataclass, defaults=defaults)


def register_lr_scheduler(
    name: str, *, dataclass: type = NoOptions, defaults: Defaults | None = None
) -> Callable[[T], T]:
    """Return a decorator that registers a `Schedule` subclass as `--lr-scheduler NAME`.

    Args:
        name: The name for `--lr-scheduler`.
        dataclass: A dataclass whose fields become flags. The schedule receives an instance as `cfg`.
        defaults: Defaults for any other options of the run, as in `register_task`.
    """
    return LR_SCHEDULERS.register(name, dataclass=dataclass, defaults=defaults)


def register_tokenizer(name: str, *, dataclass: type = NoOptions, defaults: Defaults | None = None) -> Callable[[T], T]:
    """Return a decorator that registers a `Tokenizer` subclass as `lmkit-preprocess --tokenizer NAME`.

    Args:
        name: The name for `--tokenizer`. Data folders and checkpoints record it.
        dataclass: A dataclass whose fields become flags. `Tokenizer.build` receives an instance as `cfg`.
        defaults: Defaults for any other options of the run, as in `register_task`.
    """
    return TOKENIZERS.register(name, dataclass=dataclass, defaults=defaults)


def register_reporter(name: str, *, dataclass: type = NoOptions, defaults: Defaults | None = None) -> Callable[[T], T]:
    """Return a decorator that registers a `Reporter` subclass, which receives the log's rows, as `--reporter NAME`.

    Args:
        name: The name for `--reporter`.
        dataclass: A dataclass whose fields become flags. The reporter receives an instance as `cfg`.
        defaults: Defaults for any other options of the run, as in `register_task`.
    """
    return REPORTERS.register(name, dataclass=dataclass, defaults=defaults)


def register_converter(name: str, *, dataclass: type = NoOptions, defaults: Defaults | None = None) -> Callable[[T], T]:
    """Return a decorator that registers a `Converter` subclass, which reads and writes one model file format.

    Args:
        name: The name for `lmkit-convert --to`.
        dataclass: Unused, because converters have no flags.
        defaults: Unused.
    """
    return CONVERTERS.register(name, dataclass=dataclass, defaults=defaults)


def register_huggingface_family(
    name: str, *, dataclass: type = NoOptions, defaults: Defaults | None = None
) -> Callable[[T], T]:
    """Return a decorator that registers a `Family` subclass, which imports and exports one Hugging Face model type.

    Args:
        name: The `model_type` in such a model's config.json, such as "bert".
        dataclass: Unused, because families have no flags.
        defaults: Unused.
    """
    return HUGGINGFACE_FAMILIES.register(name, dataclass=dataclass, defaults=defaults)


def register_pipeline(name: str, *, dataclass: type = NoOptions) -> Callable[[T], T]:
    """Return a decorator that registers a function as `lmkit-predict --NAME`, for predicting with several models.

    The function is called as `(cfg, input, common)`, and yields a dict for each prediction. `input` is the name of the
    input file. `common` is a dict of the general options that the user has set, such as `cpu`; pass it on to
    `lmkit.predict`. lmkit opens no model for a pipeline, so `--path` exists only if the dataclass has it.

    Args:
        name: The name of the flag, with underscores.
        dataclass: A dataclass whose fields become flags. The function receives an instance as `cfg`.
    """
    return PIPELINES.register(name, dataclass=dataclass)


def register_model(
    name: str, *, dataclass: type | None = None, defaults: Defaults | None = None, base_arch: str | None = None
) -> Callable[[T], T]:
    """Return a decorator that registers a model class as `--arch NAME`. The model is built as `cls(cfg, task)`.

    Args:
        name: The name for `--arch`.
        dataclass: A dataclass whose fields become flags. By default, it is the config of `base_arch`.
        defaults: Defaults for any other options of the run, as in `register_task`.
        base_arch: An architecture, such as "llama_small", whose sizes and learning rate are the defaults.
    """
    base = ARCHITECTURES[base_arch] if base_arch else None
    config = dataclass or (base.options() if base else NoOptions)
    register = MODELS.register(name, dataclass=config, defaults=defaults)

    def preset(given: Mapping[str, Any]) -> Defaults:
        return {**(base.defaults(given) if base else {}), **(defaults or {})}

    def decorate(target: T) -> T:
        register(target)
        if not target.__module__.startswith("lmkit."):  # a built-in model is chosen through its architectures only
            module, source = _origin(target)
            ARCHITECTURES.add(Entry(name, name, lambda: config, preset, source), module)
        return target

    return decorate


def register_model_architecture(model: str, name: str, *, dataclass: type | None = None) -> Callable[[Preset], Preset]:
    """Return a decorator that registers a function as `--arch NAME`: a set of default sizes for a registered model.

    The function receives a dict of the model options that the user has set, and returns a dict of defaults, as in
    `register_task`. So one size can depend on another, such as the number of heads on the width.

    Args:
        model: The name of the registered model, such as "encoder" or "decoder".
        name: The name for `--arch`.
        dataclass: The model's config class. Giving it lets `--help` answer without importing the model.
    """

    def decorate(preset: Preset) -> Preset:
        module, source = _origin(preset)
        if name == model and any(each.name == model and each.source == source for each in MODELS.plugin_entries()):
            ARCHITECTURES.discard(name)  # this preset replaces the one that `register_model` has added
        find_model = MODELS.built_in if module.startswith("lmkit.") else MODELS.__getitem__
        ARCHITECTURES.add(Entry(name, model, lambda: dataclass or find_model(model).options(), preset, source), module)
        return preset

    return decorate


def model_of(arch: str) -> Entry:
    """Return the model that `--arch` builds. A built-in architecture always builds the built-in model."""
    entry = ARCHITECTURES[arch]
    return MODELS.built_in(entry.target) if entry.is_built_in else MODELS[entry.target]
