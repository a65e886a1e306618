"""Speed only: numpy gathers a large block several times faster than Triton's native loop does."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from moehunt.kernels.interpreter.bounds import extents_of
from moehunt.kernels.interpreter.formats import storage
from moehunt.kernels.interpreter.patching import Builder, Handle, wrap

_FEWEST_LANES = 1024
_AnyLength = ctypes.c_char * (1 << 48)  # ctypes would make a new class for each real length


def install() -> None:
    wrap(InterpreterBuilder, create_masked_load=_load)


def _load(
    stock: Callable[..., Handle],
    builder: Builder,
    pointer: Handle,
    mask: Handle,
    other: Handle | None,
    *args: Any,
    **kwargs: Any,
) -> Handle:
    """Active lanes have passed the bounds check. The others are clipped into the argument, then replaced."""
    extents = extents_of(pointer)
    if pointer.data.size >= _FEWEST_LANES and len(extents) == 1:
        _, start, stop = extents[0]
        dtype = pointer.dtype.element_ty
        element = storage(dtype)
        offsets = pointer.data.view(np.int64) - start
        is_aligned = np.bitwise_or.reduce(offsets, axis=None) % element.itemsize == 0
        if is_aligned and (count := (stop - start) // element.itemsize):
            memory = np.frombuffer(memoryview(_AnyLength.from_address(start)), element, count)
            values = memory.take(offsets >> (element.itemsize.bit_length() - 1), mode="clip")
            active = np.asarray(mask.data)
            if not active.all():
                values = np.where(active, values, element.type(0) if other is None else other.data)
            return TensorHandle(values, dtype)
    return stock(builder, pointer, mask, other, *args, **kwargs)
