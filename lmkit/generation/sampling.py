"""The options for generating text. This module does not import torch, so that `--help` answers at once."""

import dataclasses

from lmkit.config import option
from lmkit.errors import UserError


@dataclasses.dataclass
class Sampling:
    """Options for decoding, which is greedy unless these options or the model's generation config ask for sampling"""

    max_new_tokens: int = option(
        64, "generate at most N tokens after the prompt", min=0, max=10**6, aliases=("max_len_b", "max_length")
    )
    temperature: float | None = option(
        None, "sample at this temperature: below 1 favours likely tokens more, above 1 less, and 0 is greedy", min=0
    )
    top_k: int | None = option(
        None, "sample from only the N most likely tokens", min=0, aliases=("topk", "sampling_topk")
    )
    top_p: float | None = option(
        None,
        "nucleus sampling: sample from only the most likely tokens whose probabilities add up to this",
        min=1e-9,
        max=1,
        aliases=("topp", "sampling_topp"),
    )
    sampling: bool = option(
        False,
        "sample each token instead of taking the most likely one, at temperature 1 unless another is given",
        aliases=("do_sample",),
    )
    greedy: bool = option(
        False, "always take the most likely token, even if the model's generation config asks for sampling"
    )
    seed: int | None = option(None, "the random seed for sampling (default: a new one each time)", min=0)
    ignore_eos: bool = option(
        False, "keep generating after the end-of-sequence token, which in most data ends every line"
    )
    repetition_penalty: float = option(
        1.0, "above 1, make tokens that are already in the prompt or the output less likely", min=1e-9
    )
    ignore_generation_config: bool = option(
        False, "ignore a Hugging Face model's generation_config.json, except for its stop tokens"
    )

    def __post_init__(self) -> None:
        if self.greedy and self._samples:
            raise UserError("--greedy excludes --temperature, --top-k, --top-p and --sampling. Keep one side.")

    @property
    def _samples(self) -> bool:
        return self.temperature != 0 and bool(self.sampling or self.temperature or self.top_k or self.top_p)

    @property
    def is_greedy(self) -> bool:
        """Whether each step takes the most likely token instead of sampling."""
        return not self._samples
