"""`--profile`: measures with torch's profiler which kinds of operation take an update's time."""

import collections
import contextlib
import os
import re
import time
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch.profiler import DeviceType, ProfilerActivity

from lmkit.distributed.device import Device
from lmkit.messages import notice, warn

T = TypeVar("T")

_WARM_UP, _WATCHED = 2, 5  # the numbers of updates that are skipped and that are then profiled
_DATA, _REST = "waiting for batches", "other operations"
# For each kind, a regular expression for the names of its operations and GPU kernels. The first match counts.
_KINDS = {
    _DATA: _DATA,
    "attention": r"^(?!autograd).*(lmkit::(cross_)?attention|flash|fmha|sdpa|flex|scaled_dot)",
    "matrix products": r"::(matmul|linear|mm|addmm_?|bmm|baddbmm_?)$|gemm|nvjet|cutlass",
    "softmax and loss": r"cross_entropy|softmax|nll_loss",
    "norms": r"layer_norm|rms_norm|lmkit::norm",
    "activations, dropout, rotation": r"lmkit::(?!muon)|gelu|silu|relu|dropout|triton",
    "optimizer and clipping": r"Optimizer\.|adam|muon|foreach|multi_tensor|vector_norm",
    "other ranks": r"nccl|gloo|c10d",
    _REST: r"aten::|at::native|memcpy|memset",
}


class Profile:
    """Profiles updates 3 to 7 and then prints where their time went. Unless `is_on`, it does nothing."""

    def __init__(self, device: Device, is_on: bool) -> None:
        self._device, self._is_on, self._updates = device.place, is_on, 0
        self._seconds: collections.Counter[str] = collections.Counter()
        self._total = 0.0

    @contextlib.contextmanager
    def update(self) -> Iterator[None]:
        """A context manager around one training update. If profiling is on, it profiles the updates 3 to 7."""
        self._updates += 1
        if not self._is_on or self._updates <= _WARM_UP:
            yield
            return
        kind = self._device.type.upper()
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints a line at each start and stop
        with torch.profiler.profile(activities=[getattr(ProfilerActivity, kind, ProfilerActivity.CPU)]) as profiler:
            start = time.perf_counter()
            yield
            if self._device.type != "cpu":
                torch.accelerator.synchronize(self._device)
            self._total += time.perf_counter() - start
        for event in profiler.events() or ():
            is_kernel = event.device_type != DeviceType.CPU
            spent = event.self_device_time_total if is_kernel else event.self_cpu_time_total
            name = next((name for name, words in _KINDS.items() if re.search(words, event.key, re.IGNORECASE)), None)
            if (is_kernel and not event.is_user_annotation) or (name and kind == "CPU"):
                self._seconds[name or _REST] += spent / 1e6
        if self._updates == _WARM_UP + _WATCHED:
            self.close()

    def wait_for(self, batches: Iterator[T]) -> T:
        """Return the next item of `batches`, and count the time as waiting for data."""
        with torch.profiler.record_function(_DATA) if self._is_on else contextlib.nullcontext():
            return next(batches)

    def close(self) -> None:
        """Print the profile, unless that has been done, and stop profiling."""
        if self._is_on and not self._total:
            warn(f"--profile needs a run of more than {_WARM_UP} updates.")
        elif self._is_on:
            count = self._updates - _WARM_UP
            rest = "Python and autograd" if self._device.type == "cpu" else "the device is idle"
            notice(f"An update takes {1000 * self._total / count:,.1f} ms under the profiler, in the mean of {count}:")
            for name, seconds in [*self._seconds.most_common(), (rest, max(self._total - self._seconds.total(), 0))]:
                notice(f"{seconds / self._total:7.1%} {1000 * seconds / count:10,.1f} ms  {name}")
        self._is_on = False
