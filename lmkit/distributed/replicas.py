"""One rank's copy of the model: alone, or under DDP, which averages the gradients of all copies."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lmkit.data.datasets.base import Batch
from lmkit.distributed.device import Device, is_out_of_memory
from lmkit.distributed.group import Group
from lmkit.metrics import Scores

if TYPE_CHECKING:
    from lmkit.training.objective import Objective

Weigh = Callable[[Scores], Any]  # gives the loss to take the gradient of


class Replica:
    """One rank's model and criterion, on its device. This base class does not communicate with other ranks."""

    is_sharded = False  # if so, all ranks must make the same number of passes

    def __init__(self, objective: "Objective", device: Device, group: Group) -> None:
        self.objective, self.device, self.group = objective.to(device.place), device, group

    def run(self, batch: Batch, weigh: Weigh | None = None, is_last: bool = False) -> Scores | None:
        """Run the model and the criterion on a batch. Return the criterion's `Scores`, or None if memory ran out.

        If `weigh` is given, it turns the scores into a loss, and a backward pass follows. `is_last` marks the update's
        last micro-batch, during which the ranks reduce their gradients.
        """
        try:
            with self.device.precision():
                scores: Scores = self.objective(self.device.put(batch))
            loss = weigh(scores) if weigh else None
            if is_last:
                self._before_last_backward()
            if isinstance(loss, Tensor) and loss.requires_grad:
                loss.backward()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return None
        return scores

    def gradients(self) -> list[Tensor]:
        """Return each trained parameter's gradient, averaged over the ranks. Under FSDP2, it is this rank's shard.

        Call it after an update's backward passes. An unused parameter gets a gradient of zeros, so that the result
        does not depend on which ranks used it.
        """
        for parameter in self._trained:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return [self.local(parameter.grad) for parameter in self._trained if parameter.grad is not None]

    @property
    def counts_in_norm(self) -> bool:
        """Whether this rank's `gradients()` count in the global gradient norm.

        Of the ranks that hold the same gradients, only one counts them.
        """
        return self.is_sharded or self.group.is_first

    def add_up(self, tensor: Tensor) -> None:
        """Replace a tensor on the device by its sum over all ranks. On a GPU, the host does not wait for that."""
        if self.group.size > 1:
            dist.all_reduce(tensor)

    def local(self, tensor: Tensor) -> Tensor:
        """Return this rank's shard of a parameter or a gradient. Without sharding, that is the whole tensor."""
        return tensor

    def placed_like(self, parameter: Tensor, whole: Tensor) -> Tensor:
        """Return a copy of `whole`, which has the parameter's shape, sharded in the same way as the parameter."""
        return whole.clone()

    @property
    def _trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.objective.parameters() if parameter.requires_grad]

    def _before_last_backward(self) -> None:
        pass


class _Parameters(nn.Module):
    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.held = nn.ParameterList(parameters)

    def forward(self) -> None:
        pass


class DataParallel(Replica):
    """A replica under DDP, which all-reduces each bucket of gradients during the last backward pass.

    DDP wraps only the parameters, and is told to start just before that pass. Gradients that the pass does not
    reach are then handed in as zeros. So a rank may have no batch, leave out a head, or run out of memory halfway.
    """

    def __init__(self, objective: "Objective", device: Device, group: Group, bucket_mb: int) -> None:
        super().__init__(objective, device, group)
        self._ddp = DistributedDataParallel(
            _Parameters(self._trained), bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True
        )
        self._waiting: set[Tensor] | None = None
        for parameter in self._trained:
            parameter.register_post_accumulate_grad_hook(lambda p: self._waiting.discard(p) if self._waiting else None)
        # DDP lays its buckets out anew after its first use. With that done now, a resumed run adds in the same order.
        self.gradients()
        objective.zero_grad()

    def _before_last_backward(self) -> None:
        self._ddp()
        self._waiting = set(self._trained)

    def gradients(self) -> list[Tensor]:
        if self._waiting is None:
            self._before_last_backward()
        for parameter in [parameter for parameter in reversed(self._trained) if parameter in (self._waiting or ())]:
            parameter.backward(torch.zeros_like(parameter))
        self._waiting = None
        return super().gradients()
