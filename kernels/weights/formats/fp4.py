"""e2m1 weights: MXFP4 with a power of two per group, and NVFP4 with an e4m3 under a global scale."""

import torch
from torch import Tensor

from moehunt.cases.tensors.stored_layer import Projection
from moehunt.kernels.weights.formats.packing import nibble_columns
from moehunt.kernels.weights.formats.window import Window, as_grid, scaled
from moehunt.kernels.weights.stack import Encoding, WeightStack


def _read(
    projection: Projection, window: Window, part: str, encoding: Encoding, factor: Tensor | None
) -> WeightStack:
    codes = nibble_columns(projection.parts[part][window.rows], window.columns)
    scales = as_grid(projection, "weight_scale").view(torch.uint8)
    return scaled(projection, window, "e2m1", codes, scales, scale_encoding=encoding, factor=factor)


def read_mx(projection: Projection, window: Window) -> WeightStack:
    return _read(projection, window, "weight_packed", "e8m0", None)


def read_nv(projection: Projection, window: Window) -> WeightStack:
    """compressed-tensors divides by its global scale."""
    return _read(
        projection, window, "weight_packed", "e4m3", 1 / projection.parts["weight_global_scale"].float()
    )


def read_nv_modelopt(projection: Projection, window: Window) -> WeightStack:
    """ModelOpt multiplies by its global scale."""
    return _read(projection, window, "weight", "e4m3", projection.parts["weight_scale_2"])
