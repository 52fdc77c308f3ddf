"""The details of an imported Hugging Face model that lmkit keeps only so that an export can write them again."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Self

from lmkit.models.inherited import HUGGINGFACE_ORIGIN


@dataclasses.dataclass
class Origin:
    """The details of an imported model that only an export needs. The defaults describe a model made in lmkit.

    A checkpoint stores them as the asset `HUGGINGFACE_ORIGIN`.

    Attributes:
        kind: What follows `AutoModelFor` in the model's class, if it has a fine-tuning head.
        labels: The names of its classes.
        dtype: The dtype of its weights.
        token_ids: The `bos_token_id`, `eos_token_id` and `pad_token_id` of its config.
        other_keys: The config keys that lmkit does not use.
        chat_template: Its tokenizer's Jinja template for conversations.
    """

    kind: str = ""
    labels: list[str] = dataclasses.field(default_factory=list)
    dtype: str = "float32"
    token_ids: dict[str, Any] = dataclasses.field(default_factory=dict)
    other_keys: dict[str, Any] = dataclasses.field(default_factory=dict)
    chat_template: str = ""

    @classmethod
    def of(cls, assets: Mapping[str, bytes]) -> Self:
        """Return the Hugging Face metadata in a checkpoint's `assets`, or defaults for a model made in lmkit."""
        return cls(**json.loads(assets.get(HUGGINGFACE_ORIGIN, b"{}")))

    def to_bytes(self) -> bytes:
        return json.dumps(dataclasses.asdict(self), sort_keys=True).encode()
