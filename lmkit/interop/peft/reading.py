"""Reading a peft adapter's folder as the base model that it names, with the adapter merged into it."""

import dataclasses
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkit.checkpoint.format import Checkpoint
from lmkit.data.tokenizers.huggingface import HUB_PREFIX, huggingface_location, quiet_transformers
from lmkit.errors import UserError
from lmkit.interop.huggingface.folder import auto_class_name, has_tokenizer, head_options
from lmkit.interop.huggingface.reading import read_model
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

# The keys that are followed here, or that only say which tensors exist or how they were trained. Others must be off.
_KNOWN_KEYS = (
    *("peft_type", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "peft_version"),
    *("r", "rank_pattern", "lora_alpha", "use_rslora", "init_lora_weights", "fan_in_fan_out", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("lora_dropout", "inference_mode", "megatron_core", "qalora_group_size", "trainable_token_indices"),
)
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "orthogonal", "eva")  # the others change the base model's weights
_CLASSIFIERS = ("classifier.weight", "score.weight", "classifier.out_proj.weight")
_WRAPPER = re.compile(r"(\.token_adapter)?\.base_layer\.")  # what peft puts into the name of a layer's own weight
_MERGE_IT = "Merge it with peft's merge_and_unload(), save the result, and use that folder."


def read_adapter(folder: Path) -> Checkpoint:
    """Return the adapter's base model with the adapter merged in, or raise a `UserError` if it is no plain LoRA."""
    config, tensors = _read_json(folder / ADAPTER_CONFIG), _read_tensors(folder)
    _check_config(config, folder)
    source = _base_of(config, folder)
    model, missing = load_model(source, _class_name(config, source, folder), _head_config(folder, tensors))
    _merge(model, missing, tensors, config, folder)
    with tempfile.TemporaryDirectory(prefix="lmkit-adapter-") as merged:
        with quiet_transformers(source) as transformers:
            model.save_pretrained(merged)
            del model
            if has_tokenizer(source) and not has_tokenizer(str(folder)):
                transformers.AutoTokenizer.from_pretrained(**huggingface_location(source)).save_pretrained(merged)
        _copy_small_files(folder, Path(merged))
        try:
            return dataclasses.replace(read_model(merged), source=str(folder))
        except UserError as error:
            raise UserError(str(error).replace(merged, str(folder))) from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} cannot be read as a JSON object ({error}). Get a whole copy.") from None


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    """Return the adapter's tensors by the names that they have in the base model."""
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise UserError(f"{folder} has no {ADAPTER_WEIGHTS}. Save the adapter again with a newer peft.")
    with quiet_transformers(str(folder / ADAPTER_WEIGHTS)):
        import safetensors.torch

        tensors = safetensors.torch.load_file(folder / ADAPTER_WEIGHTS)
    # After resizing, peft saves an embedding in `modules_to_save` under two more names, which it does not load.
    used = [name for name in tensors if ".modules_to_save." not in name and ".original_module." not in name]
    return {_WRAPPER.sub(".", name.removeprefix(PREFIX)): tensors[name].float() for name in used}


def _check_config(config: dict[str, Any], folder: Path) -> None:
    unusual = [key for key, value in config.items() if value and key not in _KNOWN_KEYS]
    if config.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
        unusual.insert(0, "init_lora_weights")
    if not isinstance(config.get("lora_alpha"), int | float):
        unusual.insert(0, "lora_alpha")
    if config.get("peft_type") != "LORA":
        unusual.insert(0, "peft_type")
    if unusual:
        key = unusual[0]
        raise UserError(
            f"{folder / ADAPTER_CONFIG} has {key} = {config.get(key)!r}, and lmkit reads only plain LoRA. {_MERGE_IT}"
        )


def _base_of(config: dict[str, Any], folder: Path) -> str:
    """Return the adapter's base model, as a folder or as `hf:NAME`."""
    name, revision = str(config.get("base_model_name_or_path") or ""), config.get("revision")
    if name and Path(name).expanduser().is_dir():
        return name
    if not name or name.startswith(("/", ".", "~")):
        raise UserError(
            f"The base model of {folder}, {name or 'which it does not name'}, is not here. "
            f"Put its folder or its name on the hub into {ADAPTER_CONFIG}, as base_model_name_or_path."
        )
    return f"{HUB_PREFIX}{name}@{revision}" if revision else f"{HUB_PREFIX}{name}"


def _class_name(config: dict[str, Any], source: str, folder: Path) -> str:
    """Return the name of the class in transformers that the adapter was trained in."""
    for kind, task_type in TASK_TYPES.items():
        if task_type == config.get("task_type"):
            return auto_class_name(kind)
    mapping = config.get("auto_mapping")
    name = str(mapping.get("base_model_class")) if isinstance(mapping, dict) else ""
    with quiet_transformers(source) as transformers:
        found = getattr(transformers, name, None)
        is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    if not is_model:
        raise UserError(f"{folder / ADAPTER_CONFIG} names no task_type and no model class of transformers. {_MERGE_IT}")
    return name


def _head_config(folder: Path, tensors: dict[str, Tensor]) -> dict[str, Any]:
    if (folder / HEAD_CONFIG).is_file():
        saved = _read_json(folder / HEAD_CONFIG)
        if not isinstance(labels := saved.get("labels"), list):
            raise UserError(f"{folder / HEAD_CONFIG} has no list of labels. Get a whole copy.")
        return head_options(labels, saved.get("problem_type"))
    classifier = next((name for name in _CLASSIFIERS if name in tensors), None)
    return {"num_labels": len(tensors[classifier])} if classifier else {}


