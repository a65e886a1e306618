"""4-bit weights to 16 bits on Hopper, two in each instruction. `decode` is the portable twin.

A code's bits, left where they lie in a 16-bit float, are a subnormal: the code times a power of two. One
or two multiplications then remove that power and apply the scale, with the same single rounding as in
`decode`. Where the power does not fit beside the scale, the rest is a gain that the accumulator gives back.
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
def _same(like: tl.tensor, value: tl.constexpr) -> tl.tensor:
    """By way of fp32, for Triton keeps only six decimals of a bf16 constant."""
    return tl.full(like.shape, value, tl.float32).to(like.dtype)


@triton.constexpr_function
def _extraction(codes: str, dtype: tl.dtype) -> str:
    """PTX that takes the four nibbles out of two words.

    An integer stays where it is in its byte. An e2m1 moves to the foot of the float's exponent, and its
    sign to the top: in bf16 by a second copy, and in fp16, where the copies would overlap, by a carry.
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
def _lift(like: tl.tensor, power: tl.constexpr) -> tl.tensor:
    """`power` for the integers in a byte's low nibble, and a sixteenth of it for those in the high one."""
    # Joined from constants: with a `tl.arange` in it, Triton would send the weights through shared memory.
    low = tl.full((like.shape[0], like.shape[1] // 4), power, like.dtype)
    high = tl.full((like.shape[0], like.shape[1] // 4), power / 16, like.dtype)
    return in_column_order(low, high, low, high)


@triton.jit
def dequantized_in_pairs(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor | None,
    CODES: tl.constexpr,
    SCALES: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """gain * scales * (codes - zeros). `panels.PAIRED_SCALES` has the scales that this can take."""
    bits = _subnormals(words, CODES, DTYPE)
    if CODES == "e2m1":  # bits = code * 2^-126 in bf16, and code * 2^-14 in fp16
        if SCALES == "e8m0" and tl.bfloat16 == DTYPE:
            lifted = (scales.to(tl.int16) * 128 + 100 * 128).to(DTYPE, bitcast=True)
        else:
            lifted = (decoded(scales, SCALES) * (2.0**100 if tl.bfloat16 == DTYPE else 2.0**14)).to(DTYPE)
        values = _mul(bits, lifted)
    elif zeros is None and tl.bfloat16 == DTYPE:  # bits = (code + 8) * 2^-133
        values = _fma(bits, _mul(scales, _lift(bits, 2.0**100)), _mul(scales, _same(bits, -(2.0**-30))))
    else:  # the difference comes first, in `unit`s, for a zero point times a scale would round
        unit: tl.constexpr = 2.0**-6 if tl.bfloat16 == DTYPE else 2.0**-9
        offset = _same(bits, -8 * unit)
        if zeros is not None:
            offset = _fma(zeros, _same(bits, -unit), offset)
        difference = _fma(bits, _lift(bits, 2.0**127 if tl.bfloat16 == DTYPE else 2.0**15), offset)
        values = _mul(difference, _mul(scales, _same(bits, 1 / unit)))
    return values


@triton.jit
def undo_gain(
    total: tl.tensor, SYMMETRIC: tl.constexpr, CODES: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    if tl.bfloat16 == DTYPE and SYMMETRIC:
        total *= 2.0**26 if CODES == "e2m1" else 2.0**33
    return total
