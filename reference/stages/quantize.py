"""How each scheme quantizes a projection's input: x becomes scale * element(x / scale)."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, assert_never, cast

import torch
from torch import Tensor

from moehunt.cases.scheme import InputQuant
from moehunt.cases.tensors.stored_layer import Projection
from moehunt.reference.arithmetic.floats import E2M1, E4M3, INT8, Float, Int8, binade
from moehunt.reference.layer import Conventions
from moehunt.reference.stages.permute import GroupedWeights

Scaling = Literal["static", "tensor", "token", "group", "mx", "nvfp4"]


class InputFormat(NamedTuple):
    element: Float | Int8
    scaling: Scaling
    group: int | None = None  # columns under one scale, where the format fixes that


INPUT_FORMATS: dict[InputQuant, InputFormat] = {
    "fp8_static": InputFormat(E4M3, "static"),
    "fp8_tensor": InputFormat(E4M3, "tensor"),
    "fp8_token": InputFormat(E4M3, "token"),
    "fp8_group": InputFormat(E4M3, "group"),
    "int8_static": InputFormat(INT8, "static"),
    "int8_token": InputFormat(INT8, "token"),
    "mxfp8": InputFormat(E4M3, "mx", 32),
    "mxfp4": InputFormat(E2M1, "mx", 32),
    "nvfp4": InputFormat(E2M1, "nvfp4", 16),
}
_SMALLEST_SCALE = 2.0**-500  # in place of 0, so that an all-zero group does not divide by zero


@dataclass(frozen=True)
class Quantizer:
    """Quantizes and dequantizes the rows of one GEMM's input, in float64."""

    kind: InputQuant
    group: int  # columns under one scale, where the kind has groups
    stored: Tensor  # [rows, 1]: the static scale, or NVFP4's global one
    int8_divisor: float
    ue8m0: bool = False  # the scale is rounded up to a power of two

    @property
    def element(self) -> Float | Int8:
        return INPUT_FORMATS[self.kind].element

    @property
    def scaling(self) -> Scaling:
        return INPUT_FORMATS[self.kind].scaling

    @property
    def follows_amax(self) -> bool:
        """Whether the scale is at least the kernel's own amax over a constant, so that nothing is clipped."""
        return self.scaling in ("tensor", "token", "group")

    def amax(self, magnitudes: Tensor) -> Tensor:
        """The largest of the `magnitudes` [rows, K] that share each scale. It broadcasts against them."""
        match scaling := self.scaling:
            case "tensor":
                return magnitudes.amax()
            case "static" | "token":
                return magnitudes.amax(1, keepdim=True)
            case "group" | "mx" | "nvfp4":
                columns = magnitudes.shape[1]
                padded = torch.nn.functional.pad(magnitudes, (0, -columns % self.group))
                by_group = padded.unflatten(1, (-1, self.group)).amax(2)
                return cast(Tensor, by_group.repeat_interleave(self.group, 1)[:, :columns])
            case _:
                assert_never(scaling)

    def scale(self, amax: Tensor) -> Tensor:
        """The scale for each `amax`. It is non-decreasing in amax, which the budget relies on."""
        match scaling := self.scaling:
            case "static":
                return self.stored
            case "mx":
                power = binade(amax)
                largest_power = 2.0 ** math.floor(math.log2(self.element.largest))
                scale = torch.where(amax >= 1.75 * power, 2 * power, power) / largest_power
            case "nvfp4":
                scale = E4M3.saturated(amax / E2M1.largest / self.stored) * self.stored
            case "tensor" | "token" | "group":
                scale = amax / (self.int8_divisor if self.element is INT8 else self.element.largest)
                if self.ue8m0:
                    scale = torch.where(scale == binade(scale), scale, 2 * binade(scale))
            case _:
                assert_never(scaling)
        return scale.clamp(min=_SMALLEST_SCALE)

    def __call__(self, x: Tensor, rounded: Callable[[Tensor], Tensor]) -> Tensor:
        """x after quantizing. `rounded` is applied to the scale and the quotient, which decides near ties."""
        scale = rounded(self.scale(self.amax(x.abs()))).clamp(min=_SMALLEST_SCALE)
        return self.element.saturated(rounded(x / scale)) * scale


def quantizers(
    weights: GroupedWeights, like: Tensor, conventions: Conventions
) -> Iterator[tuple[Quantizer, Tensor]]:
    """Each quantizer that `weights` needs for an input shaped `like`, with a mask [rows, 1] of its rows."""
    runs: dict[tuple[InputQuant, int, bool], list[tuple[Projection, slice]]] = {}
    for projection, rows in weights:
        scheme = projection.scheme
        kind = scheme.inputs and conventions.input_quant.get(weights.stage, scheme.inputs)
        if kind:
            group, ue8m0 = (
                INPUT_FORMATS[kind].group or scheme.input_group,
                scheme.ue8m0 and kind == "fp8_group",
            )
            runs.setdefault((kind, group, ue8m0), []).append((projection, rows))
    for (kind, group, ue8m0), members in runs.items():
        stored, mask = like.new_ones(len(like), 1), like.new_zeros(len(like), 1, dtype=torch.bool)
        for projection, rows in members:
            mask[rows] = True
            if "input_global_scale" in projection.parts:
                stored[rows] = 1 / projection.parts["input_global_scale"].to(stored).reshape(())
            elif "input_scale" in projection.parts:
                stored[rows] = projection.parts["input_scale"].to(stored).reshape(())
        yield Quantizer(kind, group, stored, conventions.int8_divisor, ue8m0), mask
