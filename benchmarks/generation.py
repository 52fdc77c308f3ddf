"""Greedy generation with pretrained models, which this downloads. Both toolkits run in this one process."""

import sys
from pathlib import Path

from benchmarks.measure import median_seconds
from benchmarks.peers import install_transformers

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M")
PROMPTS = ["The history of the city begins", "In 1905, a young clerk in Bern", "To bake bread,", "The river"]
NEW_TOKENS = 64


def generate(folder: Path, rounds: int) -> None:
    install_transformers()
    print("\n| generate | Prompts | lmkit, tokens/s | transformers | lmkit's speed-up |\n|---|---|---|---|---|")
    for name in MODELS:
        for prompts in (PROMPTS[:1], PROMPTS):
            ours, theirs = _speeds(name, prompts, rounds)
            print(f"| {name.partition('/')[2]} | {len(prompts)} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f}x |")


def _speeds(name: str, prompts: list[str], rounds: int) -> list[float]:
    import torch
    import transformers

    import lmkit

    handle = lmkit.load(f"hf:{name}")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token, model.generation_config.eos_token_id = tokenizer.eos_token, None

    def ours() -> list[list[int]]:
        made = handle.generate([handle.encode(text) for text in prompts], max_new_tokens=NEW_TOKENS, ignore_eos=True)
        return [ids[-NEW_TOKENS:].tolist() for ids in made]

    def theirs() -> list[list[int]]:
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        made = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=tokenizer.eos_token_id)
        return made[:, -NEW_TOKENS:].tolist()

    if ours() != theirs():  # also warms both up
        sys.exit(f"The two toolkits generate different tokens with {name}.")
    return [len(prompts) * NEW_TOKENS / seconds for seconds in median_seconds(ours, theirs, rounds)]
