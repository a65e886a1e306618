"""GPTQ, AWQ and compressed-tensors integer weights."""

import torch
from torch import Tensor

from moehunt.cases.formats.writers.draw import Draw, pack

AWQ_COLUMNS = [0, 2, 4, 6, 1, 3, 5, 7]  # of a word's nibbles, from low to high


def _scales(draw: Draw) -> Tensor:
    return draw.scales(code_deviation=2 ** (draw.scheme.bits - 1)).to(draw.scale_dtype)


def _zeros(draw: Draw) -> Tensor:
    """Unsigned. One in eight is 0, which is where a stored `zero - 1` wraps."""
    bits = draw.scheme.bits
    if draw.scheme.symmetric:
        return torch.full(draw.grid, 2 ** (bits - 1), device=draw.noise.device)
    return (draw.noise / "zeros").integers(2**bits, *draw.grid) * ~(draw.noise / "wraps").one_in(
        8, *draw.grid
    )


def _group_index(draw: Draw) -> Tensor:
    order = torch.arange(draw.columns, device=draw.noise.device).expand(draw.count, -1)
    if draw.act_order:
        order = (draw.noise / "order").permutations(draw.count, draw.columns)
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
        "weight_shape": torch.tensor([draw.rows, draw.columns], device=draw.noise.device).expand(
            draw.count, 2
        ),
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
