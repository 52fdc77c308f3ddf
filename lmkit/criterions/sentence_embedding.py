"""The losses of text embeddings: in-batch negatives, and the ranking of scored pairs."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkit.config import option
from lmkit.criterions.base import Criterion
from lmkit.data.datasets.base import Batch
from lmkit.errors import UserError
from lmkit.messages import warn
from lmkit.metrics import Mean, Scores
from lmkit.models.embedding_spec import EMBEDDING_SPEC
from lmkit.models.language_model import LanguageModel
from lmkit.models.pooling import embed_tokens
from lmkit.registry import register_criterion


@dataclasses.dataclass
class SentenceEmbeddingLossConfig:
    """The options of the criterion `sentence_embedding`."""

    similarity_scale: float = option(
        20.0, "the factor on the cosine similarities in the loss, which is 1 / temperature", min=0
    )


@register_criterion("sentence_embedding", dataclass=SentenceEmbeddingLossConfig)
class SentenceEmbeddingCriterion(Criterion):
    """The cross-entropy of each text's positive among all candidates of the update, or for scored pairs, CoSENT.

    The prediction for a scored pair is its cosine similarity. In `lmkit-predict`, it is the sample's embeddings.
    """

    caches_gradients = True
    token_term = None

    def __init__(self, cfg: SentenceEmbeddingLossConfig, task: Any) -> None:
        super().__init__(cfg, task)
        if EMBEDDING_SPEC not in task.assets:
            raise UserError("--criterion sentence_embedding needs --task sentence_embedding.")
        self._has_checked_dropout = False

    def _count_of_only_term(self, batch: Batch) -> int:
        return int(batch["nsentences"])

    def embed_samples(self, model: nn.Module, batch: Batch) -> Mapping[str, Tensor]:
        if batch["repeats_texts"] and not self._has_checked_dropout:
            self._has_checked_dropout = True
            _warn_without_dropout(model)
        vectors = embed_tokens(model, batch["net_input"], self.task.embedding)
        rows = {"vectors": vectors.unflatten(0, (batch["nsentences"], -1)), "hashes": batch["hashes"]}
        return rows | {"scores": batch["target"]} if "target" in batch else rows

    def score_embeddings(self, embeddings: Mapping[str, Tensor]) -> Scores:
        vectors = embeddings["vectors"]  # [samples, texts, size]
        units = F.normalize(vectors, dim=2)
        if "scores" in embeddings:
            similarities = (units[:, 0] * units[:, 1]).sum(1)
            loss = _cosent(self.cfg.similarity_scale * similarities, embeddings["scores"])
            scores = Scores({"loss": Mean(loss * len(units), len(units))})
            scores.predictions = None if self.training else similarities.tolist()
        else:
            with _in_float32(units.device):  # half precision is too coarse for similarities that are then scaled up
                scores = _in_batch_negatives(units, embeddings["hashes"], self.cfg.similarity_scale)
        if self.task.predicts_embeddings and not self.training:
            scores.predictions = list(vectors.cpu().numpy().copy())
        return scores


def _in_float32(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def _in_batch_negatives(units: Tensor, hashes: Tensor, scale: float) -> Scores:
    """Return the loss and the accuracy with which each sample's first text picks its second among all candidates.

    `units` are unit vectors, [samples, texts, size], and `hashes`, [samples, texts], tell equal texts. The candidates
    are the second and later texts of all samples. A sample of one text, as in validation, is its own positive.
    """
    samples, later = len(units), slice(min(1, units.size(1) - 1), None)
    candidates, their_hashes = units[:, later].transpose(0, 1).flatten(0, 1), hashes[:, later].T.flatten()
    anchors, positives = hashes[:, :1], their_hashes[:samples, None]
    # These are no negatives: copies of the sample's first two texts, and the other positives of the same first text.
    is_false = (their_hashes == anchors) | (their_hashes == positives)
    is_false[:, :samples] |= anchors == anchors.T
    own = torch.arange(samples, device=units.device)
    is_false &= torch.arange(len(candidates), device=units.device) != own[:, None]
    logits = (scale * units[:, 0] @ candidates.T).masked_fill(is_false, -torch.inf)
    return Scores(
        {"loss": Mean(F.cross_entropy(logits, own, reduction="sum"), samples)},
        {"accuracy": Mean(100 * (logits.argmax(1) == own).sum(), samples)},
    )


def _cosent(similarities: Tensor, scores: Tensor) -> Tensor:
    """Return CoSENT (Su, 2022): log(1 + the sum of exp(similarity j - similarity i) where score i > score j).

    Only the order of the scores, [samples], matters, so they may be on any scale.
    """
    differences = (similarities - similarities[:, None]).masked_fill(scores >= scores[:, None], -torch.inf)
    return F.pad(differences.flatten(), (1, 0)).logsumexp(0)


def _warn_without_dropout(model: nn.Module) -> None:
    if not isinstance(model, LanguageModel):
        return
    spec = model.stack.spec
    if not (spec.embedding_dropout or spec.attention_dropout or spec.activation_dropout or spec.ffn_output_dropout):
        warn(
            "Training on plain lines compares two passes of each text, and this model has no dropout to make them "
            "differ. Add --dropout 0.1."
        )
