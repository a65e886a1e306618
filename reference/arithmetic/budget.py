"""Arithmetic with error bars: every rounding that a correct kernel may make, for these very inputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from moehunt.cases.spec import Activation
from moehunt.cases.tensors.problem import Problem
from moehunt.reference.arithmetic import gemm_budget
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.arithmetic.floats import FLOATS, FP32
from moehunt.reference.decode import Decoder
from moehunt.reference.layer import USUAL, Conventions
from moehunt.reference.stages import activations
from moehunt.reference.stages.permute import GroupedWeights
from moehunt.reference.stages.quantize import quantizers

# CUDA documents 2 ulps for expf, erff, tanhf and a fast division; an activation chains two of them.
FUNCTION_ERROR = 4 * 2 * FP32.unit
# 1 + erf(x) and 1 + tanh(x) cancel in the negative tail, which leaves the function's 2 ulps of 1.
_GELU_TAIL = 4 * FP32.unit
_NORM_ROUNDINGS = 4  # the normed input, the constant 1 / sqrt(H), and the two products


class Budget:
    def __init__(
        self, problem: Problem, conventions: Conventions = USUAL, decoder: Decoder | None = None
    ) -> None:
        self.conventions = conventions
        self.decode = decoder or Decoder(problem.hidden_states.device)
        self.dtype = FLOATS[problem.dtype]
        self._out_dtype = FLOATS[problem.out_dtype]
        self._scale = problem.layer.spec.routing.scale
        self._tensor_cores = problem.target_device != "cpu"

    def exact(self, values: Tensor) -> Estimate:
        return Estimate.exactly(values)

    def moved(self, x: Estimate, move: Callable[[Tensor], Tensor]) -> Estimate:
        return x.moved(move)

    def joined(self, terms: Sequence[Estimate]) -> Estimate:
        fields = zip(*((each.value, each.variance, each.bound) for each in terms), strict=True)
        return Estimate(*(torch.cat(field, 1) for field in fields))

    def quantized(self, x: Estimate, bank: GroupedWeights) -> Estimate:
        plain = result = (
            x if x.gain is None else Estimate(x.value, x.variance, x.bound + x.gain * x.value.abs())
        )
        for quantizer, rows in quantizers(bank, x.value, self.conventions):
            # Rounded, for a kernel may dequantize before the GEMM.
            codes = gemm_budget.quantized(plain, quantizer).rounded(self.dtype)
            result = Estimate(
                torch.where(rows, codes.value, result.value),
                torch.where(rows, codes.variance, result.variance),
                torch.where(rows, codes.bound, result.bound),
            )
        return x if result is plain else result

    def linear(self, x: Estimate, bank: GroupedWeights) -> Estimate:
        # A logit is used by itself, not in a sum, so its rounding is cheaper as a bound than as a variance.
        alone = bank.stage in ("router", "shared_gate")
        result = gemm_budget.product(x, bank, self.decode, self.dtype, tensor_cores=self._tensor_cores)
        result = result.rounded(self.dtype, alone)
        if (biases := bank.biases(result.value)) is None:
            return result
        narrowed = Estimate.exactly(biases).widened(bound=(self.dtype.nearest(biases) - biases).abs())
        return (result + narrowed).rounded(self.dtype, alone)

    def activated(self, gate: Estimate | None, up: Estimate, activation: Activation) -> Estimate:
        if gate is None:
            return up.mapped(activations.squared_relu).rounded(self.dtype)
        gate_capped: Tensor | bool = False
        up_clipped: Tensor | bool = False
        if (limit := activation.limit) is not None:
            gate_capped, up_clipped = gate.value >= limit, up.value.abs() >= limit
            limit_error = (self.dtype.nearest(gate.value.new_tensor(limit)) - limit).abs()
            gate = gate.mapped(partial(activations.capped, activation=activation)).widened(
                bound=limit_error * gate_capped
            )
            up = up.mapped(partial(activations.clipped, activation=activation)).widened(
                bound=limit_error * up_clipped
            )
        if activation.beta:
            up = (up + self.exact(torch.full_like(up.value, activation.beta))).rounded(self.dtype, up_clipped)
        return (self._opened(gate, activation, gate_capped) * up).rounded(
            self.dtype, gate_capped & up_clipped
        )

    def _opened(self, gate: Estimate, activation: Activation, alike: Tensor | bool) -> Estimate:
        """act(gate), computed in fp32, or as `gate * sigmoid(alpha * gate)` in steps of the layer's dtype."""
        opened = gate.mapped(
            lambda g: g * activations.openness(g, activation), activations.lowest_at(activation)
        )
        size = gate.reach
        opened = opened.widened(bound=FUNCTION_ERROR * opened.value.abs())
        # Near 0, act(g) = g / 2 + c g^2 with c > 0. Where g / 2 is subnormal, half of the stored gates make
        # it a tie, and the square breaks every one upwards.
        one_signed = (gate.value.abs() < 2 * self.dtype.smallest_normal) | alike
        if activation.kind != "silu":
            return opened.widened(bound=_GELU_TAIL * size).rounded(self.dtype, one_signed)
        share, argument = activations.openness(gate.value, activation), size * activation.alpha
        argument_error = 2 * FP32.unit * argument  # exp scales its argument by log2(e) first
        if activation.alpha != 1:
            argument_error += self.dtype.half_step(argument)
        opened = opened.blurred(size * share * (1 - share) * argument_error, alike)
        return opened.blurred(size * self.dtype.half_step(share), alike).rounded(self.dtype, one_signed)

    def weighted_input(self, x: Estimate, weight: Estimate) -> Estimate:
        known = weight.value != 0
        product = x * Estimate(weight.value, weight.variance, weight.bound * ~known)
        return replace(product, gain=torch.where(known, weight.bound / weight.value.abs(), 0)).rounded(
            self.dtype
        )

    def before_down(self, h: Estimate, weight: Estimate) -> Estimate:
        size = weight.value.abs().clamp(min=FP32.smallest_normal)
        stored = Estimate.exactly(h.value * size).rounded(self.dtype)
        return h.widened(variance=stored.variance / size.square(), bound=stored.bound / size)

    def weighted(self, y: Estimate, weight: Estimate) -> Estimate:
        return (y * weight).rounded(self.dtype)

    def combined(self, terms: Estimate, ids: Tensor) -> Estimate:
        """The terms may be added in any order, in the layer's dtype."""
        count, values = terms.value.shape[1], terms.value
        total = terms.moved(lambda each: each.sum(1))
        largest = (values.abs().sum(1) + total.value.abs()) / 2 + total.allowed  # all terms of one sign
        typical = (values.square().sum(1) + total.value.square()).sqrt() + total.allowed
        error = (torch.minimum(largest, typical) * self.dtype.unit).clamp(min=self.dtype.floor) * (
            largest > 0
        )
        error = torch.where(largest > self.dtype.largest * min(1, self._scale), torch.inf, error)
        total = total.widened(variance=error.square() * ((count - 1) / 3))
        if self._scale == 1:
            return total
        # The factor may come after the sum, and then it magnifies each term's underflow.
        return total.widened(bound=(largest > 0) * (count * self.dtype.floor * self._scale)).rounded(
            self.dtype
        )

    def normed(self, values: Tensor) -> Estimate:
        error = _NORM_ROUNDINGS * (self.dtype.unit * values.abs() + self.dtype.floor)
        return self.exact(values).widened(bound=error + FUNCTION_ERROR * values.abs())

    def gated(self, y: Estimate, logit: Estimate) -> Estimate:
        share = logit.widened(bound=2 * FP32.unit * logit.reach).mapped(torch.sigmoid)
        share = share.widened(bound=FUNCTION_ERROR * share.value).rounded(self.dtype, alike=True)
        return (y * share).rounded(self.dtype)

    def added(self, routed: Estimate, shared: Estimate) -> Estimate:
        return (routed.rounded(self.dtype) + shared).rounded(self.dtype)

    def output(self, y: Estimate) -> Estimate:
        return y if self._out_dtype is self.dtype else y.rounded(self._out_dtype)
