"""The base class of criterions, and the token cross-entropy that the language-modelling criterions share."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkit.data.datasets.base import IGNORE, Batch
from lmkit.errors import UserError
from lmkit.kernels import on_host, to_device
from lmkit.kernels.accuracy import count_correct
from lmkit.metrics import Mean, Scores
from lmkit.models.base import defines_shortcut
from lmkit.models.encoder_decoder.model import EncoderDecoder
from lmkit.models.language_model import LanguageModel
from lmkit.renamed import KeepsOldNames

_token_losses: contextvars.ContextVar[list[Tensor] | None] = contextvars.ContextVar("token_losses", default=None)
_Forward = Callable[[nn.Module, Batch], Scores]
_replaced_forward: contextvars.ContextVar[_Forward | None] = contextvars.ContextVar("replaced_forward", default=None)


class Criterion(KeepsOldNames, nn.Module):
    """The base class of losses. Implement `forward(model, batch)`, which returns `Scores`.

    Args:
        cfg: The values of the criterion's options.
        task: The task that is being trained or evaluated.

    Attributes:
        weights: The weight of each loss term, by name. A term that is not listed has the weight 1. Set it on the
            class, in `__init__`, or in `begin_update` for a schedule.
        couples_samples: Set it to True if a sample's loss depends on the other samples of its batch, as with
            in-batch negatives. A batch is then never split, and `lmkit.gather_from_ranks` can be used.
        caches_gradients: Set it to True, instead, if the samples interact only through their embeddings, and implement
            `embed_samples` and `score_embeddings` in place of `forward`. The loss then spans all batches and ranks of
            an update, and a batch may be split.
        token_term: The name of the loss term that is the cross-entropy of tokens, from which `ppl` is computed.
            None logs no perplexity. With "auto", it is the term that `lmkit.token_loss` returned, unchanged. If
            the criterion does not call that, it is the first term, provided that the model predicts tokens and
            that the term's count is the number of targets.
        objective: "masked", "causal" or "seq2seq" if the criterion suits only such tasks. "causal" includes "seq2seq".
    """

    weights: dict[str, float] = {}  # noqa: RUF012  # each instance gets a copy
    couples_samples: bool = False
    caches_gradients: bool = False
    token_term: str | None = "auto"
    objective: str | None = None
    _renamed: ClassVar = {"figures": "log_row"}

    def __init__(self, cfg: Any, task: Any) -> None:
        super().__init__()
        self.cfg, self.task = cfg, task
        if isinstance(type(self).weights, Mapping):  # a subclass may have made it a property
            self.weights = dict(self.weights)

    def forward(self, model: nn.Module, batch: Batch) -> Scores:
        """Run the model on `batch["net_input"]`, and return each loss term as a sum with its count, never as a mean."""
        if not self.caches_gradients:
            raise NotImplementedError(f"{type(self).__name__} must implement forward(model, batch)")
        if forward := _replaced_forward.get():
            return forward(model, batch)
        return self.score_embeddings(self.embed_samples(model, batch))

    def embed_samples(self, model: nn.Module, batch: Batch) -> Mapping[str, Tensor]:
        """With `caches_gradients`: run the model, and return by name what the loss needs, as tensors [samples, ...].

        They may include labels. Only their first dimension may differ between batches, and a sample's rows must not
        depend on the other samples. In training, this may be called twice for a batch, with the same dropout.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement embed_samples(model, batch)")

    def score_embeddings(self, embeddings: Mapping[str, Tensor]) -> Scores:
        """With `caches_gradients`: return the loss of the results of `embed_samples`, as a sum with its count.

        In training, `embeddings` has the rows of all batches and ranks of the update, in no particular order. In
        validation and prediction, it has those of one batch.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement score_embeddings(embeddings)")

    def counts(self, batch: Batch) -> Mapping[str, Any] | None:
        """Return, by name, the number of targets that each loss of `forward` is averaged over, from the batch alone.

        Implement it if there are several terms, or if the model has an `AuxiliaryLoss`. The trainer needs the counts
        of the whole update before its first backward pass, in order to weigh the terms against one another.
        """
        return None

    def begin_update(self, updates: int) -> None:
        """Called before each update, with the number of updates so far."""

    def log_row(self, figures: dict[str, float], sums: Mapping[str, Mean]) -> dict[str, float]:
        """Return the metrics to log. Override it to add a metric that is computed from several sums, such as F1.

        Args:
            figures: The row so far: the losses, the speed, and the mean of each of `Scores.metrics`.
            sums: The total and the count of each of `Scores.metrics`, over the same batches.
        """
        return figures

    def _count_of_only_term(self, batch: Batch) -> int | None:
        """Return the number of targets that a built-in criterion's single loss is averaged over, or None if unknown.

        It is separate from `counts` because a plugin's subclass may count differently.
        """
        return None


@contextlib.contextmanager
def replacing_forward(forward: _Forward) -> Iterator[None]:
    """Within the block, a criterion with `caches_gradients` leaves its forward pass to the trainer's `forward`."""
    token = _replaced_forward.set(forward)
    try:
        yield
    finally:
        _replaced_forward.reset(token)


