"""Reading a Hugging Face folder or hub model into a `Checkpoint`."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkit.checkpoint.format import Checkpoint
from lmkit.config.fields import plain
from lmkit.data.tokenizers.huggingface import (
    HUB_PREFIX,
    VOCABULARY_FILES,
    HuggingFaceTokenizer,
    huggingface_location,
    quiet_transformers,
)
from lmkit.errors import UserError
from lmkit.interop.base import add_mask_row, import_weights, module_of_head, unknown_symbols
from lmkit.interop.huggingface.config_keys import check_keys, check_token_ids, keys_to_keep
from lmkit.interop.huggingface.family import Family
from lmkit.interop.huggingface.origin import CHAT_TEMPLATE_FILE, Origin
from lmkit.messages import notice, warn
from lmkit.models.heads import HEAD_PREFIXES, LABELS, Heads
from lmkit.models.inherited import GENERATION_CONFIG, HUGGINGFACE_ORIGIN, PROBLEM_TYPE
from lmkit.registry import HUGGINGFACE_FAMILIES, TASKS
from lmkit.tasks.masked_lm import MASK, MaskingTask

_LONGEST_SAMPLE = 2048  # the most that --tokens-per-sample defaults to, unless the model has global tokens
# The task for each kind of fine-tuning head. A model with any other head opens with its family's pretraining task.
_TASK_OF_KIND = {"SequenceClassification": "sentence_prediction", "QuestionAnswering": "span_qa"}


def read_model(source: str) -> Checkpoint:
    """Convert the Hugging Face model in a folder or at `hf:NAME`, with its tokenizer, to an lmkit `Checkpoint`."""
    # The family may be a plugin's, so its methods run outside `quiet_transformers`, which would take the blame.
    with quiet_transformers(source) as transformers:
        config = transformers.AutoConfig.from_pretrained(**huggingface_location(source))
    family = _family_of(config, source)
    with quiet_transformers(source):
        check_keys(family, config)
    options = family.options(config)
    class_name = (config.architectures or [""])[0]
    kind = next((kind for kind in family.kinds if class_name.endswith(kind)), family.pretraining_kind)
    with quiet_transformers(source) as transformers:
        # The model is never run here, and the config could name an attention kernel that must be downloaded.
        model, report = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
            **huggingface_location(source), output_loading_info=True, attn_implementation="eager"
        )
    if getattr(config, "tie_word_embeddings", False) and _has_own_output_weights(model):
        config.tie_word_embeddings = False  # transformers, too, lets the file's weights overrule this key
        options = family.options(config)
    weights = _present_weights(model.state_dict(), set(report["missing_keys"]), family, options, kind, source)
    family.imported(weights, config)
    unused = sorted(name for name in report["unexpected_keys"] if not name.endswith(("attn.bias", "_bias", "_ids")))
    if unused:
        notice(f"{source}: left out {', '.join(unused[:6])}{' and more' if len(unused) > 6 else ''}.")

    task, heads = _TASK_OF_KIND.get(kind, family.task), _heads(weights, kind)
    length = getattr(options, "max_positions", None) or options.max_target_positions
    if not getattr(options, "global_tokens", False):
        length = min(length, _LONGEST_SAMPLE)
    sections = {"task": {"_name": task, "tokens_per_sample": length}, "model": {"_name": family.arch, **plain(options)}}
    if not source.startswith(HUB_PREFIX) and not any(Path(source, name).is_file() for name in VOCABULARY_FILES):
        warn(f"{source} has no tokenizer, so the model works on ids alone.")
        symbols = unknown_symbols(config.vocab_size, masked=TASKS[family.task].target.objective == "masked")
        assets = _assets(family, config, model, kind, chat_template=b"")
        return Checkpoint(
            source, sections, weights, symbols, "whitespace", {}, assets, knows_symbols=False, heads=heads
        )
    tokenizer = HuggingFaceTokenizer.load(source)
    dictionary = tokenizer.dictionary
    if len(dictionary) > config.vocab_size:
        raise UserError(
            f"{source} has embeddings for {config.vocab_size:,} ids, and its tokenizer has "
            f"{len(dictionary):,}. Call resize_token_embeddings on it and save it again."
        )
    check_token_ids(family, config, kind, tokenizer)
    if issubclass(TASKS[task].target, MaskingTask) and "mask" not in dictionary.specials and MASK not in dictionary:
        dictionary.add_special("mask", MASK)
        add_mask_row(weights, source)
    assets = _assets(family, config, model, kind, tokenizer.files().get(CHAT_TEMPLATE_FILE, b""))
    return Checkpoint(source, sections, weights, dictionary, tokenizer.name, tokenizer.files(), assets, heads=heads)


def _heads(weights: dict[str, Tensor], kind: str) -> Heads:
    """Return which output heads the converted weights have. If `kind` is "QuestionAnswering", they predict spans."""
    heads = Heads.of(weights)
    if heads.token_classes:
        return dataclasses.replace(heads, span=kind == "QuestionAnswering")
    return heads


def _family_of(config: Any, source: str) -> Family:
    if config.model_type not in HUGGINGFACE_FAMILIES:
        raise UserError(
            f"{source} is a {config.model_type} model, and lmkit reads {', '.join(HUGGINGFACE_FAMILIES.names())}. "
            "A plugin can add a type with lmkit.register_huggingface_family."
        )
    family: Family = HUGGINGFACE_FAMILIES[config.model_type].target(source)
    return family


def _has_own_output_weights(model: Any) -> bool:
    output = model.get_output_embeddings()
    return output is not None and not torch.equal(output.weight, model.get_input_embeddings().weight)


def _assets(family: Family, config: Any, model: Any, kind: str, chat_template: bytes) -> dict[str, bytes]:
    """Return the small files to store in the checkpoint, by name: labels, generation config and metadata for export."""
    assets, labels = {}, []
    if kind.endswith("Classification"):
        if sorted(config.id2label) != list(range(config.num_labels)):
            raise UserError(f"{family.name} has gaps in the id2label of its config. Number the labels from 0.")
        labels = [config.id2label[index] for index in range(config.num_labels)]
        assets[LABELS] = json.dumps(labels).encode()
    if kind == "SequenceClassification":
        assets[PROBLEM_TYPE] = (config.problem_type or "").encode()
    if kind == "CausalLM":
        assets[GENERATION_CONFIG] = _generation_config(family.name, model)
    origin = Origin(
        kind if kind in family.kinds else "",
        labels,
        str(model.dtype).removeprefix("torch."),
        {f"{role}_token_id": getattr(config, f"{role}_token_id", None) for role in ("bos", "eos", "pad")},
        keys_to_keep(family, config),
        chat_template.decode(),
    )
    return assets | {HUGGINGFACE_ORIGIN: origin.to_bytes()}


def _generation_config(source: str, model: Any) -> bytes:
    """Return the model's `generation_config.json`, or else the one that transformers derives from `config.json`."""
    location = huggingface_location(source)
    name = location.pop("pretrained_model_name_or_path")
    del location["trust_remote_code"]
    with quiet_transformers(source) as transformers:
        try:
            content = Path(transformers.utils.cached_file(name, GENERATION_CONFIG, **location)).read_bytes()
        except (OSError, TypeError):  # without such a file, `cached_file` raises an OSError or returns None
            return str(model.generation_config.to_json_string()).encode()
    try:
        stops = json.loads(content).get("eos_token_id")
    except (ValueError, AttributeError):
        raise UserError(f"The {GENERATION_CONFIG} of {source} is no JSON object. Mend it, or remove it.") from None
    if stops is not None and not all(type(each) is int for each in (stops if isinstance(stops, list) else [stops])):
        raise UserError(f"{source} has eos_token_id = {stops!r} in its {GENERATION_CONFIG}. Write ids there.")
    return content


def _present_weights(
    theirs: dict[str, Tensor], missing: set[str], family: Family, options: Any, kind: str, source: str
) -> dict[str, Tensor]:
    """Return the weights that the model's files really hold, under lmkit's names.

    transformers fills the `missing` weights with random numbers. A head with such a weight is dropped, and any
    other missing weight is an error.
    """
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
            if not f"{link.ours}.".startswith(HEAD_PREFIXES):
                raise UserError(f"{source} lacks the weight {lacking[0]}. Get a whole copy.")
            head = module_of_head(link.ours)
            weights = {name: weight for name, weight in weights.items() if not name.startswith(f"{head}.")}
    return weights
