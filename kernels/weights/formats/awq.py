"""AWQ: W[n, k] = (q[k, n] - zero[g, n]) * scale[g, n], both packed along n in an interleaved order."""

from torch import Tensor

from moehunt.cases.tensors.stored_layer import Projection
from moehunt.kernels.weights.formats.packing import covering_words, fields, pack_nibbles, signed
from moehunt.kernels.weights.formats.window import Window, scaled
from moehunt.kernels.weights.stack import WeightStack

_NIBBLE_OF_CHANNEL = [0, 4, 1, 5, 2, 6, 3, 7]


def _by_channel(words: Tensor) -> Tensor:
    """Words [rows, channels / 8] as uint8 [channels, rows]."""
    return fields(words, 4).view(len(words), -1, 8)[:, :, _NIBBLE_OF_CHANNEL].flatten(1).T


def read(projection: Projection, window: Window) -> WeightStack:
    parts = projection.parts
    if projection.scheme.bits != 4:
        raise NotImplementedError(f"{projection.name} is AWQ with {projection.scheme.bits} bits, not 4")
    covering, within = covering_words(window.rows, 4)
    codes = pack_nibbles(_by_channel(parts["qweight"][window.columns, covering])[within])
    zeros = signed(_by_channel(parts["qzeros"]), 4)
    return scaled(projection, window, "int4", codes, parts["scales"].T, zeros=zeros)
