"""The keys for the model and the data that transformers' example scripts, such as run_mlm.py, take from their file."""

from lmkit.config.fields import flag_of
from lmkit.config.layouts.config_file import ConfigFile
from lmkit.config.layouts.keys import PREPROCESSING

# The architectures that have the default sizes of transformers' config for a `model_type`.
_ARCHITECTURES = {
    "bert": "bert_base",
    "roberta": "roberta_base",
    "distilbert": "distilbert",
    "modernbert": "modernbert_base",
    "gpt2": "gpt2",
    "t5": "t5_small",
}


def read_script_arguments(file: ConfigFile) -> None:
    """Set the model to start from and how the text is cut, and say how to preprocess the files that are named."""
    model = file.get_model("model_name_or_path")
    if model and model.startswith("hf:"):  # for a local model, the revision stays unread, and so gets a notice
        model = file.get_model("model_name_or_path", file.get("model_revision"))
    file.set("finetune_from_model", model, "model_name_or_path", unless=["restore_file"])
    # The Trainer itself ignores do_train, and so it is false in most files that hold nothing but its arguments.
    if not file.get("do_train", bool, True) and model:
        file.refuse("do_train", "It is false. To evaluate a model, use lmkit-validate. To train, remove the key.")
    if file.get("config_name") not in (None, file.get("model_name_or_path")):
        file.refuse("config_name", "Give the model's sizes with --arch and its flags instead.", unless="arch")
    if not model and (model_type := file.get("model_type")):
        if model_type not in _ARCHITECTURES:
            file.refuse("model_type", f"Choose one of {', '.join(_ARCHITECTURES)}, or give --arch.", unless="arch")
        file.set("arch", _ARCHITECTURES.get(model_type), "model_type", unless=["finetune_from_model"])

    if file.get("line_by_line", bool):
        file.set("sample_break_mode", "eos", "line_by_line")
        file.set("shorten_method", "truncate", "line_by_line")
    if file.get("max_source_length"):
        file.set("truncate_source", True, "max_source_length")
    if not file.get("ignore_pad_token_for_loss", bool, True):
        file.refuse("ignore_pad_token_for_loss", "Padding never counts in lmkit's loss. Remove the key.")
    _read_data(file, file.get_model("tokenizer_name") or model)


def _read_data(file: ConfigFile, tokenizer: str | None) -> None:
    flags = ["--tokenizer", tokenizer] if tokenizer else []
    if file.get("keep_linebreaks", bool):
        flags.append("--keep-newlines")
    if not file.get("train_file"):  # the data is on the hub, and has to be saved as files first
        flags += ["--trainpref", "FILE"]
    for key, flag in PREPROCESSING.items():
        if flag and (value := file.get(key)):
            flags += [flag, value]
    for key in ("source_lang", "target_lang"):  # lmkit has these options in training too
        if language := file.get(key):
            file.set(key, language, key)
            flags += [flag_of(key), language]
    if "--target-lang" in flags or "--target-column" in flags:
        file.set("task", "translation")
        flags = ["--task", "translation", *flags]
    file.needs_preprocessing(list(PREPROCESSING), flags)

    if file.get("train_file") and not file.get("validation_file"):
        key = "validation_split_percentage"
        share = file.get(key, float, 5.0)
        file.set("split", [100 - share, share], key)
