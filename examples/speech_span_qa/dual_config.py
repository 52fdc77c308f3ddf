"""Reading the config files of DUAL's authors: `data.data_dir`, and Hugging Face's `TrainingArguments` in `Trainer`."""

import lmkit

_TASK = "speech_span_qa"
_KEYS = ["data.data_dir", "Trainer.model_name_or_path", "Trainer.max_len", "Trainer.n_gpu"]


@lmkit.register_config_layout("DUAL", keys=_KEYS, training_arguments="Trainer")
def read_dual(file: lmkit.ConfigFile) -> None:
    """Read a file like their baseline.yaml."""
    _read_additions(file, "Trainer.")
    file.needs_preprocessing(["data.data_dir"], ["--task", _TASK, "--dual-dir", file.get("data.data_dir", str, "DIR")])


@lmkit.register_config_layout("DUAL's args.json", keys=["max_len"], training_arguments="")
def read_dual_arguments(file: lmkit.ConfigFile) -> None:
    """Read the copy of the section `Trainer` that their script writes."""
    _read_additions(file, "")


def _read_additions(file: lmkit.ConfigFile, prefix: str) -> None:
    file.set("task", _TASK)
    file.set("tokens_per_sample", file.get(f"{prefix}max_len", int, 4096), f"{prefix}max_len")
    file.ignore(f"{prefix}n_gpu", "lmkit, like DUAL, uses every GPU, unless --distributed-world-size is given")
