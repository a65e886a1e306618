"""e4m3 weights: W = q * scale, with a scale per tensor, channel, group or block, or MX's powers of two."""

import torch
from torch import Tensor

from moehunt.cases.tensors.stored_layer import Projection
from moehunt.kernels.weights.formats.window import Window, as_grid, scaled
from moehunt.kernels.weights.stack import WeightStack


def _codes(projection: Projection, window: Window) -> Tensor:
    return projection.parts["weight"].view(torch.uint8)[window.rows, window.columns]


def read(projection: Projection, window: Window) -> WeightStack:
    scales = as_grid(projection, "weight_scale").float()
    return scaled(projection, window, "e4m3", _codes(projection, window), scales)


def read_mx(projection: Projection, window: Window) -> WeightStack:
    scales = as_grid(projection, "weight_scale").view(torch.uint8)
    return scaled(projection, window, "e4m3", _codes(projection, window), scales, scale_encoding="e8m0")
