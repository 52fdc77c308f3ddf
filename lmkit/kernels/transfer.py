"""Copies between the host and an accelerator that make neither wait for the other."""

import numpy as np
import torch
from torch import Tensor

_ORIGINAL = "lmkit_original"


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor in page-locked host memory, which the device can copy without the host waiting."""
    if device.type not in ("cuda", "xpu") or not tensor.is_cpu:
        return tensor
    with torch.accelerator.device_index(device.index):  # another thread would take the first device
        return tensor.pin_memory()


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy host values to the device without waiting for the transfer.

    The result keeps a reference to the CPU tensor, so that `on_host` can return that without a copy back.
    """
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device)
    copy = pinned(tensor, device).to(device, non_blocking=True)
    setattr(copy, _ORIGINAL, tensor)
    return copy


def on_host(tensor: Tensor) -> Tensor:
    """Return the tensor's values on the CPU.

    For an unchanged tensor of the batch, this returns the CPU original, and so never waits for a GPU.
    For any other tensor it is `tensor.cpu()`, which waits until the GPU has finished its queued work.
    """
    is_as_sent = hasattr(tensor, _ORIGINAL) and not tensor.is_inference() and tensor._version == 0
    return getattr(tensor, _ORIGINAL) if is_as_sent else tensor.cpu()