@torch.no_grad()
def _merge(model: Any, missing: set[str], tensors: dict[str, Tensor], config: dict[str, Any], folder: Path) -> None:
    """Load the adapter's whole tensors into the transformers model, and add its low-rank updates."""
    table = model.get_input_embeddings().weight
    names = [name for name, weight in model.named_parameters(remove_duplicate=False) if weight is table]
    ids = {name: _ids_of_rows(name, tensors[name], config, folder) for name in tensors if name.endswith(TOKEN_ROWS)}
    sizes = [len(tensors[name]) for name in names if name in tensors] + [max(each) + 1 for each in ids.values()]
    grow_vocabulary(model, max(sizes, default=0), str(folder))
    _untie_saved_embeddings(model, names, config)
    whole = {name: tensor for name, tensor in tensors.items() if ".lora_" not in name and name not in ids}
    weights, used = model.state_dict(keep_vars=True), {*whole, *ids}
    for name, tensor in whole.items():
        _require_place(weights, name, tensor, folder)
        if any(weights[name] is weights[other] and not torch.equal(tensor, whole[other]) for other in whole):
            raise UserError(f"{folder} has other values for {name} than for the weight tied to it. {_MERGE_IT}")
        weights[name].copy_(tensor)
    _set_rows(weights, tensors, ids, folder)
    for layer in [name.removesuffix(".lora_A.weight") for name in tensors if name.endswith(".lora_A.weight")]:
        name, pair = f"{layer}.weight", (f"{layer}.lora_A.weight", f"{layer}.lora_B.weight")
        lora_a, lora_b = tensors[pair[0]], tensors.get(pair[1])
        if lora_b is None or name not in weights or lora_a.ndim != 2 or lora_b.shape[1:] != lora_a.shape[:1]:
            continue
        if sum(weight is weights[name] for weight in weights.values()) > 1:
            raise UserError(f"{folder} adapts {layer}, whose weight is tied to the embeddings. {_MERGE_IT}")
        update = lora_b @ lora_a * (config["lora_alpha"] / len(lora_a) ** (0.5 if config.get("use_rslora") else 1))
        update = update.T if is_transposed(model, layer) else update
        _require_place(weights, name, update, folder)
        weights[name].add_(update)
        used.update(pair)
    if unused := tensors.keys() - used:
        raise UserError(f"{folder} has {min(unused)}, which is no plain LoRA of its base model's layers. {_MERGE_IT}")
    filled = {weights[name] for name in whole}
    if lacking := sorted(name for name in missing if name in weights and weights[name] not in filled):
        if not all(name.startswith("pooler.") for name in lacking):
            raise UserError(f"Neither {folder} nor its base model has {lacking[0]}. Save it in modules_to_save.")
        model.pooler = None  # that of a model without a head, which nothing uses


def _ids_of_rows(name: str, rows: Tensor, config: dict[str, Any], folder: Path) -> list[int]:
    """Return the ids of the tokens whose trained `rows` the tensor `name` holds."""
    ids = config.get("trainable_token_indices")
    if isinstance(ids, dict):
        ids = next((each for layer, each in ids.items() if name.endswith(layer + TOKEN_ROWS)), None)
    fits = isinstance(ids, list) and rows.ndim == 2 and 0 < len(ids) == len(rows)
    if not isinstance(ids, list) or not fits or not all(isinstance(each, int) and each >= 0 for each in ids):
        raise UserError(f"trainable_token_indices in {folder / ADAPTER_CONFIG} does not fit {name}. Get a whole copy.")
    return ids


def _set_rows(weights: dict[str, Tensor], tensors: dict[str, Tensor], ids: dict[str, list[int]], folder: Path) -> None:
    """Put the rows that the adapter has trained for some tokens into the embeddings and the output layer."""
    done = set()
    for name, tokens in ids.items():
        table = weights.get(f"{name.removesuffix(TOKEN_ROWS)}.weight")
        if table is None or table in done or max(tokens) >= len(table) or table.shape[1:] != tensors[name].shape[1:]:
            raise UserError(f"{folder} has {name}, for which its base model has no weight of its own. {_MERGE_IT}")
        table[tokens] = tensors[name]
        done.add(table)


def _untie_saved_embeddings(model: Any, tied_names: list[str], config: dict[str, Any]) -> None:
    """Give a causal model an output layer of its own if peft has trained a copy of that layer or of the embeddings."""
    endings = tuple(f".{module}.weight" for module in config.get("modules_to_save") or [])
    if len(tied_names) == 2 and model.can_generate() and any(f".{name}".endswith(endings) for name in tied_names):
        output = model.get_output_embeddings()
        output.weight = torch.nn.Parameter(output.weight.clone())
        model.config.tie_word_embeddings = False


def _require_place(weights: dict[str, Tensor], name: str, tensor: Tensor, folder: Path) -> None:
    if name not in weights or weights[name].shape != tensor.shape:
        raise UserError(
            f"{folder} does not fit its base model, which has no {name} of the shape {list(tensor.shape)}. "
            f"Check base_model_name_or_path in {ADAPTER_CONFIG}."
        )


def _copy_small_files(folder: Path, destination: Path) -> None:
    """Copy the tokenizer, the settings and sentence-transformers' modules that lie beside an adapter."""
    for pattern in ("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*_Pooling/*", "*_Dense/*"):
        for path in folder.glob(pattern):
            if path.is_file() and path.name != ADAPTER_CONFIG and not path.name.endswith(".index.json"):
                copy = destination / path.relative_to(folder)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)
