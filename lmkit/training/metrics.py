"""The sums of a stretch of batches, and the figures that a log shows of them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from lmkit.criterions.base import Criterion
from lmkit.data.datasets.base import Batch
from lmkit.metrics import Scores, Sums

_LARGEST_EXPONENT = 700  # beyond it a perplexity is no float


class MetricTotals:
    def __init__(self, criterion: Criterion, state: Mapping[str, Any] | None = None) -> None:
        state = state or {}
        self._criterion = criterion
        self.losses, self.metrics = Sums(state.get("losses")), Sums(state.get("metrics"))
        self.tokens: int = state.get("tokens", 0)
        self.samples: int = state.get("samples", 0)
        self.seconds: float = state.get("seconds", 0.0)
        self.flops: float = state.get("flops", 0.0)

    @classmethod
    def of_ranks(cls, criterion: Criterion, states: Sequence[Mapping[str, Any]]) -> "MetricTotals":
        total = cls(criterion)
        for state in states:
            total.merge(cls(criterion, state))
        return total

    def add(self, scores: Scores, batch: Batch) -> None:
        self.losses.add(scores.losses)
        self.metrics.add(scores.metrics)
        self.tokens += int(batch["ntokens"])
        self.samples += int(batch["nsentences"])

    def merge(self, other: "MetricTotals") -> None:
        self.losses.add(other.losses.read())
        self.metrics.add(other.metrics.read())
        self.tokens += other.tokens
        self.samples += other.samples
        self.seconds += other.seconds
        self.flops += other.flops

    def loss(self) -> float:
        """In nats: the weighted sum of each term's mean. A term without targets adds nothing."""
        return sum((self._criterion.weights.get(name, 1.0) * mean for name, mean in self.losses.means().items()), 0.0)

    def log_row(self) -> dict[str, float]:
        """Losses are in bits. `ppl` and `sample_size` are those of the first term."""
        terms = self.losses.read()
        total, count = next(iter(terms.values()), (0.0, 0))
        first = total / count if count else 0.0
        common = {
            "loss": self.loss() / math.log(2),
            "loss_nats": self.loss(),
            "ppl": math.inf if first > _LARGEST_EXPONENT else math.exp(first),
            "ntokens": self.tokens,
            "nsentences": self.samples,
            "sample_size": int(count) if count == int(count) else count,
            "wps": self.tokens / self.seconds if self.seconds else 0.0,
        }
        if self.flops and self.seconds:
            common["gflops"] = self.flops / self.seconds / 1e9
        each = {
            f"{name.removesuffix('_loss')}_loss": mean / math.log(2)
            for name, mean in self.losses.means().items()
            if len(terms) > 1
        }
        own = {f"task_{k}" if k in common else k: mean for k, mean in self.metrics.means().items()}
        return self._criterion.log_row(common | each | own, self.metrics.read())

    def state_dict(self) -> dict[str, Any]:
        return self.unread() | {"losses": self.losses.state_dict(), "metrics": self.metrics.state_dict()}

    def unread(self) -> dict[str, Any]:
        """What `state_dict` gives, but with the tensors still on their device."""
        sums = {"losses": self.losses.unread(), "metrics": self.metrics.unread()}
        return sums | {"tokens": self.tokens, "samples": self.samples, "seconds": self.seconds, "flops": self.flops}
