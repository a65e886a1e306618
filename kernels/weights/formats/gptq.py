"""GPTQ: W[n, k] = (q[k, n] - zero[g_idx[k], n]) * scale[g_idx[k], n], q packed along k and zero along n."""

import torch
from torch import Tensor

from moehunt.cases.tensors.stored_layer import Projection
from moehunt.kernels.weights.formats.packing import fields, integer_columns, integer_encoding, signed
from moehunt.kernels.weights.formats.window import Window, scaled
from moehunt.kernels.weights.stack import WeightStack

_ONE_IN_EVERY_FIELD = {"int4": 0x11111111, "int8": 0x01010101}


def _read(projection: Projection, window: Window, zero_words: Tensor) -> WeightStack:
    parts, bits, encoding = projection.parts, projection.scheme.bits, integer_encoding(projection)
    codes = integer_columns(parts["qweight"].T[window.rows], window.columns, bits)
    zeros = signed(fields(zero_words, bits), bits)
    return scaled(projection, window, encoding, codes, parts["scales"].T, zeros=zeros.T, index_part="g_idx")


def read_v2(projection: Projection, window: Window) -> WeightStack:
    return _read(projection, window, projection.parts["qzeros"])


def read_v1(projection: Projection, window: Window) -> WeightStack:
    """v1 subtracts 1 from every zero, on the whole word: a zero of 0 borrows from the next field."""
    words = projection.parts["qzeros"].long() + _ONE_IN_EVERY_FIELD[integer_encoding(projection)]
    return _read(projection, window, words.to(torch.int32))
