"""Losses that a layer inside the model reports, such as the balance loss of a mixture of experts."""

import contextlib
import contextvars
from collections.abc import Iterator

from torch import Tensor, nn

_reported: contextvars.ContextVar[dict[str, Tensor] | None] = contextvars.ContextVar("reported", default=None)


class AuxiliaryLoss(nn.Module):
    """A loss term that a layer computes during its forward pass. It works with any criterion.

    Make it an attribute of the layer, and call `add` in `forward`. The trainer adds up what all layers report under
    one name, divides that by the number of tokens in the update, and adds `weight` times the result to the loss.
    The log shows the term as `NAME_loss`, and it does not count towards perplexity.

    Args:
        name: The name of the loss term.
        weight: Its weight in the total loss.
    """

    def __init__(self, name: str, weight: float = 1.0) -> None:
        super().__init__()
        self.name, self.weight = name, weight

    def add(self, losses: Tensor) -> None:
        """Report the loss of each token, as a tensor of any shape, or its sum over the tokens. Never give a mean."""
        total = losses.float().sum()
        reported = _reported.get()
        if reported is not None:  # it is None in generation, and when activation checkpointing repeats the block
            reported[self.name] = reported[self.name] + total if self.name in reported else total

    def extra_repr(self) -> str:
        """Return the name and the weight, for `print(model)`."""
        return f"{self.name!r}, weight={self.weight}"


@contextlib.contextmanager
def collecting_losses() -> Iterator[dict[str, Tensor]]:
    """Yield a dict that receives, by name, the sums that `AuxiliaryLoss.add` is given within the block."""
    reported: dict[str, Tensor] = {}
    token = _reported.set(reported)
    try:
        yield reported
    finally:
        _reported.reset(token)
