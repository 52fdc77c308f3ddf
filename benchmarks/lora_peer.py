"""transformers' and peft's side of lora.py, which runs in its folder. It ends by printing its figures as JSON."""

import json
import math
import sys
from typing import Any

import peft
import torch
import transformers

import lmkit


def _samples(split: str, length: int) -> list[dict[str, list[int]]]:
    """The ids that lmkit trains on, with labels for the answers alone."""
    data, samples = lmkit.DataFolder("data"), []
    tokens, answers = data.open(split), data.open(f"{split}.answers")
    for index in range(len(tokens)):
        start, end = answers[index].tolist()
        ids = tokens[index][: min(end, length + 1)].tolist()
        if start < len(ids):
            samples.append({"input_ids": ids, "labels": [-100] * start + ids[start:]})
    return samples


@torch.no_grad()
def _loss(model: Any, samples: list[dict[str, list[int]]]) -> float:
    """In bits for each token of the answers. Trainer's own figure would be a mean over batches."""
    model.eval()
    nats, count = 0.0, 0
    for sample in samples:
        targets = torch.tensor([label for label in sample["labels"] if label >= 0])
        ids = torch.tensor([sample["input_ids"][:-1]])
        logits = model(input_ids=ids, logits_to_keep=len(targets), use_cache=False).logits[0]
        nats += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
        count += len(targets)
    return nats / count / math.log(2)


class _Clock(transformers.TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        print(json.dumps({"num_updates": state.global_step}), flush=True)


def train(name: str, batch_size: str, length: str, rank: str, rate: str) -> dict[str, float]:
    """Batches are grouped by length, which spares transformers most of its padding."""
    transformers.set_seed(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    valid = _samples("valid", int(length))
    before = _loss(model, valid)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=int(rank), lora_alpha=2 * int(rank), target_modules="all-linear")
    adapted = peft.get_peft_model(model, config)
    arguments = transformers.TrainingArguments(
        "transformers",
        per_device_train_batch_size=int(batch_size),
        train_sampling_strategy="group_by_length",
        num_train_epochs=1,
        learning_rate=float(rate),
        warmup_steps=0.1,
        weight_decay=0.01,
        adam_beta2=0.98,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    collator, samples = transformers.DataCollatorForSeq2Seq(tokenizer), _samples("train", int(length))
    transformers.Trainer(adapted, arguments, collator, samples, callbacks=[_Clock()]).train()
    return {"trained": adapted.get_nb_trainable_parameters()[0], "before": before, "after": _loss(adapted, valid)}


@torch.no_grad()
def compare(length: str) -> dict[str, float]:
    """The largest difference of any token's log-probability, at any position of two validation samples."""
    batches = [torch.tensor([sample["input_ids"][:-1]]) for sample in _samples("valid", int(length))[:2]]
    model = lmkit.load("run/checkpoint_last.pt", cpu=True).model
    ours, differences = [model(ids)[0].log_softmax(-1) for ids in batches], {}
    for folder, auto in (("merged", transformers.AutoModelForCausalLM), ("adapter", peft.AutoPeftModelForCausalLM)):
        model = auto.from_pretrained(folder, dtype=torch.float32).eval()
        theirs = [model(input_ids=ids).logits.log_softmax(-1) for ids in batches]
        differences[folder] = max(float((a - b).abs().max()) for a, b in zip(ours, theirs, strict=True))
    return differences


if __name__ == "__main__":
    print(json.dumps({"train": train, "compare": compare}[sys.argv[1]](*sys.argv[2:])))
