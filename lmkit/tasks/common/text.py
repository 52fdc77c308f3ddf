"""The base classes of tasks and datasets whose samples are blocks of unlabelled text."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lmkit.config import option
from lmkit.data.datasets.base import Dataset
from lmkit.data.datasets.blocks import BreakMode, ShortenMethod, TokenBlocks
from lmkit.errors import UserError
from lmkit.messages import notice
from lmkit.tasks.base import Split, lines_of
from lmkit.tasks.common.corpus import CorpusConfig, CorpusTask


@dataclass
class TextConfig(CorpusConfig):
    """The options of a `TextTask`: how its text is cut into samples."""

    sample_break_mode: BreakMode = option(
        "none",
        "how the text is cut into samples: none cuts anywhere, complete fills a sample with whole lines, "
        "complete_doc does so within one document, and eos makes each line a sample",
    )
    shorten_method: ShortenMethod = option(
        "none",
        "what to do with a line that is longer than a sample: none splits it into several samples, truncate keeps "
        "its start, and random_crop keeps a random part",
    )
    shorten_data_split_list: str = option(
        "", "apply --shorten-method only to these splits, separated by commas (default: to all)"
    )


class BlockDataset(Dataset):
    """The base class of datasets with one sample for each block of text. A subclass implements `item`.

    In `item`, `self.blocks.get(index)` gives the block's token ids.

    Args:
        blocks: The corpus, as from `TextTask.load_blocks`.
        pad: The id of the padding token: `dictionary.pad`.
        extra: The number of tokens that `item` adds to each block, such as 1 for `<s>`.
    """

    def __init__(self, blocks: TokenBlocks, pad: int, extra: int = 0) -> None:
        self.blocks, self.pad, self.extra = blocks, pad, extra

    def __len__(self) -> int:
        return len(self.blocks)

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        return self.blocks.sizes(indices) + self.extra

    def max_size(self) -> int:
        return self.blocks.max_size() + self.extra


class TextTask(CorpusTask):
    """The base class of tasks whose samples are blocks of text. A subclass implements `load_dataset`.

    There, `load_blocks` gives the blocks, usually for a `BlockDataset`. The arguments are those of `Task`.
    """

    cfg: TextConfig

    def load_blocks(self, split: Split, extra: int = 0) -> TokenBlocks:
        """Open a split, and cut it into blocks as `--tokens-per-sample` and `--sample-break-mode` say.

        Args:
            split: The split that `load_dataset` was asked for.
            extra: The number of tokens that the dataset adds to each block. The blocks are shorter by this many.
        """
        cfg, folder = self.cfg, self.folder(split)
        names = folder.parts(split.name) if split.combine else [split.name]
        files = [folder.open(name, len(self.dictionary)) for name in names]
        only = [name.strip() for name in cfg.shorten_data_split_list.split(",") if name.strip()]
        method = cfg.shorten_method if not only or split.name in only else "none"
        size = cfg.tokens_per_sample - extra
        if size < 1:
            raise UserError(f"--tokens-per-sample {cfg.tokens_per_sample} leaves no room for text. Raise it.")
        blocks = TokenBlocks(files, size, cfg.sample_break_mode, method)
        if blocks.long_lines:
            outcome = "they are split, and no token is lost"
            if blocks.cut_tokens:
                outcome = f"{method} leaves out {blocks.cut_tokens:,} of their {blocks.long_tokens:,} tokens"
            notice(f"{split.name}: {blocks.long_lines:,} lines are longer than {size} tokens; {outcome}.")
        return blocks

    def encode(self, text: str) -> list[int]:
        """Return the ids of a text as the model takes it, with `special_tokens_around` at its ends.

        The end token stands between lines, unless the tokenizer is a pretrained one, which encodes newlines itself.
        If the dictionary has a mask token, `<mask>` in the text is that token.
        """
        opening, closing = self.special_tokens_around
        mask = self.dictionary.specials.get("mask")
        lines = lines_of(text) if self.tokenizer.special_tokens_around is None else [text]
        ids = list(opening)
        for number, line in enumerate(lines):
            if number > 0:
                ids.append(self.dictionary.special("eos"))
            if mask is None:
                ids += self.tokenizer.encode(line)
            else:
                ids += self.tokenizer.encode_around(line.replace(self.dictionary[mask], "<mask>").split("<mask>"), mask)
        return ids + closing

    def fingerprint(self, split: str) -> dict[str, Any]:
        cutting = ("sample_break_mode", "shorten_method", "shorten_data_split_list")
        return super().fingerprint(split) | {name: getattr(self.cfg, name) for name in cutting}
