"""Causal language modelling: each token is predicted from those before it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from lmkit.config import option
from lmkit.data.datasets.base import IGNORE, Batch, Item, SeededDataset
from lmkit.data.datasets.blocks import TokenBlocks
from lmkit.data.dictionary import Dictionary
from lmkit.errors import UserError
from lmkit.messages import notice, warn
from lmkit.registry import register_task
from lmkit.tasks.base import Split
from lmkit.tasks.common.text import BlockDataset, TextConfig, TextTask


@dataclass
class LanguageModelingConfig(TextConfig):
    add_bos_token: bool = option(False, "put <s> before the input and the target, as fairseq does")
    isolate: Literal["none", "documents", "lines"] = option("none", "in a sample, these cannot see one another")
    context_window: int = option(0, "in evaluation, N tokens of each sample are earlier context, not scored", min=0)
    start_as_prompts: bool = option(
        False, "start each sample and line with the token that a pretrained tokenizer puts before a prompt"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start_as_prompts and self.add_bos_token:
            raise UserError("--start-as-prompts and --add-bos-token both decide how a sample starts. Keep one.")
        if self.context_window >= self.tokens_per_sample:
            raise UserError(
                f"--context-window {self.context_window} comes out of the {self.tokens_per_sample} tokens of a "
                "sample, and leaves none to score. Lower it."
            )


class ShiftedBlocks(BlockDataset, SeededDataset):
    """The target is a block. The input is the same stretch of the stream, one token earlier."""

    def __init__(
        self, blocks: TokenBlocks, dictionary: Dictionary, bos: bool, context: int, restarts: np.ndarray | None
    ) -> None:
        """`restarts` are the places in the stream whose tokens see nothing before them."""
        super().__init__(blocks, dictionary.pad, extra=bos + context)
        self.eos, self.bos = dictionary.special("eos"), [dictionary.special("bos")] if bos else []
        self.context, self.restarts, self.scores_bos = context, restarts, True
        self.start_token: int | None = None  # replaces the first input of a sample, and each end token among them

    def items(self, indices: np.ndarray, seed: int, epoch: int) -> list[Item]:
        return [self._item(start, end, seed, epoch) for start, end in self.blocks.bounds(indices).tolist()]

    def collate(self, items: Sequence[Item]) -> Batch:
        """Pad the samples. `ntokens` counts the targets that are scored, and so leaves out the context."""
        batch = super().collate(items)
        if "target" in batch:
            batch["ntokens"] = int((batch["target"] != IGNORE).sum())
        return batch

    def _item(self, start: int, end: int, seed: int, epoch: int) -> Item:
        first = max(start - self.context, 0)
        stretch = self.blocks.read(max(first - 1, 0), end, seed, epoch)
        stretch = stretch if first else np.insert(stretch, 0, self.eos)
        source, target = stretch[:-1].copy(), stretch[1:]
        if self.blocks.follows_cut_line(first):
            source[0] = self.eos
        target[: start - first] = IGNORE
        item = {"src_tokens": source, "target": target}
        if self.restarts is not None:
            places = self.restarts[slice(*self.restarts.searchsorted([first, end]))] - first
            source[places] = self.eos
            item["src_restarts"] = np.isin(np.arange(len(source)), places[places > 0])
        if self.start_token is not None:
            source[source == self.eos] = self.start_token
            source[0] = self.start_token
        if self.bos:
            heads = {"src_tokens": self.bos[0], "target": self.bos[0] if self.scores_bos else IGNORE}
            item = {key: np.insert(row, 0, heads.get(key, 0)) for key, row in item.items()}
        return item


@register_task(
    "language_modeling",
    dataclass=LanguageModelingConfig,
    defaults={"arch": "llama_small", "criterion": "cross_entropy"},
)
class LanguageModelingTask(TextTask):
    """Each token from those before it."""

    cfg: LanguageModelingConfig
    objective = "causal"
    scores_bos = True  # lmkit-eval-lm counts only the text's own tokens

    @classmethod
    def setup(cls, cfg: Any) -> Self:
        task = super().setup(cfg)
        opening, closing = task.tokenizer.special_tokens_around or ([], [])
        has_start_token = len(opening) == 1 and not closing
        if cfg.start_as_prompts and not has_start_token:
            raise UserError("--start-as-prompts needs a tokenizer that puts one token before each text. Drop the flag.")
        if task.special_tokens_around[0] == opening and opening not in ([], [task.dictionary.special("eos")]):
            if not cfg.start_as_prompts and not cfg.add_bos_token:
                start = "".join(task.dictionary[index] for index in opening)
                hint = " To start its samples and lines with it too, add --start-as-prompts." if has_start_token else ""
                notice(f"This tokenizer starts each prompt with {start}, which the data does not have.{hint}")
        return task

    @property
    def max_positions(self) -> int:
        return self.cfg.tokens_per_sample + self.cfg.add_bos_token

    def load_dataset(self, split: Split) -> ShiftedBlocks:
        cfg = self.cfg
        context = 0 if split.training else cfg.context_window
        blocks = self.load_blocks(split, extra=context)
        restarts = None if cfg.isolate == "none" else blocks.starts_of(cfg.isolate)
        if restarts is not None and len(restarts) < 2:
            warn(f"{split.name} is a single document, with no blank line in it. Did you mean --isolate lines?")
        dataset = ShiftedBlocks(blocks, self.dictionary, cfg.add_bos_token, context, restarts)
        dataset.scores_bos = self.scores_bos
        if cfg.start_as_prompts:
            dataset.start_token = self.special_tokens_around[0][0]
        return dataset

    def fingerprint(self, split: str) -> dict[str, Any]:
        own = ("add_bos_token", "start_as_prompts")
        return super().fingerprint(split) | {name: getattr(self.cfg, name) for name in own}

    @property
    def special_tokens_around(self) -> tuple[list[int], list[int]]:
        """A text starts as a line does in training, unless a pretrained tokenizer has a custom for prompts."""
        own = self.tokenizer.special_tokens_around
        if own is not None and not own[1] and not self.cfg.add_bos_token:
            return own
        bos = [self.dictionary.special("bos")] if self.cfg.add_bos_token else []
        return [*bos, self.dictionary.special("eos")], []

    def encode(self, text: str) -> list[int]:
        """The text is left open, to be continued."""
        if self.tokenizer.special_tokens_around is not None:  # a pretrained tokenizer has its own treatment of newlines
            return [*self.special_tokens_around[0], *self.tokenizer.encode(text)]
        eos = self.dictionary.special("eos")
        lines = [token for line in re.split("\r\n|\r|\n", text) for token in (eos, *self.tokenizer.encode(line))]
        return self.special_tokens_around[0] + lines[1:]

    def predict_line(self, text: str, handle: Any) -> dict[str, Any]:
        """The line's log-probability in nats, with its end token."""
        eos = self.dictionary.special("eos")
        ids = [*([] if self.special_tokens_around[0] else [eos]), *self.encode(text), eos]
        scored = range(max(len(self.special_tokens_around[0]), 1), len(ids))
        log_probs = handle.log_probs(ids[:-1])
        total = float(sum(log_probs[place - 1, ids[place]] for place in scored))
        return {"tokens": len(scored), "log_probability": total, "ppl": float(np.exp(min(-total / len(scored), 700)))}
