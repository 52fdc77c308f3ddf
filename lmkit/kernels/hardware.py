"""The capabilities of a device on which the choice of a kernel depends."""

import torch

HALF_PRECISIONS = (torch.float16, torch.bfloat16)


def cuda_generation(device: torch.device) -> int:
    """Return the major compute capability of a CUDA device, such as 9 for an H100, and 0 for any other device."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def has_float32_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether `torch.mm` can multiply matrices of `dtype` into a float32 result, through `out_dtype`.

    NVIDIA's GPUs can, in bfloat16 from Ampere on. So can the `meta` device, which stands in for them.
    """
    if dtype not in HALF_PRECISIONS:
        return False
    if device.type == "cuda" and torch.version.hip is None:
        return dtype == torch.float16 or cuda_generation(device) >= 8
    return device.type == "meta" and torch.__version__ >= "2.13"  # 2.11's `addmm` mistakes `out_dtype` for `beta` there
