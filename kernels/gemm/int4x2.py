"""Dequantizes 4-bit weights on Hopper with bf16x2 or f16x2 instructions. decode.py gives the same bits.

A code's bits, masked in place in a 16-bit float, form a subnormal: the code times a power of two. One or two
multiplications remove that power and apply the scale, with a single rounding as in decode.py. If the scale's
exponent cannot absorb the whole power, the remainder (the gain) is removed from the accumulator.
"""

import triton
import triton.language as tl

from moehunt.kernels.gemm.decode import decoded, in_column_order

# From two "factored" words: their coarse and fine parts, and their zero points as negative subnormals.
_FACTORS = tl.constexpr(
    "prmt.b32 $0, $3, $4, 0x5410; prmt.b32 $1, $3, $4, 0x7632;"
    " lop3.b32 $2, $0, 0x000F000F, 0x80008000, 0xEA; and.b32 $0, $0, 0xFFF0FFF0;"
)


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
    return tl.broadcast(tl.cast(value, tl.float32).to(like.dtype), like)[0]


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
def _subnormals(words: tl.tensor, CODES: tl.constexpr, DTYPE: tl.constexpr, ORDER: tl.constexpr) -> tl.tensor:
    a, b, c, d = tl.inline_asm_elementwise(
        _extraction(CODES, DTYPE), "=&r,=&r,=&r,=&r,r", [words], (DTYPE.value,) * 4, True, 2
    )
    return ORDER(a, b, c, d)


@triton.jit
def _nibble_factors(
    words: tl.tensor, power: tl.constexpr, DTYPE: tl.constexpr, ORDER: tl.constexpr
) -> tl.tensor:
    """`power` for the integers in a byte's low nibble, and a sixteenth of it for those in the high one."""
    # Joined from constants: with a `tl.arange` in it, Triton would send the weights through shared memory.
    like = words.to(DTYPE, bitcast=True)
    low, high = _constant_like(like, power), _constant_like(like, power / 16)
    return ORDER(low, high, low, high)


@triton.jit
def dequantize_int4x2(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor | None,
    CODES: tl.constexpr,
    SCALES: tl.constexpr,
    DTYPE: tl.constexpr,
    ORDER: tl.constexpr = in_column_order,
) -> tl.tensor:
    """gain * scales * (codes - zeros), for scales within `blocked_layout.INT4X2_SCALE_RANGE`."""
    tl.static_assert(CODES == "int4" or CODES == "e2m1", "unknown 4-bit encoding")
    bits = _subnormals(words, CODES, DTYPE, ORDER)
    if CODES == "e2m1":  # bits = code * 2^-126 in bf16, and code * 2^-14 in fp16
        if SCALES == "e8m0" and tl.bfloat16 == DTYPE:
            shifted_scales = (scales.to(tl.int16) * 128 + 100 * 128).to(DTYPE, bitcast=True)
        else:
            shifted_scales = (decoded(scales, SCALES) * (2.0**100 if tl.bfloat16 == DTYPE else 2.0**14)).to(
                DTYPE
            )
        values = _mul(bits, shifted_scales)
    elif SCALES == "factored":  # see weights/factored_scales.py
        coarse, fine, minus_zero = tl.inline_asm_elementwise(
            _FACTORS, "=&r,=&r,=&r,r,r", [scales], (tl.bfloat16,) * 3, True, 2
        )
        offset = _mul(minus_zero, _mul(coarse, _constant_like(bits, 2.0**100)))
        exact = _fma(bits, _mul(coarse, _nibble_factors(words, 2.0**100, DTYPE, ORDER)), offset)
        values = _fma(exact, fine, exact)
    elif zeros is None and tl.bfloat16 == DTYPE:  # bits = (code + 8) * 2^-133
        values = _fma(
            bits,
            _mul(scales, _nibble_factors(words, 2.0**100, DTYPE, ORDER)),
            _mul(scales, _constant_like(bits, -(2.0**-30))),
        )
    else:  # subtract first, in multiples of `unit`, because zero point * scale would round
        unit: tl.constexpr = 2.0**-6 if tl.bfloat16 == DTYPE else 2.0**-9
        offset = _constant_like(bits, -8 * unit)
        if zeros is not None:
            offset = _fma(zeros, _constant_like(bits, -unit), offset)
        factors = _nibble_factors(words, 2.0**127 if tl.bfloat16 == DTYPE else 2.0**15, DTYPE, ORDER)
        difference = _fma(bits, factors, offset)
        values = _mul(difference, _mul(scales, _constant_like(bits, 1 / unit)))
    return values


@triton.jit
def undo_gain(acc: tl.tensor, SYMMETRIC: tl.constexpr, CODES: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Remove the power of two that `dequantize_int4x2` left in the weights."""
    if tl.bfloat16 == DTYPE and SYMMETRIC:
        acc *= 2.0**26 if CODES == "e2m1" else 2.0**33
    return acc
