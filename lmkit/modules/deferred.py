"""Building a model without the memory of its weights, and computing each weight later with the values it would have.

Within `deferring()`, a large new tensor exists only on the meta device, and every operation that writes to it is
recorded with the state of the random generator. `materialize` replays those operations for one tensor. So any
initialisation code gives the same weights as it does in an ordinary build, and needs no second version for shards.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

SMALLEST = 1 << 14  # elements of a deferred tensor; smaller ones are computed at once

# Reads a stored tensor. Given a sharded tensor of its shape, it may return one like that, with only this rank's slice.
Reader = Callable[[Tensor | None], Tensor]

_aten = torch.ops.aten
_OVERWRITING = (_aten.copy_, _aten.normal_, _aten.uniform_, _aten.fill_, _aten.zero_)

# While recording: the large real tensors that recorded operations read, each with its version at that time.
_constants: contextvars.ContextVar[list[tuple[Tensor, int]]] = contextvars.ContextVar("constants")
_draws = contextvars.ContextVar("draws", default=True)


class CannotDefer(RuntimeError):
    """Raised if a model's initialization does something to a lazy tensor that cannot be recorded and run later."""


@dataclasses.dataclass(eq=False)
class _Step:
    """One torch operation on a lazy tensor, recorded to be run later.

    It creates a new storage, or changes in place the one that results from the `previous` operation.
    """

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Tensor  # on the meta device
    is_in_place: bool = False
    is_read: bool = False  # `function` is a `Reader`
    previous: "_Step | None" = None  # None for an in-place operation that overwrites everything
    random_state: Tensor | None = None  # of the generator, before the operation
    random_state_after: Tensor | None = None


@dataclasses.dataclass(eq=False)
class _Memory:
    """The storage that a lazy tensor shares with its views. It holds no data, only the last operation that wrote it."""

    step: _Step


@dataclasses.dataclass(eq=False)
class _Value:
    """A snapshot of a lazy tensor: the last operation recorded on its storage, and its shape and strides."""

    step: _Step
    view: Tensor  # on the meta device


class Deferred(Tensor):
    """A CPU tensor whose values are not computed yet. Operations that need them compute them."""

    view_on_meta: Tensor
    memory: _Memory

    def __new__(cls, view: Tensor, memory: _Memory) -> "Deferred":
        geometry: Any = {"strides": view.stride(), "storage_offset": view.storage_offset(), "dtype": view.dtype}
        tensor = Tensor._make_wrapper_subclass(cls, view.shape, device="cpu", **geometry)  # type: ignore[arg-type]
        tensor.view_on_meta, tensor.memory = view, memory
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise CannotDefer("a tensor's .data is replaced by one of another shape, type or device")
        if value is not self:
            self.detach().copy_(value)

    def data_ptr(self) -> int:
        raise CannotDefer("a tensor's address is read")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone()
        return memo.setdefault(
            id(self), nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)})"


