"""The base classes of `fairseq.criterions`, and the cross-entropy criterion that plugins extend."""

import dataclasses
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor, nn

from lmkit.interop.fairseq_plugins.api import metrics
from lmkit.interop.fairseq_plugins.api.dataclass import FairseqDataclass


class FairseqCriterion(nn.Module):
    """fairseq's base class of criterions. `forward(model, sample)` returns (loss, sample size, logging output)."""

    def __init__(self, task: Any) -> None:
        super().__init__()
        self.task, dictionary = task, getattr(task, "target_dictionary", None)
        self.padding_idx = -100 if dictionary is None else dictionary.pad()

    @classmethod
    def add_args(cls, parser: Any) -> None:
        pass

    @classmethod
    def build_criterion(cls, cfg: Any, task: Any) -> Self:
        """Construct the criterion, passing each constructor argument the option of the same name."""
        known = vars(cfg) | {"task": task, "cfg": cfg}
        return cls(**{name: known[name] for name in inspect.signature(cls).parameters if name in known})

    @classmethod
    def reduce_metrics(cls, logging_outputs: Sequence[Mapping[str, Any]]) -> None:
        for name, value in cls.aggregate_logging_outputs(logging_outputs).items():
            metrics.log_scalar(name, value)

    @staticmethod
    def aggregate_logging_outputs(logging_outputs: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        """Return the metrics to log. Older criterions override this instead of `reduce_metrics`."""
        return {}

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return False


class LegacyFairseqCriterion(FairseqCriterion):
    """fairseq's base class of criterions that are constructed from `(args, task)`."""

    def __init__(self, args: Any, task: Any) -> None:
        super().__init__(task)
        self.args = args

    @classmethod
    def build_criterion(cls, cfg: Any, task: Any) -> Self:
        return cls(cfg, task)


@dataclasses.dataclass
class CrossEntropyCriterionConfig(FairseqDataclass):
    """The options of `CrossEntropyCriterion`."""

    sentence_avg: Any = "${optimization.sentence_avg}"


class CrossEntropyCriterion(FairseqCriterion):
    """fairseq's `cross_entropy`: the summed loss of the targets that are not padding."""

    def __init__(self, task: Any, sentence_avg: bool = False) -> None:
        super().__init__(task)
        self.sentence_avg = sentence_avg

    def forward(self, model: Any, sample: Any, reduce: bool = True) -> tuple[Tensor, int, dict[str, Any]]:
        loss, _ = self.compute_loss(model, model(**sample["net_input"]), sample, reduce=reduce)
        counts = {"ntokens": sample["ntokens"], "nsentences": len(sample["target"])}
        size = counts["nsentences" if self.sentence_avg else "ntokens"]
        return loss, size, {"loss": loss.detach(), "sample_size": size, **counts}

    def compute_loss(self, model: Any, net_output: Any, sample: Any, reduce: bool = True) -> Any:
        log_probs = model.get_normalized_probs(net_output, log_probs=True).flatten(0, -2)
        targets = model.get_targets(sample, net_output).flatten()
        loss = F.nll_loss(log_probs, targets, ignore_index=self.padding_idx, reduction="sum" if reduce else "none")
        return loss, loss

    @classmethod
    def reduce_metrics(cls, logging_outputs: Sequence[Mapping[str, Any]]) -> None:
        loss, tokens, size = (sum(log[key] for log in logging_outputs) for key in ("loss", "ntokens", "sample_size"))
        metrics.log_scalar("loss", loss / size / math.log(2), size)
        metrics.log_scalar("nll_loss", loss / tokens / math.log(2), tokens)
        metrics.log_derived("ppl", lambda meters: 2 ** min(meters["nll_loss"].avg, 1000))
