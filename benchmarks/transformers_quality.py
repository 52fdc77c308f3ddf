"""transformers' side of quality.py. It ends by printing its figures as JSON."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from lmkit import answer_scores


@torch.inference_mode()
def perplexity(name: str, path: str) -> dict[str, float]:
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModelForCausalLM.from_pretrained(name),
    )
    stream, nats = torch.tensor([tokenizer.eos_token_id, *tokenizer.encode(Path(path).read_text("utf-8"))]), 0.0
    for start in range(0, len(stream) - 1, 1024):
        window = stream[start : start + 1025]
        logits = model(window[None, :-1], use_cache=False).logits[0]
        nats += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
    return {"ppl": math.exp(nats / (len(stream) - 1)), "tokens": len(stream) - 1}


@torch.inference_mode()
def squad(name: str, path: str) -> dict[str, float]:
    """The usual reader: windows of 384 that share 128 tokens, and the best span of at most 30."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model, scores = transformers.AutoModelForQuestionAnswering.from_pretrained(name), []
    how = {"max_length": 384, "stride": 128, "truncation": "only_second", "padding": True, "return_tensors": "pt"}
    for qa in map(json.loads, Path(path).read_text().splitlines()):
        windows = tokenizer(
            qa["question"], qa["context"], return_overflowing_tokens=True, return_offsets_mapping=True, **how
        )
        output = model(windows["input_ids"], windows["attention_mask"])
        inside = torch.tensor([[part == 1 for part in windows.sequence_ids(n)] for n in range(len(output[0]))])
        allowed = (inside[:, :, None] & inside[:, None, :]).triu().tril(29)
        sums = (output.start_logits[:, :, None] + output.end_logits[:, None, :]).masked_fill(~allowed, -torch.inf)
        window, first, last = torch.unravel_index(sums.argmax(), sums.shape)
        offsets = windows["offset_mapping"][window]
        answer = qa["context"][offsets[first, 0] : offsets[last, 1]]
        scores.append(answer_scores(answer, [gold["text"] for gold in qa["answers"]]))
    return dict(zip(("exact_match", "f1"), torch.tensor(scores).mean(0).tolist(), strict=True))


def fine_tune(
    model: Any, collator: Any, train_rows: list[Any], eval_rows: list[Any], epochs: int, lr: float, batch_size: int
) -> Any:
    """Train with the Trainer, on lmkit's default schedule and weight decay. Returns its predictions for `eval_rows`."""
    arguments = transformers.TrainingArguments(
        "transformers",
        per_device_train_batch_size=batch_size,
        per_device_eval_batch_size=batch_size,
        num_train_epochs=epochs,
        learning_rate=lr,
        warmup_steps=0.1,
        weight_decay=0.01,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, collator, train_rows)
    trainer.train()
    return trainer.predict(eval_rows)


def sst2(name: str, *paths: str) -> dict[str, float]:
    transformers.set_seed(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def read(path: str) -> list[dict[str, Any]]:
        rows = [line.split("\t") for line in Path(path).read_text("utf-8").splitlines()[1:]]
        return [{"input_ids": tokenizer.encode(text), "label": int(label)} for text, label in rows]

    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    collator = transformers.DataCollatorWithPadding(tokenizer)
    result = fine_tune(model, collator, read(paths[0]), read(paths[1]), epochs=2, lr=1e-4, batch_size=32)
    return {"accuracy": 100 * float((result.predictions.argmax(1) == result.label_ids).mean())}


if __name__ == "__main__":
    print(json.dumps({"perplexity": perplexity, "squad": squad, "sst2": sst2}[sys.argv[1]](*sys.argv[2:])))
