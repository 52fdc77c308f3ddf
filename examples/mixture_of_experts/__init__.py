"""A causal model whose feed-forward layers are sparse mixtures of experts, with a load-balancing loss."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import lmkit


@dataclass
class MixtureConfig(lmkit.DecoderConfig):
    experts: int = lmkit.option(4, "the number of experts in each block", min=1)
    experts_per_token: int = lmkit.option(2, "the number of experts that each token is sent to", min=1)
    balance_weight: float = lmkit.option(0.01, "the weight of the loss that spreads tokens over the experts", min=0)


class MixtureOfExperts(nn.Module):
    """Sends each token to the experts that a router scores highest, and adds up their weighted outputs."""

    def __init__(self, spec: lmkit.StackSpec, index: int, cfg: MixtureConfig) -> None:
        super().__init__()
        if cfg.experts_per_token > cfg.experts:
            raise lmkit.UserError("--experts-per-token exceeds --experts. Lower it.")
        self.top_k = cfg.experts_per_token
        self.router = nn.Linear(spec.width, cfg.experts, bias=False)
        self.experts = nn.ModuleList(lmkit.FeedForward(spec, index) for _ in range(cfg.experts))
        self.balance = lmkit.AuxiliaryLoss("balance", cfg.balance_weight)

    def forward(self, x: Tensor, layout: lmkit.Layout) -> Tensor:
        probabilities = self.router(x).float().softmax(-1)  # [tokens, experts]
        chosen = torch.zeros_like(probabilities).scatter(1, probabilities.topk(self.top_k).indices, 1.0)
        output = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows = chosen[:, number].nonzero()[:, 0]
            weighted = expert(x[rows], layout, rows) * probabilities[rows, number, None]
            output = output.index_add(0, rows, weighted.to(x.dtype))

        # The Switch Transformer's loss, taken within each sample as in DeepSeek-V3, so that samples do not interact.
        load = layout.mean(chosen) * len(self.experts) / self.top_k  # [batch, experts]; 1 is an even share
        self.balance.add(layout.unpack(probabilities) * load[:, None])
        return output


@lmkit.register_model("mixture_of_experts", dataclass=MixtureConfig, base_arch="llama_small")
class MixtureDecoder(lmkit.Decoder):
    """Llama with a mixture of experts in every block."""

    @classmethod
    def build_stack(cls, cfg: MixtureConfig, spec: lmkit.StackSpec) -> lmkit.Stack:
        return lmkit.Stack(spec, feed_forward=functools.partial(MixtureOfExperts, cfg=cfg))
