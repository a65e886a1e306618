"""Unquantized, FP8, MX and NVFP4 weights."""

import torch
from torch import Tensor

from moehunt.cases.formats.writers.draw import Draw, pack

_E4M3_DEVIATION = 128  # the largest draw, 3.47 deviations, then rounds to 448
_E2M1_DEVIATION = 4  # near that of uniform codes, 2.9


def dense(draw: Draw) -> dict[str, Tensor]:
    weight = (draw.noise / "codes").normal(*draw.shape) * draw.gain
    if draw.regime == "uneven":
        weight *= draw.spread(draw.count, draw.rows, 1)
    return {"weight": weight.to(draw.dtype)}


def _e4m3_codes(draw: Draw) -> Tensor:
    return ((draw.noise / "codes").normal(*draw.shape) * _E4M3_DEVIATION).to(torch.float8_e4m3fn)


def _e2m1_codes(draw: Draw) -> Tensor:
    return pack(draw.codes(4), 4, word_bits=8).to(torch.uint8)


def _exponents(scales: Tensor) -> Tensor:
    return (scales.view(torch.int32) >> 23).to(torch.uint8)


def fp8(draw: Draw) -> dict[str, Tensor]:
    scales = draw.scales(_E4M3_DEVIATION)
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
    centre = 2.0**-7 if draw.regime == "small" else 32.0  # below 2^-6 an e4m3 scale is subnormal
    codes = _e2m1_codes(draw)
    blocks = (draw.scales(_E2M1_DEVIATION) * (centre * _E2M1_DEVIATION / draw.gain)).to(torch.float8_e4m3fn)
    factor = (draw.noise / "global").uniform(draw.count, 1) * 0.5 + 0.75
    if draw.scheme.storage == "nvfp4_modelopt":
        multiplier = factor[:, 0] * (draw.gain / _E2M1_DEVIATION / centre)
        return {"weight": codes, "weight_scale": blocks, "weight_scale_2": multiplier}
    divisor = factor * (centre * _E2M1_DEVIATION / draw.gain)
    return {"weight_packed": codes, "weight_scale": blocks, "weight_global_scale": divisor}
