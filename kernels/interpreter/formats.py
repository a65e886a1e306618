"""Between numbers and the interpreter's storage, which holds bf16 and fp8 as unsigned integers."""

from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from moehunt.kernels.interpreter.patching import Array, DType, Handle

FP8: dict[str, Any] = {
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
}
HELD_AS_BITS = frozenset({"bf16", *FP8})

_FP8_VALUES = {name: np.arange(256, dtype=np.uint8).view(fp8).astype(np.float32) for name, fp8 in FP8.items()}
_FP8_MAX = {name: float(ml_dtypes.finfo(fp8).max) for name, fp8 in FP8.items()}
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
    return _FP8_VALUES[name].take(data) if name in FP8 else data


def encode(values: Array, dtype: DType) -> Handle:
    """Round to the nearest `dtype`, ties to even. fp8 saturates, like PTX's `cvt.rn.satfinite`."""
    name = dtype.name
    if name == "bf16":
        data = _as_float32(values).astype(ml_dtypes.bfloat16).view(np.uint16)
    elif name in FP8:
        data = _as_float32(values).clip(-_FP8_MAX[name], _FP8_MAX[name]).astype(FP8[name]).view(np.uint8)
    else:
        data = values.astype(storage(dtype), copy=False)
    return interpreter.TensorHandle(data, dtype)


def round_to_odd(rounded: Array, lost: Array) -> Array:
    """Where rounding lost something, take the odd neighbour: then a second, coarser rounding is exact."""
    is_even = (rounded.view(f"u{rounded.itemsize}") & 1) == 0
    neighbour = np.nextafter(rounded, np.copysign(np.inf, lost).astype(rounded.dtype))
    return np.where(is_even & (np.abs(lost) > 0), neighbour, rounded)


def _as_float32(values: Array) -> Array:
    single = values.astype(np.float32, copy=False)
    return single if np.can_cast(values.dtype, np.float32) else round_to_odd(single, values - single)
