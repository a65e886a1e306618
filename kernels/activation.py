"""The nonlinearity between the two GEMMs."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from moehunt.cases.spec import Activation
from moehunt.kernels.hopper import reciprocal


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
def swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    """`gated` for plain SiLU, in a third of the instructions."""
    return gate * reciprocal(1.0 + tl.exp2(gate * -1.4426950408889634)) * up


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
