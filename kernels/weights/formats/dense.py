"""Weights that are not quantized."""

from moehunt.cases.tensors.stored_layer import Projection
from moehunt.kernels.weights.formats.window import Window
from moehunt.kernels.weights.stack import Format, WeightStack


def read(projection: Projection, window: Window) -> WeightStack:
    weight = projection.parts["weight"][window.rows, window.columns]
    return WeightStack(format=Format(), columns=window.width, codes=weight[None])
