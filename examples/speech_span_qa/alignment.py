"""Finding where stretches of a spoken question recur in its passage, by local alignment of their speech units."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .store import FIRST_UNIT

QUESTION_PARTS = 3  # matches of a question's beginning, middle and end are told apart
FEATURES = 5 + QUESTION_PARTS
_NEUTRAL_SIMILARITY = 0.55  # aligning two units gains if their centroids' cosine is above this, and else loses
_SKIP_COST = 0.15
_FORBIDDEN = -100.0


def unit_gains(symbols: int, centroids: np.ndarray | None) -> Tensor:
    """Return what an alignment gains by pairing two token ids, [symbols, symbols].

    Units with similar centroids sound alike. If the centroids are unknown, a unit is similar only to itself.
    """
    similarity = torch.eye(symbols)
    if centroids is not None:
        directions = F.normalize(torch.tensor(centroids - centroids.mean(0)), dim=1)
        units = slice(FIRST_UNIT, FIRST_UNIT + len(centroids))
        similarity[units, units] = directions @ directions.T
    return similarity - _NEUTRAL_SIMILARITY


def alignments_ending_at(gains: Tensor) -> Tensor:
    """Return the score of the best local alignment that ends with each pair of a question unit and a passage unit.

    It is Smith and Waterman's recurrence, in which a step may skip one unit on either side.

    Args:
        gains: [question units, batch, passage units], the gain of each pair. The result has the same shape.
    """
    scores = F.pad(torch.zeros_like(gains), (2, 0, 0, 0, 2, 0))
    for row, gain in enumerate(gains, 2):
        with_skip = torch.maximum(scores[row - 1, :, :-2], scores[row - 2, :, 1:-1]) - _SKIP_COST
        scores[row, :, 2:] = gain + torch.maximum(scores[row - 1, :, 1:-1], with_skip).relu()
    return scores[2:, :, 2:]


@torch.no_grad()
def match_features(table: Tensor, tokens: Tensor, in_question: Tensor, in_passage: Tensor) -> Tensor:
    """Return how well the stretch around each passage unit matches its question, as [batch, length, FEATURES].

    Args:
        table: The result of `unit_gains`.
        tokens: [batch, length], each row a question and then a passage.
        in_question: [batch, longest question], true for the question's units among the first tokens.
        in_passage: [batch, length], true for the passage's units.
    """
    question_rows = table[tokens[:, : in_question.size(1)].T]  # [question units, batch, symbols]
    gains = question_rows.gather(2, tokens.expand(len(question_rows), -1, -1))
    gains.masked_fill_(~(in_question.T[..., None] & in_passage), _FORBIDDEN)
    ending = alignments_ending_at(gains)
    starting = alignments_ending_at(gains.flip(0, 2)).flip(0, 2)
    through = (ending + starting - gains).relu()
    # A stretch that recurs all over the passage, such as its topic's name, says little about where the answer is.
    share = through.masked_fill(~in_passage, _FORBIDDEN).softmax(2) * through
    inner = through * (torch.minimum(ending, starting) > 0)  # without the unmatched units beyond a match's ends
    features = [each.amax(0).relu() for each in (ending, starting, through, share, inner)]
    places = in_question.T.cumsum(0) - 1  # [question units, batch]
    parts = places * QUESTION_PARTS // in_question.sum(1).clamp(min=1)
    features += [(inner * (parts == number)[..., None]).amax(0) for number in range(QUESTION_PARTS)]
    return torch.stack(features, 2).log1p()
