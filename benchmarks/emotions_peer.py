"""transformers' side of emotions.py, which runs it as a script. It ends by printing its figures as JSON."""

import csv
import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from sklearn import metrics
from transformers_quality import fine_tune  # type: ignore[import-not-found]


def _read(path: str, tokenizer: Any, classes: int) -> list[dict[str, Any]]:
    with Path(path).open(encoding="utf-8", newline="") as stream:
        rows = [(text, ids.split(",")) for text, ids, _ in csv.reader(stream, delimiter="\t")]
    encoded = tokenizer([text for text, _ in rows], truncation=True, max_length=512)["input_ids"]
    return [
        {"input_ids": tokens, "labels": [float(str(index) in ids) for index in range(classes)]}
        for tokens, (_, ids) in zip(encoded, rows, strict=True)
    ]


def emotions(name: str, train: str, valid: str, names: str, epochs: str, lr: str) -> dict[str, float]:
    transformers.set_seed(1)
    tokenizer, classes = transformers.AutoTokenizer.from_pretrained(name), len(Path(names).read_text().split())
    train_rows, valid_rows = _read(train, tokenizer, classes), _read(valid, tokenizer, classes)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=classes, problem_type="multi_label_classification"
    )
    counts = torch.tensor([row["labels"] for row in train_rows]).sum(0)
    model.classifier.bias.data = ((counts + 1) / (len(train_rows) - counts + 1)).log()
    collator = transformers.DataCollatorWithPadding(tokenizer)
    result = fine_tune(model, collator, train_rows, valid_rows, int(epochs), float(lr), batch_size=32)
    true, predicted = result.label_ids == 1, result.predictions > 0
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        true, predicted, average="micro", zero_division=0
    )
    macro_f1 = metrics.f1_score(true, predicted, average="macro", zero_division=0)
    shares = {"f1": f1, "macro_f1": macro_f1, "precision": precision, "recall": recall}
    return {key: 100 * float(share) for key, share in shares.items()}


if __name__ == "__main__":
    print(json.dumps(emotions(*sys.argv[1:])))
