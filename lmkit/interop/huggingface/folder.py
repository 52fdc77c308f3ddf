"""What the code that reads or writes a Hugging Face folder shares: class names, labels, and JSON files."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lmkit.data.tokenizers.huggingface import HUB_PREFIX, VOCABULARY_FILES
from lmkit.models.heads import LABELS


def auto_class_name(kind: str) -> str:
    """Return the name of the transformers class for a kind of head, such as "MaskedLM", or for no head ("")."""
    return f"AutoModelFor{kind}" if kind else "AutoModel"


def has_tokenizer(source: str) -> bool:
    """Return whether a model's folder has a tokenizer. A model on the hub, `hf:NAME`, is taken to have one."""
    if source.startswith(HUB_PREFIX):
        return True
    return any(Path(source, name).expanduser().is_file() for name in VOCABULARY_FILES)


def label_names(assets: Mapping[str, bytes], count: int) -> list[str]:
    """Return the labels in a task's `assets`, or else the names that transformers gives to `count` unnamed classes."""
    if LABELS in assets:
        return list(json.loads(assets[LABELS]))
    return [f"LABEL_{index}" for index in range(count)]


def head_options(labels: Sequence[str], problem_type: str | None) -> dict[str, Any]:
    """Return the keys of a transformers config that describe a classifier."""
    ids = {label: index for index, label in enumerate(labels)}
    return {"id2label": dict(enumerate(labels)), "label2id": ids, "problem_type": problem_type}


def write_json(path: Path, content: Any) -> None:
    """Write a JSON file as transformers does, with sorted keys. Its folder is made if it is missing."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
