"""The options of generation. This file needs no torch, so that `--help` answers at once."""

import dataclasses

from lmkit.config import option
from lmkit.errors import UserError


@dataclasses.dataclass
class Sampling:
    """Generation (greedy, unless a temperature, top-k or top-p is given, or the model's generation config samples)"""

    max_new_tokens: int = option(64, "stop after N tokens", min=0, max=10**6, aliases=("max_len_b", "max_length"))
    temperature: float | None = option(None, "sample, from sharper (below 1) or flatter odds; 0 is greedy", min=0)
    top_k: int | None = option(None, "sample from the N likeliest tokens", min=0, aliases=("topk", "sampling_topk"))
    top_p: float | None = option(
        None,
        "sample from the likeliest tokens that hold this share",
        min=1e-9,
        max=1,
        aliases=("topp", "sampling_topp"),
    )
    sampling: bool = option(False, "sample, at temperature 1 unless another is given", aliases=("do_sample",))
    greedy: bool = option(False, "always take the likeliest token")
    seed: int | None = option(None, "makes sampling repeatable", min=0)
    ignore_eos: bool = option(False, "go on past the end token, which in most data ends every line")
    repetition_penalty: float = option(1.0, "above 1, tokens that the text already has become less likely", min=1e-9)
    ignore_generation_config: bool = option(
        False, "take only the stop tokens from an imported model's generation config"
    )

    def __post_init__(self) -> None:
        if self.greedy and self._samples:
            raise UserError("--greedy excludes --temperature, --top-k, --top-p and --sampling. Keep one side.")

    @property
    def _samples(self) -> bool:
        return self.temperature != 0 and bool(self.sampling or self.temperature or self.top_k or self.top_p)

    @property
    def is_greedy(self) -> bool:
        return not self._samples
