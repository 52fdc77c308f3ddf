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
    """Return the Python number in a tensor of one element. A number is returned as it is."""
    if hasattr(tensor, "item"):
        return tensor.item()
    return tensor[0] if hasattr(tensor, "__getitem__") else tensor


def split_paths(paths: str, separator: str = ":") -> list[str]:
    """Split a list of data folders, such as `a:b:c`, into its paths."""
    return shard_paths(paths) if separator == ":" else paths.split(separator)


def get_perplexity(loss: Any, round: int = 2, base: float = 2) -> float:
    """Return `base ** loss`, or 0 if the loss is None. The result is not rounded."""
    try:
        return 0.0 if loss is None else math.pow(base, float(loss))
    except OverflowError:
        return math.inf


def softmax(x: Tensor, dim: int, onnx_trace: bool = False) -> Tensor:
    """Return the softmax along `dim`, in float32."""
    return x.softmax(dim, dtype=torch.float32)


def log_softmax(x: Tensor, dim: int, onnx_trace: bool = False) -> Tensor:
    """Return the log-softmax along `dim`, in float32."""
    return x.log_softmax(dim, dtype=torch.float32)


def get_available_activation_fns() -> list[str]:
    """Return the names that `--activation-fn` takes."""
    return list(get_args(ActivationName))


def get_activation_fn(activation: str) -> Callable[[Tensor], Tensor]:
    """Return the activation function of this name."""
    return functools.partial(plain_activate, name=kernel_activation(str(activation)))


def make_positions(tensor: Tensor, padding_idx: int, onnx_trace: bool = False) -> Tensor:
    """Return each token's position, counted from `padding_idx + 1`. Padding gets `padding_idx`."""
    is_real = tensor != padding_idx
    return is_real.cumsum(1) * is_real + padding_idx


def fill_with_neg_inf(tensor: Tensor) -> Tensor:
    """Fill the tensor with -inf in place, and return it."""
    return tensor.fill_(-math.inf)


def strip_pad(tensor: Tensor, pad: int) -> Tensor:
    """Return the ids of a tensor that are not `pad`."""
    return tensor[tensor != pad]


def move_to_cpu(sample: Any) -> Any:
    """Return the batch with its tensors on the CPU."""
    return HOST.put(sample)


def eval_bool(x: Any, default: bool = False) -> bool:
    """Convert a value or a Python literal, such as `True` in a string, to a bool. None gives `default`."""
    return default if x is None else bool(ast.literal_eval(x) if isinstance(x, str) else x)


def eval_str_list(x: Any, type: Callable[[Any], Any] = float) -> list[Any] | None:
    """Convert a value, a list, or a string such as "[0.9, 0.98]" to a list of `type`. None stays None."""
    x = ast.literal_eval(x) if isinstance(x, str) else x
    return None if x is None else [type(each) for each in (x if isinstance(x, list | tuple) else [x])]


def csv_str_list(x: str) -> list[str]:
    """Split a string at its commas."""
    return x.split(",")


def safe_getattr(obj: Any, k: str, default: Any = None) -> Any:
    """Return the attribute `k`, or `default` if the object has none."""
    return getattr(obj, k, default)


def safe_hasattr(obj: Any, k: str) -> bool:
    """Return whether the object has the attribute `k`, with a value other than None."""
    return getattr(obj, k, None) is not None


def get_data_parallel_rank() -> int:
    """Return this process's rank, which is 0 in a run on one process."""
    return dist.get_rank() if dist.is_initialized() else 0


def get_data_parallel_world_size() -> int:
    """Return the number of ranks."""
    return dist.get_world_size() if dist.is_initialized() else 1


get_global_rank, get_global_world_size = get_data_parallel_rank, get_data_parallel_world_size
