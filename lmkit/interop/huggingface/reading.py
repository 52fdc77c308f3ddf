"""Reading a Hugging Face folder or hub model into a `Checkpoint`."""

import dataclasses
import json
from typing import Any

import torch
from torch import Tensor

from lmkit.checkpoint.format import Checkpoint
from lmkit.config.fields import plain
from lmkit.data.dictionary import FAIRSEQ_SPECIALS, Dictionary
from lmkit.data.tokenizers import Tokenizer
from lmkit.data.tokenizers.huggingface import (
    HuggingFaceTokenizer,
    huggingface_location,
    needs_languages,
    quiet_transformers,
    vocabulary_sizes,
)
from lmkit.data.tokenizers.stored import source_assets
from lmkit.data.tokenizers.whitespace import WhitespaceTokenizer
from lmkit.errors import UserError
from lmkit.interop.base import add_mask_row, import_weights, module_of_head, unknown_symbols
from lmkit.interop.huggingface.config_keys import check_keys, check_token_ids, keys_to_keep
from lmkit.interop.huggingface.encoder_decoders import EncoderDecoderFamily, settle_options
from lmkit.interop.huggingface.family import Family
from lmkit.interop.huggingface.folder import auto_class_name, has_tokenizer
from lmkit.interop.huggingface.generation_config import decoder_start_of, read_generation_config
from lmkit.interop.huggingface.origin import Origin
from lmkit.interop.huggingface.sentence_modules import with_sentence_modules
from lmkit.messages import notice, warn
from lmkit.models.heads import HEAD_PREFIXES, LABELS, Heads
from lmkit.models.inherited import CHAT_TEMPLATE, GENERATION_CONFIG, HUGGINGFACE_ORIGIN, PROBLEM_TYPE, generation_config
from lmkit.registry import HUGGINGFACE_FAMILIES, TASKS
from lmkit.tasks.masked_lm import MASK, MaskingTask
from lmkit.tasks.translation.options import SOURCE_PREFIX

_LONGEST_SAMPLE = 2048  # the most that --tokens-per-sample defaults to, unless the model has global tokens
# The task for each kind of fine-tuning head. A model with any other head opens with its family's pretraining task.
_TASK_OF_KIND = {
    "SequenceClassification": "sentence_prediction",
    "QuestionAnswering": "span_qa",
    "TokenClassification": "token_classification",
}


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
        model, report = getattr(transformers, auto_class_name(kind)).from_pretrained(
            **huggingface_location(source), output_loading_info=True, attn_implementation="eager"
        )
    if kind != "Seq2SeqLM" and getattr(config, "tie_word_embeddings", False) and _has_own_output_weights(model):
        config.tie_word_embeddings = False  # transformers, too, lets the file's weights overrule this key
        options = family.options(config)
    weights = _present_weights(model.state_dict(), set(report["missing_keys"]), family, options, kind, source)
    family.imported(weights, config)
    unused = sorted(name for name in report["unexpected_keys"] if not name.endswith(("attn.bias", "_bias", "_ids")))
    if unused:
        notice(f"{source}: left out {', '.join(unused[:6])}{' and more' if len(unused) > 6 else ''}.")

    if isinstance(family, EncoderDecoderFamily):
        return _encoder_decoder(family, config, model, options, weights)

    task, heads = _TASK_OF_KIND.get(kind, family.task), _heads(weights, kind)
    length = getattr(options, "max_positions", None) or options.max_target_positions
    if not getattr(options, "global_tokens", False):
        length = min(length, _LONGEST_SAMPLE)
    sections = {"task": {"_name": task, "tokens_per_sample": length}, "model": {"_name": family.arch, **plain(options)}}
    tokenizer = _tokenizer_of(source)
    if tokenizer is None:
        symbols = unknown_symbols(config.vocab_size, masked=TASKS[family.task].target.objective == "masked")
        assets = _assets(family, config, model, kind, chat_template=b"")
        return Checkpoint(
            source, sections, weights, symbols, "whitespace", {}, assets, knows_symbols=False, heads=heads
        )
    dictionary = tokenizer.dictionary
    _require_embeddings(tokenizer, config.vocab_size, source)
    check_token_ids(family, config, kind, tokenizer)
    if issubclass(TASKS[task].target, MaskingTask) and "mask" not in dictionary.specials and MASK not in dictionary:
        dictionary.add_special("mask", MASK)
        add_mask_row(weights, source)
    assets = _assets(family, config, model, kind, tokenizer.files().get(CHAT_TEMPLATE, b""))
    stored = (dictionary, tokenizer.name, tokenizer.files())
    return with_sentence_modules(Checkpoint(source, sections, weights, *stored, assets, heads=heads))


