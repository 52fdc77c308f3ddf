"""One of our models as a Hugging Face folder."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkit.data.tokenizers.huggingface import quiet_transformers
from lmkit.errors import UserError
from lmkit.interop.base import export_weights
from lmkit.interop.huggingface.checking import check_export
from lmkit.interop.huggingface.family import Family
from lmkit.interop.huggingface.origin import CHAT_TEMPLATE_FILE, Origin
from lmkit.interop.huggingface.tokenizer import save_tokenizer
from lmkit.messages import notice
from lmkit.models.heads import LABELS
from lmkit.models.inherited import GENERATION_CONFIG, PROBLEM_TYPE, generation_config, problem_type
from lmkit.registry import HUGGINGFACE_FAMILIES
from lmkit.training.loaded import LoadedModel

# transformers 5 saves these under other names, and version 4 would silently take its defaults for them.
_FOR_VERSION_4 = ("global_attn_every_n_layers", "global_rope_theta", "local_rope_theta", "rope_theta", "rope_scaling")


def write_model(loaded: LoadedModel, folder: Path) -> None:
    """Write the model and its tokenizer into an empty folder, and check what transformers makes of them."""
    types = [name for name in HUGGINGFACE_FAMILIES.names() if HUGGINGFACE_FAMILIES[name].target.accepts(loaded)]
    if not types:
        raise UserError(
            f"Hugging Face has no equivalent of --arch {loaded.cfg.names['model']}. "
            "A plugin can add one with lmkit.register_huggingface_family."
        )
    family: Family = HUGGINGFACE_FAMILIES[types[0]].target(f"Hugging Face's {types[0]}")
    weights, assets = dict(loaded.model.state_dict()), loaded.task.assets
    options = family.config(loaded, weights)
    kind, origin = family.kind(loaded), Origin.of(assets)
    theirs = export_weights(weights, family.links(loaded.cfg.model, kind or family.pretraining_kind), family.name)
    theirs |= {alias: theirs[name] for alias, name in family.aliases.items() if name in theirs}
    options |= _token_ids(loaded, family, kind, origin) | _head_options(loaded, kind)
    labels = list(options.get("id2label", {}).values())
    if origin.kind == (kind if kind in family.kinds else "") and origin.labels == labels:
        options = origin.other_keys | options  # some of them describe the head, so a new head drops them
    with quiet_transformers("the converted model") as transformers:
        auto = getattr(transformers, f"AutoModelFor{kind}" if kind else "AutoModel")
        config = transformers.AutoConfig.for_model(types[0], vocab_size=len(loaded.task.dictionary), **options)
        model = auto.from_config(config, dtype=_lossless_dtype(theirs.values(), origin.dtype))
        if not kind:
            theirs = {name.removeprefix(f"{model.base_model_prefix}."): weight for name, weight in theirs.items()}
            if getattr(model, "pooler", None) is not None and "pooler.dense.weight" not in theirs:
                model.pooler = None
        model.load_state_dict(theirs)
        model.save_pretrained(folder)
        del model
        if loaded.checkpoint.knows_symbols:
            save_tokenizer(transformers, loaded, folder)
            _complete_tokenizer(loaded, folder, family, kind, options["pad_token_id"])
    path = folder / "config.json"
    _write_json(path, json.loads(path.read_bytes()) | {key: options[key] for key in _FOR_VERSION_4 if key in options})
    if kind == "CausalLM" and GENERATION_CONFIG in assets:
        _write_json(folder / GENERATION_CONFIG, generation_config(assets))
    if loaded.checkpoint.knows_symbols and origin.chat_template and not (folder / CHAT_TEMPLATE_FILE).exists():
        (folder / CHAT_TEMPLATE_FILE).write_bytes(origin.chat_template.encode())
    check_export(loaded, folder, kind)


def _token_ids(loaded: LoadedModel, family: Family, kind: str, origin: Origin) -> dict[str, Any]:
    specials = loaded.task.dictionary.specials
    ids: dict[str, Any] = {f"{role}_token_id": specials.get(role) for role in ("bos", "eos", "pad")}
    if family.task != "language_modeling":
        return ids
    ids |= {key: value for key, value in origin.token_ids.items() if value is not None}
    if kind not in ("CausalLM", "") and loaded.checkpoint.knows_symbols:
        # A pipeline pads its batches, and a classifier reads the last token that is not padding.
        last = loaded.task.special_tokens_around[1][-1:]
        usable = [specials[role] for role in ("pad", "eos", "bos", "unk") if role in specials]
        ids["pad_token_id"] = next((index for index in usable if index not in last), None)
    return ids


def _head_options(loaded: LoadedModel, kind: str) -> dict[str, Any]:
    """Return the label names and the problem type, which decide what a pipeline makes of the logits."""
    if not kind.endswith("Classification"):
        return {}
    assets, heads = loaded.task.assets, loaded.task.heads
    count = heads.classes or heads.token_classes
    labels = json.loads(assets[LABELS]) if LABELS in assets else [f"LABEL_{index}" for index in range(count)]
    options: dict[str, Any] = {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: index for index, label in enumerate(labels)},
    }
    came_without_one = assets.get(PROBLEM_TYPE) == b""
    if kind == "SequenceClassification" and not came_without_one:
        options["problem_type"] = problem_type(assets, count)
    return options


def _lossless_dtype(weights: Iterable[Tensor], original: str) -> torch.dtype:
    """Return the dtype that the model came in, unless training has given its weights more digits than that holds."""
    if original not in ("bfloat16", "float16"):
        return torch.float32
    dtype: torch.dtype = getattr(torch, original)
    if all(torch.equal(weight.to(dtype).to(weight.dtype), weight) for weight in weights):
        return dtype
    notice(f"The model came in {original}. It is written in float32, since rounding would undo its smaller updates.")
    return torch.float32


def _complete_tokenizer(loaded: LoadedModel, folder: Path, family: Family, kind: str, pad: int | None) -> None:
    """Make `tokenizer_config.json` give the model the inputs that it gets in lmkit, in transformers 4 as in 5."""
    path = folder / "tokenizer_config.json"
    config, dictionary = json.loads(path.read_bytes()), loaded.task.dictionary
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):  # version 4 takes only a dict under this name
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    is_causal = family.task == "language_modeling"
    segments = 0 if is_causal else getattr(loaded.cfg.model, "num_segments", None)
    if segments is not None:
        segment_ids = ["token_type_ids"] if segments > 1 else []
        config["model_input_names"] = ["input_ids", *segment_ids, "attention_mask"]
    if kind not in ("CausalLM", ""):
        config["padding_side"] = "right"  # padding on the left would shift the positions
        if is_causal and pad is not None:
            config["pad_token"] = dictionary[pad]
        elif not is_causal and "pad" not in dictionary.specials and "eos" in dictionary.specials:
            config["pad_token"] = dictionary[dictionary.special("eos")]  # the attention mask hides whatever pads
    _write_json(path, config)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
