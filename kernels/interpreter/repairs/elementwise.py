"""Arithmetic. Triton's interpreter computes bf16 on its raw bits, and propagates NaN through `maximum`."""

import math
from collections.abc import Callable

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from moehunt.kernels.interpreter.formats import decode, encode, round_to_odd, storage
from moehunt.kernels.interpreter.patching import Array, Builder, DType, Handle, replace, wrap

COMPARISONS = frozenset({np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal})

_ERF_STEP = 2.0**-10
_ERF_IS_ONE = 6.0
_ERF_TABLE = np.array([math.erf(x) for x in np.arange(0, _ERF_IS_ONE + _ERF_STEP, _ERF_STEP)])


def install() -> None:
    replace(
        InterpreterBuilder,
        binary_op=_binary,
        unary_op=lambda _, x, operation: encode(operation(decode(x)), x.dtype),
        create_maxnumf=lambda builder, x, y: builder.binary_op(x, y, np.fmax),
        create_minnumf=lambda builder, x, y: builder.binary_op(x, y, np.fmin),
        create_erf=lambda builder, x: builder.unary_op(x, erf),
        create_clampf=_clamp,
        get_all_ones_value=_all_ones,
    )
    wrap(InterpreterBuilder, create_fma=_fused_multiply_add)


def erf(x: Array) -> Array:
    """A Taylor series from the nearest tabulated point, good to a few ulps of float64."""
    size = np.fmin(np.abs(x, dtype=np.float64), _ERF_IS_ONE)
    index = np.rint(size / _ERF_STEP)
    a = index * _ERF_STEP
    d = size - a
    square = a * a
    series = d * (1 - d * (a - d * ((2 * square - 1) / 3 - d * a * (2 * square - 3) / 6)))
    magnitude = _ERF_TABLE.take(index.astype(np.intp)) + 2 / math.sqrt(math.pi) * np.exp(-square) * series
    return np.where(np.isnan(x), x, np.copysign(magnitude, x))


def _binary(_: Builder, x: Handle, y: Handle, operation: np.ufunc) -> Handle:
    if operation in COMPARISONS:
        return TensorHandle(operation(decode(x), decode(y)), tl.int1)
    if x.dtype.name == "int1":  # a one-bit integer wraps, where numpy's bool saturates
        return encode(operation(x.data.astype(np.uint8), y.data.astype(np.uint8)) & 1, tl.int1)
    return encode(operation(decode(x), decode(y)), x.dtype)


def _clamp(builder: Builder, x: Handle, low: Handle, high: Handle, propagate_nan: object) -> Handle:
    if propagate_nan == tl.PropagateNan.ALL:
        return builder.create_minimumf(builder.create_maximumf(x, low), high)
    return builder.create_minnumf(builder.create_maxnumf(x, low), high)


def _all_ones(_: Builder, dtype: DType) -> Handle:
    return TensorHandle(~np.zeros(1, storage(dtype)), dtype.scalar)


def _fused_multiply_add(
    original: Callable[..., Handle], builder: Builder, x: Handle, y: Handle, z: Handle
) -> Handle:
    """x·y + z with one rounding: the product is exact in float64, and Knuth's two-sum finds the rest."""
    if z.dtype.is_fp64() or not z.dtype.is_floating():
        return original(builder, x, y, z)
    product = decode(x).astype(np.float64) * decode(y)
    addend = decode(z)
    total = product + addend
    kept = total - product
    lost = (product - (total - kept)) + (addend - kept)
    return encode(round_to_odd(total, lost), z.dtype)
