"""The files of Fengshenbang-LM's BERT pretraining: `TrainingArguments`, and keys for a Megatron corpus beside them."""

from lmkit.config.layouts.config_file import ConfigFile
from lmkit.config.layouts.registration import register_config_layout

_KEYS = ["megatron_data_path", "megatron_data_impl", "megatron_splits_string", "megatron_seed", "megatron_binary_head"]


@register_config_layout("Fengshenbang-LM", keys=_KEYS, training_arguments="")
def read_fengshenbang(file: ConfigFile) -> None:
    """Set the corpus and the objective. The model and the length of a sample are those that the script has built in."""
    file.set("task", "bert_pretraining")
    file.set("tokens_per_sample", 512)
    if not file.get("model_name_or_path"):
        file.set("arch", "bert_base", unless=["finetune_from_model", "restore_file"])
        file.set("norm_eps", 1e-5, unless=["finetune_from_model", "restore_file"])

    file.set("data_path", file.get("megatron_data_path", list[str]), "megatron_data_path", unless=["data"])
    shares = file.get("megatron_splits_string", str, "949,50,1")
    file.set("split", shares.replace("/", ","), "megatron_splits_string")
    # Megatron's binary head predicts whether the two segments are swapped, although it calls that next_sentence_label.
    file.set("binary_head", "sop" if file.get("megatron_binary_head", bool, True) else "none", "megatron_binary_head")
    if file.get("seed"):
        file.ignore("megatron_seed", "--seed also decides the order of the samples")
    else:
        file.set("seed", file.get("megatron_seed", int), "megatron_seed")
    file.ignore("megatron_data_impl", "the format of the data is told from its files")
    if file.get("vocab_extra_ids", int):
        file.refuse("vocab_extra_ids", "BERT uses no sentinel tokens. Remove the key.")
    file.ignore("tokenizer_type", "--tokenizer and --word-segmenter decide what the tokens and the words are")
