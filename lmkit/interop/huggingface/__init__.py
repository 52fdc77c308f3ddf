"""Hugging Face folders and hub models. `transformers` reads and writes the files; a `Family` maps the model."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkit.config.fields import plain
from lmkit.data.tokenizers.huggingface import (
    HUB_PREFIX,
    VOCABULARY_FILES,
    HuggingFaceTokenizer,
    huggingface_location,
    quiet_transformers,
)
from lmkit.errors import UserError
from lmkit.interop.base import Converter, export_weights, import_weights, unknown_symbols
from lmkit.interop.comparison import compare
from lmkit.interop.huggingface.family import Family
from lmkit.interop.huggingface.tokenizer import save_tokenizer
from lmkit.messages import notice, warn
from lmkit.models.heads import HEAD_PREFIXES, LABELS
from lmkit.registry import HUGGINGFACE_FAMILIES, register_converter
from lmkit.training.checkpoint import Checkpoint
from lmkit.training.loaded import LoadedModel

_LONGEST_SAMPLE = 2048  # the default length of samples for a model with more positions, and without a window
# transformers 5 saves these under other names, and version 4 would silently take its defaults for them.
_FOR_VERSION_4 = ("global_attn_every_n_layers", "global_rope_theta", "local_rope_theta", "rope_theta", "rope_scaling")
_TASK_KINDS = {
    "SequenceClassification": "sentence_prediction",
    "QuestionAnswering": "span_qa",
    "TokenClassification": "",
}


@register_converter("huggingface")
class HuggingFaceConverter(Converter):
    @classmethod
    def recognises(cls, source: str) -> bool:
        return source.startswith(HUB_PREFIX) or Path(source, "config.json").is_file()

    @classmethod
    def read(cls, source: str, data: str | None) -> Checkpoint:
        with quiet_transformers(source) as transformers:
            config = transformers.AutoConfig.from_pretrained(**huggingface_location(source))
            if config.model_type not in HUGGINGFACE_FAMILIES:
                raise UserError(
                    f"{source} is a {config.model_type} model, and lmkit reads "
                    f"{', '.join(HUGGINGFACE_FAMILIES.names())}. "
                    "A plugin can add a type with lmkit.register_huggingface_family."
                )
            family: Family = HUGGINGFACE_FAMILIES[config.model_type].target(source)
            options = family.options(config)
            named = (config.architectures or [""])[0]
            kind = next((kind for kind in family.kinds if named.endswith(kind)), family.pretraining_kind)
            model, report = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
                **huggingface_location(source), output_loading_info=True
            )
        weights = _present_weights(model.state_dict(), set(report["missing_keys"]), family, options, kind, source)
        family.imported(weights, config)
        if unused := sorted(
            name for name in report["unexpected_keys"] if not name.endswith(("attn.bias", "_bias", "_ids"))
        ):
            notice(f"{source}: left out {', '.join(unused[:6])}{' and more' * (len(unused) > 6)}.")
        limit = getattr(options, "max_positions", None) or options.max_target_positions
        limit = limit if getattr(options, "global_tokens", False) else min(limit, _LONGEST_SAMPLE)
        task = _TASK_KINDS.get(kind) or family.task
        sections = {
            "task": {"_name": task, "tokens_per_sample": limit},
            "model": {"_name": family.arch, **plain(options)},
        }
        labels = [config.id2label[index] for index in range(config.num_labels)]
        assets = {LABELS: json.dumps(labels).encode()} if kind.endswith("Classification") else {}
        if not source.startswith(HUB_PREFIX) and not any(Path(source, name).is_file() for name in VOCABULARY_FILES):
            warn(f"{source} has no tokenizer, so the model works on ids alone.")
            symbols = unknown_symbols(config.vocab_size, family.task == "masked_lm")
            return Checkpoint(source, sections, weights, symbols, "whitespace", {}, assets, knows_symbols=False)
        tokenizer = HuggingFaceTokenizer.load(source)
        if len(tokenizer.dictionary) > config.vocab_size:
            raise UserError(
                f"{source} has embeddings for {config.vocab_size:,} ids, and its tokenizer has "
                f"{len(tokenizer.dictionary):,}. "
                "Call resize_token_embeddings on it and save it again."
            )
        return Checkpoint(source, sections, weights, tokenizer.dictionary, tokenizer.name, tokenizer.files(), assets)

    @classmethod
    def write(cls, loaded: LoadedModel, folder: Path) -> None:
        types = [name for name in HUGGINGFACE_FAMILIES.names() if HUGGINGFACE_FAMILIES[name].target.accepts(loaded)]
        if not types:
            raise UserError(
                f"Hugging Face has no equivalent of --arch {loaded.cfg.names['model']}. "
                "A plugin can add one with lmkit.register_huggingface_family."
            )
        family: Family = HUGGINGFACE_FAMILIES[types[0]].target(f"Hugging Face's {types[0]}")
        weights, dictionary = dict(loaded.model.state_dict()), loaded.task.dictionary
        options = family.config(loaded, weights)
        kind = family.kind(loaded)
        theirs = export_weights(weights, family.links(loaded.cfg.model, kind or family.pretraining_kind), family.name)
        theirs |= {alias: theirs[name] for alias, name in family.aliases.items() if name in theirs}
        options |= {f"{role}_token_id": dictionary.specials.get(role) for role in ("bos", "eos", "pad")}
        if LABELS in loaded.task.assets and kind.endswith("Classification"):
            labels = json.loads(loaded.task.assets[LABELS])
            options |= {"id2label": dict(enumerate(labels)), "label2id": {label: n for n, label in enumerate(labels)}}
        with quiet_transformers("the converted model") as transformers:
            auto = getattr(transformers, f"AutoModelFor{kind}" if kind else "AutoModel")
            model = auto.from_config(transformers.AutoConfig.for_model(types[0], vocab_size=len(dictionary), **options))
            if not kind:
                theirs = {name.removeprefix(f"{model.base_model_prefix}."): weight for name, weight in theirs.items()}
                if getattr(model, "pooler", None) is not None and "pooler.dense.weight" not in theirs:
                    model.pooler = None
            model.load_state_dict(theirs)
            model.save_pretrained(folder)
            del model
            _add_keys(folder / "config.json", {key: options[key] for key in _FOR_VERSION_4 if key in options})
            encode = None
            if loaded.checkpoint.knows_symbols:
                save_tokenizer(transformers, loaded, folder)
                if (
                    json.loads((folder / "tokenizer_config.json").read_bytes())["tokenizer_class"]
                    == "TokenizersBackend"
                ):
                    _add_keys(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
                encode = transformers.AutoTokenizer.from_pretrained(**huggingface_location(str(folder))).encode
            model = auto.from_pretrained(**huggingface_location(str(folder)))
        compare(loaded, encode or loaded.task.encode, lambda ids: _outputs(model, ids), "run by transformers", not kind)


def _add_keys(path: Path, keys: dict[str, Any]) -> None:
    path.write_text(json.dumps(json.loads(path.read_bytes()) | keys, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _present_weights(
    theirs: dict[str, Tensor], missing: set[str], family: Family, options: Any, kind: str, source: str
) -> dict[str, Tensor]:
    """transformers fills what a file lacks with random numbers. Such heads are dropped, and nothing else may lack."""
    for alias, name in family.aliases.items():
        weight = theirs.pop(alias, None)
        if weight is not None and name in missing and alias not in missing:
            theirs[name], missing = weight, missing - {name}
    links = family.links(options, kind)
    weights, unlinked = import_weights(theirs, links)
    if unlinked:
        raise UserError(f"{source} has weights that lmkit's model lacks, such as {unlinked[0]}.")
    for link in links:
        if lacking := [name for name in (*link.parts("weight"), *link.parts("bias")) if name in missing]:
            head = f"{link.ours.partition('.')[0]}."
            if head not in HEAD_PREFIXES:
                raise UserError(f"{source} lacks the weight {lacking[0]}. Get a whole copy.")
            weights = {name: weight for name, weight in weights.items() if not name.startswith(head)}
    return weights


@torch.no_grad()
def _outputs(model: Any, ids: Tensor) -> Tensor:
    output = model(input_ids=ids)
    return torch.stack([output.start_logits, output.end_logits], -1) if "start_logits" in output else output[0]
