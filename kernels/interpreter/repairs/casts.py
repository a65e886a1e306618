"""Conversions. Triton's interpreter truncates to bf16, and drops the rounding carry in fp8."""

from collections.abc import Callable
from functools import partial

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from moehunt.kernels.interpreter.formats import HELD_AS_BITS, decode, encode, storage
from moehunt.kernels.interpreter.patching import Builder, DType, Handle, replace, wrap


def install() -> None:
    replace(InterpreterBuilder, cast_impl=_cast, create_fp_to_si=_to_integer, create_fp_to_ui=_to_integer)
    wrap(InterpreterBuilder, create_fp_to_fp=_between_floats)
    for name in HELD_AS_BITS:
        setattr(InterpreterBuilder, f"get_{name}", staticmethod(partial(_constant, tl.dtype(name))))


def _constant(dtype: DType, value: float) -> Handle:
    return encode(np.array([value], np.float32), dtype)


def _cast(_: Builder, source: Handle, target: DType) -> Handle:
    return encode(decode(source), target.scalar)


def _between_floats(
    original: Callable[..., Handle], builder: Builder, source: Handle, target: DType, rounding: object
) -> Handle:
    # e4b15 exists only in Triton, so there is no reference to match.
    if source.dtype.is_fp8e4b15() or target.scalar.is_fp8e4b15():
        return original(builder, source, target, rounding)
    values = decode(source)
    result = encode(values, target.scalar)
    if rounding == ir.ROUNDING_MODE.RTZ:
        bits = result.data.view(f"u{result.data.itemsize}")
        overshot = np.abs(decode(result)) > np.abs(values)
        return TensorHandle((bits - overshot).view(result.data.dtype), result.dtype)
    return result


def _to_integer(_: Builder, source: Handle, target: DType) -> Handle:
    """Truncate and saturate, with NaN as 0. PTX converts to 16 bits at least, so 8-bit results wrap."""
    narrow = storage(target)
    wide = np.dtype(f"{narrow.kind}{max(narrow.itemsize, 2)}")
    limits = np.iinfo(wide)
    values = decode(source).astype(np.float64)
    integers = np.maximum(values, limits.min).astype(wide)
    integers[values >= limits.max] = limits.max
    integers[np.isnan(values)] = 0
    return TensorHandle(integers.astype(narrow), target.scalar)
