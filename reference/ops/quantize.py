"""Group quantization: e4m3 codes, and an fp32 scale of amax / 448 for each group of a row's columns.

Scripts embed this file, so it imports only torch.
"""

import torch
from torch import Tensor

E4M3_LARGEST, E4M3_SMALLEST_NORMAL, E4M3_UNIT = 448.0, 2.0**-6, 2.0**-4
FP32_SMALLEST_NORMAL = 2.0**-126  # a GPU may turn anything smaller into 0


def half_steps(ratios: Tensor) -> Tensor:
    """Half of the distance between the e4m3 codes around each of the float64 `ratios`."""
    binades = (ratios.view(torch.int64) & 0x7FF0000000000000).view(torch.float64)
    return binades.clamp(min=E4M3_SMALLEST_NORMAL) * E4M3_UNIT


def quantized(x: Tensor, quant_group_size: int) -> dict[str, Tensor]:
    """The codes' values and the scales, in float64. A group of zeros has the scale 0."""
    groups = x.double().unflatten(1, (-1, quant_group_size))
    scales = groups.abs().amax(2) / E4M3_LARGEST
    ratios = (groups / scales[:, :, None]).nan_to_num(0).flatten(1)
    steps = 2 * half_steps(ratios)
    return {"codes": (ratios / steps).round() * steps, "scales": scales}


def codes_as_floats(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """torch has few operations on e4m3."""
    return outputs | {"codes": outputs["codes"].float()}


def quantization_error(
    outputs: dict[str, Tensor], x: Tensor, allowed: Tensor | None, scale_error: float, scale_floor: float
) -> tuple[str, str] | None:
    """What is wrong with `outputs`, in general and in this instance. None if they are valid.

    Each scale is checked first, and then each code against the scale that the kernel chose.

    Args:
        outputs: `codes` [M, K] and `scales` [M, groups].
        x: The exact input.
        allowed: How far the kernel's own input may be from it. A group with an infinite entry is excused.
        scale_error: The relative error of a division.
        scale_floor: A scale may be raised up to this.
    """
    scales = outputs["scales"].double()[:, :, None]
    shape = (len(x), scales.shape[1], x.shape[1] // scales.shape[1])
    codes, values = outputs["codes"].double().reshape(shape), x.double().reshape(shape)
    slack = (
        values.abs() * scale_error + FP32_SMALLEST_NORMAL + (0 if allowed is None else allowed.reshape(shape))
    )
    judged = slack.isfinite().all(2, keepdim=True)
    low = (values.abs() - slack).amax(2, keepdim=True) / E4M3_LARGEST - FP32_SMALLEST_NORMAL
    high = ((values.abs() + slack).amax(2, keepdim=True) / E4M3_LARGEST).clamp(
        min=scale_floor * (1 + scale_error)
    )
    if (wrong := judged & ~((low.clamp(min=0) <= scales) & (scales <= high))).any():
        row, group, _ = wrong.nonzero()[0].tolist()
        got, amax = float(scales[row, group]), float(values[row, group].abs().max())
        divisor = f", which is amax / {amax / got:.5g}" if got > 0 and amax else ""
        return "a scale is not its group's amax / 448", (
            f"row {row}, group {group} has amax {amax:.6g} and the scale {got:.6g}{divisor}\n"
            f"{int(wrong.sum())} of {wrong.numel()} scales are wrong"
        )
    scales = scales.clamp(min=torch.finfo(scales.dtype).tiny)
    lowest, highest = (
        ((values + side * slack) / scales).clamp(-E4M3_LARGEST, E4M3_LARGEST) for side in (-1, 1)
    )
    nearest = codes.clamp(lowest, highest)
    if (wrong := judged & ~((codes - nearest).abs() <= half_steps(nearest))).any():
        row, group, column = at = tuple(wrong.nonzero()[0].tolist())
        ratio = float(values[at] / scales[row, group, 0])
        return "a code is not the nearest to its value / scale", (
            f"row {row}, column {group * shape[2] + column} has the code {codes[at]:g}, "
            f"and its value / scale is {ratio:.6g}\n{int(wrong.sum())} of {wrong.numel()} codes are wrong"
        )
    return None
