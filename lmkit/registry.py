"""Names to things. Plugins and built-ins register alike; a built-in is imported when it is first named."""

import dataclasses
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from lmkit.errors import UserError, suggestion
from lmkit.plugins import import_installed

T = TypeVar("T")
Preset = Callable[[Mapping[str, Any]], Mapping[str, Any]]


@dataclasses.dataclass
class NoOptions:
    """The config of a thing that has nothing to set."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """A registered thing. `defaults` maps the options that the user gave it to defaults for any option."""

    name: str
    target: Any
    options: Callable[[], type]
    defaults: Preset
    source: str


class Registry:
    def __init__(self, kind: str, flag: str, builtins: Mapping[str, str]) -> None:
        """`builtins` maps the module that registers them to their names, separated by spaces."""
        self.kind = kind
        self.flag = flag
        self._modules = {name: module for module, names in builtins.items() for name in names.split()}
        self._entries: dict[str, Entry] = {}

    def names(self) -> list[str]:
        return sorted({*self._modules, *self._entries})

    def __contains__(self, name: object) -> bool:
        if name and name not in self._modules and name not in self._entries:
            import_installed()
        return name in self._modules or name in self._entries

    def is_built_in(self, name: str) -> bool:
        return name in self._modules

    def is_loaded(self, name: str) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Entry:
        if name in self and name not in self._entries:
            importlib.import_module(self._modules[name])
        if name not in self._entries:
            raise UserError(
                f"There is no {self.kind} called {name!r}.{suggestion(name, self.names())} "
                f"{self.flag} takes: {', '.join(self.names())}. If it comes from a plugin, add --user-dir."
            )
        return self._entries[name]

    def add(self, entry: Entry, module: str) -> None:
        """Register an entry that `module` defines."""
        name = entry.name
        if name in self._entries or self._modules.get(name, module) != module:
            raise UserError(
                f"The {self.kind} {name!r} is registered twice, in {self[name].source} and in {entry.source}. "
                "Rename one of them."
            )
        self._entries[name] = entry

    def discard(self, name: str) -> None:
        self._entries.pop(name, None)

    def register(
        self, name: str, *, dataclass: type = NoOptions, defaults: Mapping[str, Any] | None = None
    ) -> Callable[[T], T]:
        """A decorator. The fields of `dataclass` become flags; `defaults` presets other options by name."""
        if not isinstance(name, str):
            raise TypeError(f'a {self.kind} is registered under a name, as in ("my_{self.kind}")')
        if not dataclasses.is_dataclass(dataclass):
            raise TypeError(f"the config of the {self.kind} {name!r} needs the @dataclass decorator")

        def decorate(target: T) -> T:
            entry = Entry(name, target, lambda: dataclass, lambda given: defaults or {}, _source(target))
            self.add(entry, target.__module__)
            return target

        return decorate


def _source(target: Any) -> str:
    try:
        return inspect.getfile(target)
    except (TypeError, OSError):
        return str(target.__module__)


TASKS = Registry(
    "task",
    "--task",
    {
        "lmkit.tasks.masked_lm": "masked_lm",
        "lmkit.tasks.language_modeling": "language_modeling",
        "lmkit.tasks.bert_pretraining": "bert_pretraining",
        "lmkit.tasks.sentence_prediction.task": "sentence_prediction",
        "lmkit.tasks.sentence_ranking.task": "sentence_ranking",
        "lmkit.tasks.span_qa.task": "span_qa",
    },
)
MODELS = Registry("model", "--arch", {"lmkit.models.encoder.model": "encoder", "lmkit.models.decoder.model": "decoder"})
ARCHITECTURES = Registry(
    "architecture",
    "--arch",
    {
        "lmkit.models.encoder.presets": "modernbert_small modernbert_medium modernbert_base modernbert_large "
        "roberta roberta_base roberta_large roberta_prenorm xlm bert_small bert_base bert_large distilbert "
        "longformer longformer_small longformer_base longformer_large",
        "lmkit.models.decoder.presets": "llama_small llama_medium llama_base llama_large gpt2 gpt2_medium gpt2_large "
        "gpt2_xl transformer_lm transformer_lm_big transformer_lm_gpt "
        + " ".join(f"transformer_lm_gpt2_{size}" for size in ("tiny", "small", "medium", "big", "big_wide", "bigger"))
        + "".join(f" transformer_lm_gpt3_{size}" for size in ("small", "medium", "large", "xl", "2_7", "6_7")),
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
            "bert_pretraining",
            "sentence_prediction",
            "sentence_ranking",
            "span",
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
    },
)
HUGGINGFACE_FAMILIES = Registry(
    "Hugging Face model type",
    "model_type",
    {
        "lmkit.interop.huggingface.encoders": "bert roberta xlm-roberta distilbert modernbert",
        "lmkit.interop.huggingface.longformer": "longformer",
        "lmkit.interop.huggingface.decoders": "gpt2 llama",
    },
)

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

register_converter = CONVERTERS.register
register_huggingface_family = HUGGINGFACE_FAMILIES.register
register_task = TASKS.register
register_model_transform = MODEL_TRANSFORMS.register
register_criterion = CRITERIONS.register
register_optimizer = OPTIMIZERS.register
register_lr_scheduler = LR_SCHEDULERS.register
register_tokenizer = TOKENIZERS.register
register_reporter = REPORTERS.register


def register_model(
    name: str, *, dataclass: type | None = None, defaults: Mapping[str, Any] | None = None, base_arch: str | None = None
) -> Callable[[T], T]:
    """Return a decorator that registers a model class as `--arch NAME`.

    Args:
        name: The name for `--arch`.
        dataclass: The model's config. Its fields become flags. By default, it is that of `base_arch`.
        defaults: Defaults for any option, by name.
        base_arch: An architecture, such as "llama_small", whose sizes and learning rate are the defaults.
    """
    base = ARCHITECTURES[base_arch] if base_arch else None
    config = dataclass or (base.options() if base else NoOptions)

    def preset(given: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**(base.defaults(given) if base else {}), **(defaults or {})}

    def decorate(target: T) -> T:
        MODELS.register(name, dataclass=config, defaults=defaults)(target)
        if not target.__module__.startswith("lmkit."):  # a built-in model is reached by its presets
            ARCHITECTURES.add(dataclasses.replace(MODELS[name], target=name, defaults=preset), target.__module__)
        return target

    return decorate


def register_model_architecture(model: str, name: str, *, dataclass: type | None = None) -> Callable[[Preset], Preset]:
    """Register a preset of a model as `--arch NAME`.

    The decorated function gets the model options that the user set and returns defaults, so that sizes can
    follow one another. Naming the model's `dataclass` spares `--help` the import of the model.
    """

    def decorate(preset: Preset) -> Preset:
        source = _source(preset)
        if name == model and MODELS.is_loaded(model) and MODELS[model].source == source:
            ARCHITECTURES.discard(name)  # the model's own name gets a preset
        entry = Entry(name, model, lambda: dataclass or MODELS[model].options(), preset, source)
        ARCHITECTURES.add(entry, preset.__module__)
        return preset

    return decorate
