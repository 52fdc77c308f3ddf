"""Writing a LoRA run as a peft adapter.

The merged model is exported first. The adapter is what turns the base model into that one, weight by weight, so
anything else that differs between the two is found and refused.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkit.checkpoint.format import Checkpoint
from lmkit.checkpoint.merging import Adapters
from lmkit.config.fields import flag_of, plain
from lmkit.data.tokenizers.huggingface import HUB_PREFIX, huggingface_location
from lmkit.errors import UserError
from lmkit.interop.base import Link
from lmkit.interop.huggingface.family import Family
from lmkit.interop.huggingface.folder import auto_class_name, head_options, write_json
from lmkit.interop.huggingface.writing import write_model
from lmkit.interop.peft.folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    HEAD_CONFIG,
    PREFIX,
    TASK_TYPES,
    TOKEN_ROWS,
    grow_vocabulary,
    is_transposed,
    load_model,
)
from lmkit.messages import notice
from lmkit.models.heads import HEAD_PREFIXES
from lmkit.models.inherited import STOP_TOKENS
from lmkit.modules.lora import LORA_A, LORA_B
from lmkit.registry import HUGGINGFACE_FAMILIES
from lmkit.training.loaded import LoadedModel

_MERGED_FILES = ("config.json", "model*.safetensors", "model.safetensors.index.json")
_ALWAYS_SAVED = ("classifier", "score", "pre_classifier", "qa_outputs")  # peft expects these heads in an adapter
_USE_MERGED = "--to huggingface writes the merged model."

Factors = dict[str, tuple[Tensor, Tensor]]  # A and B, by the name of the layer in transformers


def write_adapter(loaded: LoadedModel, folder: Path) -> None:
    """Write the adapter and the tokenizer into an empty folder, or raise a `UserError` if no adapter can hold them."""
    saved = loaded.checkpoint.unmerged
    if saved is None or not (adapters := Adapters.of(saved.assets)):
        raise UserError(
            f"{loaded.checkpoint.source} has no LoRA adapters. --to peft needs a checkpoint of a run with --lora-rank, "
            "and not an average or an export, in which they are merged. --to huggingface writes the whole model."
        )
    source = _base_of(loaded.checkpoint)
    write_model(loaded, folder)
    model_type = json.loads((folder / "config.json").read_bytes())["model_type"]
    family: Family = HUGGINGFACE_FAMILIES[model_type].target(source)
    kind = family.kind(loaded)
    links = family.links(loaded.cfg.model, kind or family.pretraining_kind)

    class_name = auto_class_name(kind)
    tuned, absent = load_model(str(folder), class_name, {})
    labels = [label for _, label in sorted(tuned.config.id2label.items())] if kind.endswith("Classification") else []
    base, _ = load_model(source, class_name, head_options(labels, tuned.config.problem_type) if labels else {})
    base_size, size = (len(model.get_input_embeddings().weight) for model in (base, tuned))
    grow_vocabulary(base, size, source)

    prefix = "" if kind else f"{tuned.base_model_prefix}."  # a model without a head has no prefix
    factors = {name.removeprefix(prefix): pair for name, pair in _factors(saved, adapters, links).items()}
    heads = {name.removeprefix(prefix) for name in _head_modules(links)}
    changed = _changed_weights(base, tuned, factors, adapters.scale, absent)
    tables = _token_tables(base, changed, adapters.new_ids[0]) if adapters.by_token else {}
    others = [name for name in changed if name not in tables and name not in family.aliases]
    if foreign := [name for name in others if _module_of(name) not in heads]:
        raise UserError(
            f"An adapter for {source} cannot hold this model, whose {foreign[0]} differs by more than LoRA's update. "
            f"If the run started from another model, name that with --base-model. Otherwise, {_USE_MERGED}"
        )
    _require_same_options(family, base.config, tuned.config)
    modules = _modules_to_save(tuned, others)
    factors = {name: pair for name, pair in factors.items() if not _is_inside(name, modules)}

    config = _adapter_config(source, base, kind, adapters, factors, modules)
    tensors = tables
    if kind == "CausalLM" and (rows := _new_rows(base, tables, adapters.new_ids[0])):
        config["trainable_token_indices"] = {layer: list(range(adapters.new_ids[0], size)) for layer in rows}
        tensors = {layer + TOKEN_ROWS: values for layer, values in rows.items()}
    tensors |= {name: weight for name, weight in tuned.state_dict().items() if _is_inside(name, modules)}
    for name, (lora_a, lora_b) in factors.items():
        tensors |= {f"{name}.lora_A.weight": lora_a, f"{name}.lora_B.weight": lora_b}
    _write_tensors(tensors, folder / ADAPTER_WEIGHTS)
    write_json(folder / ADAPTER_CONFIG, config)
    for path in [path for pattern in _MERGED_FILES for path in folder.glob(pattern)]:
        path.unlink()
    if labels:
        write_json(folder / HEAD_CONFIG, {"labels": labels, "problem_type": tuned.config.problem_type})
        notice(f"Load it in peft with num_labels={len(labels)}. The labels' names are in {HEAD_CONFIG}.")
    if size > base_size:
        notice(f"AutoPeftModel adds the new tokens to {source}. For PeftModel, first resize_token_embeddings({size}).")
    if kind == "CausalLM" and (size > base_size or STOP_TOKENS in loaded.task.assets):
        notice(
            "To generate, load it with the lines in its model card. peft needs `model.generation_config = "
            "GenerationConfig.from_pretrained(FOLDER)` to stop at the right token, and a pipeline needs that model "
            "and the folder's tokenizer, not the folder's name."
        )


def _base_of(checkpoint: Checkpoint) -> str:
    """Return the Hugging Face model that the run started from, as `hf:NAME` or an absolute path."""
    source = checkpoint.config.get("checkpoint", {}).get("finetune_from_model")
    if not source:
        raise UserError(
            f"{checkpoint.source} names no model that it started from. Name it with --base-model, or else {_USE_MERGED}"
        )
    if source.startswith(HUB_PREFIX):
        return str(source)
    if not Path(source, "config.json").expanduser().is_file():
        raise UserError(
            f"An adapter goes onto a Hugging Face model, and its base, {source}, is no such folder. Convert that "
            f"--to huggingface, or find where it has moved, and name it with --base-model. Or else {_USE_MERGED}"
        )
    return str(Path(source).expanduser().resolve())


def _require_same_options(family: Family, base_config: Any, tuned_config: Any) -> None:
    """Raise a `UserError` if the run has changed an option, such as an attention window, that changes outputs."""
    before, after = (plain(family.options(config)) for config in (base_config, tuned_config))
    for name, value in after.items():
        if value != before[name] and "dropout" not in name and "positions" not in name:
            raise UserError(
                f"An adapter cannot hold {flag_of(name)} {value}, where {family.name} has {before[name]}. {_USE_MERGED}"
            )


def _factors(saved: Checkpoint, adapters: Adapters, links: Iterable[Link]) -> Factors:
    """Return the adapters by the names of transformers' layers. Those of a head that is left out are left out too."""
    factors: Factors = {}
    for link in links:
        name = f"{link.ours}.weight"
        if name not in adapters.matrices:
            continue
        parts, theirs = adapters.matrices[name], [_module_of(each) for each in link.parts("weight")]
        lora_a, lora_b = saved.model[name + LORA_A], saved.model[name + LORA_B]
        if len(parts) == 1:  # if transformers has several layers for it, they share A
            pieces = lora_b.split(list(link.sizes)) if link.sizes else lora_b.chunk(len(theirs))
            factors |= {layer: (lora_a, piece) for layer, piece in zip(theirs, pieces, strict=True)}
        elif len(parts) == len(theirs):
            layers = [layer for layer, (_, has_adapter) in zip(theirs, parts, strict=True) if has_adapter]
            sizes = [rows for rows, has_adapter in parts if has_adapter]
            pairs = zip(lora_a.split(adapters.rank), lora_b.split(sizes), strict=True)
            factors |= dict(zip(layers, pairs, strict=True))
        else:
            raise UserError(f"{link.ours} has {len(parts)} adapters, and peft gives {theirs[0]} one. {_USE_MERGED}")
    return factors


