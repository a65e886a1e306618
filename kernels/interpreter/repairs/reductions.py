"""Reductions, scans and histograms. Combining functions not named here keep Triton's Python loop."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.language import standard
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ScanOps, TensorHandle

from moehunt.kernels.interpreter.formats import decode, encode
from moehunt.kernels.interpreter.patching import Array, Builder, DType, Handle, Tensor, replace, wrap

# fmax and fmin skip NaN, as PTX's max.f32 and min.f32 do.
_OPERATIONS: dict[object, np.ufunc] = {
    standard._sum_combine: np.add,
    standard._prod_combine: np.multiply,
    standard._elementwise_max: np.fmax,
    standard._elementwise_min: np.fmin,
    standard._xor_combine: np.bitwise_xor,
    standard._or_combine: np.bitwise_or,
}
_OPERATIONS_WITH_INDEX: dict[object, np.ufunc] = {
    standard._argmax_combine_tie_break_left: np.fmax,
    standard._argmax_combine_tie_break_fast: np.fmax,
    standard._argmin_combine_tie_break_left: np.fmin,
    standard._argmin_combine_tie_break_fast: np.fmin,
}


def install() -> None:
    wrap(ReduceOps, apply_impl=_reduce)
    wrap(ScanOps, apply_impl=_scan)
    replace(InterpreterBuilder, create_histogram=_histogram)


def _reduce(original: Callable[..., Any], request: Any, inputs: Sequence[Tensor]) -> Any:
    dtype, values = inputs[0].dtype, decode(inputs[0].handle)
    axis = tl.core._unwrap_if_constexpr(request.axis)
    if operation := _OPERATIONS_WITH_INDEX.get(request.combine_fn):
        best = operation.reduce(values, axis, keepdims=True)
        results = [(best, dtype), ((values == best).argmax(axis, keepdims=True), tl.int32)]
    elif operation := _OPERATIONS.get(request.combine_fn):
        if _is_narrow_float(dtype):
            results = [(_reduce_rounding_each_step(operation, values, axis, dtype), dtype)]
        else:
            results = [(operation.reduce(values, axis, keepdims=True), dtype)]
    else:
        return original(request, inputs)
    return [_tensor(result if request.keep_dims else result.squeeze(axis), kind) for result, kind in results]


def _reduce_rounding_each_step(operation: np.ufunc, values: Array, axis: int | None, dtype: DType) -> Array:
    """A GPU sums 16-bit floats in 16 bits, in a tree. Block sizes are powers of two."""
    for along in range(values.ndim) if axis is None else [axis]:
        while values.shape[along] > 1:
            values = decode(encode(operation(*np.split(values, 2, along)), dtype))
    return values


def _scan(original: Callable[..., Any], request: Any, inputs: Sequence[Tensor]) -> Any:
    operation = _OPERATIONS.get(request.combine_fn)
    if operation is None:
        return original(request, inputs)
    dtype, axis = inputs[0].dtype, tl.core._unwrap_if_constexpr(request.axis)
    values = decode(inputs[0].handle).copy()
    in_scan_order = values.swapaxes(0, axis)[:: -1 if request.reverse else 1]
    if _is_narrow_float(dtype):
        for level in range(len(in_scan_order).bit_length() - 1):
            earlier, later = in_scan_order[: -(1 << level)], in_scan_order[1 << level :]
            later[:] = decode(encode(operation(earlier, later), dtype))
    else:
        in_scan_order[:] = operation.accumulate(in_scan_order)
    return [_tensor(values, dtype)]


def _histogram(_: Builder, values: Handle, bins: int, mask: Handle | None) -> Handle:
    counted = (values.data >= 0) & (values.data < bins)
    if mask is not None:
        counted &= mask.data
    counts = np.bincount(values.data[counted].astype(np.intp), minlength=bins)
    return TensorHandle(counts.astype(np.int32), tl.int32)


def _is_narrow_float(dtype: DType) -> bool:
    return bool(dtype.primitive_bitwidth < 32 and dtype.is_floating())


def _tensor(values: Array, dtype: DType) -> Tensor:
    if values.ndim == 0:
        return tl.tensor(encode(values.reshape(1), dtype), dtype)
    return tl.tensor(encode(values, dtype), tl.block_type(dtype, list(values.shape)))
