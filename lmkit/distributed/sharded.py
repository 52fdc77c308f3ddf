"""The objective under FSDP2: each rank keeps a slice of every parameter, gradient and optimizer state."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from lmkit.data.datasets.base import Batch
from lmkit.distributed.device import Device, is_out_of_memory
from lmkit.distributed.group import Group
from lmkit.distributed.replicas import Replica, Weigh
from lmkit.errors import RunError, UserError
from lmkit.messages import warn
from lmkit.metrics import Scores
from lmkit.models.base import hooks_of
from lmkit.modules.block import Block
from lmkit.modules.deferred import Materializer, Reader, materialize, reader_of

if TYPE_CHECKING:
    from lmkit.training.objective import Objective


class _Touch(torch.autograd.Function):
    """Returns its input, and gives the parameters a zero gradient. FSDP2 needs the same gradients on all ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.kinds = [(parameter.shape, parameter.dtype) for parameter in parameters]
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *(grad.new_zeros((), dtype=dtype).expand(shape) for shape, dtype in ctx.kinds)


class _Root(nn.Module):
    def __init__(self, objective: "Objective") -> None:
        super().__init__()
        self.objective = objective

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


class FullySharded(Replica):
    """A replica under FSDP2, which gathers the parameters of one unit at a time, while that unit runs.

    The units are the stack's blocks, or the model's `shard_units()`. All other parameters form one more unit.

    Every unit's forward and backward pass is an exchange with all ranks. So a rank that runs out of memory in a
    forward pass goes through the remaining units idly, and adds a gradient of zero. It can do that only if the
    others run each unit once and in order, which the ranks find out together during their first pass.
    """

    is_sharded = True

    def __init__(self, objective: "Objective", device: Device, group: Group, shard_count: int | None = None) -> None:
        """Each copy of the model is sharded across `shard_count` consecutive ranks; by default, across all."""
        self.objective, self.device, self.group = objective, device, group  # FSDP moves each unit as it shards it
        for name, parameter in objective.named_parameters():
            if not parameter.ndim:
                raise UserError(f"FSDP2 cannot shard {name}, which is a scalar. Give it the shape [1].")
        units = hooks_of(objective.model).shard_units()
        if units is None:
            units = [module for module in objective.modules() if isinstance(module, Block)]
        self._units: list[nn.Module] = list(units)
        if not self._units:
            warn(
                "The model has none of lmkit's blocks, so every rank gathers all its weights for each pass. To save "
                "that memory, give it a method shard_units() that returns its layers."
            )
        self._shard_count = shard_count or group.size
        shape = (group.size // self._shard_count, self._shard_count)
        if shape[0] == 1:
            self._mesh = init_device_mesh(device.place.type, shape[1:])
        else:
            self._mesh = init_device_mesh(device.place.type, shape, mesh_dim_names=("replicate", "shard"))
        self._root = _Root(objective)
        self._passed: list[Tensor] = []  # the units' outputs in this pass
        self._failure: BaseException | None = None
        self._is_idle = self._has_run_out = self._is_forward = self._needs_gradient = False
        self._input_needs_gradient: bool | None = None  # that of the first unit; not with frozen embeddings
        self._is_regular: dict[bool, bool] = {}  # whether passes run each unit once, in training and in evaluation
        self._shard()

    @property
    def counts_in_norm(self) -> bool:
        return self.group.rank < self._shard_count

    def _shard(self) -> None:
        """Shard the model with FSDP2, creating or loading its weights block by block, so no rank holds them all."""
        readers: dict[str, Reader] = {}
        stored = set()
        for name, parameter in self.objective.named_parameters():
            if reader := reader_of(parameter):
                readers[name] = reader
                stored.add(id(parameter))

        def values(tensor: Tensor) -> Tensor:  # of a stored weight, only the slice is read, after the sharding
            return torch.empty(tensor.shape, dtype=tensor.dtype) if id(tensor) in stored else materialize(tensor)

        weights = Materializer(self.objective, values)
        # Without this policy, autograd would keep autocast's copy of every whole weight until the backward pass.
        # The root is whole during all of a pass anyway. It stays in fp32, and so does the residual stream.
        policy = MixedPrecisionPolicy(cast_forward_inputs=False)
        if self.device.dtype != torch.float32:
            policy = MixedPrecisionPolicy(self.device.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for unit in self._units:
            weights.fill(unit)
            unit.forward = functools.partial(self._unit_forward, unit, unit.forward)
            fully_shard(unit, mesh=self._mesh, mp_policy=policy)
            unit.register_forward_pre_hook(self._before_unit, prepend=True)
            unit.register_forward_hook(self._after_unit)
        weights.fill(self.objective)
        fully_shard(self._root, mesh=self._mesh, reshard_after_forward=False)
        for name, reader in readers.items():
            sharded = self.objective.get_parameter(name).detach()
            found = reader(sharded)
            if not isinstance(found, DTensor):
                found = self.placed_like(sharded, found)
            self.local(sharded).copy_(self.local(found))

    def run(self, batch: Batch, weigh: Weigh | None = None, is_last: bool = False) -> Scores | None:
        found: list[Scores] = []

        def work() -> Tensor:
            loss = None
            try:
                with self.device.precision():
                    found.append(self.objective(self.device.put(batch)))
                loss = weigh(found[0]) if weigh else None
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or not self._is_regular.get(self.objective.training, True):
                    raise
                self._has_run_out = True
            if not isinstance(loss, Tensor) or not loss.requires_grad:
                loss = self._idle_pass()
            self._agree_on_order(len(self._passed) == len(self._units), is_end=True)
            return self._touched(loss, self._root)

        self._is_forward, self._has_run_out, self._needs_gradient = True, False, torch.is_grad_enabled()
        if self._shard_count < self.group.size:  # the copies of the model add up their gradients once in an update
            self._root.set_requires_all_reduce(is_last)  # type: ignore[operator]
        try:
            loss = self._root(work)
            self._passed, self._failure, self._is_idle, self._is_forward = [], None, False, False
            if weigh:
                loss.backward()
            else:
                self._root.reshard()  # type: ignore[operator]
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(
                f"Rank {self.group.rank} ran out of memory where sharded ranks cannot start again. Halve the batch "
                "and double --update-freq, which gives the same gradient, and resume."
            ) from error
        return found[0] if found else None

    def _before_unit(self, unit: nn.Module, inputs: Any) -> None:
        if self._is_forward:  # and not in a backward pass that recomputes activations
            is_next = self._units[len(self._passed) :][:1] == [unit]
            self._agree_on_order(is_next and torch.is_grad_enabled() == self._needs_gradient, is_end=False)
            if self._needs_gradient and not self._passed:
                self._match_first_input(inputs)

    def _match_first_input(self, inputs: Any) -> None:
        """Make an idle rank's first input need a gradient if the others' does, or their backward passes would differ.

        The ranks tell each other until one has reached the first unit, since any may run out of memory before it.
        """
        needs_gradient = not self._is_idle and any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
        if self._input_needs_gradient is None:
            is_known, is_needed = self.group.highest(not self._is_idle, needs_gradient)
            self._input_needs_gradient = bool(is_needed) if is_known else None
        elif not self._is_idle:
            self._input_needs_gradient = needs_gradient
        if self._is_idle:
            inputs[0].requires_grad_(self._input_needs_gradient is not False)

    def _agree_on_order(self, is_regular: bool, is_end: bool) -> None:
        """Record whether all ranks run each FSDP2 unit (usually a block) once, in the order of its definition.

        `is_regular` says whether this rank has done so until now. The ranks compare that only in their first forward
        pass: before each unit, and at the end (`is_end`).
        """
        training = self.objective.training
        if training not in self._is_regular:
            is_regular = not self.group.highest(not is_regular)[0]
            if is_end or not is_regular:
                self._is_regular[training] = is_regular
            if self._has_run_out and not is_regular:
                raise MemoryError
        elif not is_regular:
            self._is_regular[training] = False

    def _unit_forward(self, unit: nn.Module, forward: Callable[..., Any], x: Tensor, *more: Any, **named: Any) -> Any:
        try:
            x = x if self._is_idle else forward(x, *more, **named)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self._failure = error.with_traceback(None)  # raised again once FSDP has finished with the unit
        return self._touched(x, unit) if isinstance(x, Tensor) else x

    def _after_unit(self, unit: nn.Module, inputs: Any, output: Any) -> None:
        is_decoding = not self._needs_gradient and len(self._passed) > len(self._units)
        if self._is_forward and not is_decoding:  # a search runs the units for every token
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
