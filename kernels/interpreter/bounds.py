"""Every active lane of a load, store or atomic must lie inside the argument its pointer came from.

The argument rides on the pointer's dtype, which the interpreter already hands on through address
arithmetic, changes of shape and descriptors. Only casts and merges of two pointers need help.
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
    confined = tl.pointer_type(pointer_type.element_ty, pointer_type.address_space, pointer_type.const)
    confined.extents = tuple(extents)
    return confined


def extents_of(pointer: Handle) -> tuple[Extent, ...]:
    """What a pointer may address; nothing if that is unknown."""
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


def _describe(access: str, strays: Array, width: int, extents: Sequence[Extent]) -> str:
    def bytes_outside(address: int, extent: Extent) -> int:
        return max(extent.start - address, address + width - extent.stop)

    ends = int(strays.min()), int(strays.max())
    extent = min(extents, key=lambda candidate: bytes_outside(ends[0], candidate))
    worst = max(ends, key=lambda address: bytes_outside(address, extent))
    distance = -(-bytes_outside(worst, extent) // width)
    side = "before the start" if worst < extent.start else "past the end"
    return (
        f"{access} {_count(distance, 'element')} {side} of `{extent.argument}`, which spans "
        f"{(extent.stop - extent.start) // width} ({_count(strays.size, 'lane')} outside)"
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _load(
    stock: Callable[..., Handle], builder: Builder, pointer: Handle, mask: Handle, *args: Any, **kwargs: Any
) -> Handle:
    _check("load", pointer, mask)
    return stock(builder, pointer, mask, *args, **kwargs)


def _store(
    stock: Callable[..., None], builder: Builder, pointer: Handle, value: Handle, mask: Handle, *args: Any
) -> None:
    _check("store", pointer, mask)
    stock(builder, pointer, value, mask, *args)


def _atomic(
    stock: Callable[..., Handle],
    builder: Builder,
    operation: object,
    pointer: Handle,
    value: Handle,
    mask: Handle,
    *args: Any,
) -> Handle:
    _check("atomic store", pointer, mask)
    return stock(builder, operation, pointer, value, mask, *args)


def _compare_and_swap(stock: Callable[..., Handle], builder: Builder, pointer: Handle, *args: Any) -> Handle:
    _check("atomic store", pointer, None)
    return stock(builder, pointer, *args)


def _confined(pointer: Handle, extents: Sequence[Extent]) -> Handle:
    return TensorHandle(pointer.data, pointer_into(list(dict.fromkeys(extents)), pointer.dtype))


def _cast(stock: Callable[..., Handle], builder: Builder, source: Handle, target: DType) -> Handle:
    result = stock(builder, source, target)
    return _confined(result, extents_of(source)) if result.dtype.is_ptr() else result


def _from_address(stock: Callable[..., Handle], builder: Builder, address: Handle, target: DType) -> Handle:
    """Adopt the arguments addressed. A table of addresses may lead to tensors of unknown size: unchecked."""
    pointer = stock(builder, address, target)
    hits = [(extent.start <= pointer.data) & (pointer.data < extent.stop) for extent in arguments]
    if not np.any(hits, axis=0).all():
        return pointer
    return _confined(pointer, [extent for extent, hit in zip(arguments, hits, strict=True) if hit.any()])


def _select(
    stock: Callable[..., Handle], builder: Builder, condition: Handle, x: Handle, y: Handle
) -> Handle:
    result = stock(builder, condition, x, y)
    if not result.dtype.is_ptr():
        return result
    return _from_any_of(result, [x] if condition.data.all() else [x, y] if condition.data.any() else [y])


def _merge(stock: Callable[..., Handle], builder: Builder, x: Handle, y: Handle) -> Handle:
    result = stock(builder, x, y)
    return _from_any_of(result, [x, y]) if result.dtype.is_ptr() else result


def _from_any_of(pointer: Handle, sources: Sequence[Handle]) -> Handle:
    extents = [extents_of(source) for source in sources]
    return _confined(pointer, sum(extents, ()) if all(extents) else ())
