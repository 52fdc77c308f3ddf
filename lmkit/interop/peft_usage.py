"""The part of a model card that shows how to generate with a peft adapter."""

import json
from pathlib import Path

from lmkit.models.inherited import CHAT_TEMPLATE, GENERATION_CONFIG


def usage_blocks(folder: Path) -> list[str]:
    """Return the card's section on loading, as blocks of Markdown. It is empty unless the adapter generates text."""
    config = folder / "adapter_config.json"
    if not config.is_file() or json.loads(config.read_bytes()).get("task_type") != "CAUSAL_LM":
        return []
    if not (folder / "tokenizer_config.json").is_file():
        return []
    prompt = '[{"role": "user", "content": "Hello"}]' if (folder / CHAT_TEMPLATE).is_file() else '"Hello"'
    lines = [
        "import peft",
        "import transformers",
        "",
        'folder = "adapter"  # this folder, or its name on the hub',
        "model = peft.AutoPeftModelForCausalLM.from_pretrained(folder).merge_and_unload()",
    ]
    if (folder / GENERATION_CONFIG).is_file():
        lines.append("model.generation_config = transformers.GenerationConfig.from_pretrained(folder)")
    lines += [
        "tokenizer = transformers.AutoTokenizer.from_pretrained(folder)",
        'generate = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)',
        f"print(generate({prompt}, max_new_tokens=50))",
    ]
    reason = (
        "Load the adapter as follows. peft alone keeps the base model's stop tokens, and a `pipeline` that is given "
        "only the folder also keeps the base model's vocabulary and chat template."
    )
    return ["## Use", reason, "\n".join(["```python", *lines, "```"])]
