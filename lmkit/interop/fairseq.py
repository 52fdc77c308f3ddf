"""fairseq's `roberta` and `transformer_lm` checkpoints."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkit.config.fields import flag_of, plain
from lmkit.data.dictionary import Dictionary
from lmkit.data.folder import DICTIONARY, DataFolder, shard_paths
from lmkit.data.tokenizers import Tokenizer, restore_tokenizer
from lmkit.errors import UserError
from lmkit.interop.base import (
    MODEL_FILE,
    Converter,
    Link,
    block_links,
    export_weights,
    import_weights,
    require_options,
    unknown_symbols,
)
from lmkit.interop.fairseq_pickle import as_plain, load_fairseq_file
from lmkit.messages import notice
from lmkit.models.decoder import Decoder
from lmkit.models.decoder_config import DecoderConfig
from lmkit.models.encoder import Encoder
from lmkit.models.encoder_config import EncoderConfig
from lmkit.registry import register_converter
from lmkit.training.checkpoint import Checkpoint
from lmkit.training.loaded import LoadedModel

_ENCODER, _DECODER = "encoder.sentence_encoder", "decoder"
_TOKENS, _POSITIONS = "stack.embeddings.tokens.weight", "stack.embeddings.positions.weight"

# Options that have the same name and meaning on both sides.
_SHARED = ("activation_fn", "dropout", "attention_dropout", "activation_dropout", "layernorm_embedding")
_SIZES = ("layers", "embed_dim", "ffn_embed_dim", "attention_heads", "normalize_before")
_ENCODER_OPTIONS = (
    *_SHARED,
    *(f"encoder_{n}" for n in _SIZES),
    "untie_weights_roberta",
    "pooler_activation_fn",
    "pooler_dropout",
)
_DECODER_OPTIONS = (
    *_SHARED,
    *(f"decoder_{name}" for name in (*_SIZES, "input_dim", "output_dim", "learned_pos")),
    *(
        "no_decoder_final_norm",
        "no_token_positional_embeddings",
        "no_scale_embedding",
        "share_decoder_input_output_embed",
    ),
)
_TASK_OPTIONS = (
    "tokens_per_sample",
    "sample_break_mode",
    "add_bos_token",
    "mask_prob",
    "leave_unmasked_prob",
    "random_token_prob",
)
_WITHOUT_EQUIVALENT = (
    *("adaptive_input", "adaptive_softmax_cutoff", "character_embeddings", "base_layers"),
    *("scale_fc", "scale_attn", "scale_heads", "scale_resids", "spectral_norm_classification_head"),
)
_OLD_NAMES = {
    r"^decoder\.(sentence_encoder|lm_head)": r"encoder.\1",
    r"emb_layer_norm": "layernorm_embedding",
    r"^decoder\.embed_out$": "decoder.output_projection.weight",
    r"layer_norms\.0": "self_attn_layer_norm",
    r"layer_norms\.[12]": "final_layer_norm",
    r"^classification_heads\.[^.]+": "classification_heads.sentence_classification_head",
}


def _links(body: str, layers: int) -> list[Link]:
    block = [
        Link("attention.qkv", [f"self_attn.{part}_proj" for part in "qkv"]),
        Link("attention.out", "self_attn.out_proj"),
        Link("attention_norm", "self_attn_layer_norm"),
        Link("up", "fc1"),
        Link("down", "fc2"),
        Link("ffn_norm", "final_layer_norm"),
    ]
    return [
        Link("stack.embeddings.tokens", f"{body}.embed_tokens"),
        Link("stack.embeddings.projection", f"{body}.project_in_dim"),
        Link("stack.embeddings.positions", f"{body}.embed_positions"),
        Link("stack.embeddings.norm", f"{body}.layernorm_embedding"),
        *block_links(layers, f"{body}.layers", block),
        Link("stack.norm", f"{body}.layer_norm"),
        Link("stack.projection", f"{body}.project_out_dim"),
        Link("head", "encoder.lm_head" if body == _ENCODER else "decoder.output_projection"),
        Link("head.dense", "encoder.lm_head.dense"),
        Link("head.norm", "encoder.lm_head.layer_norm"),
    ]


_CLASSIFIER = [
    Link("pooler.dense", "classification_heads.sentence_classification_head.dense"),
    Link("classifier", "classification_heads.sentence_classification_head.out_proj"),
]


@register_converter("fairseq")
class FairseqConverter(Converter):
    @classmethod
    def recognises(cls, source: str) -> bool:
        return Path(source).is_file()

    @classmethod
    def read(cls, source: str, data: str | None) -> Checkpoint:
        content = load_fairseq_file(Path(source))
        cfg = as_plain(content.get("cfg")) or dict.fromkeys(("model", "task"), as_plain(content["args"]))
        given = {name: value for name, value in cfg["model"].items() if value is not None}
        theirs = _with_current_names(content["model"])
        masked = f"{_ENCODER}.embed_tokens.weight" in theirs
        arch = str(given.get("arch") or given.get("_name"))
        if not arch.startswith(("roberta", "xlm", "transformer_lm")):
            raise UserError(f"{source} is a fairseq {arch} model. lmkit reads roberta and transformer_lm.")
        _refuse_without_equivalent(given, masked, source)
        body = _ENCODER if masked else _DECODER
        layers = sum(bool(re.fullmatch(rf"{body}\.layers\.\d+\.fc1\.weight", name)) for name in theirs)
        weights, left = import_weights(theirs, _links(body, layers) + _CLASSIFIER)
        if left := [name for name in left if not name.endswith((".version", "._float_tensor"))]:
            raise UserError(f"{source} has weights that lmkit's model lacks, such as {left[0]}.")
        if _TOKENS not in weights:
            raise UserError(f"{source} has no token embeddings.")
        model = (_encoder_options if masked else _decoder_options)(given, weights, layers)
        task = {name: value for name in _TASK_OPTIONS if (value := cfg["task"].get(name)) is not None}
        if _POSITIONS in weights:
            room = len(weights[_POSITIONS]) - 2 - bool(task.get("add_bos_token"))
            task["tokens_per_sample"] = min(task.get("tokens_per_sample", room), room)
        size, name = len(weights[_TOKENS]), "masked_lm" if masked else "language_modeling"
        name = "sentence_prediction" if "classifier.weight" in weights else name
        tokenizer = _find_tokenizer(Path(source), data, cfg["task"].get("data"), size, masked)
        return Checkpoint(
            source,
            {"task": {"_name": name, **task}, "model": model},
            weights,
            tokenizer.dictionary if tokenizer else unknown_symbols(size, masked),
            tokenizer.name if tokenizer else "whitespace",
            tokenizer.files() if tokenizer else {},
            knows_symbols=tokenizer is not None,
        )

    @classmethod
    def write(cls, loaded: LoadedModel, folder: Path) -> None:
        cfg, dictionary, masked = loaded.cfg.model, loaded.task.dictionary, type(loaded.model) is Encoder
        if type(loaded.model) not in (Encoder, Decoder):
            raise UserError(f"fairseq has no equivalent of --arch {loaded.cfg.names['model']}.")
        weights = dict(loaded.model.state_dict())
        model = _fairseq_encoder(loaded, weights) if masked else _fairseq_decoder(loaded, weights)
        if not dictionary.is_fairseq:
            raise UserError(
                "fairseq needs <s>, <pad>, </s> and <unk> at the ids 0 to 3, and this --tokenizer has others."
            )
        body = _ENCODER if masked else _DECODER
        links = _links(body, cfg.encoder_layers if masked else cfg.decoder_layers)
        theirs = export_weights(weights, links + _CLASSIFIER * ("classifier.weight" in weights), "fairseq")
        theirs[f"{body}.version"] = torch.tensor([3.0])
        task = {name: plain(getattr(loaded.cfg.task, name)) for name in _TASK_OPTIONS if hasattr(loaded.cfg.task, name)}
        task |= {"_name": "masked_lm" if masked else "language_modeling", "data": ".", "seed": 1}
        if not (masked or cfg.decoder_learned_pos or cfg.no_token_positional_embeddings):
            theirs["decoder.embed_positions._float_tensor"] = torch.zeros(1)
        history = {"criterion_name": "", "optimizer_name": "", "lr_scheduler_state": {}}
        content = {
            "cfg": {
                "model": model | ({"load_checkpoint_heads": True} if masked else {}),
                "task": task,
                "bpe": None,
                "tokenizer": None,
            },
            "model": theirs,
            "optimizer_history": [history | {"num_updates": loaded.checkpoint.updates}],
            "extra_state": {"train_iterator": {"version": 2, "epoch": 1, "iterations_in_epoch": 0, "shuffle": True}},
        }
        torch.save(content, folder / MODEL_FILE)
        if loaded.checkpoint.knows_symbols:
            appended = masked and dictionary.specials["mask"] == len(dictionary) - 1  # fairseq's task does that too
            (folder / DICTIONARY).write_text(_without_last(dictionary, appended), encoding="utf-8")
        for name, raw in loaded.task.tokenizer.files().items():
            (folder / name).write_bytes(raw)


def _without_last(dictionary: Dictionary, drop: bool) -> str:
    text = dictionary.to_text()
    return text[: text.rfind("\n", 0, -1) + 1] if drop else text


def _with_current_names(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    current: dict[str, Tensor] = {}
    for name, weight in weights.items():
        for old, new in _OLD_NAMES.items():
            name = re.sub(old, new, name)
        prefix, joined, leaf = name.partition("in_proj_")
        parts = zip("qkv", weight.chunk(3), strict=True) if joined else ()
        current |= {f"{prefix}{part}_proj.{leaf}": rows for part, rows in parts} or {name: weight}
    return current


def _refuse_without_equivalent(given: Mapping[str, Any], masked: bool, source: str) -> None:
    fixed = {"encoder_learned_pos": True, "no_scale_embedding": True, "no_token_positional_embeddings": False}
    odd = [name for name in _WITHOUT_EQUIVALENT if given.get(name)]
    odd += [name for name, value in fixed.items() if masked and given.get(name, value) != value]
    if odd:
        raise UserError(f"{source} was trained with {flag_of(odd[0])} {given[odd[0]]}, which lmkit does not have.")


def _encoder_options(given: Mapping[str, Any], weights: Mapping[str, Tensor], layers: int) -> dict[str, Any]:
    options = {name: given[name] for name in _ENCODER_OPTIONS if name in given}
    options |= {
        "encoder_layers": layers,
        "max_positions": len(weights[_POSITIONS]) - 2,
        # Old versions meant something else by these two flags, so the weights decide.
        "encoder_normalize_before": "stack.norm.weight" in weights,
        "layernorm_embedding": "stack.embeddings.norm.weight" in weights,
    }
    return {"_name": "roberta", **plain(EncoderConfig(**options))}


def _decoder_options(given: Mapping[str, Any], weights: dict[str, Tensor], layers: int) -> dict[str, Any]:
    options = {name: given[name] for name in _DECODER_OPTIONS if name in given}
    weights.setdefault("head.weight", weights[_TOKENS])
    pre_norm = "stack.norm.weight" in weights or bool(given.get("decoder_normalize_before"))
    options |= {
        "decoder_layers": layers,
        "decoder_input_dim": weights[_TOKENS].size(1),
        "decoder_output_dim": weights["head.weight"].size(1),
        "max_target_positions": len(weights[_POSITIONS]) - 2 if _POSITIONS in weights else None,
        "decoder_normalize_before": pre_norm,
        "no_decoder_final_norm": pre_norm and "stack.norm.weight" not in weights,
        "activation_dropout": given.get("activation_dropout") or given.get("relu_dropout", 0.0),
    }
    return {"_name": "transformer_lm", **plain(DecoderConfig(**options))}


def _find_tokenizer(path: Path, data: str | None, trained_on: Any, size: int, masked: bool) -> Tokenizer | None:
    """From the folder that the caller names, that of the checkpoint, or that of its training."""
    first = shard_paths(str(trained_on))[0]
    folders = [Path(data)] if data else [path.parent, *(base / first for base in (path.parent.parent, Path()))]
    for folder in (folder for folder in folders if data or (folder / DICTIONARY).is_file()):
        tokenizer = DataFolder(folder).tokenizer()
        files = {"sentencepiece": "sentencepiece.model", "huggingface": "tokenizer.json"}
        for name, file in files.items() if folder == path.parent and not tokenizer.files() else ():
            if (folder / file).is_file():  # as `write` leaves it
                tokenizer = restore_tokenizer(name, tokenizer.dictionary, {file: (folder / file).read_bytes()})
        if masked:
            tokenizer.dictionary.add_special("mask", "<mask>")
        if len(tokenizer.dictionary) == size:
            return tokenizer
        if data:
            raise UserError(
                f"{path} has {size:,} symbols, and {folder / DICTIONARY} gives {len(tokenizer.dictionary):,}."
            )
    notice(
        f"No {DICTIONARY} of {size:,} symbols lies beside {path}. It works on ids, and on the data that it "
        "was trained on."
    )
    return None


def _fairseq_encoder(loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
    cfg = loaded.cfg.model
    require_options(cfg, "fairseq", family="roberta", norm_eps=1e-5, attention_window=None, pooling="first")
    require_options(cfg, "fairseq", attention_windows=[], global_tokens=False)
    if cfg.head_activation_fn not in (None, cfg.activation_fn):
        require_options(cfg, "fairseq", head_activation_fn=None)
    if cfg.num_segments == 1:  # Hugging Face's RoBERTa adds this one vector to every position
        weights[_POSITIONS] = weights[_POSITIONS] + weights.pop("stack.embeddings.segments.weight")
    elif cfg.num_segments:
        require_options(cfg, "fairseq", num_segments=0)
    if "head.weight" not in weights:
        raise UserError("fairseq's roberta always has a vocabulary head, and this model has none.")
    lengths = dict.fromkeys(("max_positions", "max_source_positions"), cfg.max_positions)
    return {"_name": "roberta", **lengths, **_same_options(cfg, _ENCODER_OPTIONS)}


def _fairseq_decoder(loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
    cfg = loaded.cfg.model
    if cfg.family == "gpt2" and _POSITIONS in weights:  # fairseq's positions start at row 2
        weights[_POSITIONS] = torch.nn.functional.pad(weights[_POSITIONS], (0, 0, 2, 0))
    else:
        require_options(cfg, "fairseq", family="transformer_lm")
    require_options(cfg, "fairseq", norm_eps=1e-5, decoder_kv_heads=None, decoder_head_dim=None)
    widths = {name: getattr(cfg, name) or cfg.decoder_embed_dim for name in ("decoder_input_dim", "decoder_output_dim")}
    lengths = {"max_target_positions": loaded.model.max_positions, "tokens_per_sample": loaded.model.max_positions}
    fixed = {"add_bos_token": getattr(loaded.cfg.task, "add_bos_token", False), "tpu": False}
    return {"_name": "transformer_lm", **_same_options(cfg, _DECODER_OPTIONS), **widths, **lengths, **fixed}


def _same_options(cfg: Any, names: tuple[str, ...]) -> dict[str, Any]:
    if cfg.activation_fn in ("silu", "swish"):  # fairseq has the name, but fails on it
        require_options(cfg, "fairseq", activation_fn="gelu")
    return {name: getattr(cfg, name) for name in names}
