"""Between numbers and the interpreter's storage, which holds bf16 and fp8 as unsigned integers."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from moehunt.kernels.interpreter import fp8
from moehunt.kernels.interpreter.patching import Array, DType, Handle

HELD_AS_BITS = frozenset({"bf16", *fp8.FORMATS})

_BF16_NAN = 0x7FFF
_STORAGE: dict[str, np.dtype[Any]] = {
    name: interpreter._get_np_dtype(tl.dtype(name))
    for name in tl.dtype.SINT_TYPES + tl.dtype.UINT_TYPES + tl.dtype.FP_TYPES
}


def storage(dtype: DType) -> np.dtype[Any]:
    """The numpy dtype that holds elements of `dtype`."""
    scalar = dtype.scalar
    return np.dtype(np.uint64) if scalar.is_ptr() else _STORAGE[scalar.name]


def decode(handle: Handle) -> Array:
    """A handle's values, exactly, in a dtype that numpy can compute with."""
    name: str = handle.dtype.name
    data: Array = handle.data
    if name == "bf16":
        return (data.astype(np.uint32) << 16).view(np.float32)
    return fp8.values(name).take(data) if name in fp8.FORMATS else data


def encode(values: Array, dtype: DType) -> Handle:
    """Round to the nearest `dtype`, ties to even. Only fp8 saturates."""
    name = dtype.name
    if name == "bf16":
        data = _nearest_bfloat16(_as_float32(values))
    elif name in fp8.FORMATS:
        data = fp8.nearest_codes(_as_float32(values), name)
    else:
        data = values.astype(storage(dtype), copy=False)
    return interpreter.TensorHandle(data, dtype)


def round_to_odd(rounded: Array, lost: Array) -> Array:
    """Where rounding lost something, take the odd neighbour: then a second, coarser rounding is exact."""
    is_even = (rounded.view(f"u{rounded.itemsize}") & 1) == 0
    neighbour = np.nextafter(rounded, np.copysign(np.inf, lost).astype(rounded.dtype))
    return np.where(is_even & (np.abs(lost) > 0), neighbour, rounded)


def _nearest_bfloat16(values: Array) -> Array:
    bits = values.view(np.uint32)
    rounded: Array = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    rounded[np.isnan(values)] = _BF16_NAN
    return rounded


def _as_float32(values: Array) -> Array:
    single = values.astype(np.float32, copy=False)
    return single if np.can_cast(values.dtype, np.float32) else round_to_odd(single, values - single)
