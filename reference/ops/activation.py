"""The activation, from the first GEMM's result [M, 2I], or [M, I] if it has no gate."""

import math

from torch import Tensor

from moehunt.cases.spec import Activation
from moehunt.cases.tensors.problem import dtype_of
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.arithmetic.floats import FLOATS, FP32
from moehunt.reference.ops.rounding import Steps, within
from moehunt.reference.stages.activations import FUNCTIONS


def _halves(gate_up: Tensor, activation: Activation) -> tuple[Tensor | None, Tensor]:
    if not activation.gated:
        return None, gate_up.double()
    gate, up = gate_up.double().chunk(2, dim=1)
    return gate, up


def activated(gate_up: Tensor, activation: Activation, steps: Steps | None = None) -> Tensor:
    """[M, I] in float64."""
    return FUNCTIONS[activation.kind].emulate(*_halves(gate_up, activation), activation, steps or Steps())


def activation_budget(gate_up: Tensor, activation: Activation) -> Estimate:
    """Allows for a kernel that rounds every step to the input's dtype."""
    gate, up = _halves(gate_up, activation)
    result = FUNCTIONS[activation.kind].estimate(
        None if gate is None else Estimate.exactly(gate),
        Estimate.exactly(up),
        activation,
        FLOATS[dtype_of(gate_up)],
    )
    # The variance is the sum of e^2 / 3 over n errors of at most e each, so by Cauchy and Schwarz they add up
    # to at most sqrt(3 n variance). A gate has its argument, its sigmoid and two products; beta adds a sum.
    errors = 4 + bool(activation.beta) if activation.gated else 1
    in_fp32 = FP32.unit * result.value.abs()  # the last product is rounded there first
    return within(result.value, math.sqrt(3 * errors) * result.variance.sqrt() + result.bound + in_fp32)
