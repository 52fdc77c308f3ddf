"""Writing an lmkit model as a fairseq checkpoint."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkit.checkpoint.format import Checkpoint
from lmkit.config.fields import plain
from lmkit.errors import UserError
from lmkit.interop.base import MODEL_FILE, add_mask_row, export_weights, require_options
from lmkit.interop.fairseq.dictionaries import (
    DICTIONARY_FILES,
    folder_with_dictionaries,
    require_fairseq_specials,
    write_tokenizer,
)
from lmkit.interop.fairseq.encoder_decoders import export_encoder_decoder
from lmkit.interop.fairseq.names import (
    CLASSIFIER,
    DECODER,
    DECODER_OPTIONS,
    ENCODER,
    ENCODER_OPTIONS,
    POSITIONS,
    TASK_OPTIONS,
    links_of,
)
from lmkit.interop.fairseq.options import same_options
from lmkit.interop.fairseq.real_parts import flat_args, has_real_parts, options_in, real_content, saved_args, updates_of
from lmkit.interop.fairseq.safe_pickle import load_fairseq_file, saved_options
from lmkit.interop.native import NativeConverter
from lmkit.interop.plugin_layers import refuse_plugin_layers
from lmkit.messages import notice
from lmkit.models.decoder.model import Decoder
from lmkit.models.encoder.model import Encoder
from lmkit.models.encoder_decoder.model import EncoderDecoder
from lmkit.training.loaded import LoadedModel, without_unknown_criterion


def write_checkpoint(loaded: LoadedModel, folder: Path) -> None:
    """Write `model.pt`, the dictionaries and the tokenizers' files into `folder`."""
    torch.save(_native_content(loaded, folder) | _history(loaded.checkpoint), folder / MODEL_FILE)


def write_real_checkpoint(checkpoint: Checkpoint, data: str | None, folder: Path) -> None:
    """Write a checkpoint of real parts into `folder` as `model.pt`, with the dictionaries of its data folder.

    `data` is that folder, if the user has named one.
    """
    content = fairseq_content(checkpoint)
    if original := original_content(checkpoint):  # Hydra's nested options do not all survive as flags
        content |= {"args": None} | saved_options(original)
    torch.save(content, folder / MODEL_FILE)
    if holder := folder_with_dictionaries(Path(checkpoint.source), data, saved_args(checkpoint)):
        for file in holder.glob(DICTIONARY_FILES):
            shutil.copyfile(file, folder / file.name)
    else:
        notice(f"The dictionaries of {checkpoint.source} were not found. To copy them too, add --data FOLDER.")


