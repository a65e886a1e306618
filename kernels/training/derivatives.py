"""The derivatives of the activations in `kernels/activation.py`. At a kink they take PyTorch's side."""

import triton
import triton.language as tl

from moehunt.kernels.activation import ActivationParams
from moehunt.kernels.hopper import reciprocal


@triton.jit
def swiglu_backward(
    gate: tl.tensor, up: tl.tensor, grad: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`gated_backward` for SiLU without options."""
    factor = reciprocal(1.0 + tl.exp2(gate * -1.4426950408889634))
    activated = gate * factor
    return activated * up, grad * up * (factor + activated * (1.0 - factor)), grad * activated


@triton.jit
def gated_backward(
    gate: tl.tensor, up: tl.tensor, grad: tl.tensor, act_params: ActivationParams
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The activation's output, and the gradients of gate and up, given the output's `grad`."""
    limit = act_params.limit
    gate_is_clamped, up_is_clamped = gate > limit, tl.abs(up) > limit
    gate = tl.where(gate_is_clamped, limit, gate)
    up = tl.where(up_is_clamped, tl.where(up < 0, -limit, limit), up) + act_params.beta
    if act_params.erf != 0:
        scaled = gate * act_params.erf
        factor = 0.5 + 0.5 * tl.erf(scaled)
        factor_slope = tl.exp(-scaled * scaled) * (act_params.erf * 0.5641895835477563)  # 1 / sqrt(pi)
    else:
        square = gate * act_params.cubic * gate
        argument = gate * (square + act_params.linear)
        small = tl.exp(-tl.abs(argument))  # 1 - sigmoid would cancel
        large = 1.0 / (1.0 + small)
        factor = tl.where(argument >= 0, large, small * large)
        factor_slope = small * large * large * (3.0 * square + act_params.linear)
    activated = gate * factor
    grad_gate = tl.where(gate_is_clamped, 0.0, grad * up * (factor + gate * factor_slope))
    return activated * up, grad_gate, tl.where(up_is_clamped, 0.0, grad * activated)


@triton.jit
def ungated_backward(up: tl.tensor, grad: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """relu(up)^2, and the gradient of up."""
    positive = tl.where(up < 0, 0.0, up)
    return positive * positive, 2.0 * positive * grad
