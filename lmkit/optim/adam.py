"""`--optimizer adam`, as in fairseq. It also sets fairseq's other defaults, so that its commands keep their meaning."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lmkit.config import option
from lmkit.registry import register_optimizer

if TYPE_CHECKING:
    import torch

FAIRSEQ_DEFAULTS = {
    "lr_scheduler": "fixed",
    "clip_norm": 0.0,
    "required_batch_size_multiple": 8,
    "keep_last_epochs": -1,
    "bf16": False,
}


@dataclass
class AdamConfig:
    """The options of `--optimizer adam`."""

    adam_betas: tuple[float, float] = option(
        (0.9, 0.999), "Adam's beta1 and beta2, the decay rates of its two moment estimates", min=0, max=1 - 1e-9
    )
    adam_eps: float = option(1e-8, "Adam's epsilon, which is added to the denominator before bias correction", min=0)
    weight_decay: float = option(0.0, "the decoupled weight decay, applied to every parameter", min=0, aliases=("wd",))


@register_optimizer("adam", dataclass=AdamConfig, defaults=FAIRSEQ_DEFAULTS)
def adam(cfg: AdamConfig, module: "torch.nn.Module") -> "torch.optim.Optimizer":
    """Return a fused torch optimizer whose steps equal those of fairseq's Adam."""
    import torch

    def rescale_epsilon(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        # torch adds epsilon after the bias correction and fairseq before it; this makes the two equal.
        for group in optimizer.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            group["eps"] = cfg.adam_eps / math.sqrt(1 - cfg.adam_betas[1] ** group["steps"])

    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, betas=cfg.adam_betas, weight_decay=cfg.weight_decay, fused=True)
    optimizer.register_step_pre_hook(rescale_epsilon)
    return optimizer