def _encoder_decoder(family: Family, config: Any, model: Any, options: Any, weights: dict[str, Tensor]) -> Checkpoint:
    """Do the rest of `read_model` for an encoder-decoder, whose `weights` already have lmkit's names."""
    source, tokenizer = family.name, _tokenizer_of(family.name)
    source_size, target_size = vocabulary_sizes(config)
    knows_symbols = tokenizer is not None
    if tokenizer is None:
        sources: Tokenizer = WhitespaceTokenizer(_numbered_symbols(source_size, config), {})
        tokenizer = WhitespaceTokenizer(_numbered_symbols(target_size, config), {})
    else:
        sources = tokenizer.for_sources()
        tokenizer_class = json.loads(tokenizer.files()["tokenizer_config.json"]).get("tokenizer_class")
        if tokenizer_class == "NllbTokenizer" and sources is tokenizer:
            raise needs_languages(source)
        if len(tokenizer.dictionary) - 1 == tokenizer.dictionary.specials.get("mask") == target_size:
            weights.setdefault("head.bias", torch.zeros(target_size))  # bart-large-cnn was saved without that row
            add_mask_row(weights, source)
        else:
            _require_embeddings(sources, source_size, source)
            _require_embeddings(tokenizer, target_size, source)

    assets = _assets(family, config, model, family.pretraining_kind, chat_template=b"")
    if sources.dictionary.difference(tokenizer.dictionary):
        assets |= source_assets(sources)
    generation = generation_config(assets)
    language = (tokenizer.special_tokens_around or ([], []))[0]
    if config.model_type == "m2m_100" and tokenizer is not sources and language:
        assets[GENERATION_CONFIG] = json.dumps(generation | {"forced_bos_token_id": language[0]}).encode()
    options.decoder_start_token = decoder_start_of(config, generation, source)
    settle_options(options, weights, config, source)
    task = {"_name": family.task}
    if isinstance(prefix := getattr(config, "prefix", None), str) and prefix.strip():
        notice(f"The model's config has the prefix {prefix!r}, which lmkit puts before each source.")
        task["source_prefix"], assets[SOURCE_PREFIX] = prefix, prefix.encode()
    sections = {"task": task, "model": {"_name": family.arch, **plain(options)}}
    stored = (tokenizer.dictionary, tokenizer.name, tokenizer.files())
    return Checkpoint(source, sections, weights, *stored, assets, knows_symbols=knows_symbols, heads=Heads())


def _numbered_symbols(size: int, config: Any) -> Dictionary:
    """Return a placeholder dictionary for an encoder-decoder without a tokenizer, with its config's special ids."""
    ids = {role: getattr(config, f"{role}_token_id", None) for role in ("bos", "pad", "eos")}
    specials = {role: index for role, index in ids.items() if isinstance(index, int) and 0 <= index < size}
    if specials.items() <= FAIRSEQ_SPECIALS.items():
        return unknown_symbols(size, masked=False)
    return Dictionary(map(str, range(size)), specials)


def _tokenizer_of(source: str) -> Tokenizer | None:
    """Return the model's tokenizer, or None with a warning if its folder has none."""
    if has_tokenizer(source):
        return HuggingFaceTokenizer.load(source)
    warn(f"{source} has no tokenizer, so the model works on ids alone.")
    return None


def _require_embeddings(tokenizer: Tokenizer, rows: int, source: str) -> None:
    if len(tokenizer.dictionary) > rows:
        raise UserError(
            f"{source} has embeddings for {rows:,} ids, and its tokenizer has "
            f"{len(tokenizer.dictionary):,}. Call resize_token_embeddings on it and save it again."
        )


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
    if kind in ("CausalLM", "Seq2SeqLM"):
        assets[GENERATION_CONFIG] = read_generation_config(family.name, model)
    origin = Origin(
        kind if kind in family.kinds else "",
        labels,
        str(model.dtype).removeprefix("torch."),
        {f"{role}_token_id": getattr(config, f"{role}_token_id", None) for role in ("bos", "eos", "pad")},
        keys_to_keep(family, config),
        chat_template.decode(),
    )
    return assets | {HUGGINGFACE_ORIGIN: origin.to_bytes()}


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
    if isinstance(family, EncoderDecoderFamily):
        family.before_import(theirs, missing, options)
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
