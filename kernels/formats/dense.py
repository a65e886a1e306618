"""Weights that are not quantized."""

from moehunt.cases.tensors.stored_layer import Projection
from moehunt.kernels.formats.window import Window
from moehunt.kernels.weights.stack import Format, Stack


def read(projection: Projection, window: Window) -> Stack:
    weight = projection.parts["weight"][window.rows, window.columns]
    return Stack(format=Format(), columns=window.width, codes=weight[None])
