"""The nonlinearity between the two GEMMs."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moehunt.cases.spec import Activation
from moehunt.kernels.launch import kernel
from moehunt.kernels.tiles import Tiling, cdiv


class Curve(NamedTuple):
    """A gated activation as run-time numbers, so that one compiled kernel serves them all."""

    erf: float  # if not 0, act(g) = g (1 + erf(this * g)) / 2
    linear: float  # else act(g) = g sigmoid(linear * g + cubic * g^3)
    cubic: float
    limit: float
    beta: float


def curve_of(activation: Activation) -> Curve:
    tanh_slope = 2 * math.sqrt(2 / math.pi)  # (1 + tanh u) / 2 = sigmoid(2 u)
    shape = {
        "silu": (0.0, float(activation.alpha), 0.0),
        "gelu": (math.sqrt(0.5), 0.0, 0.0),
        "gelu_tanh": (0.0, tanh_slope, tanh_slope * 0.044715),
        "relu2": (0.0, 0.0, 0.0),
    }[activation.kind]
    limit = math.inf if activation.limit is None else float(activation.limit)
    return Curve(*shape, limit, float(activation.beta))


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, curve: Curve) -> tl.tensor:
    """act(min(gate, limit)) * (clip(up, -limit, limit) + beta). NaN passes through the clamps."""
    gate = tl.where(gate > curve.limit, curve.limit, gate)
    up = tl.where(up > curve.limit, curve.limit, tl.where(up < -curve.limit, -curve.limit, up))
    if curve.erf != 0:
        share = 0.5 + 0.5 * tl.erf(gate * curve.erf)
    else:
        share = 1.0 / (1.0 + tl.exp(-gate * (gate * curve.cubic * gate + curve.linear)))
    return gate * share * (up + curve.beta)


@triton.jit
def squared_relu(up: tl.tensor) -> tl.tensor:
    return tl.where(up < 0, 0.0, up * up)


@kernel
def _activate(
    gate: tl.tensor, up: tl.tensor, out: tl.tensor, curve: Curve, rows: int, width: int, BLOCK: tl.constexpr
) -> None:
    """out = gated(gate, up), element by element."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < tl.cast(rows, tl.int64) * width
    h = gated(tl.load(gate + at, mask=inside, other=0.0), tl.load(up + at, mask=inside, other=0.0), curve)
    tl.store(out + at, h.to(out.dtype.element_ty), mask=inside)


def activate(gate: Tensor, up: Tensor, activation: Activation, dtype: torch.dtype, tiling: Tiling) -> Tensor:
    """For a gate and an up that came from separate GEMMs. Otherwise the GEMM's epilogue does this."""
    out = torch.empty(up.shape, dtype=dtype, device=up.device)
    rows, width = up.shape
    block = math.prod(tiling.block(rows, width, on_card=(1, 512)))
    _activate[(cdiv(up.numel(), block),)](gate, up, out, curve_of(activation), rows, width, BLOCK=block)
    return out