def _head_modules(links: Iterable[Link]) -> list[str]:
    heads = [link for link in links if f"{link.ours}.".startswith(HEAD_PREFIXES)]
    return [_module_of(name) for link in heads for name in link.parts("weight")]


def _changed_weights(
    base: Any, tuned: Any, factors: Factors, scale: float, absent: Collection[str]
) -> dict[str, Tensor]:
    """Return the weights of `tuned` that the base model, with the adapters, lacks or has other values for."""
    before, changed = base.state_dict(), {}
    for name, weight in tuned.state_dict().items():
        if name in absent:  # such as a pooler that nothing uses
            continue
        expected, layer = before.get(name), _module_of(name)
        if expected is None or expected.shape != weight.shape:
            changed[name] = weight
            continue
        if layer in factors and name.endswith(".weight"):
            lora_a, lora_b = factors[layer]
            update = scale * lora_b @ lora_a
            expected = expected + (update.T if is_transposed(tuned, layer) else update)
        if not torch.allclose(weight, expected, rtol=1e-5, atol=1e-6):
            changed[name] = weight
    return changed


def _token_tables(base: Any, changed: Mapping[str, Tensor], first_new: int) -> dict[str, Tensor]:
    """Return the embeddings and the like in which only new tokens differ."""
    before, size, tables = base.state_dict(), len(base.get_input_embeddings().weight), {}
    for name, weight in changed.items():
        if name in before and before[name].shape == weight.shape and size in weight.shape:
            axis = weight.shape.index(size)
            if torch.equal(weight.narrow(axis, 0, first_new), before[name].narrow(axis, 0, first_new)):
                tables[name] = weight
    return tables


