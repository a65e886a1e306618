"""fp8 as look-up tables. ml_dtypes would do this too, but importing it takes every worker over a second."""

from functools import cache

import numpy as np
import triton.language as tl

from moehunt.kernels.interpreter.patching import Array

_SIGN = 0x80
# Each format's largest finite code and its NaN. A NaN of 0x80 takes the place of negative zero.
FORMATS = {"fp8e4nv": (0x7E, 0x7F), "fp8e5": (0x7B, 0x7F), "fp8e4b8": (0x7F, 0x80), "fp8e5b16": (0x7F, 0x80)}


@cache
def values(name: str) -> Array:
    """The float32 value of each of the 256 codes."""
    dtype = tl.dtype(name)
    largest, nan = FORMATS[name]
    exponent, fraction = np.divmod(np.arange(_SIGN), 1 << dtype.fp_mantissa_width)
    significand = (exponent > 0) + fraction / (1 << dtype.fp_mantissa_width)
    magnitudes = np.ldexp(significand, np.maximum(exponent, 1) - dtype.exponent_bias)
    magnitudes[largest + 1 :] = np.nan
    if dtype.is_fp8e5():
        magnitudes[largest + 1] = np.inf
    table = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    table[nan] = np.nan
    return table


def nearest_codes(x: Array, name: str) -> Array:
    """Round float32 to nearest, ties to even, saturating like PTX's `cvt.rn.satfinite`."""
    bits = x.view(np.uint32)
    # Of the lower half, rounding needs to know only whether it is zero.
    upper_halves: Array = (bits >> 16) | ((bits & 0xFFFF) != 0)
    return _codes_by_upper_half(name).take(upper_halves)


@cache
def _codes_by_upper_half(name: str) -> Array:
    largest, nan = FORMATS[name]
    x = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    finite = values(name)[: largest + 1]
    midpoints = (finite[:-1] + finite[1:]) / 2
    tie_down, tie_up = midpoints.searchsorted(np.abs(x), "left"), midpoints.searchsorted(np.abs(x), "right")
    codes = np.where(tie_down % 2 == 0, tie_down, tie_up)
    is_negative = np.signbit(x) & ((codes > 0) | (nan != _SIGN))
    return np.where(np.isnan(x), nan, codes + _SIGN * is_negative).astype(np.uint8)
