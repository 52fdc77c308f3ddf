"""The bytes that an update of GPT-2 124M moves on a GPU, counted on the `meta` device, which computes nothing.

To count those of another version of lmkit, put that on PYTHONPATH and run this file as a script.
"""

import collections
import contextlib
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lmkit.kernels import to_device
from lmkit.kernels.attention import gpu as gpu_attention
from lmkit.models.decoder.config import DecoderConfig
from lmkit.models.decoder.model import Decoder

BATCH, LENGTH, SYMBOLS = 64, 1024, 50_257
META = torch.device("meta")

_MOVE_NOTHING = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"}
_ONLY_WRITE = {"new_zeros", "new_ones", "zeros_like", "ones_like"}
_LOOK_UP = {"embedding", "gather", "index", "index_select"}
_PRODUCTS = {"mm", "addmm"}


def _size(value: Any) -> int:
    """The bytes of the tensors on the device in a nested value. A broadcast dimension counts once."""
    total = 0
    for tensor in tree_leaves(value):
        if isinstance(tensor, Tensor) and tensor.is_meta:
            distinct = torch.Size(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
            total += distinct.numel() * tensor.element_size()
    return total


def moved_bytes(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    """Count the bytes of one operator, which reads each input once and writes each output once."""
    if name in _MOVE_NOTHING:
        return 0
    if name in _ONLY_WRITE:
        return _size(result)
    if name in _LOOK_UP:  # it reads only the elements that it returns
        return _size(args[1:]) + 2 * _size(result)
    if name == "scatter_":
        return _size(args[1:]) + args[2].numel() * result.element_size()
    if name == "copy_":
        return _size(args[1]) + _size(result)
    if name == "_fused_adamw_":  # it reads weights, gradients and two moments, and writes all but the gradients
        return 7 * _size(args[0])
    if name == "_foreach_mul_":
        return 2 * _size(args[0])
    return _size(args) + _size([value for key, value in kwargs.items() if key != "out"]) + _size(result)


class ByteCounter(TorchDispatchMode):
    """Add up the bytes that torch's operators move on the `meta` device, by the operator's name."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: collections.Counter[str] = collections.Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            name = func.overloadpacket.__name__
            self.counts[name] += moved_bytes(name, args, kwargs or {}, result)
        return result


class _CudaFunctions(TorchFunctionMode):
    """Do for GPT-2's layers what CUDA does and `meta` does not: autocast to bf16, and fused attention."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear:
            args = [None if tensor is None else tensor.bfloat16() for tensor in args]
        if func is F.scaled_dot_product_attention:
            # As on CUDA, the result is stored token by token. The operator takes [batch, length, heads, dim].
            q, k, v = (tensor.transpose(1, 2) for tensor in args[:3])
            how = (None, None, q.size(1), k.size(1), 0.0, True, False)
            return torch.ops.aten._flash_attention_forward(q, k, v, *how)[0].transpose(1, 2)
        return func(*args, **kwargs)


@contextlib.contextmanager
def like_an_h100() -> Iterator[None]:
    """Make lmkit choose, for tensors on `meta`, the kernels that it chooses on an H100 in bf16."""
    choose = gpu_attention.choose_kernel
    with (
        mock.patch.object(gpu_attention, "choose_kernel", lambda *arguments: choose(*arguments[:-1], 9)),
        mock.patch("torch.amp.is_autocast_available", lambda kind: True),
        mock.patch("torch.is_autocast_enabled", lambda kind: kind == "meta"),
        mock.patch("torch.get_autocast_dtype", lambda kind: torch.bfloat16),
        _CudaFunctions(),
    ):
        yield


def _gpt2() -> Decoder:
    cfg = DecoderConfig(
        family="gpt2",
        decoder_layers=12,
        decoder_embed_dim=768,
        decoder_ffn_embed_dim=3072,
        decoder_attention_heads=12,
        activation_fn="gelu_accurate",
        decoder_normalize_before=True,
        decoder_learned_pos=True,
        no_scale_embedding=True,
        share_decoder_input_output_embed=True,
        dropout=0.0,
    )
    with META:
        return Decoder(cfg, types.SimpleNamespace(dictionary=range(SYMBOLS), max_positions=LENGTH))


def _clip_and_step(weights: list[Tensor]) -> None:
    """Call the operators behind clipping and fused AdamW, whose Python class refuses the `meta` device."""
    grads = [weight.grad for weight in weights]
    torch._foreach_norm(grads)
    torch._foreach_mul_(grads, 0.5)
    first, second = ([torch.empty_like(weight) for weight in weights] for _ in range(2))
    steps = [torch.empty((), device=META) for _ in weights]
    rates = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.95, "weight_decay": 0.1, "eps": 1e-8}
    torch._fused_adamw_(weights, grads, first, second, [], steps, amsgrad=False, maximize=False, **rates)


def _count(work: Callable[[], object]) -> collections.Counter[str]:
    with like_an_h100(), ByteCounter() as counter:
        work()
    return counter.counts


def count_update() -> dict[str, collections.Counter[str]]:
    """Return the bytes of each part of an update, by operator."""
    model = _gpt2().train()
    tokens = to_device(torch.zeros(BATCH, LENGTH, dtype=torch.int64), META)
    features = torch.empty(BATCH * LENGTH, 768, device=META, requires_grad=True)
    loss = _count(lambda: model.head.loss(features, tokens.flatten()).backward())
    model.zero_grad()
    passes = _count(lambda: model.target_loss(tokens, tokens).backward())
    with torch.no_grad():
        step = _count(lambda: _clip_and_step(list(model.parameters())))
    return {"embeddings and blocks": passes - loss, "vocabulary loss": loss, "clipping and AdamW": step}


def traffic(folder: Path, rounds: int) -> None:
    parts = count_update()
    parts["the whole update"] = sum(parts.values(), collections.Counter())
    print("\n| traffic, GB | Matrix products | Attention | Other operators | All |\n|---|---|---|---|---|")
    for part, counts in parts.items():
        products = sum(count for name, count in counts.items() if name in _PRODUCTS)
        attention = sum(count for name, count in counts.items() if "attention" in name)
        columns = (products, attention, counts.total() - products - attention, counts.total())
        print(f"| {part} | {' | '.join(f'{count / 1e9:.1f}' for count in columns)} |")


if __name__ == "__main__":
    traffic(Path(), 1)
