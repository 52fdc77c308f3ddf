"""A plugin: pretrain an encoder to tell which tokens were replaced. docs/plugins.md walks through it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lmkit


@dataclass
class ReplacedTokensConfig(lmkit.TextConfig):
    replace_prob: float = lmkit.option(0.15, "the share of tokens to replace", min=0, max=1)


class CorruptedBlocks(lmkit.BlockDataset):
    """Blocks of text in which some tokens are replaced at random. The target is 1 where a token was replaced."""

    def __init__(self, blocks: lmkit.TokenBlocks, dictionary: lmkit.Dictionary, share: float) -> None:
        super().__init__(blocks, dictionary.pad)
        self.share = share
        # Replacements are as frequent as real tokens, so that rarity alone gives nothing away.
        self.cumulative = np.cumsum(dictionary.counts)

    def item(self, index: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        original = self.blocks.get(index)
        drawn = self.cumulative.searchsorted(rng.integers(self.cumulative[-1], size=len(original)), "right")
        tokens = np.where(rng.random(len(original)) < self.share, drawn, original)
        return {"src_tokens": tokens, "target": (tokens != original).astype(np.int64)}


@lmkit.register_task(
    "replaced_tokens", dataclass=ReplacedTokensConfig, defaults={"arch": "detector", "criterion": "detection"}
)
class ReplacedTokensTask(lmkit.TextTask):
    """Tell, for each token of a text, whether it was replaced."""

    cfg: ReplacedTokensConfig

    def load_dataset(self, split: lmkit.Split) -> CorruptedBlocks:
        if not any(self.dictionary.counts):
            raise lmkit.UserError("replaced_tokens draws by frequency, so it needs a dict.txt with counts.")
        return CorruptedBlocks(self.load_blocks(split), self.dictionary, self.cfg.replace_prob)

    def predict_line(self, text: str, handle: lmkit.Handle) -> dict[str, Any]:
        """Return the tokens of the text that the model takes for replacements."""
        ids = handle.encode(text)
        logits, _ = handle.model(ids[None].to(handle.device), torch.tensor([len(ids)]))
        return {"replaced": [self.dictionary[token] for token in ids[logits[0].cpu() > 0].tolist()]}


@dataclass
class DetectorConfig:
    layers: int = lmkit.option(2, "the number of transformer blocks", min=1)
    width: int = lmkit.option(128, "the hidden size", min=8)
    heads: int = lmkit.option(4, "the number of attention heads", min=1)


@lmkit.register_model("detector", dataclass=DetectorConfig, defaults={"optimization.lr": 2e-3})
class Detector(lmkit.Model):
    """A bidirectional transformer with a binary classifier on each token."""

    def __init__(self, cfg: DetectorConfig, task: ReplacedTokensTask) -> None:
        super().__init__()
        spec = lmkit.StackSpec(
            vocab_size=len(task.dictionary),
            max_positions=task.max_positions,
            layers=cfg.layers,
            width=cfg.width,
            heads=cfg.heads,
            ffn_width=4 * cfg.width,
            positions="rotary",
            embedding_norm=True,
        )
        self.stack = lmkit.Stack(spec)
        self.judge = nn.Linear(cfg.width, 1)
        lmkit.initialize_normal(self)

    def forward(self, src_tokens: Tensor, src_lengths: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """Return each token's logit of having been replaced, [batch, length]."""
        layout = lmkit.Layout.of(src_tokens, src_lengths, self.training)
        features = self.stack(src_tokens, layout)  # [real tokens, width]
        return layout.unpack(self.judge(features).squeeze(1)), {}


@lmkit.register_criterion("detection")
class DetectionCriterion(lmkit.Criterion):
    """The binary cross-entropy of each token, with the precision and the recall of the replaced ones."""

    def forward(self, model: nn.Module, batch: lmkit.Batch) -> lmkit.Scores:
        logits, _ = model(**batch["net_input"])
        real = lmkit.target_positions(batch["target"])  # every position but the padding
        logits, replaced = logits[real].float(), batch["target"][real].bool()
        loss = F.binary_cross_entropy_with_logits(logits, replaced.float(), reduction="sum")
        found = (logits > 0) & replaced
        metrics = {
            "precision": lmkit.Mean(100 * found.sum(), (logits > 0).sum()),
            "recall": lmkit.Mean(100 * found.sum(), replaced.sum()),
        }
        return lmkit.Scores({"loss": lmkit.Mean(loss, len(logits))}, metrics)