def fairseq_content(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return any checkpoint as the dict in a file of fairseq. Raises a `UserError` if fairseq has no such model."""
    if has_real_parts(checkpoint):
        return real_content(checkpoint) | _history(checkpoint)
    with tempfile.TemporaryDirectory() as scratch:
        content = _native_content(LoadedModel.of(without_unknown_criterion(checkpoint)), Path(scratch))
    content["cfg"]["task"]["data"] = checkpoint.config["task"].get("data") or "."  # where the dictionaries are
    return content | _history(checkpoint)


def original_content(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Return the dict in the checkpoint's file if that has fairseq's format, and else None."""
    if Path(checkpoint.source).is_file() and not NativeConverter.recognises(checkpoint.source):
        return load_fairseq_file(Path(checkpoint.source), verified=True)
    return None


def training_flags(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the options of a checkpoint file as fairseq's flags, by name."""
    if has_real_parts(checkpoint):
        return saved_args(checkpoint)
    if not Path(checkpoint.source).is_file():
        raise UserError(f"fairseq cannot open {checkpoint.source}. First convert it with lmkit-convert --to fairseq.")
    return flat_args(options_in(original_content(checkpoint) or fairseq_content(checkpoint)))


def _history(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the state of training that fairseq expects in every checkpoint."""
    names = {"criterion_name": "", "optimizer_name": "", "lr_scheduler_state": {}}
    return {
        "optimizer_history": [names | {"num_updates": updates_of(checkpoint)}],
        "extra_state": {"train_iterator": {"version": 2, "epoch": 1, "iterations_in_epoch": 0, "shuffle": True}},
    }


def _native_content(loaded: LoadedModel, folder: Path) -> dict[str, Any]:
    """Write the dictionaries and tokenizers of lmkit's own model into `folder`. Return fairseq's "cfg" and "model"."""
    refuse_plugin_layers(loaded.model, "fairseq")
    if type(loaded.model) is EncoderDecoder:
        sections, weights = export_encoder_decoder(loaded, folder)
    elif type(loaded.model) in (Encoder, Decoder):
        sections, weights = _export_language_model(loaded, folder)
    else:
        raise UserError(f"fairseq has no equivalent of --arch {loaded.cfg.names['model']}.")
    return {"cfg": {**sections, "bpe": None, "tokenizer": None}, "model": weights}


def _export_language_model(loaded: LoadedModel, folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Write the model's dictionary and tokenizer into `folder`. Return fairseq's config sections and weights."""
    cfg, dictionary, masked = loaded.cfg.model, loaded.task.dictionary, type(loaded.model) is Encoder
    weights = dict(loaded.model.state_dict())
    model = _fairseq_encoder(loaded, weights) if masked else _fairseq_decoder(loaded, weights)
    require_fairseq_specials(loaded.task.tokenizer)
    if cfg.embedding_dropout not in (None, cfg.dropout):
        notice("fairseq has no --embedding-dropout, so training there drops the embeddings at the rate of --dropout.")
    body = ENCODER if masked else DECODER
    links = links_of(body, cfg.encoder_layers if masked else cfg.decoder_layers)
    if "classifier.weight" in weights:
        links += CLASSIFIER
    if masked and "<mask>" not in dictionary and "mask" not in dictionary.specials:
        add_mask_row(weights, loaded.checkpoint.source)
    theirs = export_weights(weights, links, "fairseq")
    theirs[f"{body}.version"] = torch.tensor([3.0])
    task = {name: plain(getattr(loaded.cfg.task, name)) for name in TASK_OPTIONS if hasattr(loaded.cfg.task, name)}
    task |= {"_name": "masked_lm" if masked else "language_modeling", "data": ".", "seed": 1}
    if not (masked or cfg.decoder_learned_pos or cfg.no_token_positional_embeddings):
        theirs["decoder.embed_positions._float_tensor"] = torch.zeros(1)
    if loaded.checkpoint.knows_symbols:
        write_tokenizer(loaded.task.tokenizer, folder, None, task_adds_mask=masked)
    return {"model": model | ({"load_checkpoint_heads": True} if masked else {}), "task": task}, theirs


def _fairseq_encoder(loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
    """Return the model options of fairseq's `roberta`, and adapt `weights` to it in place."""
    cfg = loaded.cfg.model
    require_options(cfg, "fairseq", family="roberta", norm_eps=1e-5, attention_window=None, pooling="first")
    require_options(cfg, "fairseq", attention_windows=[], global_tokens=False)
    if cfg.head_activation_fn not in (None, cfg.activation_fn):
        require_options(cfg, "fairseq", head_activation_fn=None)
    if cfg.num_segments == 1:  # Hugging Face's RoBERTa adds this one vector to every position
        weights[POSITIONS] = weights[POSITIONS] + weights.pop("stack.embeddings.segments.weight")
    elif cfg.num_segments:
        require_options(cfg, "fairseq", num_segments=0)
    if "head.weight" not in weights:
        raise UserError("fairseq's roberta always has a vocabulary head, and this model has none.")
    lengths = dict.fromkeys(("max_positions", "max_source_positions"), cfg.max_positions)
    return {"_name": "roberta", **lengths, **same_options(cfg, ENCODER_OPTIONS)}


def _fairseq_decoder(loaded: LoadedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
    """Return the model options of fairseq's `transformer_lm`, and adapt `weights` to it in place."""
    cfg = loaded.cfg.model
    if cfg.family == "gpt2" and POSITIONS in weights:  # fairseq's positions start at row 2
        weights[POSITIONS] = torch.nn.functional.pad(weights[POSITIONS], (0, 0, 2, 0))
    else:
        require_options(cfg, "fairseq", family="transformer_lm")
    require_options(cfg, "fairseq", norm_eps=1e-5, decoder_kv_heads=None, decoder_head_dim=None, sliding_window=None)
    widths = {name: getattr(cfg, name) or cfg.decoder_embed_dim for name in ("decoder_input_dim", "decoder_output_dim")}
    lengths = {"max_target_positions": loaded.model.max_positions, "tokens_per_sample": loaded.model.max_positions}
    fixed = {"add_bos_token": getattr(loaded.cfg.task, "add_bos_token", False), "tpu": False}
    return {"_name": "transformer_lm", **same_options(cfg, DECODER_OPTIONS), **widths, **lengths, **fixed}
