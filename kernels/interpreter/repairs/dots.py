"""`tl.dot` and `tl.dot_scaled`. Triton's interpreter multiplies bf16 operands as integers."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import triton
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, interpreter_builder

from moehunt.kernels.interpreter.formats import decode, encode
from moehunt.kernels.interpreter.patching import Array, Builder, Handle, Tensor, replace
from moehunt.kernels.interpreter.repairs import language

_TF32_BITS = np.uint32(0xFFFFE000)
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)


def install() -> None:
    replace(InterpreterBuilder, create_dot=_dot)
    InterpreterBuilder.create_dot_scaled = _dot_scaled  # absent before Triton 3.8
    options = interpreter_builder.options
    precisions = (*options.allowed_dot_input_precisions, "bf16x3", "bf16x6")
    interpreter_builder.options = dataclasses.replace(options, allowed_dot_input_precisions=precisions)
    language.wrap(triton.language, dot=_ieee_unless_asked, dot_scaled=_with_constexpr_formats)


def _ieee_unless_asked(
    original: Callable[..., Tensor],
    input: Tensor,
    other: Tensor,
    acc: Tensor = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """The default precision depends on the GPU (tf32 on NVIDIA), so use ieee or `TRITON_F32_DEFAULT`."""
    if input_precision is None and allow_tf32 is None:
        input_precision = triton.knobs.language.fp32_default or "ieee"
    return original(input, other, acc, input_precision, allow_tf32, *args, **kwargs)


def _with_constexpr_formats(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Triton 3.6 reads `.value` of the format names, which only the compiler wraps."""

    def wrapped(value: Any) -> Any:
        return triton.language.constexpr(value) if isinstance(value, str) else value

    return original(*map(wrapped, args), **{name: wrapped(value) for name, value in kwargs.items()})


def _dot(_: Builder, a: Handle, b: Handle, acc: Handle, precision: object, _imprecise_steps: int) -> Handle:
    left, right = decode(a), decode(b)
    if a.dtype.is_fp32() and precision == ir.INPUT_PRECISION.TF32:  # tensor cores ignore the low 13 bits
        left, right = ((x.view(np.uint32) & _TF32_BITS).view(np.float32) for x in (left, right))
    # float64 is exact for int8. In fp32, BLAS's rounding would depend on a row's position in the tile.
    product = (left.astype(np.float64) @ right.astype(np.float64)).astype(
        np.int64 if acc.dtype.is_int() else np.float64 if acc.dtype.is_fp64() else np.float32
    )
    return encode(product + decode(acc), acc.dtype)


def _dot_scaled(
    _: Builder,
    a: Handle,
    a_scale: Handle | None,
    a_format: object,
    b: Handle,
    b_scale: Handle | None,
    b_format: object,
    _fast_math: bool,
    a_packed_along_k: bool,
    b_packed_along_k: bool,
    acc: Handle,
) -> Handle:
    left = _scaled(_unpacked(decode(a), a_format, a_packed_along_k), a_scale)
    right = _scaled(_unpacked(decode(b).mT, b_format, b_packed_along_k), b_scale)
    return encode(left @ right.mT + decode(acc), acc.dtype)


def _unpacked(rows: Array, element_format: object, packed_along_k: bool) -> Array:
    """An operand as float32 `[..., rows, K]`. e2m1 holds two values a byte, the low nibble first."""
    if element_format != ir.ScaleDotElemTypeTY.E2M1:
        return rows.astype(np.float32)
    packed = rows if packed_along_k else rows.mT
    values = _E2M1[np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)]
    return values if packed_along_k else values.mT


def _scaled(rows: Array, scale: Handle | None) -> Array:
    if scale is None:
        return rows
    factors = _E8M0[scale.data.view(np.uint8)] if scale.dtype.is_int() else decode(scale)
    scaled: Array = rows * factors.repeat(rows.shape[-1] // factors.shape[-1], axis=-1)
    return scaled
