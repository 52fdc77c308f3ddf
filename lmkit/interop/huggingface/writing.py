"""Writing an lmkit model as a Hugging Face folder."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkit.data.tokenizers.huggingface import quiet_transformers
from lmkit.errors import UserError
from lmkit.interop.base import export_weights
from lmkit.interop.huggingface.checking import check_export, check_pair_export
from lmkit.interop.huggingface.encoder_decoders import EncoderDecoderFamily
from lmkit.interop.huggingface.family import Family, has_plugin_task, is_causal
from lmkit.interop.huggingface.folder import auto_class_name, head_options, label_names, write_json
from lmkit.interop.huggingface.generation_config import translation_config
from lmkit.interop.huggingface.origin import Origin
from lmkit.interop.huggingface.sentence_modules import write_sentence_modules
from lmkit.interop.huggingface.tokenizer import save_tokenizer
from lmkit.interop.huggingface.turn_tokens import mark_turn_tokens
from lmkit.interop.plugin_layers import refuse_plugin_layers
from lmkit.messages import notice
from lmkit.models.embedding_spec import EMBEDDING_SPEC
from lmkit.models.inherited import (
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    PROBLEM_TYPE,
    STOP_TOKENS,
    generation_config,
    problem_type,
)
from lmkit.registry import HUGGINGFACE_FAMILIES
from lmkit.training.loaded import LoadedModel

# transformers 5 saves these keys under other names, so version 4 would silently use its defaults for them.
_FOR_VERSION_4 = (
    *("global_attn_every_n_layers", "global_rope_theta", "local_rope_theta", "rope_theta", "rope_scaling"),
    "tie_word_embeddings",  # version 5 saves True for every T5, and scale_decoder_outputs beside it
)


def write_model(loaded: LoadedModel, folder: Path) -> None:
    """Write the model and its tokenizer into an empty folder, and check that transformers gives the same outputs."""
    model_type = _model_type_for(loaded)
    family: Family = HUGGINGFACE_FAMILIES[model_type].target(f"Hugging Face's {model_type}")
    weights, assets = dict(loaded.model.state_dict()), loaded.task.assets
    _drop_training_only(weights, family)
    write_sentence_modules(loaded, weights, folder)
    options = family.config(loaded, weights)
    kind, origin = family.kind(loaded), Origin.of(assets)
    theirs = export_weights(weights, family.links(loaded.cfg.model, kind or family.pretraining_kind), family.name)
    theirs |= {alias: theirs[name] for alias, name in family.aliases.items() if name in theirs}
    options |= _token_ids(loaded, family, kind, origin) | _classifier_options(loaded, kind)
    labels = list(options.get("id2label", {}).values())
    if origin.kind == (kind if kind in family.kinds else "") and origin.labels == labels:
        options = origin.other_keys | options  # a new head drops these keys, as some describe the old one
    with quiet_transformers("the converted model") as transformers:
        auto = getattr(transformers, auto_class_name(kind))
        config = transformers.AutoConfig.for_model(model_type, **{"vocab_size": len(loaded.task.dictionary)} | options)
        model = auto.from_config(config, dtype=_lossless_dtype(theirs.values(), origin.dtype))
        if not kind:
            theirs = {name.removeprefix(f"{model.base_model_prefix}."): weight for name, weight in theirs.items()}
            if getattr(model, "pooler", None) is not None and "pooler.dense.weight" not in theirs:
                model.pooler = None
        if isinstance(family, EncoderDecoderFamily):
            family.before_export(theirs, model)
        model.load_state_dict(theirs)
        model.save_pretrained(folder)
        del model
    if loaded.checkpoint.knows_symbols:
        save_tokenizer(loaded, folder)
        if STOP_TOKENS in assets:
            mark_turn_tokens(loaded.task.tokenizer, assets, folder)
        _complete_tokenizer(loaded, folder, family, kind, options["pad_token_id"])
    path = folder / "config.json"
    write_json(path, json.loads(path.read_bytes()) | {key: options[key] for key in _FOR_VERSION_4 if key in options})
    if kind == "CausalLM" and (GENERATION_CONFIG in assets or generation_config(assets)):
        write_json(folder / GENERATION_CONFIG, generation_config(assets))
    if loaded.checkpoint.knows_symbols and origin.chat_template and not (folder / CHAT_TEMPLATE).exists():
        (folder / CHAT_TEMPLATE).write_bytes(origin.chat_template.encode())
    if kind == "Seq2SeqLM":
        write_json(folder / GENERATION_CONFIG, translation_config(loaded))
        check_pair_export(loaded, folder)
    else:
        check_export(loaded, folder, kind, family.output_head if kind == family.pretraining_kind else None)


def _model_type_for(loaded: LoadedModel) -> str:
    """Return the Hugging Face model type to export the model as. A plugin's family comes before the built-in ones."""
    families = {name: HUGGINGFACE_FAMILIES[name].target for name in HUGGINGFACE_FAMILIES.names()}
    fitting = [name for name, family in families.items() if family.accepts(loaded)]
    if chosen := [name for name in fitting if _has_own_accepts(families[name])]:
        return chosen[0]  # only such a family can know that Hugging Face's model has the plugin's layers
    refuse_plugin_layers(loaded.model, "Hugging Face")
    if not fitting:
        raise UserError(
            f"Hugging Face has no equivalent of --arch {loaded.cfg.names['model']}. "
            "A plugin can add one with lmkit.register_huggingface_family."
        )
    from_plugins = [name for name in fitting if _chooses_its_models(families[name])]
    return (from_plugins or fitting)[0]


