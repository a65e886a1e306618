"""Records a call's allocations and Triton launches as it runs, and makes a `Plan` of them.

Whatever a plan could not repeat leaves the call without one: a torch op other than `empty` or a view, a
tensor that is neither an input nor allocated by the call, or a kernel that was not made `recordable`.
"""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from moehunt.kernels.plans.plan import Address, Addresses, Arguments, Plan, Resolver, Step, View

ALIGNMENT = 16  # Triton and the launchers ask no more of an address than whether this divides it
_EMPTY = torch.ops.aten.empty.memory_format


class _Descriptor(NamedTuple):
    """A TMA descriptor of Triton or of Gluon."""

    kind: type
    fields: dict[str, Any]  # but for its tensor
    base: View


class _Launch(NamedTuple):
    function: Any
    compiled: Any  # None on the interpreter
    grid: tuple[int, ...]
    arguments: list[Any]  # in the order of the parameters, with each tensor as a `View`
    options: dict[str, Any]
    buffers: set[int]


class _Thread(threading.local):
    recorder: "Recorder | None" = None


this_thread = _Thread()


def recordable(function: Any) -> Any:
    """A Triton or Gluon kernel whose launches a `Recorder` sees."""

    def run(*args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        compiled = type(function).run(function, *args, grid=grid, warmup=warmup, **kwargs)
        if this_thread.recorder is not None and not warmup:
            this_thread.recorder.launched(function, compiled, grid, args, kwargs)
        return compiled

    function.run = run
    return function


def _size(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


class Recorder(TorchDispatchMode):
    """For one call, in one thread. It keeps none of the call's tensors alive."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = inputs[0].device
        self._inputs = [(each.data_ptr(), each.data_ptr() + _size(each)) for each in inputs]
        self._buffer_of: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        # Of each allocated buffer, the addresses that kernels got.
        self._used: dict[int, tuple[int, int]] = {}
        self._launches: list[_Launch] = []
        self._buffer_count, self._launch_count = len(inputs), 0
        self._repeatable = all(each.device == self._device for each in inputs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op is _EMPTY and result.device == self._device:
            self._buffer_of[result.untyped_storage()] = self._buffer_count
            self._buffer_count += 1
        elif not op.is_view and op.namespace != "moehunt":  # those enter this mode again, in `cache.run`
            self._repeatable = False
        return result

    def record(self, call: Callable[[], Tensor]) -> tuple[Tensor, Plan | None]:
        hooks = triton.knobs.runtime.launch_enter_hook
        hooks.add(self._count_launch)
        this_thread.recorder = self
        try:
            with self:
                result = call()
        finally:
            this_thread.recorder = None
            hooks.remove(self._count_launch)
        return result, self._plan(result)

    def _count_launch(self, _: object) -> None:
        self._launch_count += this_thread.recorder is self

    def launched(
        self, function: Any, compiled: Any, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        given, buffers = dict(zip(function.arg_names, args, strict=False)) | kwargs, set[int]()
        if callable(grid) or not given.keys() >= set(function.arg_names):
            self._repeatable = False
        if self._repeatable:
            arguments = [self._described(given.pop(name), buffers) for name in function.arg_names]
            self._launches.append(_Launch(function, compiled, (*grid, 1, 1)[:3], arguments, given, buffers))

    def _described(self, value: Any, buffers: set[int]) -> Any:
        if isinstance(value, Tensor):
            view = self._view(value)
            buffers.add(view.buffer)
            return view
        if isinstance(value, tuple):
            return _maker(value)([self._described(each, buffers) for each in value])
        if dataclasses.is_dataclass(value) and isinstance(base := getattr(value, "base", None), Tensor):
            return _Descriptor(type(value), vars(value) | {"base": None}, self._described(base, buffers))
        if hasattr(value, "data_ptr"):
            self._repeatable = False
        return value

    def _view(self, tensor: Tensor) -> View:
        """With the tensor's address in place of its offset, until the extent of each buffer is known."""
        start, size = tensor.data_ptr(), _size(tensor)
        buffer = self._buffer_of.get(tensor.untyped_storage()) if size else 0
        if size and buffer is not None:
            first, end = self._used.get(buffer, (start, start))
            self._used[buffer] = min(first, start - start % ALIGNMENT), max(end, start + size)
        elif buffer is None:
            # Inputs that share an address do so in every call of the plan. Others that overlap may not.
            owners = {
                first: index
                for index, (first, end) in enumerate(self._inputs)
                if first <= start and start + size <= end
            }
            self._repeatable &= len(owners) == 1
            buffer = min(owners.values(), default=0)
        return View(buffer, start, size, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def _plan(self, result: Tensor) -> Plan | None:
        if not self._repeatable or not result.is_contiguous() or not result.numel():
            return None
        out = self._buffer_of.get(result.untyped_storage(), -1)
        is_whole = self._used.get(out) == (result.data_ptr(), result.data_ptr() + result.nbytes)
        if not is_whole or self._launch_count != sum(each.compiled is not None for each in self._launches):
            return None
        starts = {buffer: first for buffer, (first, _) in [*enumerate(self._inputs), *self._used.items()]}
        uses = {
            buffer: [index for index, each in enumerate(self._launches) if buffer in each.buffers]
            for buffer in self._used
        }
        steps = []
        for index, launch in enumerate(self._launches):
            allocations: list[tuple[int, tuple[int, ...] | int, torch.dtype]] = [
                (buffer, tuple(result.shape), result.dtype)
                if buffer == out
                else (buffer, end - first, torch.uint8)
                for buffer, (first, end) in self._used.items()
                if uses[buffer][0] == index
            ]
            releases = [buffer for buffer in uses if uses[buffer][-1] == index and buffer != out]
            arguments = _arguments(launch.arguments, starts, interpreted=launch.compiled is None)
            steps.append(Step(allocations, _launcher(launch), arguments, releases))
        return Plan(self._device, steps, self._buffer_count - len(self._inputs), out)


def _maker(like: tuple[Any, ...]) -> Callable[[list[Any]], tuple[Any, ...]]:
    """Makes a tuple, or a named tuple of the same type."""
    return partial(tuple.__new__, type(like)) if hasattr(like, "_fields") else tuple


def _arguments(values: Sequence[Any], starts: dict[int, int], *, interpreted: bool) -> Arguments:
    """A compiled kernel gets addresses, and an interpreted one tensors."""
    arguments = Arguments(list(values), [], [])
    for position, value in enumerate(values):
        if isinstance(value, View):
            view = value._replace(offset=value.offset - starts[value.buffer])
            if interpreted:
                arguments.others.append((position, view.on_cpu))
            elif view.size:
                arguments.pointers.append((position, view.buffer, view.offset))
            arguments.constants[position] = 0
        elif isinstance(value, _Descriptor):
            base = _arguments([value.base], starts, interpreted=interpreted)
            arguments.others.append((position, _descriptor_resolver(value, base, interpreted)))
        elif isinstance(value, tuple):
            inner = _arguments(value, starts, interpreted=interpreted)
            arguments.constants[position] = _maker(value)(inner.constants)
            if inner.pointers or inner.others:
                arguments.others.append((position, _tuple_resolver(value, inner)))
    return arguments


def _tuple_resolver(like: tuple[Any, ...], items: Arguments) -> Resolver:
    make = _maker(like)
    return lambda addresses: make(items.resolve(addresses))


def _descriptor_resolver(descriptor: _Descriptor, base: Arguments, interpreted: bool) -> Resolver:
    kind, fields, _ = descriptor

    def resolve(addresses: Addresses) -> Any:
        made: Any = object.__new__(kind)  # its fields were checked when it was recorded
        made.__dict__.update(fields)
        (pointer,) = base.resolve(addresses)
        made.base = pointer if interpreted else Address(pointer)
        return made

    return resolve


def _launcher(launch: _Launch) -> Callable[[int, list[Any]], None]:
    function, compiled, grid, _, options, _ = launch
    if compiled is None:
        return lambda _, arguments: function[grid](*arguments, **options)
    run, (x, y, z), handle, metadata = compiled.run, grid, compiled.function, compiled.packed_metadata

    def launch_compiled(stream: int, arguments: list[Any], _loaded: object = compiled) -> None:
        """As `JITFunction.run` ends, without hooks. Triton may unload a kernel that nothing refers to."""
        run(x, y, z, stream, handle, metadata, None, None, None, *arguments)

    return launch_compiled
