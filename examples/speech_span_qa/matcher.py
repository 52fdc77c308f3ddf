"""The `unit_matcher` model, which learns spoken question answering from about a thousand questions."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lmkit

from .alignment import FEATURES, match_features, unit_gains
from .extraction import UnitRecipe
from .store import FIRST_UNIT
from .task import SpeechSpanQATask

_MOST_SYMBOLS = 5000  # the model holds a number for each pair of symbols
_OPENINGS = (8, 16)  # a question's first units, such as those of "how many", tell the kind of its answer


@dataclass
class UnitMatcherConfig:
    encoder_embed_dim: int = lmkit.option(32, "the hidden size of the model", min=2)
    encoder_layers: int = lmkit.option(
        7, "the number of convolutions after the matching; each reaches twice as far as the one before", min=1, max=12
    )
    unit_dropout: float = lmkit.option(
        0.3,
        "in training, hide the embedding of this share of the units, so that the model cannot memorise passages",
        min=0,
        max=0.99,
        tunable=True,
    )


class Convolution(nn.Module):
    """A residual layer that mixes each unit with the two that are `reach` positions away."""

    def __init__(self, width: int, reach: int) -> None:
        super().__init__()
        self.norm, self.mix, self.reach = nn.LayerNorm(width), nn.Linear(3 * width, width), reach

    def forward(self, x: Tensor, in_passage: Tensor) -> Tensor:
        """Take and return [batch, length, width]. Only the positions of `in_passage`, [batch, length], are read."""
        visible = self.norm(x) * in_passage[..., None]
        padded = F.pad(visible, (0, 0, self.reach, self.reach))
        before, after = padded[:, : -2 * self.reach], padded[:, 2 * self.reach :]
        return x + F.gelu(self.mix(torch.cat([before, visible, after], 2)))


@lmkit.register_model("unit_matcher", dataclass=UnitMatcherConfig, defaults={"criterion": "speech_overlap"})
class UnitMatcher(lmkit.Model):
    """A small convolutional reader that is told where the question's sounds recur in the passage.

    A transformer must learn to find those places, which takes far more questions. Here a fixed alignment finds them,
    and the model learns only where an answer lies relative to them, and what answers to each kind of question sound
    like.
    """

    gains: Tensor

    def __init__(self, cfg: UnitMatcherConfig, task: Any) -> None:
        super().__init__()
        symbols, width = len(task.dictionary), cfg.encoder_embed_dim
        if not isinstance(task, SpeechSpanQATask):
            raise lmkit.UserError("--arch unit_matcher is only for --task speech_span_qa. Choose another --arch.")
        if symbols > _MOST_SYMBOLS:
            raise lmkit.UserError(f"unit_matcher takes {_MOST_SYMBOLS:,} symbols at most. Use fewer --units.")
        self.unit_dropout = cfg.unit_dropout
        self.register_buffer("gains", unit_gains(symbols, UnitRecipe.of(task.assets).centroids))
        self.passage_units, self.question_units = nn.Embedding(symbols, width), nn.Embedding(symbols, width)
        self.sound_layers = nn.ModuleList(Convolution(width, reach) for reach in (1, 3))
        self.question_kind = nn.Linear(len(_OPENINGS) * width, width)
        self.matches = nn.Linear(FEATURES, width)
        self.layers = nn.ModuleList(Convolution(width, 2**index) for index in range(cfg.encoder_layers))
        self.norm, self.output = nn.LayerNorm(width), nn.Linear(width, 2)
        self.no_answer = nn.Parameter(torch.zeros(2))
        nn.init.normal_(self.passage_units.weight, std=0.3)
        nn.init.normal_(self.question_units.weight, std=2.0)
        nn.init.uniform_(self.matches.weight, -0.7, 0.7)  # at first, the matches outweigh the sounds
        nn.init.zeros_(self.question_kind.weight)
        nn.init.zeros_(self.output.weight)

    def forward(self, src_tokens: Tensor, src_lengths: Tensor, src_segments: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """Return the start and end logits, [batch, length, 2], for rows of a question and then a passage."""
        passage_start = int(lmkit.on_host(src_segments).argmax(1).max())
        is_unit = src_tokens >= FIRST_UNIT
        in_question = (is_unit & (src_segments == 0))[:, :passage_start]
        in_passage = is_unit & (src_segments == 1)
        kept = torch.ones_like(src_tokens, dtype=torch.float)
        if self.training:
            kept = (lmkit.keyed_uniform(src_tokens) >= self.unit_dropout) / (1 - self.unit_dropout)

        x = self.passage_units(src_tokens) * kept[..., None]
        for layer in self.sound_layers:
            x = layer(x, in_passage)
        question = self.question_units(src_tokens[:, :passage_start])
        question = question * (kept[:, :passage_start] * in_question)[..., None]
        openings = torch.cat([question[:, 1 : 1 + units].sum(1) / units for units in _OPENINGS], 1)
        x = x * (1 + self.question_kind(openings)[:, None])

        x = x + self.matches(match_features(self.gains, src_tokens, in_question, in_passage))
        for layer in self.layers:
            x = layer(x, in_passage)
        logits = self.output(self.norm(x))
        no_answer = self.no_answer.to(logits.dtype).expand(len(logits), 1, 2)
        return torch.cat([no_answer, logits[:, 1:]], 1), {}
