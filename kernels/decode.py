"""From stored codes to fp32, exactly, with integer instructions that every card has."""

from typing import Any

import triton
import triton.language as tl

from moehunt.kernels.weights import Encoding


@triton.jit
def _nibbles(pairs: tl.tensor) -> tl.tensor:
    """Bytes [N, K / 2] as int32 [N, K], low nibble first."""
    wide = pairs.to(tl.int32)
    return tl.join(wide & 15, wide >> 4).reshape(pairs.shape[0], 2 * pairs.shape[1])


@triton.jit
def _small_integer(value: tl.tensor, offset: tl.constexpr) -> tl.tensor:
    """value - offset, for 0 <= value < 2^23. Cards convert integers slowly; 2^23 + value is a mere `or`."""
    return (value | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + offset)


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def from_float(stored: tl.tensor) -> tl.tensor:
    return stored


@triton.jit
def from_int8(stored: tl.tensor) -> tl.tensor:
    return _small_integer(stored.to(tl.int32) + 128, 128)


@triton.jit
def from_int4(stored: tl.tensor) -> tl.tensor:
    return _small_integer(_nibbles(stored), 8)


@triton.jit
def from_e4m3(stored: tl.tensor) -> tl.tensor:
    """The same fields in an fp16 mean 2^-8 times as much, subnormals included."""
    code = stored.to(tl.int32)
    magnitude = code & 0x7F
    return _half(tl.where(magnitude == 0x7F, 0x7E00, magnitude << 7) | (code & 0x80) << 8) * 256.0


@triton.jit
def from_e2m1(stored: tl.tensor) -> tl.tensor:
    """The same fields in an fp16 mean 2^-14 times as much, subnormals included."""
    code = _nibbles(stored)
    return _half((code & 7) << 9 | (code & 8) << 12) * 16384.0


@triton.jit
def from_e8m0(stored: tl.tensor) -> tl.tensor:
    """2^(byte - 127). For a byte of 0 that is a subnormal fp32."""
    return tl.maximum(stored.to(tl.int32) << 23, 0x00400000).to(tl.float32, bitcast=True)


DECODERS: dict[Encoding, Any] = {
    "float": from_float,
    "int8": from_int8,
    "int4": from_int4,
    "e4m3": from_e4m3,
    "e2m1": from_e2m1,
    "e8m0": from_e8m0,
}
