"""What a Hugging Face model came with that only its export needs."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Self

from lmkit.models.inherited import HUGGINGFACE_ORIGIN

CHAT_TEMPLATE_FILE = "chat_template.jinja"


@dataclasses.dataclass
class Origin:
    """Stored as the asset `HUGGINGFACE_ORIGIN`. The defaults describe a model that was made in lmkit."""

    kind: str = ""  # what follows `AutoModelFor` in its class, if it has a head for labels or answers
    labels: list[str] = dataclasses.field(default_factory=list)
    dtype: str = "float32"
    token_ids: dict[str, Any] = dataclasses.field(default_factory=dict)  # bos_token_id, eos_token_id and pad_token_id
    other_keys: dict[str, Any] = dataclasses.field(
        default_factory=dict
    )  # those of the config that lmkit has no use for
    chat_template: str = ""

    @classmethod
    def of(cls, assets: Mapping[str, bytes]) -> Self:
        return cls(**json.loads(assets.get(HUGGINGFACE_ORIGIN, b"{}")))

    def to_bytes(self) -> bytes:
        return json.dumps(dataclasses.asdict(self), sort_keys=True).encode()