def count_targets(target: Tensor) -> int:
    """Count the targets that are not `IGNORE`. For a tensor of the batch, this does not wait for a GPU."""
    return int((on_host(torch.as_tensor(target)) != IGNORE).sum())


def target_positions(target: Tensor) -> tuple[Tensor, ...]:
    """Return the indices of the targets that are not `IGNORE`, so that `logits[positions]` has a row for each.

    It gives the same as indexing with `target != IGNORE`, but for a tensor of the batch it does not wait for a GPU.
    """
    return tuple(to_device(index, target.device) for index in (on_host(target) != IGNORE).nonzero(as_tuple=True))


def token_loss(model: nn.Module, batch: Batch, features: Tensor | None = None) -> Tensor:
    """Return the summed cross-entropy of `batch["target"]`, in nats. Targets that are `IGNORE` add nothing.

    For lmkit's models, this is faster than computing the logits, and needs less memory.

    Args:
        model: A model that predicts tokens.
        batch: A batch with `net_input`, and with a `target` of shape [batch, length].
        features: [batch, length, width], from `model(..., features_only=True)`, if you have run the model already.
    """
    target = batch["target"]
    if features is not None:
        if not isinstance(model, LanguageModel | EncoderDecoder) or model.head is None:
            raise UserError("token_loss takes `features` only for a built-in model that has a vocabulary head.")
        positions = target_positions(target)
        loss = model.head.loss(features[positions], target[positions])
    elif defines_shortcut(model, "target_loss"):
        loss = model.target_loss(target, **batch["net_input"])  # type: ignore[operator]
    else:
        loss = loss_of_logits(model(**batch["net_input"])[0], target)
    if (recorded := _token_losses.get()) is not None:
        recorded.append(loss)
    return loss


@contextlib.contextmanager
def recording_token_losses() -> Iterator[list[Tensor]]:
    """Yield a list that receives every result of `token_loss` within the block."""
    recorded: list[Tensor] = []
    token = _token_losses.set(recorded)
    try:
        yield recorded
    finally:
        _token_losses.reset(token)


def loss_of_logits(logits: Tensor, target: Tensor) -> Tensor:
    """Return the summed cross-entropy of [batch, length] targets under [batch, length, vocabulary] logits."""
    positions = target_positions(target)
    logits, target = logits[positions], target[positions]
    count_correct(logits, target)
    return F.cross_entropy(logits.float(), target, reduction="sum")


class TokenCriterion(Criterion):
    """The cross-entropy of tokens, averaged over the targets that are not `IGNORE`."""

    def counts(self, batch: Batch) -> Mapping[str, int]:
        return {"loss": count_targets(batch["target"])}

    def forward(self, model: nn.Module, batch: Batch) -> Scores:
        return Scores({"loss": Mean(token_loss(model, batch), (batch["target"] != IGNORE).sum())})
