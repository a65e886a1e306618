"""Bounds checks: each active lane of a load, store or atomic must lie in the tensor its pointer came from.

The tensor's extent is attached to the pointer's dtype, which the interpreter already propagates through
address arithmetic, reshapes and descriptors. Only casts and merges of two pointers need a patch.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from moehunt.kernels.interpreter.errors import OutOfBounds
from moehunt.kernels.interpreter.formats import storage
from moehunt.kernels.interpreter.patching import Array, Builder, DType, Handle, wrap


class Extent(NamedTuple):
    """The bytes from an argument's first element to its last, with any gaps between its rows."""

    argument: str
    start: int
    stop: int


# The tensor arguments of the launch in progress.
arguments: list[Extent] = []


def install() -> None:
    wrap(
        InterpreterBuilder,
        create_masked_load=_load,
        create_masked_store=_store,
        create_atomic_rmw=_atomic,
        create_atomic_cas=_compare_and_swap,
        create_bitcast=_cast,
        create_int_to_ptr=_from_address,
        create_select=_select,
        create_join=_merge,
        create_cat=_merge,
    )


def pointer_into(extents: Sequence[Extent], pointer_type: DType) -> DType:
    """A copy of `pointer_type` for pointers that may address only `extents`."""
    restricted = tl.pointer_type(pointer_type.element_ty, pointer_type.address_space, pointer_type.const)
    restricted.extents = tuple(extents)
    return restricted


def extents_of(pointer: Handle) -> tuple[Extent, ...]:
    """The extents that a pointer may address. Empty if they are unknown, and then it is not checked."""
    return getattr(pointer.dtype, "extents", ())


def _check(access: str, pointer: Handle, mask: Handle | None) -> None:
    extents = extents_of(pointer)
    if not extents:
        return
    addresses = pointer.data.view(np.int64)
    if mask is not None:
        active = np.asarray(mask.data)  # a descriptor's mask is a bare array before Triton 3.9
        if not active.all():
            addresses = addresses[np.broadcast_to(active, addresses.shape).astype(bool, copy=False)]
    width = storage(pointer.dtype.element_ty).itemsize
    for extent in extents:
        if not addresses.size or (extent.start <= addresses.min() and addresses.max() <= extent.stop - width):
            return
        addresses = addresses[(addresses < extent.start) | (addresses > extent.stop - width)]
    raise OutOfBounds(_describe(access, addresses, width, extents))


def _describe(access: str, outside: Array, width: int, extents: Sequence[Extent]) -> str:
    def bytes_outside(address: int, extent: Extent) -> int:
        return max(extent.start - address, address + width - extent.stop)

    ends = int(outside.min()), int(outside.max())
    extent = min(extents, key=lambda candidate: bytes_outside(ends[0], candidate))
    worst = max(ends, key=lambda address: bytes_outside(address, extent))
    distance = -(-bytes_outside(worst, extent) // width)
    side = "before the start" if worst < extent.start else "past the end"
    return (
        f"{access} {_count(distance, 'element')} {side} of `{extent.argument}`, which spans "
        f"{(extent.stop - extent.start) // width} ({_count(outside.size, 'lane')} outside)"
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _load(
    original: Callable[..., Handle],
    builder: Builder,
    pointer: Handle,
    mask: Handle,
    *args: Any,
    **kwargs: Any,
) -> Handle:
    _check("load", pointer, mask)
    return original(builder, pointer, mask, *args, **kwargs)


def _store(
    original: Callable[..., None], builder: Builder, pointer: Handle, value: Handle, mask: Handle, *args: Any
) -> None:
    _check("store", pointer, mask)
    original(builder, pointer, value, mask, *args)


def _atomic(
    original: Callable[..., Handle],
    builder: Builder,
    operation: object,
    pointer: Handle,
    value: Handle,
    mask: Handle,
    *args: Any,
) -> Handle:
    _check("atomic store", pointer, mask)
    return original(builder, operation, pointer, value, mask, *args)


def _compare_and_swap(
    original: Callable[..., Handle], builder: Builder, pointer: Handle, *args: Any
) -> Handle:
    _check("atomic store", pointer, None)
    return original(builder, pointer, *args)


def _restricted(pointer: Handle, extents: Sequence[Extent]) -> Handle:
    return TensorHandle(pointer.data, pointer_into(list(dict.fromkeys(extents)), pointer.dtype))


def _cast(original: Callable[..., Handle], builder: Builder, source: Handle, target: DType) -> Handle:
    result = original(builder, source, target)
    return _restricted(result, extents_of(source)) if result.dtype.is_ptr() else result


def _from_address(
    original: Callable[..., Handle], builder: Builder, address: Handle, target: DType
) -> Handle:
    """Integer to pointer: restrict it to the arguments it points into, or else leave it unchecked."""
    pointer = original(builder, address, target)
    hits = [(extent.start <= pointer.data) & (pointer.data < extent.stop) for extent in arguments]
    if not np.any(hits, axis=0).all():
        return pointer
    return _restricted(pointer, [extent for extent, hit in zip(arguments, hits, strict=True) if hit.any()])


def _select(
    original: Callable[..., Handle], builder: Builder, condition: Handle, x: Handle, y: Handle
) -> Handle:
    result = original(builder, condition, x, y)
    if not result.dtype.is_ptr():
        return result
    return _from_any_of(result, [x] if condition.data.all() else [x, y] if condition.data.any() else [y])


def _merge(original: Callable[..., Handle], builder: Builder, x: Handle, y: Handle) -> Handle:
    result = original(builder, x, y)
    return _from_any_of(result, [x, y]) if result.dtype.is_ptr() else result


def _from_any_of(pointer: Handle, sources: Sequence[Handle]) -> Handle:
    extents = [extents_of(source) for source in sources]
    return _restricted(pointer, sum(extents, ()) if all(extents) else ())