def _has_own_accepts(family: type[Family]) -> bool:
    return not family.accepts.__module__.startswith("lmkit.")


def _chooses_its_models(family: type[Family]) -> bool:
    """Return whether a plugin's converter is limited to certain models, by a plugin's `task` or an `output_head`.

    One that only inherits BERT's `accepts`, to import another model type, must not take over the export of every BERT.
    """
    return has_plugin_task(family) or family.output_head is not None


def _drop_training_only(weights: dict[str, Tensor], family: Family) -> None:
    """Remove the weights of the family's `training_only` modules, with a notice."""
    for module in family.training_only:
        names = [name for name in weights if name == module or name.startswith(f"{module}.")]
        for name in names:
            del weights[name]
        if names:
            notice(f"Left out {module}, which only training needs.")


def _token_ids(loaded: LoadedModel, family: Family, kind: str, origin: Origin) -> dict[str, Any]:
    """Return the config's `bos_token_id`, `eos_token_id` and `pad_token_id`."""
    specials = loaded.task.dictionary.specials
    ids: dict[str, Any] = {f"{role}_token_id": specials.get(role) for role in ("bos", "eos", "pad")}
    if kind == "Seq2SeqLM":  # transformers needs a padding id to make the decoder's input from the labels
        return ids | {"pad_token_id": specials.get("pad", specials["eos"])}
    if not is_causal(family):
        return ids
    ids |= {key: value for key, value in origin.token_ids.items() if value is not None}
    if kind not in ("CausalLM", "") and loaded.checkpoint.knows_symbols:
        # A pipeline pads its batches, and a classifier reads the last token that is not padding.
        last = loaded.task.special_tokens_around[1][-1:]
        usable = [specials[role] for role in ("pad", "eos", "bos", "unk") if role in specials]
        ids["pad_token_id"] = next((index for index in usable if index not in last), None)
    return ids


def _classifier_options(loaded: LoadedModel, kind: str) -> dict[str, Any]:
    """Return a classifier's label names and problem type, which decide how a pipeline reads the logits."""
    if not kind.endswith("Classification"):
        return {}
    assets, heads = loaded.task.assets, loaded.task.heads
    count = heads.classes or heads.token_classes
    imported_without_problem_type = assets.get(PROBLEM_TYPE) == b""
    has_problem_type = kind == "SequenceClassification" and not imported_without_problem_type
    return head_options(label_names(assets, count), problem_type(assets, count) if has_problem_type else None)


def _lossless_dtype(weights: Iterable[Tensor], original: str) -> torch.dtype:
    """Return the `original` dtype of an imported model if it holds the weights exactly, and otherwise float32."""
    if original not in ("bfloat16", "float16"):
        return torch.float32
    dtype: torch.dtype = getattr(torch, original)
    if all(torch.equal(weight.to(dtype).to(weight.dtype), weight) for weight in weights):
        return dtype
    notice(f"The model came in {original}. It is written in float32, since rounding would undo its smaller updates.")
    return torch.float32


def _complete_tokenizer(loaded: LoadedModel, folder: Path, family: Family, kind: str, pad: int | None) -> None:
    """Edit `tokenizer_config.json` so that transformers 4 and 5 give the model the inputs that it gets in lmkit."""
    path = folder / "tokenizer_config.json"
    config, dictionary = json.loads(path.read_bytes()), loaded.task.dictionary
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):  # version 4 takes only a dict under this name
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    causal = is_causal(family)
    segments = 0 if causal or kind == "Seq2SeqLM" else getattr(loaded.cfg.model, "num_segments", None)
    if segments is not None:
        segment_ids = ["token_type_ids"] if segments > 1 else []
        config["model_input_names"] = ["input_ids", *segment_ids, "attention_mask"]
    if kind not in ("CausalLM", ""):
        config["padding_side"] = "right"  # padding on the left would shift the positions
        if causal and pad is not None:
            config["pad_token"] = dictionary[pad]
        elif not causal and "pad" not in dictionary.specials and "eos" in dictionary.specials:
            config["pad_token"] = dictionary[dictionary.special("eos")]  # the attention mask hides any padding
    elif EMBEDDING_SPEC in loaded.task.assets:  # sentence-transformers pads its batches
        pad_token = dictionary[dictionary.specials.get("pad", dictionary.specials.get("eos", 0))]
        config |= {"padding_side": "right", "pad_token": pad_token}
    write_json(path, config)
