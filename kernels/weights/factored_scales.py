"""fp16 scales for bf16 instructions, with no loss: the "factored" encoding of a group's scale and zero point.

An fp16 scale s has 11 significant bits, and a bf16 has 8. It is stored as two bf16 with s close to
coarse * (1 + fine). `coarse` has 4 significant bits, so t = (code - zero) * coarse is exact, and
fma(t, fine, t) rounds once. The pair is chosen so that this gives the bits of (code - zero) * s rounded to
bf16, for every code and zero point.

One int32 holds `fine` in its upper half and `coarse` in its lower half, whose last four bits are the zero
point + 8.
"""

import functools

import torch
from torch import Tensor

_MANTISSAS = 2**10  # of an fp16
_SIGN_AND_EXPONENT = -(2**23)  # of an fp32
_LARGEST_DIFFERENCE = 15  # of a code and a zero point


@functools.cache
def _factors() -> Tensor:
    """fp32 [2, mantissas]: `coarse` and `fine` for each fp16 in [1, 2), found by trying every `coarse`."""

    def counting(first: int, last: int) -> Tensor:
        return torch.arange(first, last + 1, dtype=torch.float64, device="cpu")

    scale, differences = (
        counting(_MANTISSAS, 2 * _MANTISSAS - 1) / _MANTISSAS,
        counting(1, _LARGEST_DIFFERENCE),
    )
    coarse = torch.cat([counting(8, 15) / 16, counting(8, 15) / 8, counting(8, 15) / 4])[:, None]
    fine = (scale / coarse - 1).bfloat16().double()
    products = (coarse * (1 + fine))[..., None] * differences
    rounds_alike = products.bfloat16() == (scale[:, None] * differences).bfloat16()
    usable = (rounds_alike & (products.float() == products)).all(2)  # gemm/decode.py multiplies in fp32
    assert usable.any(0).all()
    chosen = usable.byte().argmax(0, keepdim=True)
    return torch.cat([coarse.expand_as(fine).gather(0, chosen), fine.gather(0, chosen)]).float()


def factored(scales: Tensor, zeros: Tensor | None) -> Tensor:
    """The words of fp32 `scales` that are finite fp16 values, and of int8 `zeros` from -8 to 7."""
    bits = scales.view(torch.int32)
    coarse, fine = _factors().to(scales.device)[:, bits >> 13 & _MANTISSAS - 1]
    coarse *= (bits & _SIGN_AND_EXPONENT).view(torch.float32)
    lower_half = coarse.view(torch.int32) >> 16 & 0xFFFF | (8 if zeros is None else zeros + 8)
    return torch.bitwise_or(fine.view(torch.int32), lower_half)
