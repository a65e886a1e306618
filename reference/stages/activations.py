"""The activations, each in three forms: exact, rounded at named steps, and with an error budget.

A new activation is one row of `FUNCTIONS`. An activation that has no row raises `KeyError`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moehunt.cases.spec import Activation, ActivationKind
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.arithmetic.floats import FP32, FUNCTION_ERROR, Float

Store = Callable[[str, Tensor], Tensor]  # rounds the values of a named step; the identity gives exact results
Mask = Tensor | bool  # the elements whose rounding errors are correlated, because their values are equal

# 1 + erf(x) and 1 + tanh(x) cancel in the negative tail, which leaves the function's absolute error. For tanh
# that is 2 ulps of 1. CPU libraries take a polynomial for erf: torch's, from oneDNN, leaves up to 5.6 units.
_GELU_TAILS = {"gelu": 8 * FP32.unit, "gelu_tanh": 4 * FP32.unit}


@dataclass(frozen=True)
class Ungated:
    """h = function(up).

    Attributes:
        function: The exact function. It must be monotonic.
        relative_error: Of evaluating it in fp32, beyond the rounding of the result.
    """

    function: Callable[[Tensor], Tensor]
    relative_error: float = 0.0

    def emulate(self, gate: Tensor | None, up: Tensor, activation: Activation, store: Store) -> Tensor:
        """h in float64, with `store` applied at each step where a kernel may round."""
        assert gate is None
        return store("product", self.function(up))

    def estimate(self, gate: Estimate | None, up: Estimate, activation: Activation, dtype: Float) -> Estimate:
        """h with the error that a correct kernel may have, if it rounds to `dtype`."""
        assert gate is None
        h = up.mapped(self.function)
        if self.relative_error:
            h = h.add_error(bound=self.relative_error * h.value.abs())
        return h.rounded(dtype)


@dataclass(frozen=True)
class Gated:
    """h = act(min(gate, limit)) * (clip(up, -limit, limit) + beta), where act(g) = g * factor(g).

    Attributes:
        factor: In a form that stays accurate in the negative tail.
        minimum_at: The gate at which act has its minimum: the root of its derivative, to five digits.
        add_factor_error: Adds to act(gate) the error that comes from computing the factor.
    """

    factor: Callable[[Tensor, Activation], Tensor]
    minimum_at: Callable[[Activation], float]
    add_factor_error: Callable[[Estimate, Estimate, Activation, Float, Mask], Estimate]

    def emulate(self, gate: Tensor | None, up: Tensor, activation: Activation, store: Store) -> Tensor:
        """h in float64, with `store` applied at each step where a kernel may round."""
        assert gate is not None
        if (limit := activation.limit) is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        argument = gate
        if activation.alpha != 1:
            argument = store("gate_times_alpha", gate * activation.alpha) / activation.alpha
        activated = store("activation", gate * store("sigmoid", self.factor(argument, activation)))
        if activation.beta:
            up = store("up_plus_beta", up + activation.beta)
        return store("product", activated * up)

    def estimate(self, gate: Estimate | None, up: Estimate, activation: Activation, dtype: Float) -> Estimate:
        """h with the error that a correct kernel may have, if it rounds to `dtype`."""
        assert gate is not None
        gate_clamped: Mask = False
        up_clamped: Mask = False
        if (limit := activation.limit) is not None:
            gate_clamped, up_clamped = gate.value >= limit, up.value.abs() >= limit
            limit_error = (dtype.nearest(gate.value.new_tensor(limit)) - limit).abs()
            gate = gate.mapped(lambda g: g.clamp(max=limit)).add_error(bound=limit_error * gate_clamped)
            up = up.mapped(lambda u: u.clamp(-limit, limit)).add_error(bound=limit_error * up_clamped)
        if activation.beta:
            up = (up + Estimate.exactly(torch.full_like(up.value, activation.beta))).rounded(
                dtype, up_clamped
            )
        activated = gate.mapped(lambda g: g * self.factor(g, activation), self.minimum_at(activation))
        activated = activated.add_error(bound=FUNCTION_ERROR * activated.value.abs())
        activated = self.add_factor_error(activated, gate, activation, dtype, gate_clamped)
        # Near 0, act(g) = g / 2 + c g^2 with c > 0. Where g / 2 is subnormal, half of the stored gates make
        # it a tie, and the square breaks every one upwards.
        one_signed = (gate.value.abs() < 2 * dtype.smallest_normal) | gate_clamped
        return (activated.rounded(dtype, one_signed) * up).rounded(dtype, gate_clamped & up_clamped)


def _silu_factor(gate: Tensor, activation: Activation) -> Tensor:
    return torch.sigmoid(activation.alpha * gate)


def _add_silu_error(
    activated: Estimate, gate: Estimate, activation: Activation, dtype: Float, clamped: Mask
) -> Estimate:
    """A kernel may compute `gate * sigmoid(alpha * gate)` in steps, each rounded to the layer's dtype."""
    size = gate.max_magnitude
    sigmoid, argument = _silu_factor(gate.value, activation), size * activation.alpha
    argument_error = 2 * FP32.unit * argument  # exp scales its argument by log2(e) first
    if activation.alpha != 1:
        argument_error += dtype.half_step(argument)
    activated = activated.add_uniform_error(size * sigmoid * (1 - sigmoid) * argument_error, clamped)
    return activated.add_uniform_error(size * dtype.half_step(sigmoid), clamped)


def _gelu_factor(gate: Tensor, activation: Activation) -> Tensor:
    return torch.erfc(-gate / math.sqrt(2)) / 2


def _gelu_tanh_factor(gate: Tensor, activation: Activation) -> Tensor:
    # (1 + tanh t) / 2 = sigmoid(2 t)
    return torch.sigmoid(2 * math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))


def _add_gelu_error(
    activated: Estimate, gate: Estimate, activation: Activation, dtype: Float, clamped: Mask
) -> Estimate:
    """A kernel computes GELU in fp32, where only the cancellation in the tail matters."""
    return activated.add_error(bound=_GELU_TAILS[activation.kind] * gate.max_magnitude)


FUNCTIONS: dict[ActivationKind, Gated | Ungated] = {
    "silu": Gated(_silu_factor, lambda activation: -1.27846 / activation.alpha, _add_silu_error),
    "gelu": Gated(_gelu_factor, lambda activation: -0.75179, _add_gelu_error),
    "gelu_tanh": Gated(_gelu_tanh_factor, lambda activation: -0.75246, _add_gelu_error),
    "relu2": Ungated(lambda up: up.clamp(min=0) ** 2),
}
