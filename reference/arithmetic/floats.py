"""Number formats, and rounding to them in float64."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moehunt.cases.spec import DType


def binade(values: Tensor) -> Tensor:
    """2^floor(log2 |value|), and 0 for 0."""
    return (values.view(torch.int64) & 0x7FF0000000000000).view(torch.float64)


@dataclass(frozen=True)
class Float:
    """A binary floating-point format. Its methods take and return float64 tensors."""

    mantissa_bits: int  # without the leading 1
    smallest_normal: float
    largest: float
    may_flush: bool = False  # GPUs turn subnormals of this range into 0

    @property
    def unit(self) -> float:
        """The largest relative error of rounding a normal number to nearest."""
        return 2.0 ** -(self.mantissa_bits + 1)

    @property
    def floor(self) -> float:
        """The largest absolute error of rounding a subnormal number."""
        return self.smallest_normal * (1 if self.may_flush else self.unit)

    def half_step(self, values: Tensor) -> Tensor:
        """The largest error of rounding each of `values` to nearest: half an ulp."""
        return (binade(values) * self.unit).clamp(min=self.floor)

    def nearest(self, values: Tensor) -> Tensor:
        """`values` rounded to nearest, ties to even. It never overflows or clamps."""
        step = self._step(values)
        return (values / step).round() * step

    def truncated(self, values: Tensor) -> Tensor:
        """`values` rounded towards zero."""
        step = self._step(values)
        return (values / step).trunc() * step

    def saturated(self, values: Tensor) -> Tensor:
        """`values` clamped to the finite range, then rounded to nearest."""
        return self.nearest(values.clamp(-self.largest, self.largest))

    def _step(self, values: Tensor) -> Tensor:
        return binade(values).clamp(min=self.smallest_normal) * (2 * self.unit)


@dataclass(frozen=True)
class Int8:
    """int8, with those members of `Float` that a quantizer needs."""

    largest: float = 127
    unit: float = 0
    floor: float = 0.5

    def saturated(self, values: Tensor) -> Tensor:
        return values.round().clamp(-128, 127)


FP32 = Float(23, 2.0**-126, (2 - 2.0**-23) * 2.0**127, may_flush=True)
BF16 = Float(7, 2.0**-126, (2 - 2.0**-7) * 2.0**127, may_flush=True)
FP16 = Float(10, 2.0**-14, 65504.0)
TF32 = Float(10, 2.0**-126, FP32.largest, may_flush=True)
E4M3 = Float(3, 2.0**-6, 448.0)
E2M1 = Float(1, 1.0, 6.0)
INT8 = Int8()

# CUDA documents 2 ulps for expf, erff, tanhf and a fast division; an activation chains two of them.
FUNCTION_ERROR = 4 * 2 * FP32.unit

FLOATS: dict[DType, Float] = {"fp32": FP32, "fp16": FP16, "bf16": BF16}
