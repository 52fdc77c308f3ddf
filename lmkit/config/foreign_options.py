"""Hints for the options of transformers and peft that users may try, since the nearest spelling would often mislead."""

from collections.abc import Callable, Collection

from lmkit.config.layouts.keys import RENAMED

# lmkit's option for each name of `TrainingArguments`, of peft, and of the scripts of peft's users.
_EQUIVALENTS = {
    **{key: renamed.option for key, renamed in RENAMED.items()},
    **dict.fromkeys(("r", "lora_r", "lora", "use_lora", "use_peft"), "lora_rank"),
    **dict.fromkeys(("target_modules", "lora_target_modules", "lora_target", "layers_to_transform"), "lora_targets"),
    "exclude_modules": "freeze",
}
_NOT_IN_LORA = {
    "lora_dropout": "lmkit's adapters have no dropout of their own, so leave it out.",
    **dict.fromkeys(
        ("modules_to_save", "lora_modules_to_save", "trainable_token_indices"),
        "With LoRA, the task's head and the rows of new tokens always train, so leave it out.",
    ),
    **dict.fromkeys(
        ("use_dora", "use_rslora", "init_lora_weights", "lora_bias", "load_in_4bit", "load_in_8bit"),
        "lmkit trains only plain LoRA, on a model that is not quantised, so leave it out.",
    ),
}


def foreign_option_hint(name: str, known: Collection[str], spell: Callable[[str], str]) -> str | None:
    """Return what to do instead of setting another library's option `name`, or None if there is no such advice.

    `known` are the options of the running command, and `spell` writes one as the user would: as a flag or as a key.
    """
    if name in _EQUIVALENTS and _EQUIVALENTS[name] in known:
        return f"Did you mean {spell(_EQUIVALENTS[name])}?"
    return _NOT_IN_LORA.get(name) if "lora_rank" in known else None
