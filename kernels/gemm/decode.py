"""Exact decoding of stored codes to fp32, with integer instructions that every GPU has."""

import triton
import triton.language as tl


@triton.jit
def in_column_order(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Interleave the four fields of words [N, K / 4] into [N, K]. On a GPU this only renames registers.

    weights/blocked_layout.py describes the order.
    """
    N: tl.constexpr = a.shape[0]
    WORDS: tl.constexpr = a.shape[1]
    joined = tl.join(tl.join(a, b), tl.join(c, d)).reshape(N, WORDS // 16, 16, 2, 2)
    return joined.permute(0, 1, 4, 3, 2).reshape(N, 4 * WORDS)


@triton.jit
def _nibbles(words: tl.tensor) -> tl.tensor:
    wide = words.to(tl.int32)
    return in_column_order(wide & 15, wide >> 4 & 15, wide >> 8 & 15, wide >> 12 & 15)


@triton.jit
def _small_integer(value: tl.tensor, offset: tl.constexpr) -> tl.tensor:
    """value - offset as fp32, for 0 <= value < 2^23. An `or` builds 2^23 + value without a slow convert."""
    return (value | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + offset)


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def from_int8(stored: tl.tensor) -> tl.tensor:
    return _small_integer(stored.to(tl.int32) + 128, 128)


@triton.jit
def from_int4(stored: tl.tensor) -> tl.tensor:
    return _small_integer(_nibbles(stored), 8)


@triton.jit
def from_e4m3(stored: tl.tensor) -> tl.tensor:
    """Placed in an fp16, the exponent and mantissa bits give the value times 2^-8, subnormals included."""
    code = stored.to(tl.int32)
    magnitude = code & 0x7F
    return _half(tl.where(magnitude == 0x7F, 0x7E00, magnitude << 7) | (code & 0x80) << 8) * 256.0


@triton.jit
def from_e2m1(stored: tl.tensor) -> tl.tensor:
    """Placed in an fp16, the exponent and mantissa bits give the value times 2^-14, subnormals included."""
    code = _nibbles(stored)
    return _half((code & 7) << 9 | (code & 8) << 12) * 16384.0


@triton.jit
def from_e8m0(stored: tl.tensor) -> tl.tensor:
    """2^(byte - 127). For a byte of 0 that is a subnormal fp32."""
    return tl.maximum(stored.to(tl.int32) << 23, 0x00400000).to(tl.float32, bitcast=True)


@triton.jit
def from_factored(stored: tl.tensor) -> tl.tensor:
    """coarse * (1 + fine): see weights/factored_scales.py."""
    coarse = (stored >> 4 << 20).to(tl.float32, bitcast=True)
    return coarse + coarse * (stored >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def decoded(stored: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    if ENCODING == "int8":
        values = from_int8(stored)
    elif ENCODING == "int4":
        values = from_int4(stored)
    elif ENCODING == "e4m3":
        values = from_e4m3(stored)
    elif ENCODING == "e2m1":
        values = from_e2m1(stored)
    elif ENCODING == "e8m0":
        values = from_e8m0(stored)
    elif ENCODING == "factored":
        values = from_factored(stored)
    else:
        tl.static_assert(ENCODING == "float", "unknown encoding")
        values = stored.to(tl.float32)
    return values


@triton.jit
def dequantized(
    codes: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    CODES: tl.constexpr,
    SCALES: tl.constexpr,
) -> tl.tensor:
    """scales * (codes - zeros)."""
    values = decoded(codes, CODES)
    if zeros is not None:
        values -= zeros.to(tl.float32)
    if scales is not None:
        if SCALES == "factored":
            values -= _small_integer(scales & 15, 8)
        values *= decoded(scales, SCALES)
    return values
