"""Converts between values and the interpreter's storage, which holds bf16 and fp8 as unsigned integers.

fp8 uses lookup tables. ml_dtypes would do it too, but importing it takes every worker over a second.
"""

from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from moehunt.kernels.interpreter.patching import Array, DType, Handle

_SIGN = 0x80
# Each fp8 format's largest finite code and its NaN. A NaN of 0x80 replaces negative zero.
_FP8 = {"fp8e4nv": (0x7E, 0x7F), "fp8e5": (0x7B, 0x7F), "fp8e4b8": (0x7F, 0x80), "fp8e5b16": (0x7F, 0x80)}
HELD_AS_BITS = frozenset({"bf16", *_FP8})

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
    return _fp8_values(name).take(data) if name in _FP8 else data


def encode(values: Array, dtype: DType) -> Handle:
    """Round to the nearest `dtype`, ties to even. Only fp8 saturates."""
    name = dtype.name
    if name == "bf16":
        data = _nearest_bfloat16(_as_float32(values))
    elif name in _FP8:
        data = _nearest_fp8(_as_float32(values), name)
    else:
        data = values.astype(storage(dtype), copy=False)
    return interpreter.TensorHandle(data, dtype)


def round_to_odd(rounded: Array, lost: Array) -> Array:
    """If `lost` is not 0, take the odd neighbor. That avoids double rounding in a later cast."""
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


@cache
def _fp8_values(name: str) -> Array:
    """The float32 value of each of the 256 codes."""
    dtype = tl.dtype(name)
    largest, nan = _FP8[name]
    exponent, fraction = np.divmod(np.arange(_SIGN), 1 << dtype.fp_mantissa_width)
    significand = (exponent > 0) + fraction / (1 << dtype.fp_mantissa_width)
    magnitudes = np.ldexp(significand, np.maximum(exponent, 1) - dtype.exponent_bias)
    magnitudes[largest + 1 :] = np.nan
    if dtype.is_fp8e5():
        magnitudes[largest + 1] = np.inf
    table = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    table[nan] = np.nan
    return table


def _nearest_fp8(x: Array, name: str) -> Array:
    """Round float32 to nearest, ties to even, saturating like PTX's `cvt.rn.satfinite`."""
    bits = x.view(np.uint32)
    # The low 16 bits only matter as a sticky bit.
    upper_halves: Array = (bits >> 16) | ((bits & 0xFFFF) != 0)
    return _codes_by_upper_half(name).take(upper_halves)


@cache
def _codes_by_upper_half(name: str) -> Array:
    largest, nan = _FP8[name]
    x = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    finite = _fp8_values(name)[: largest + 1]
    midpoints = (finite[:-1] + finite[1:]) / 2
    tie_down, tie_up = midpoints.searchsorted(np.abs(x), "left"), midpoints.searchsorted(np.abs(x), "right")
    codes = np.where(tie_down % 2 == 0, tie_down, tie_up)
    is_negative = np.signbit(x) & ((codes > 0) | (nan != _SIGN))
    return np.where(np.isnan(x), nan, codes + _SIGN * is_negative).astype(np.uint8)
