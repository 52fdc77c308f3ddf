"""The task `language_modeling`: predicting each token from the tokens before it."""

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
    """The options of the task `language_modeling`."""

    add_bos_token: bool = option(
        False, "put the beginning-of-sentence token <s> before each sample's input and target, as fairseq does"
    )
    isolate: Literal["none", "documents", "lines"] = option(
        "none",
        "where attention is cut off inside a sample: documents keeps it within each document, lines keeps it within "
        "each line, and none lets each token see all earlier tokens",
    )
    context_window: int = option(
        0,
        "in evaluation, begin each sample with N tokens of preceding text, which serve as context and are not scored",
        min=0,
    )
    start_as_prompts: bool = option(
        False,
        "start each sample and each line with the token that a pretrained tokenizer puts before a prompt, such as "
        "Llama's <s>",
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
    """Samples for causal language modelling. The target is a block, and the input is the same text one token earlier.

    Args:
        blocks: The corpus.
        dictionary: Gives the ids of the special tokens.
        bos: Put the beginning-of-sentence token before the input and the target.
        context: The number of tokens before the block that are added to the input and not scored.
        restarts: The positions in the corpus at which attention to earlier tokens is cut off, or None. A sample marks
            them in `src_restarts` [length].
    """

    def __init__(
        self, blocks: TokenBlocks, dictionary: Dictionary, bos: bool, context: int, restarts: np.ndarray | None
    ) -> None:
        super().__init__(blocks, dictionary.pad, extra=bos + context)
        self.eos, self.bos = dictionary.special("eos"), [dictionary.special("bos")] if bos else []
        self.context, self.restarts, self.scores_bos = context, restarts, True
        # If set, replaces a sample's first input token and each end token in its input.
        self.start_token: int | None = None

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
        tokens = self.blocks.read(max(first - 1, 0), end, seed, epoch)
        if first == 0:  # the corpus's first token is predicted from an end token
            tokens = np.insert(tokens, 0, self.eos)
        source, target = tokens[:-1].copy(), tokens[1:]
        if self.blocks.follows_cut_line(first):
            source[0] = self.eos
        target[: start - first] = IGNORE
        item = {"src_tokens": source, "target": target}
        if self.restarts is not None:
            low, high = self.restarts.searchsorted([first, end])
            positions = self.restarts[low:high] - first
            source[positions] = self.eos
            item["src_restarts"] = np.isin(np.arange(len(source)), positions[positions > 0])
        if self.start_token is not None:
            source[source == self.eos] = self.start_token
            source[0] = self.start_token
        if self.bos:
            first_values = {"src_tokens": self.bos[0], "target": self.bos[0] if self.scores_bos else IGNORE}
            item = {key: np.insert(row, 0, first_values.get(key, 0)) for key, row in item.items()}
        return item


@register_task(
    "language_modeling",
    dataclass=LanguageModelingConfig,
    defaults={"arch": "causal_small", "criterion": "cross_entropy"},
)
class LanguageModelingTask(TextTask):
    """Causal language modelling: predict each token from the tokens before it.

    A batch has `src_tokens` and `target`, each [samples, length]; the target is the next token at each position. The
    arguments are those of `Task`.
    """

    cfg: LanguageModelingConfig
    objective = "causal"
    scores_bos = True  # whether the <s> of --add-bos-token is a target; lmkit-eval-lm turns this off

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
        options = ("add_bos_token", "start_as_prompts")
        return super().fingerprint(split) | {name: getattr(self.cfg, name) for name in options}

    @property
    def special_tokens_around(self) -> tuple[list[int], list[int]]:
        """The ids before and after a prompt.

        Before it comes the end token, as before each line in training, or what a pretrained tokenizer puts there.
        Nothing comes after it.
        """
        pretrained = self.tokenizer.special_tokens_around
        if pretrained is not None and not pretrained[1] and not self.cfg.add_bos_token:
            return pretrained
        bos = [self.dictionary.special("bos")] if self.cfg.add_bos_token else []
        return [*bos, self.dictionary.special("eos")], []

    def encode(self, text: str) -> list[int]:
        """Return the ids of a prompt. No end token follows, so that the model can continue the text.

        Args:
            text: The prompt. A line break becomes the end token, unless the tokenizer is pretrained.
        """
        if self.tokenizer.special_tokens_around is not None:  # a pretrained tokenizer encodes line breaks itself
            return [*self.special_tokens_around[0], *self.tokenizer.encode(text)]
        eos = self.dictionary.special("eos")
        ids = list(self.special_tokens_around[0])
        for number, line in enumerate(re.split("\r\n|\r|\n", text)):
            if number > 0:
                ids.append(eos)
            ids += self.tokenizer.encode(line)
        return ids

    def predict_line(self, text: str, handle: Any) -> dict[str, Any]:
        """Return a line's `log_probability` in nats, its perplexity `ppl`, and the number of `tokens` scored.

        Args:
            text: The line. Its end token is scored too.
            handle: The loaded model, as from `lmkit.load`.
        """
        eos = self.dictionary.special("eos")
        opening = self.special_tokens_around[0]
        ids = [*self.encode(text), eos]
        if not opening:  # the first token needs an input to be predicted from
            ids.insert(0, eos)
        scored = range(max(len(opening), 1), len(ids))
        log_probs = handle.log_probs(ids[:-1])
        total = float(sum(log_probs[place - 1, ids[place]] for place in scored))
        return {"tokens": len(scored), "log_probability": total, "ppl": float(np.exp(min(-total / len(scored), 700)))}
