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


def entities(name: str, path: str) -> dict[str, Any]:
    """The pipeline's entities for each line. Without batches it needs no padding, which is fastest on a CPU."""
    pipeline = transformers.pipeline("token-classification", name, aggregation_strategy="first", device="cpu")
    results = pipeline(Path(path).read_text("utf-8").split("\n")[:-1])
    return {
        "entities": [[[e["entity_group"], e["start"], e["end"], float(e["score"])] for e in row] for row in results]
    }


def _tagged_rows(sentences: list[dict[str, Any]], tokenizer: Any, tagset: list[str]) -> list[dict[str, Any]]:
    """Encode sentences of `words` and `tags`. A word's tag is the label of its first token.

    A word that gives no token, such as a lone variation selector, becomes the unknown token, as it does in lmkit.
    """
    rows = []
    for sentence in sentences:
        words = sentence["words"]
        encoded = tokenizer(words, is_split_into_words=True)
        with_tokens = set(encoded.word_ids())
        if not with_tokens.issuperset(range(len(words))):
            words = [word if index in with_tokens else tokenizer.unk_token for index, word in enumerate(words)]
            encoded = tokenizer(words, is_split_into_words=True)
        labels = [-100] * len(encoded["input_ids"])
        for word, tag in enumerate(sentence["tags"]):
            labels[encoded.word_to_tokens(word).start] = tagset.index(tag)
        rows.append({"input_ids": encoded["input_ids"], "labels": labels})
    return rows


def _seqeval(rows: list[dict[str, Any]], classes: Any, tagset: list[str]) -> dict[str, float]:
    """Score the predicted `classes` of each row's tokens."""
    from seqeval import metrics

    golds = [[tagset[label] for label in row["labels"] if label >= 0] for row in rows]
    guesses = [
        [tagset[guess] for guess, label in zip(found, row["labels"], strict=False) if label >= 0]
        for found, row in zip(classes, rows, strict=True)
    ]
    names = ("precision", "recall", "f1", "accuracy")
    return {name: 100 * float(getattr(metrics, f"{name}_score")(golds, guesses)) for name in names}


def _json_lines(path: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@torch.inference_mode()
def tagger_f1(name: str, path: str) -> dict[str, float]:
    model = transformers.AutoModelForTokenClassification.from_pretrained(name)
    tagset = [model.config.id2label[index] for index in range(model.config.num_labels)]
    rows = _tagged_rows(_json_lines(path), transformers.AutoTokenizer.from_pretrained(name), tagset)
    return _seqeval(rows, [model(torch.tensor([row["input_ids"]])).logits[0].argmax(1) for row in rows], tagset)


def wnut(name: str, train: str, valid: str, epochs: str, lr: str) -> dict[str, float]:
    transformers.set_seed(1)
    tokenizer, splits = transformers.AutoTokenizer.from_pretrained(name), [_json_lines(train), _json_lines(valid)]
    tagset = sorted({tag for split in splits for sentence in split for tag in sentence["tags"]})
    train_rows, valid_rows = (_tagged_rows(split, tokenizer, tagset) for split in splits)
    model = transformers.AutoModelForTokenClassification.from_pretrained(name, num_labels=len(tagset))
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    result = fine_tune(model, collator, train_rows, valid_rows, int(epochs), float(lr), batch_size=32)
    return _seqeval(valid_rows, result.predictions.argmax(2), tagset)


if __name__ == "__main__":
    functions = (perplexity, squad, sst2, entities, tagger_f1, wnut)
    print(json.dumps({function.__name__: function for function in functions}[sys.argv[1]](*sys.argv[2:])))