def _new_rows(base: Any, tables: Mapping[str, Tensor], first_new: int) -> dict[str, Tensor]:
    """Return the new tokens' rows by layer, those of tied layers once. With a bias, peft needs whole tables."""
    weights = dict(base.named_parameters(remove_duplicate=False))
    if not all(name in weights and weights[name].ndim == 2 for name in tables):
        return {}
    return {_module_of(name): tables[name][first_new:] for name, _ in base.named_parameters() if name in tables}


def _modules_to_save(model: Any, changed_weights: Iterable[str]) -> list[str]:
    expected = [name for name, _ in model.named_children() if name in _ALWAYS_SAVED]
    others = [_module_of(name) for name in changed_weights if not _is_inside(name, expected)]
    return list(dict.fromkeys([*expected, *others]))


def _module_of(weight_name: str) -> str:
    return weight_name.rpartition(".")[0]


def _is_inside(name: str, modules: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def _target_modules(model: Any, layers: Collection[str]) -> list[str]:
    """Return short names, such as `q_proj`, that mean just these layers. peft matches them to the ends of names."""
    others = [f".{name}" for name, _ in model.named_modules() if name not in layers]
    targets = set()
    for layer in layers:
        words = layer.split(".")
        endings = (".".join(words[start:]) for start in reversed(range(len(words))))
        targets.add(next((end for end in endings if not any(name.endswith(f".{end}") for name in others)), layer))
    return sorted(targets)


def _adapter_config(
    source: str, model: Any, kind: str, adapters: Adapters, factors: Factors, modules: list[str]
) -> dict[str, Any]:
    location = huggingface_location(source)
    config = {
        "peft_type": "LORA",
        "task_type": TASK_TYPES.get(kind),
        "base_model_name_or_path": location["pretrained_model_name_or_path"],
        "revision": location["revision"] if source.startswith(HUB_PREFIX) and "@" in source else None,
        "r": adapters.rank,
        "lora_alpha": int(adapters.alpha) if adapters.alpha == int(adapters.alpha) else adapters.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _target_modules(model, factors),
        "modules_to_save": modules or None,
        "fan_in_fan_out": any(is_transposed(model, layer) for layer in factors),
        "inference_mode": True,
    }
    if kind not in TASK_TYPES:
        config["auto_mapping"] = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    return config


def _write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    import safetensors.torch

    copies = {PREFIX + name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    path.write_bytes(safetensors.torch.save(copies, metadata={"format": "pt"}))
