"""`fairseq.utils`, and the rank and world size of `fairseq.distributed.utils`."""

import ast
import functools
import math
from collections.abc import Callable
from typing import Any, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from lmkit.data.storage.folder import shard_paths
from lmkit.distributed.device import HOST
from lmkit.kernels.activation import plain_activate
from lmkit.models.activations import ActivationName, kernel_activation


def item(tensor: Any) -> Any:
    if hasattr(tensor, "item"):
        return tensor.item()
    return tensor[0] if hasattr(tensor, "__getitem__") else tensor


def split_paths(paths: str, separator: str = ":") -> list[str]:
    return shard_paths(paths) if separator == ":" else paths.split(separator)


def get_perplexity(loss: Any, round: int = 2, base: float = 2) -> float:
    try:
        return 0.0 if loss is None else math.pow(base, float(loss))
    except OverflowError:
        return math.inf


def softmax(x: Tensor, dim: int, onnx_trace: bool = False) -> Tensor:
    return x.softmax(dim, dtype=torch.float32)


def log_softmax(x: Tensor, dim: int, onnx_trace: bool = False) -> Tensor:
    return x.log_softmax(dim, dtype=torch.float32)


def get_available_activation_fns() -> list[str]:
    return list(get_args(ActivationName))


def get_activation_fn(activation: str) -> Callable[[Tensor], Tensor]:
    return functools.partial(plain_activate, name=kernel_activation(str(activation)))


def make_positions(tensor: Tensor, padding_idx: int, onnx_trace: bool = False) -> Tensor:
    """Return each token's position, counted from `padding_idx + 1`. Padding gets `padding_idx`."""
    is_real = tensor != padding_idx
    return is_real.cumsum(1) * is_real + padding_idx


def fill_with_neg_inf(tensor: Tensor) -> Tensor:
    return tensor.fill_(-math.inf)


def strip_pad(tensor: Tensor, pad: int) -> Tensor:
    return tensor[tensor != pad]


def move_to_cpu(sample: Any) -> Any:
    return HOST.put(sample)


def eval_bool(x: Any, default: bool = False) -> bool:
    return default if x is None else bool(ast.literal_eval(x) if isinstance(x, str) else x)


def eval_str_list(x: Any, type: Callable[[Any], Any] = float) -> list[Any] | None:
    x = ast.literal_eval(x) if isinstance(x, str) else x
    return None if x is None else [type(each) for each in (x if isinstance(x, list | tuple) else [x])]


def csv_str_list(x: str) -> list[str]:
    return x.split(",")


def safe_getattr(obj: Any, k: str, default: Any = None) -> Any:
    return getattr(obj, k, default)


def safe_hasattr(obj: Any, k: str) -> bool:
    return getattr(obj, k, None) is not None


def get_data_parallel_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_data_parallel_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


get_global_rank, get_global_world_size = get_data_parallel_rank, get_data_parallel_world_size
