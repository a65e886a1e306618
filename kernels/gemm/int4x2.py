"""Dequantizes 4-bit weights on Hopper with bf16x2 or f16x2 instructions. decode.py gives the same bits.

A code's bits, masked in place in a 16-bit float, form a subnormal: the code times a power of two. One or two
multiplications remove that power and apply the scale, with a single rounding as in decode.py. If the scale's
exponent cannot absorb the whole power, the remainder (the gain) is removed from the accumulator.
"""

import triton
import triton.language as tl

from moehunt.kernels.gemm.decode import decoded, in_column_order


@triton.constexpr_function
def _suffix(dtype: tl.dtype) -> str:
    return "bf16x2" if dtype == tl.bfloat16 else "f16x2"


@triton.constexpr_function
def _instruction(name: str, dtype: tl.dtype, operands: int) -> str:
    return f"{name}.rn.{_suffix(dtype)} {', '.join(f'${index}' for index in range(operands + 1))};"


@triton.jit
def _mul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(_instruction("mul", a.dtype, 2), "=r,r,r", [a, b], a.dtype, True, 2)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(_instruction("fma", a.dtype, 3), "=r,r,r,r", [a, b, c], a.dtype, True, 2)


@triton.jit
def _constant_like(like: tl.tensor, value: tl.constexpr) -> tl.tensor:
    """Built in fp32 and then cast, because Triton keeps only six decimals of a bf16 constant."""
    return tl.full(like.shape, value, tl.float32).to(like.dtype)


@triton.constexpr_function
def _extraction(codes: str, dtype: tl.dtype) -> str:
    """PTX that extracts the four nibbles of two 16-bit words.

    An integer stays where it is in its byte. An e2m1's magnitude moves to the low end of the float's exponent
    and its sign to the top bit: in bf16 by a second copy, and in fp16, where the copies would overlap, by a
    carry.
    """
    copies, carry, fields = (
        (0x1040, 0, 0x81C081C0) if dtype == tl.bfloat16 else (0x200, 0x70007000, 0x8E008E00)
    )
    lines = ["{ .reg .b32 high; shr.u32 high, $4, 8;"]
    for out in range(4):
        word, at = "$4" if out < 2 else "high", out % 2 * 4
        lines.append(f"and.b32 ${out}, {word}, {0x000F000F << at};")
        if codes == "e2m1":
            lines.append(
                f"mad.lo.u32 ${out}, ${out}, {copies >> at}, {carry}; and.b32 ${out}, ${out}, {fields};"
            )
    return " ".join([*lines, "}"])


@triton.jit
def _subnormals(words: tl.tensor, CODES: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    a, b, c, d = tl.inline_asm_elementwise(
        _extraction(CODES, DTYPE), "=&r,=&r,=&r,=&r,r", [words], (DTYPE.value,) * 4, True, 2
    )
    return in_column_order(a, b, c, d)


@triton.jit
def _nibble_factors(like: tl.tensor, power: tl.constexpr) -> tl.tensor:
    """`power` for the integers in a byte's low nibble, and a sixteenth of it for those in the high one."""
    # Joined from constants: with a `tl.arange` in it, Triton would send the weights through shared memory.
    low = tl.full((like.shape[0], like.shape[1] // 4), power, like.dtype)
    high = tl.full((like.shape[0], like.shape[1] // 4), power / 16, like.dtype)
    return in_column_order(low, high, low, high)


@triton.jit
def dequantize_int4x2(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor | None,
    CODES: tl.constexpr,
    SCALES: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """gain * scales * (codes - zeros), for scales within `blocked_layout.INT4X2_SCALE_RANGE`."""
    tl.static_assert(CODES == "int4" or CODES == "e2m1", "unknown 4-bit encoding")
    bits = _subnormals(words, CODES, DTYPE)
    if CODES == "e2m1":  # bits = code * 2^-126 in bf16, and code * 2^-14 in fp16
        if SCALES == "e8m0" and tl.bfloat16 == DTYPE:
            shifted_scales = (scales.to(tl.int16) * 128 + 100 * 128).to(DTYPE, bitcast=True)
        else:
            shifted_scales = (decoded(scales, SCALES) * (2.0**100 if tl.bfloat16 == DTYPE else 2.0**14)).to(
                DTYPE
            )
        values = _mul(bits, shifted_scales)
    elif zeros is None and tl.bfloat16 == DTYPE:  # bits = (code + 8) * 2^-133
        values = _fma(
            bits,
            _mul(scales, _nibble_factors(bits, 2.0**100)),
            _mul(scales, _constant_like(bits, -(2.0**-30))),
        )
    else:  # subtract first, in multiples of `unit`, because zero point * scale would round
        unit: tl.constexpr = 2.0**-6 if tl.bfloat16 == DTYPE else 2.0**-9
        offset = _constant_like(bits, -8 * unit)
        if zeros is not None:
            offset = _fma(zeros, _constant_like(bits, -unit), offset)
        difference = _fma(bits, _nibble_factors(bits, 2.0**127 if tl.bfloat16 == DTYPE else 2.0**15), offset)
        values = _mul(difference, _mul(scales, _constant_like(bits, 1 / unit)))
    return values


@triton.jit
def undo_gain(acc: tl.tensor, SYMMETRIC: tl.constexpr, CODES: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Remove the power of two that `dequantize_int4x2` left in the weights."""
    if tl.bfloat16 == DTYPE and SYMMETRIC:
        acc *= 2.0**26 if CODES == "e2m1" else 2.0**33
    return acc
