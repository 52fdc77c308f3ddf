"""The description of how a model turns a text into one vector. A checkpoint's assets keep it."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Literal, Self

EMBEDDING_SPEC = "embedding.json"
# The options of the task for which an imported model was made, if it is fine-tuned with another task by default.
OWN_TASK = "own_task.json"
DENSE_HEAD = "dense"  # the name in `model.heads` of the dense layers after the pooling

Pooling = Literal["mean", "cls", "max", "last"]


@dataclasses.dataclass(frozen=True)
class EmbeddingSpec:
    """The steps before and after the transformer that give a text's embedding.

    Attributes:
        pooling: How the tokens' features become one vector.
        dense: The layers after the pooling. Each has `in_features`, `out_features`, `bias`, and as `activation` the
            name of a class of `torch.nn`.
        normalize: Whether the result is scaled to length 1.
        prompt: The text that is put before every text.
        lower_case: Whether texts are put in lower case before they are tokenized.
        pools_prompt: False if the model was trained to leave a prompt's tokens out of the pooling.
        exported_keys: The named prompts and the similarity function of sentence-transformers, for an export.
        obstacle: If it is not empty, it says what part of an imported model lmkit cannot compute.
    """

    pooling: Pooling = "mean"
    dense: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    normalize: bool = False
    prompt: str = ""
    lower_case: bool = False
    pools_prompt: bool = True
    exported_keys: dict[str, Any] = dataclasses.field(default_factory=dict)
    obstacle: str = ""

    @classmethod
    def of(cls, assets: Mapping[str, bytes]) -> Self:
        """Return the spec among a checkpoint's small files, or that of a plain model if there is none."""
        return cls(**json.loads(assets.get(EMBEDDING_SPEC, b"{}")))

    def to_bytes(self) -> bytes:
        """Return the content of the asset `EMBEDDING_SPEC`."""
        return json.dumps(dataclasses.asdict(self)).encode()
