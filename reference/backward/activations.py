"""The activations' derivatives. A new activation is one row of `SLOPES`."""

import math
from collections.abc import Callable, Sequence

import torch
from msgspec import structs
from torch import Tensor

from moehunt.cases.spec import Activation, ActivationKind
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.arithmetic.floats import FP32, FUNCTION_ERROR, Float
from moehunt.reference.backward.arithmetic import GradientBudget, either_side
from moehunt.reference.stages.activations import FUNCTIONS, Gated

_TANH_SCALE, _TANH_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715
_GELU_SATURATES = 6  # past this, erf and tanh are exactly +-1 in fp32, and their slopes exactly 0
# Autograd's slope of `g * sigmoid(alpha * g)` is a sum of two terms. The second is stored after its products
# with g, with the sigmoid's slope and with alpha.
_TERM_ROUNDINGS = 3


def _logistic_slope(argument: Tensor) -> Tensor:
    return argument.sigmoid() * (-argument).sigmoid()


def _tanh_argument_slope(gate: Tensor) -> Tensor:
    return _TANH_SCALE * (1 + 3 * _TANH_CUBIC * gate.square())


# The derivative of a gated activation's `factor`, or of an ungated one's `function`.
SLOPES: dict[ActivationKind, Callable[[Tensor, Activation], Tensor]] = {
    "silu": lambda gate, activation: activation.alpha * _logistic_slope(activation.alpha * gate),
    "gelu": lambda gate, _: (-gate.square() / 2).exp() / math.sqrt(2 * math.pi),
    "gelu_tanh": lambda gate, _: (
        _logistic_slope(_TANH_SCALE * (gate + _TANH_CUBIC * gate**3)) * _tanh_argument_slope(gate)
    ),
    "relu2": lambda up, _: 2 * up.clamp(min=0),
}


def activation_gradients(
    dh: Estimate,
    gate: Estimate | None,
    up: Estimate,
    activation: Activation,
    a: GradientBudget,
    beside: Sequence[Tensor] = (),
) -> list[Estimate]:
    """Those of gate and up, or of up alone, from that of h. `beside` is as for `GradientBudget.product`."""
    function = FUNCTIONS[activation.kind]
    if not isinstance(function, Gated):
        slope = up.mapped(lambda each: SLOPES[activation.kind](each, activation))
        return [a.product(dh, slope, roundings=2, beside=beside)]
    assert gate is not None
    passes: list[Estimate] = []
    if (limit := activation.limit) is not None:
        gate, gate_passes = _clamped(gate, -math.inf, limit, a.dtype)
        up, up_passes = _clamped(up, -limit, limit, a.dtype)
        passes = [gate_passes, up_passes]
    if activation.beta:
        up = (up + Estimate.exactly(torch.full_like(up.value, activation.beta))).rounded(a.dtype)
    one = Estimate.exactly(torch.ones_like(up.value))
    activated = function.estimate(gate, one, structs.replace(activation, limit=None, beta=0.0), a.dtype)
    slope = _slope(gate, function, activation, a)
    # The slope's own roundings may come after its product with dh, where each can underflow.
    late = gate.value.new_tensor((2 + _TERM_ROUNDINGS) / 2 * max(1, activation.alpha))
    gradients = [
        a.product(dh, up, slope, roundings=2, beside=[*beside, gate.max_magnitude, late]),
        a.product(dh, activated, roundings=1, beside=beside),
    ]
    if not passes or a.mistake == "clamp":
        return gradients
    return [gradient * factor for gradient, factor in zip(gradients, passes, strict=True)]


def _clamped(x: Estimate, low: float, high: float, dtype: Float) -> tuple[Estimate, Estimate]:
    """x within the limits, and the factor that the clamp puts on its gradient."""
    limit_error = float((dtype.nearest(x.value.new_tensor(high)) - high).abs())
    beyond = torch.maximum(x.value - high, low - x.value)
    reach = x.allowed + limit_error
    clamped = x.mapped(lambda each: each.clamp(low, high)).add_error(bound=limit_error * (beyond >= -reach))
    return clamped, either_side(beyond <= 0, beyond.abs() <= reach)


def _slope(gate: Estimate, function: Gated, activation: Activation, a: GradientBudget) -> Estimate:
    """act'(g) = factor(g) + g * factor'(g)."""

    def second_term(g: Tensor) -> Tensor:
        return g * SLOPES[activation.kind](g, activation) * (a.mistake != "activation_slope")

    size, factor = gate.max_magnitude, function.factor(gate.value, activation)
    gate = gate.add_error(bound=2 * FP32.unit * size)  # exp scales its argument by log2(e) first
    if activation.alpha != 1:
        gate = gate.add_uniform_error(a.dtype.half_step(size * activation.alpha) / activation.alpha)
    slope = gate.mapped(lambda g: function.factor(g, activation) + second_term(g))
    if activation.kind != "silu":  # GELU is computed in fp32, where 1 - tanh^2 and 1 + erf cancel
        within = size.clamp(max=_GELU_SATURATES)
        return slope.add_error(bound=FUNCTION_ERROR * (1 + within * _tanh_argument_slope(within) / 2))
    # Both terms may come from a stored sigmoid, whose error the second magnifies.
    gain = 1 + activation.alpha * size
    stored = torch.minimum(a.dtype.half_step(factor), torch.minimum(factor, 1 - factor))
    terms = factor.square() + _TERM_ROUNDINGS * second_term(gate.value).square()
    return slope.add_uniform_error(stored * gain).add_error(
        variance=terms * (a.dtype.unit**2 / 3), bound=FUNCTION_ERROR * factor * gain
    )
