"""One function for each storage format, which generates random weights in its bytes."""

from collections.abc import Callable

import torch
from torch import Tensor

from moehunt.cases.formats.writers.draw import Draw, pack
from moehunt.cases.scheme import Storage

AWQ_COLUMNS = [0, 2, 4, 6, 1, 3, 5, 7]  # of a word's nibbles, from low to high
_E4M3_DEVIATION = 128  # the largest draw, 3.47 deviations, then rounds to 448
_E2M1_DEVIATION = 4  # near that of uniform codes, 2.9


def dense(draw: Draw) -> dict[str, Tensor]:
    weight = (draw.rng / "codes").normal(*draw.shape) * draw.gain
    if draw.distribution == "uneven":
        weight *= draw.spread(draw.count, draw.rows, 1)
    return {"weight": weight.to(draw.dtype)}


def _e4m3_codes(draw: Draw) -> Tensor:
    return ((draw.rng / "codes").normal(*draw.shape) * _E4M3_DEVIATION).to(torch.float8_e4m3fn)


def _e2m1_codes(draw: Draw) -> Tensor:
    return pack(draw.codes(4), 4, word_bits=8).to(torch.uint8)


def _exponents(scales: Tensor) -> Tensor:
    return (scales.view(torch.int32) >> 23).to(torch.uint8)


def fp8(draw: Draw) -> dict[str, Tensor]:
    scales = draw.scales(_E4M3_DEVIATION)
    if draw.scheme.ue8m0:  # such a model's weight scales are powers of two as well
        scales = (_exponents(scales).int() << 23).view(torch.float32)
    exponent_only = draw.scale_dtype == torch.float8_e8m0fnu
    return {
        "weight": _e4m3_codes(draw),
        "weight_scale": _exponents(scales).view(draw.scale_dtype)
        if exponent_only
        else scales.to(draw.scale_dtype),
    }


def mxfp8(draw: Draw) -> dict[str, Tensor]:
    return {"weight": _e4m3_codes(draw), "weight_scale": _exponents(draw.scales(_E4M3_DEVIATION))}


def mxfp4(draw: Draw) -> dict[str, Tensor]:
    return {"weight_packed": _e2m1_codes(draw), "weight_scale": _exponents(draw.scales(_E2M1_DEVIATION))}


def nvfp4(draw: Draw) -> dict[str, Tensor]:
    centre = 2.0**-7 if draw.distribution == "small" else 32.0  # below 2^-6 an e4m3 scale is subnormal
    codes = _e2m1_codes(draw)
    blocks = (draw.scales(_E2M1_DEVIATION) * (centre * _E2M1_DEVIATION / draw.gain)).to(torch.float8_e4m3fn)
    factor = (draw.rng / "global").uniform(draw.count, 1) * 0.5 + 0.75
    if draw.scheme.storage == "nvfp4_modelopt":
        multiplier = factor[:, 0] * (draw.gain / _E2M1_DEVIATION / centre)
        return {"weight": codes, "weight_scale": blocks, "weight_scale_2": multiplier}
    divisor = factor * (centre * _E2M1_DEVIATION / draw.gain)
    return {"weight_packed": codes, "weight_scale": blocks, "weight_global_scale": divisor}


def _scales(draw: Draw) -> Tensor:
    return draw.scales(code_deviation=2 ** (draw.scheme.bits - 1)).to(draw.scale_dtype)


def _zeros(draw: Draw) -> Tensor:
    """Unsigned. One in eight is 0, which is where a stored `zero - 1` wraps."""
    bits = draw.scheme.bits
    if draw.scheme.symmetric:
        return torch.full(draw.grid, 2 ** (bits - 1), device=draw.rng.device)
    return (draw.rng / "zeros").integers(2**bits, *draw.grid) * ~(draw.rng / "wraps").one_in(8, *draw.grid)


def _group_index(draw: Draw) -> Tensor:
    order = torch.arange(draw.columns, device=draw.rng.device).expand(draw.count, -1)
    if draw.act_order:
        order = (draw.rng / "order").permutations(draw.count, draw.columns)
    return (order // draw.scheme.scale_span(draw.rows, draw.columns)[1]).int()


def gptq(draw: Draw) -> dict[str, Tensor]:
    bits = draw.scheme.bits
    zeros = pack(_zeros(draw).mT, bits)
    if draw.scheme.storage == "gptq":  # v1 takes 1 from every field of the whole word, so a 0 borrows
        zeros = zeros - (0x11111111 if bits == 4 else 0x01010101)
    return {
        "qweight": pack(draw.codes(bits), bits).int().mT,
        "qzeros": zeros.int(),
        "scales": _scales(draw).mT,
        "g_idx": _group_index(draw),
    }


def awq(draw: Draw) -> dict[str, Tensor]:
    def words(fields: Tensor) -> Tensor:
        return pack(fields.mT.unflatten(-1, (-1, 8))[..., AWQ_COLUMNS].flatten(-2), 4).int()

    return {"qweight": words(draw.codes(4)), "qzeros": words(_zeros(draw)), "scales": _scales(draw).mT}


def packed_int(draw: Draw) -> dict[str, Tensor]:
    bits = draw.scheme.bits
    parts = {
        "weight_packed": pack(draw.codes(bits), bits).int(),
        "weight_scale": _scales(draw),
        "weight_shape": torch.tensor([draw.rows, draw.columns], device=draw.rng.device).expand(draw.count, 2),
    }
    if not draw.scheme.symmetric:
        parts["weight_zero_point"] = pack(_zeros(draw).mT, bits).int().mT
    if draw.act_order:
        parts["weight_g_idx"] = _group_index(draw)
    return parts


def unpacked_int(draw: Draw) -> dict[str, Tensor]:
    offset = 2 ** (draw.scheme.bits - 1)
    parts = {"weight": (draw.codes(draw.scheme.bits) - offset).to(torch.int8), "weight_scale": _scales(draw)}
    if not draw.scheme.symmetric:
        parts["weight_zero_point"] = (_zeros(draw) - offset).to(torch.int8)
    return parts


def signed_int4(draw: Draw) -> dict[str, Tensor]:
    """Uniform nibbles are as uniform in two's complement."""
    pairs = pack(draw.codes(4), 4, word_bits=8).to(torch.uint8)
    return {"weight": pairs.view(torch.int8), "weight_scale": _scales(draw)}


# Each gives the parts that `moehunt.cases.formats.parts` lists, stacked along a new first axis.
WRITERS: dict[Storage, Callable[[Draw], dict[str, Tensor]]] = {
    "dense": dense,
    "gptq": gptq,
    "gptq_v2": gptq,
    "awq": awq,
    "packed_int": packed_int,
    "int": unpacked_int,
    "fp8": fp8,
    "mxfp8": mxfp8,
    "mxfp4": mxfp4,
    "nvfp4": nvfp4,
    "nvfp4_modelopt": nvfp4,
    "signed_int4": signed_int4,
}
