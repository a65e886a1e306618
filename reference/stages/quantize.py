"""How each scheme quantizes a projection's input: x becomes scale * element(x / scale)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from moehunt.cases.scheme import InputQuant
from moehunt.cases.tensors.stored_layer import Projection
from moehunt.reference.arithmetic.floats import E2M1, E4M3, INT8, Float, Int8, binade
from moehunt.reference.layer import Conventions
from moehunt.reference.stages.permute import GroupedWeights

_FIXED_GROUPS = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
_MX_HEADROOM = {"mxfp8": 2.0**8, "mxfp4": 2.0**2}  # the element's largest power of two
_SMALLEST_SCALE = 2.0**-500  # stands for 0, under which every element is 0


@dataclass(frozen=True)
class Quantizer:
    kind: InputQuant
    group: int  # columns under one scale, where the kind has groups
    stored: Tensor  # [rows, 1]: the static scale, or NVFP4's global one
    int8_divisor: float

    @property
    def element(self) -> Float | Int8:
        return INT8 if self.kind.startswith("int8") else E2M1 if self.kind.endswith("fp4") else E4M3

    def amax(self, magnitudes: Tensor) -> Tensor:
        """Of the elements that share a scale; it broadcasts against them."""
        if self.kind == "fp8_tensor":
            return magnitudes.amax()
        if self.kind not in ("fp8_group", *_FIXED_GROUPS):
            return magnitudes.amax(1, keepdim=True)
        columns = magnitudes.shape[1]
        padded = torch.nn.functional.pad(magnitudes, (0, -columns % self.group))
        return cast(
            Tensor,
            padded.unflatten(1, (-1, self.group)).amax(2).repeat_interleave(self.group, 1)[:, :columns],
        )

    def scale(self, amax: Tensor) -> Tensor:
        """It never falls as amax rises."""
        if self.kind.endswith("static"):
            return self.stored
        if self.kind in _MX_HEADROOM:
            power = binade(amax)
            scale = torch.where(amax >= 1.75 * power, 2 * power, power) / _MX_HEADROOM[self.kind]
        elif self.kind == "nvfp4":
            scale = E4M3.saturated(amax / E2M1.largest / self.stored) * self.stored
        else:
            scale = amax / (self.int8_divisor if self.kind == "int8_token" else E4M3.largest)
        return scale.clamp(min=_SMALLEST_SCALE)

    def __call__(self, x: Tensor, kept: Callable[[Tensor], Tensor]) -> Tensor:
        """`kept` rounds the scale and the quotient, which decides a value that lies on a boundary."""
        scale = kept(self.scale(self.amax(x.abs()))).clamp(min=_SMALLEST_SCALE)
        return self.element.saturated(kept(x / scale)) * scale


def quantizers(
    bank: GroupedWeights, like: Tensor, conventions: Conventions
) -> Iterator[tuple[Quantizer, Tensor]]:
    """Each quantizer that the bank's projections ask for, with a mask [rows, 1] of its rows."""
    runs: dict[tuple[InputQuant, int], list[tuple[Projection, slice]]] = {}
    for projection, rows in bank:
        scheme = projection.scheme
        kind = scheme.inputs and conventions.input_quant.get(bank.stage, scheme.inputs)
        if kind:
            runs.setdefault((kind, _FIXED_GROUPS.get(kind, scheme.input_group)), []).append(
                (projection, rows)
            )
    for (kind, group), members in runs.items():
        stored, mask = like.new_ones(len(like), 1), like.new_zeros(len(like), 1, dtype=torch.bool)
        for projection, rows in members:
            mask[rows] = True
            if "input_global_scale" in projection.parts:
                stored[rows] = 1 / projection.parts["input_global_scale"].to(stored).reshape(())
            elif "input_scale" in projection.parts:
                stored[rows] = projection.parts["input_scale"].to(stored).reshape(())
        yield Quantizer(kind, group, stored, conventions.int8_divisor), mask
