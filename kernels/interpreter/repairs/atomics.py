"""Atomics. Triton's interpreter ignores their operands' strides, and lacks bf16 and descriptor atomics."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import interpreter as native
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from moehunt.kernels.interpreter.formats import decode, encode
from moehunt.kernels.interpreter.patching import Builder, Handle, wrap


def install() -> None:
    wrap(InterpreterBuilder, create_atomic_rmw=_read_modify_write, create_atomic_cas=_compare_and_swap)
    InterpreterBuilder.create_descriptor_reduce = _descriptor_reduce


def _contiguous(*handles: Handle) -> list[Handle]:
    return [TensorHandle(np.ascontiguousarray(handle.data), handle.dtype) for handle in handles]


def _read_modify_write(
    original: Callable[..., Handle],
    builder: Builder,
    operation: object,
    pointer: Handle,
    value: Handle,
    mask: Handle,
    *ordering: object,
) -> Handle:
    if operation == ir.ATOMIC_OP.FADD and value.dtype.is_bf16():
        return _add_bfloat16(pointer, value, mask)
    return original(builder, operation, *_contiguous(pointer, value, mask), *ordering)


def _compare_and_swap(
    original: Callable[..., Handle],
    builder: Builder,
    pointer: Handle,
    expected: Handle,
    value: Handle,
    *ordering: object,
) -> Handle:
    return original(builder, *_contiguous(pointer, expected, value), *ordering)


def _add_bfloat16(pointer: Handle, value: Handle, mask: Handle) -> Handle:
    """Lanes that share an address are added in sequence, so each sees the rounded sum of those before it."""
    addresses, addends = pointer.data.ravel(), decode(value).ravel()
    waiting = mask.data.flatten()
    seen = np.zeros(addresses.size, np.uint16)
    while waiting.any():
        lanes = waiting.nonzero()[0]
        turn = np.zeros_like(waiting)
        turn[lanes[np.unique(addresses[lanes], return_index=True)[1]]] = True
        seen = native.load(addresses, turn, seen, seen.dtype)
        sums = encode(decode(TensorHandle(seen, tl.bfloat16)) + addends, tl.bfloat16)
        native.store(addresses, sums.data, turn)
        waiting &= ~turn
    return TensorHandle(seen.reshape(pointer.data.shape), tl.bfloat16)


def _descriptor_reduce(
    builder: Builder, kind: Any, descriptor: Any, value: Handle, offsets: Sequence[Handle]
) -> None:
    name = kind.name
    if value.dtype.is_floating():
        if name != "ADD":
            raise NotImplementedError(f"the interpreter has no descriptor atomic_{name.lower()} on floats")
        name = "FADD"
    elif name in ("MIN", "MAX") and value.dtype.is_int_unsigned():
        name = f"U{name}"
    pointer, inside = descriptor.materialize_pointers(offsets)
    mask = TensorHandle(np.asarray(inside.data), tl.int1)
    operation = getattr(ir.ATOMIC_OP, name)
    builder.create_atomic_rmw(operation, pointer, value, mask, ir.MEM_SEMANTIC.RELAXED, ir.MEM_SYNC_SCOPE.GPU)
