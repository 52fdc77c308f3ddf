"""Copies between the host and an accelerator that make neither wait for the other."""

import numpy as np
import torch
from torch import Tensor

_ORIGINAL = "lmkit_original"


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """In memory that the device can read by itself."""
    if device.type not in ("cuda", "xpu") or not tensor.is_cpu:
        return tensor
    with torch.accelerator.device_index(device.index):  # another thread would take the first device
        return tensor.pin_memory()


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device)
    copy = pinned(tensor, device).to(device, non_blocking=True)
    setattr(copy, _ORIGINAL, tensor)
    return copy


def on_host(tensor: Tensor) -> Tensor:
    """At once for a batch's tensor that nothing has changed. For any other, the device must first finish its work."""
    is_as_sent = hasattr(tensor, _ORIGINAL) and not tensor.is_inference() and tensor._version == 0
    return getattr(tensor, _ORIGINAL) if is_as_sent else tensor.cpu()