class _DeferNewTensors(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(func, args, kwargs or {})


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """Within the block, large new CPU tensors are lazy: their operations are recorded, and run when values are needed.

    So a model can be built without memory for its weights. Raises `CannotDefer` if an operation cannot be run later.
    """
    constants: list[tuple[Tensor, int]] = []
    token = _constants.set(constants)
    try:
        with _DeferNewTensors():
            yield
    finally:
        _constants.reset(token)
    if any(tensor._version != version for tensor, version in constants):
        raise CannotDefer("a large tensor is changed after a weight was computed from it")


@contextlib.contextmanager
def only_shapes() -> Iterator[None]:
    """Within the block, the random initialization of lazy tensors is skipped, for callers that need only shapes.

    That is far quicker, but the tensors' values are wrong.
    """
    token = _draws.set(False)
    try:
        yield
    finally:
        _draws.reset(token)


def is_deferring() -> bool:
    """Return whether the caller is within `deferring()`, where large new tensors are computed lazily."""
    return _constants.get(None) is not None


def deferred_read(read: Reader, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a tensor that calls `read` whenever its values are needed."""
    view = torch.empty(shape, dtype=dtype, device="meta")
    return Deferred(view, _Memory(_Step(read, (None,), {}, view, is_read=True)))


def reader_of(tensor: Tensor) -> Reader | None:
    """If a lazy tensor is an unchanged copy of another, such as a checkpoint's weight, return a function to read that.

    For any other tensor, return None.
    """
    if not isinstance(tensor, Deferred):
        return None
    step = tensor.memory.step
    if step.function is not _aten.copy_.default or step.previous or not _is_same_view(tensor.view_on_meta, step.result):
        return None
    source = step.args[1]
    if isinstance(source, Tensor) and source.shape == tensor.shape:
        return lambda like: source
    if isinstance(source, _Value) and source.step.is_read and source.view.shape == tensor.shape:
        return source.step.function if _is_same_view(source.view, source.step.result) else None
    return None


def _is_same_view(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.stride(), first.dtype) == (second.shape, second.stride(), second.dtype)


def materialize(tensor: Tensor) -> Tensor:
    """Return an ordinary tensor with the values of a deferred one. Any other tensor is returned as it is."""
    if not isinstance(tensor, Deferred):
        return tensor
    with _disable_current_modes(), torch.no_grad():
        return _view_of(_replay(tensor.memory.step, {}), tensor.view_on_meta)


class Materializer:
    """Computes a model's lazily initialized (`Deferred`) weights, one submodule at a time. Tied ones stay tied."""

    def __init__(self, model: nn.Module, compute: Callable[[Tensor], Tensor] = materialize) -> None:
        self._compute = compute
        self._places: dict[int, list[_Place]] = {}
        for module in model.modules():
            for name, tensor in _own_tensors(module):
                self._places.setdefault(id(tensor), []).append(_Place(module, name))

    def fill(self, part: nn.Module) -> None:
        """Replace the deferred tensors of this submodule by ordinary ones."""
        for module in part.modules():
            for name, tensor in _own_tensors(module):
                if getattr(module, name) is not tensor:  # it is tied to one that was made real a moment ago
                    continue
                real = self._compute(tensor)
                if isinstance(tensor, nn.Parameter):
                    real = nn.Parameter(real, tensor.requires_grad)
                for place in self._places.pop(id(tensor)):
                    setattr(place.module, place.name, real)


class _Place(NamedTuple):
    module: nn.Module
    name: str


def _own_tensors(module: nn.Module) -> list[tuple[str, Deferred]]:
    named = [*module._parameters.items(), *module._buffers.items(), *vars(module).items()]
    return [(name, value) for name, value in named if isinstance(value, Deferred)]


def _dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Record a torch operation for later if it creates a large tensor or changes a lazy one. Run any other now."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if tensors and not any(isinstance(tensor, Deferred) for tensor in tensors):
        return func(*args, **kwargs)
    if func.is_view and isinstance(args[0], Deferred):
        return tree_map_only(Tensor, lambda view: Deferred(view, args[0].memory), _on_meta(func, args, kwargs))
    written = _written_tensors(func, args, kwargs)
    if any(isinstance(tensor, Deferred) for tensor in written):
        if len(written) > 1 or written[0] is not args[0] or torch.Tag.inplace_view in func.tags:
            raise CannotDefer(f"{func} changes a weight")
        args[0].memory.step = _record(func, args, kwargs, args[0].view_on_meta, target=args[0])
        return args[0]
    if is_deferring() and not written and torch.device(kwargs.get("device") or "cpu").type == "cpu":
        with contextlib.suppress(NotImplementedError, RuntimeError, TypeError):  # as when the shape depends on values
            result = _on_meta(func, args, kwargs)
            if isinstance(result, Tensor) and result.layout == torch.strided and result.numel() >= SMALLEST:
                return Deferred(result, _Memory(_record(func, args, kwargs, result)))
    args, kwargs = tree_map_only(Deferred, materialize, (args, kwargs))
    return func(*args, **kwargs)


def _written_tensors(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    formal = func._schema.arguments
    given = dict(zip((each.name for each in formal), args, strict=False)) | kwargs
    return tree_leaves([given.get(each.name, []) for each in formal if each.alias_info and each.alias_info.is_write])


def _on_meta(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def to_meta(tensor: Tensor) -> Tensor:
        return tensor.view_on_meta if isinstance(tensor, Deferred) else tensor.to("meta")

    args, kwargs = tree_map_only(Tensor, to_meta, (args, kwargs))
    if any(each.name == "device" and each.kwarg_only for each in func._schema.arguments):
        kwargs = kwargs | {"device": torch.device("meta")}
    elif not any(isinstance(leaf, Tensor) for leaf in tree_leaves(args)):
        raise NotImplementedError
    return func(*args, **kwargs)


def _record(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor, target: Deferred | None = None
) -> _Step:
    def as_it_is_now(tensor: Tensor) -> Any:
        if isinstance(tensor, Deferred):
            return _Value(tensor.memory.step, tensor.view_on_meta)
        if tensor.numel() < SMALLEST or not is_deferring():
            return tensor.detach().clone()
        _constants.get().append((tensor, tensor._version))
        return tensor

    args, kwargs = tree_map_only(Tensor, as_it_is_now, (args, kwargs))
    step = _Step(func, args, kwargs, result)
    if target is not None:
        is_whole = result.is_contiguous() and result.nbytes == result.untyped_storage().nbytes()
        step.is_in_place = True
        step.previous = None if is_whole and func.overloadpacket in _OVERWRITING else target.memory.step
    if torch.Tag.nondeterministic_seeded in func.tags and _draws.get():
        # How many numbers an operation draws is known only to the operation, so it runs once now.
        generator = _generator_of(step)
        step.random_state = generator.get_state()
        _replay(step, {})
        assert step.random_state_after is not None
        generator.set_state(step.random_state_after)
    return step


def _replay(step: _Step, done: dict[_Step, torch.UntypedStorage]) -> torch.UntypedStorage:
    """Compute a lazy tensor's values by running its recorded operations up to `step`, and return the new storage.

    `done` caches the storages of the inputs that have been computed so far.
    """
    chain = [step]
    while chain[-1].previous is not None:
        chain.append(chain[-1].previous)
    storage = torch.UntypedStorage(chain[-1].result.untyped_storage().nbytes())
    for each in reversed(chain):
        result = _run(each, storage, done)
        if not each.is_in_place:
            _view_of(storage, each.result).copy_(result)
    return storage


def _run(step: _Step, storage: torch.UntypedStorage, done: dict[_Step, torch.UntypedStorage]) -> Any:
    def real(value: _Value) -> Tensor:
        if step.is_in_place and (value is step.args[0] or value.step is step.previous):
            return _view_of(storage, value.view)
        if value.step not in done:
            done[value.step] = _replay(value.step, done)
        return _view_of(done[value.step], value.view)

    args, kwargs = tree_map_only(_Value, real, (step.args, step.kwargs))
    if step.random_state is None:
        return step.function(*args, **kwargs)
    generator = _generator_of(step)
    outer_state = generator.get_state()
    generator.set_state(step.random_state)
    try:
        return step.function(*args, **kwargs)
    finally:
        step.random_state_after = generator.get_state()
        generator.set_state(outer_state)


def _generator_of(step: _Step) -> torch.Generator:
    return step.kwargs.get("generator") or torch.default_generator


def _view_of(storage: torch.UntypedStorage, view: Tensor) -> Tensor:
    return torch.empty(0, dtype=view.dtype).set_(storage, int(view.storage_offset()), view.shape, view.stride())
