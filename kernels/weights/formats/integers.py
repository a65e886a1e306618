"""Integers: W = (q - zero) * scale, in offset-binary words, one int8 each, or two to an int8."""

import torch

from moehunt.cases.tensors.stored_layer import Projection
from moehunt.kernels.weights.formats.packing import (
    fields,
    integer_columns,
    integer_encoding,
    nibble_columns,
    signed,
)
from moehunt.kernels.weights.formats.window import Window, as_grid, scaled
from moehunt.kernels.weights.stack import WeightStack


def read_packed(projection: Projection, window: Window) -> WeightStack:
    """The weights are packed along k, but the zero points along n."""
    parts, bits, encoding = projection.parts, projection.scheme.bits, integer_encoding(projection)
    codes = integer_columns(parts["weight_packed"][window.rows], window.columns, bits)
    scales, zeros = as_grid(projection, "weight_scale"), None
    if not projection.scheme.symmetric:
        zeros = signed(fields(parts["weight_zero_point"].reshape(-1, scales.shape[1]).T, bits), bits).T
    return scaled(projection, window, encoding, codes, scales, zeros=zeros, index_part="weight_g_idx")


def read_signed_pairs(projection: Projection, window: Window) -> WeightStack:
    """Flipping the sign bit of a two's complement nibble adds 8."""
    pairs = nibble_columns(projection.parts["weight"].view(torch.uint8)[window.rows], window.columns)
    return scaled(projection, window, "int4", pairs ^ 0x88, as_grid(projection, "weight_scale"))


def read_unpacked(projection: Projection, window: Window) -> WeightStack:
    codes = projection.parts["weight"][window.rows, window.columns]
    scales = as_grid(projection, "weight_scale")
    zeros = None if projection.scheme.symmetric else as_grid(projection, "weight_zero_point")
    return scaled(projection, window, "int8", codes, scales, zeros=zeros, index_part="weight_g_idx")
