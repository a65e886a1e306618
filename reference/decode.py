"""Decodes each storage format's bytes to float64, exactly. It shares no code with the kernels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import cast

import torch
from torch import Tensor

from moehunt.cases.scheme import Storage
from moehunt.cases.tensors.stored_layer import Projection

Parts = Mapping[str, Tensor]
_CACHED_ELEMENTS = 2**22


@dataclass(frozen=True)
class Decoded:
    """A weight W = codes * scales * factor. The parts stay apart, since kernels round between them."""

    codes: Tensor  # [N, K], less the zero point
    scales: Tensor | None = None  # [N, K]
    factor: float = 1.0

    @cached_property
    def weight(self) -> Tensor:
        return self.codes if self.scales is None else self.codes * self.scales * self.factor


class Decoder:
    """Decodes projections on `device`. It caches only small weights: a real layer is too large in float64."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._cache: dict[int, tuple[Projection, Decoded]] = {}
        self._cache_room = _CACHED_ELEMENTS

    def __call__(self, projection: Projection) -> Decoded:
        if cached := self._cache.get(id(projection)):
            return cached[1]
        parts = {name: part.to(self.device) for name, part in projection.parts.items()}
        decoded = DECODERS[projection.scheme.storage](projection, parts)
        if decoded.codes.numel() <= self._cache_room:
            self._cache_room -= decoded.codes.numel()
            self._cache[id(projection)] = projection, decoded
        return decoded


def _fields(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` unsigned fields along the last axis, lowest bits first."""
    index = torch.arange(count, device=words.device)
    per_word = words.element_size() * 8 // bits
    return cast(Tensor, (words.long()[..., index // per_word] >> (index % per_word * bits)) & (2**bits - 1))


@cache
def _float_table(exponent_bits: int, mantissa_bits: int, device: torch.device) -> Tensor:
    """The value of every code of a signed format without infinities."""
    bias, values = 2 ** (exponent_bits - 1) - 1, []
    for code in range(2 ** (exponent_bits + mantissa_bits)):
        exponent, mantissa = divmod(code, 2**mantissa_bits)
        values.append(((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (max(exponent, 1) - bias))
    if exponent_bits == 4:
        values[-1] = float("nan")
    return torch.tensor(values + [-value for value in values], dtype=torch.float64, device=device)


def _e4m3(codes: Tensor) -> Tensor:
    return _float_table(4, 3, codes.device)[codes.view(torch.uint8).long()]


def _e2m1(pairs: Tensor, count: int) -> Tensor:
    return _float_table(2, 1, pairs.device)[_fields(pairs, 4, count)]


def _scale_values(scales: Tensor) -> Tensor:
    if scales.dtype == torch.float8_e4m3fn:
        return _e4m3(scales)
    if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
        return ((scales.view(torch.uint8).long() - 127 + 1023) << 52).view(torch.float64)
    return scales.double()


def _expand(grid: Tensor, projection: Projection, groups: Tensor | None = None) -> Tensor:
    """Expands a value for each scale to a value for each weight. `groups` is the act-order group index."""
    n, k = projection.rows, projection.columns
    down, across = projection.scheme.scale_span(n, k)
    columns = torch.arange(k, device=grid.device) // across if groups is None else groups.long()
    grid = grid.reshape(projection.scheme.scale_grid(n, k))
    return grid[torch.arange(n, device=grid.device) // down][:, columns]


def _gptq(projection: Projection, parts: Parts) -> Decoded:
    bits, groups = projection.scheme.bits, parts.get("g_idx")
    words = parts["qzeros"].long()
    if projection.scheme.storage == "gptq":  # v1 holds zero - 1, subtracted across the whole word
        words = words + sum(1 << shift for shift in range(0, 32, bits))
    zeros = _expand(_fields(words.int(), bits, projection.rows).T, projection, groups)
    codes = _fields(parts["qweight"].T, bits, projection.columns)
    return Decoded((codes - zeros).double(), _expand(parts["scales"].T.double(), projection, groups))


def _awq(projection: Projection, parts: Parts) -> Decoded:
    column = torch.arange(projection.rows, device=parts["qweight"].device)
    nibble = column // 8 * 8 + column % 2 * 4 + column % 8 // 2  # even columns fill the low half of a word

    def unpack(words: Tensor) -> Tensor:
        return _fields(words, 4, words.shape[1] * 8)[:, nibble].T

    codes = unpack(parts["qweight"]) - _expand(unpack(parts["qzeros"]), projection)
    return Decoded(codes.double(), _expand(parts["scales"].T.double(), projection))


def _packed_int(projection: Projection, parts: Parts) -> Decoded:
    scheme, groups = projection.scheme, parts.get("weight_g_idx")
    zeros: Tensor | int = 2 ** (scheme.bits - 1)
    if not scheme.symmetric:
        count = scheme.scale_grid(projection.rows, projection.columns)[0]
        zeros = _expand(
            _fields(
                parts["weight_zero_point"].reshape(-1, parts["weight_scale"].numel() // count).T,
                scheme.bits,
                count,
            ).T,
            projection,
            groups,
        )
    codes = _fields(parts["weight_packed"], scheme.bits, projection.columns) - zeros
    return Decoded(codes.double(), _expand(parts["weight_scale"].double(), projection, groups))


def _int(projection: Projection, parts: Parts) -> Decoded:
    groups, codes = parts.get("weight_g_idx"), parts["weight"].double()
    if not projection.scheme.symmetric:
        codes = codes - _expand(parts["weight_zero_point"].double(), projection, groups)
    return Decoded(codes, _expand(parts["weight_scale"].double(), projection, groups))


def _scaled(codes: Tensor, projection: Projection, parts: Parts, factor: float = 1.0) -> Decoded:
    return Decoded(codes, _expand(_scale_values(parts["weight_scale"]), projection), factor)


def _fp8(projection: Projection, parts: Parts) -> Decoded:
    return _scaled(_e4m3(parts["weight"]), projection, parts)


def _signed_int4(projection: Projection, parts: Parts) -> Decoded:
    nibbles = _fields(parts["weight"], 4, projection.columns)
    return _scaled(torch.where(nibbles < 8, nibbles, nibbles - 16).double(), projection, parts)


def _mxfp4(projection: Projection, parts: Parts) -> Decoded:
    return _scaled(_e2m1(parts["weight_packed"], projection.columns), projection, parts)


def _nvfp4(projection: Projection, parts: Parts) -> Decoded:
    codes = _e2m1(parts["weight_packed"], projection.columns)
    return _scaled(codes, projection, parts, float(1 / parts["weight_global_scale"].double()))


def _nvfp4_modelopt(projection: Projection, parts: Parts) -> Decoded:
    return _scaled(
        _e2m1(parts["weight"], projection.columns), projection, parts, float(parts["weight_scale_2"])
    )


DECODERS: dict[Storage, Callable[[Projection, Parts], Decoded]] = {
    "dense": lambda projection, parts: Decoded(parts["weight"].double()),
    "gptq": _gptq,
    "gptq_v2": _gptq,
    "awq": _awq,
    "packed_int": _packed_int,
    "int": _int,
    "fp8": _fp8,
    "mxfp8": _fp8,
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
    "nvfp4_modelopt": _nvfp4_modelopt,
    "signed_int4": _signed_int4,
}
