"""The objective under FSDP2: each rank keeps a slice of every parameter, gradient and optimizer state."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from lmkit.data.dataset import Batch
from lmkit.errors import RunError, UserError
from lmkit.metrics import Scores
from lmkit.modules.block import Block
from lmkit.training.device import Device, is_out_of_memory
from lmkit.training.distributed.group import Group
from lmkit.training.distributed.replicas import Replica, Weigh
from lmkit.training.objective import Objective


class _Touch(torch.autograd.Function):
    """The identity, with a zero gradient for some parameters. FSDP needs the same ones to have one on all ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.shapes = [parameter.shape for parameter in parameters]
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *(grad.new_zeros(()).expand(shape) for shape in ctx.shapes)


class _Root(nn.Module):
    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


class FullySharded(Replica):
    """A unit's parameters are whole only while it runs. The units are the stack's blocks, or a model's
    `shard_units()`, and then everything else together.

    Every unit's forward and backward pass is an exchange with all ranks. So a rank that runs out of memory in a
    forward pass goes through the remaining units idly, and adds a gradient of zero.
    """

    is_sharded = True

    def __init__(self, objective: Objective, device: Device, group: Group) -> None:
        self.objective, self.device, self.group = objective, device, group  # FSDP moves each unit as it shards it
        for name in (name for name, parameter in objective.named_parameters() if not parameter.ndim):
            raise UserError(
                f"--ddp-backend fully_sharded cannot slice {name}, which is a scalar. Give it the shape [1]."
            )
        own = getattr(objective.model, "shard_units", None)
        self._units: list[nn.Module] = list(own() if own else (m for m in objective.modules() if isinstance(m, Block)))
        self._mesh, self._root = init_device_mesh(device.place.type, (group.size,)), _Root(objective)
        self._passed: list[Tensor] = []  # the units' outputs in this pass
        self._failure: BaseException | None = None
        self._is_idle = False
        for unit in self._units:
            unit.forward = functools.partial(self._unit_forward, unit, unit.forward)
            fully_shard(unit, mesh=self._mesh)
            unit.register_forward_hook(self._after_unit)
        fully_shard(self._root, mesh=self._mesh, reshard_after_forward=False)

    def run(self, batch: Batch, weigh: Weigh | None = None, is_last: bool = False) -> Scores | None:
        found: list[Scores] = []

        def work() -> Tensor:
            loss = None
            try:
                with self.device.precision():
                    found.append(self.objective(self.device.put(batch)))
                loss = weigh(found[0]) if weigh else None
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or len(self._passed) > len(self._units):
                    raise
            if not isinstance(loss, Tensor) or not loss.requires_grad:
                loss = self._idle_pass()
            return self._touched(loss, self._root)

        try:
            loss = self._root(work)
            self._passed, self._failure, self._is_idle = [], None, False
            loss.backward() if weigh else self._root.reshard()  # type: ignore[operator]
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(
                f"Rank {self.group.rank} ran out of memory where sharded ranks cannot start again. Halve the batch "
                "and double --update-freq, which gives the same gradient, and resume."
            ) from error
        return found[0] if found else None

    def _unit_forward(self, unit: nn.Module, forward: Callable[..., Any], x: Tensor, *more: Any, **named: Any) -> Any:
        try:
            x = x if self._is_idle else forward(x, *more, **named)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self._failure = error.with_traceback(None)  # raised again once FSDP has finished with the unit
        return self._touched(x, unit) if isinstance(x, Tensor) else x

    def _after_unit(self, unit: nn.Module, inputs: Any, output: Any) -> None:
        self._passed.append(output if isinstance(output, Tensor) else output[0])
        if self._failure and not self._is_idle:
            raise self._failure

    def _idle_pass(self) -> Tensor:
        self._is_idle = True
        x = self._passed[-1] if self._passed else torch.zeros(1, device=self.device.place, requires_grad=True)
        for unit in self._units[len(self._passed) :]:
            x = unit(x)
        return x.flatten()[:0].sum()

    @staticmethod
    def _touched(x: Tensor, unit: nn.Module) -> Tensor:
        whole = [p for p in unit.parameters() if p.requires_grad and not isinstance(p, DTensor)]
        return _Touch.apply(x, *whole) if torch.is_grad_enabled() else x

    def local(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]

    def placed_like(self, parameter: Tensor, whole: Tensor) -> Tensor:
        assert isinstance(parameter, DTensor)
        return distribute_tensor(whole, self._mesh, parameter.placements, src_data_rank=None).clone()
