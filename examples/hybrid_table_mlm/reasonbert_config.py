"""Reading the pretraining configs of ReasonBERT's authors, such as config_pretrain_hybrid.json."""

from pathlib import Path
from typing import Literal

import lmkit

_TASK = "hybrid_table_mlm"
_MODEL, _DATA = "arch.args.", "train_dataset.args."
_VERSION = f"{_MODEL}bert_version"


@lmkit.register_config_layout("ReasonBERT", keys=["train_dataset", "arch.args"], training_arguments="trainer")
def read_reasonbert(file: lmkit.ConfigFile) -> None:
    """Read a file for their hybrid_pretrain.py, or for pretrain.py, which trains on text alone."""
    if "QA" in file.get("arch.type", str, ""):
        file.refuse("arch.type", "Only the files for pretraining are read. Fine-tune with --task span_qa or table_qa.")
    is_hybrid = file.get("arch.type", Literal["HybridPairModel", "SentencePairModel"]) != "SentencePairModel"
    file.set("task", _TASK)
    _read_run(file)
    _read_model(file, is_hybrid)
    _read_samples(file, is_hybrid)

    urls, tokenizer = file.get(f"{_DATA}urls", str, "SHARDS"), file.get_model("tokenizer") or file.get_model(_VERSION)
    flags = ["--task", _TASK, "--trainpref", urls, *(["--tokenizer", tokenizer] if tokenizer else [])]
    file.needs_preprocessing([f"{_DATA}urls", "tokenizer"], flags)


def _read_run(file: lmkit.ConfigFile) -> None:
    """Set the options that their scripts write over those in the section `trainer`."""
    if folder := file.get("save_dir"):
        file.set("save_dir", str(Path(folder, file.get("name", str, ""))), "save_dir")
    else:
        file.ignore("name", "it names a folder in save_dir, which the file lacks")
    file.set("seed", file.get("seed", int), "seed")
    # Their batch has batch_size samples for each of n_gpus devices.
    file.set("batch_size", file.get(f"{_DATA}batch_size", int, 20), f"{_DATA}batch_size")
    file.set("distributed_world_size", file.get("n_gpus", int), "n_gpus")
    for key, winner in (("output_dir", "save_dir"), ("seed", "seed"), ("per_device_train_batch_size", None)):
        if winner is None or winner in file:
            file.ignore(f"trainer.{key}", "ReasonBERT takes that from the keys outside the section trainer")


def _read_model(file: lmkit.ConfigFile, is_hybrid: bool) -> None:
    if not file.get(_VERSION, str, "").endswith(".json"):
        # They load the revision of TAPAS that has absolute positions.
        is_tapas = "tapas" in file.get(_VERSION, str, "")
        model = file.get_model(_VERSION, "no_reset" if is_hybrid and is_tapas else None)
        file.set("finetune_from_model", model, _VERSION, unless=["restore_file"])
    elif is_hybrid and "roberta" in file.get("tokenizer", str, ""):  # a TAPAS model that gets RoBERTa's weights
        file.set("finetune_from_model", "hf:FacebookAI/roberta-base", _VERSION, unless=["restore_file"])
    else:
        file.refuse(_VERSION, "For a new model, give its sizes with --arch, such as tapas_base.", unless="arch")

    file.set("all_targets", file.get(f"{_MODEL}use_all_target", bool, False), f"{_MODEL}use_all_target")
    if file.get(f"{_MODEL}use_column_row", bool):
        file.set("row_column_loss", file.get(f"{_MODEL}agg", Literal["mean", "max"], "mean"), f"{_MODEL}use_column_row")
    else:
        file.set("row_column_loss", "none", f"{_MODEL}use_column_row")
        file.ignore(f"{_MODEL}agg", "it is for use_column_row")
    if file.get(f"{_MODEL}gradient_checkpointing", bool):
        file.set("checkpoint_activations", True, f"{_MODEL}gradient_checkpointing")
    if file.get(f"{_MODEL}use_transform", bool):
        file.refuse(f"{_MODEL}use_transform", "The span heads are single matrices here. Remove the key.")


def _read_samples(file: lmkit.ConfigFile, is_hybrid: bool) -> None:
    key = f"{_DATA}max_seq_length"
    lengths = file.get(key, tuple[int, int, int], (100, 200, 512))
    for option, length in zip(("max_query_length", "max_evidence_length", "tokens_per_sample"), lengths, strict=True):
        file.set(option, length, key)
    probability = file.get("mlm_probability", float)
    if probability == -1:
        file.refuse("mlm_probability", "The masking cannot be turned off here. Give a small share instead, as 1e-6.")
    file.set("mask_prob", probability, "mlm_probability")
    # On text alone, they give segments to BERT and to no other model.
    has_types = not is_hybrid and file.get(_VERSION, str, "").startswith("bert")
    file.set("token_types", file.get(f"{_DATA}token_type", bool, has_types), f"{_DATA}token_type")

    if not file.get(f"{_DATA}nonanswerable", bool, True):
        file.refuse(f"{_DATA}nonanswerable", "A sample always asks for an absent entity too. Remove the key.")
    if file.get(f"{_DATA}sample_single", bool):
        file.refuse(f"{_DATA}sample_single", "A sample has two pieces of evidence if there are two. Remove the key.")
    file.get("train_dataset.type", Literal["HybridPairDataset", "SentencePairDataset"])  # the records tell which
    for name in ("length", "shuffle_cache_size", "num_cores"):
        file.ignore(_DATA + name, "lmkit counts the records, shuffles all of them and shares them out itself")
