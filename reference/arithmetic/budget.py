"""The error budget: every rounding that a correct kernel may make, worked out for the given inputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moehunt.cases.spec import Activation
from moehunt.cases.tensors.problem import Problem
from moehunt.reference.arithmetic import gemm_budget
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.arithmetic.floats import FLOATS, FP32, FUNCTION_ERROR
from moehunt.reference.decode import Decoder
from moehunt.reference.layer import USUAL, Conventions
from moehunt.reference.stages import activations
from moehunt.reference.stages.permute import GroupedWeights
from moehunt.reference.stages.quantize import quantizers

_NORM_ROUNDINGS = 4  # the normed input, the constant 1 / sqrt(H), and the two products


class Budget:
    """An `Arithmetic` on `Estimate`s: each step adds the error that a correct kernel may make there.

    Args:
        problem: Gives the dtypes and the target's device.
        conventions: The choices on which correct kernels differ.
        decoder: Pass one to reuse its cache of decoded weights.
    """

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

    def quantized(self, x: Estimate, weights: GroupedWeights) -> Estimate:
        unquantized = result = (
            x if x.gain is None else Estimate(x.value, x.variance, x.bound + x.gain * x.value.abs())
        )
        for quantizer, rows in quantizers(weights, x.value, self.conventions):
            quantize = gemm_budget.quantized_in_any_groups if weights.cut_groups else gemm_budget.quantized
            # One more rounding, because a kernel may dequantize before the GEMM.
            codes = quantize(unquantized, quantizer).rounded(self.dtype)
            result = Estimate(
                torch.where(rows, codes.value, result.value),
                torch.where(rows, codes.variance, result.variance),
                torch.where(rows, codes.bound, result.bound),
            )
        return x if result is unquantized else result

    def linear(self, x: Estimate, weights: GroupedWeights) -> Estimate:
        # A logit is never summed with others, so a bound on its rounding is tighter than SIGMAS deviations.
        is_logit = weights.stage in ("router", "shared_gate")
        result = gemm_budget.product(x, weights, self.decode, self.dtype, tensor_cores=self._tensor_cores)
        result = result.rounded(self.dtype, is_logit)
        if (biases := weights.biases(result.value)) is None:
            return result
        narrowed = Estimate.exactly(biases).add_error(bound=(self.dtype.nearest(biases) - biases).abs())
        return (result + narrowed).rounded(self.dtype, is_logit)

    def activated(self, gate: Estimate | None, up: Estimate, activation: Activation) -> Estimate:
        return activations.FUNCTIONS[activation.kind].estimate(gate, up, activation, self.dtype)

    def weighted_input(self, x: Estimate, weight: Estimate) -> Estimate:
        # The weight's error scales its whole row, so it is carried as a relative error of the row.
        nonzero = weight.value != 0
        product = x * Estimate(weight.value, weight.variance, weight.bound * ~nonzero)
        return replace(product, gain=torch.where(nonzero, weight.bound / weight.value.abs(), 0)).rounded(
            self.dtype
        )

    def before_down(self, h: Estimate, weight: Estimate) -> Estimate:
        """Allows for a kernel that multiplies h by the routing weight before it rounds and stores h."""
        size = weight.value.abs().clamp(min=FP32.smallest_normal)
        stored = Estimate.exactly(h.value * size).rounded(self.dtype)
        return h.add_error(variance=stored.variance / size.square(), bound=stored.bound / size)

    def weighted(self, y: Estimate, weight: Estimate) -> Estimate:
        return (y * weight).rounded(self.dtype)

    def combined(self, terms: Estimate, ids: Tensor) -> Estimate:
        """The terms may be added in any order, in the layer's dtype."""
        count, values = terms.value.shape[1], terms.value
        total = terms.moved(lambda each: each.sum(1)).add_error(variance=_covariance(terms, ids))
        largest = (values.abs().sum(1) + total.value.abs()) / 2 + total.allowed  # all terms of one sign
        typical = (values.square().sum(1) + total.value.square()).sqrt() + total.allowed
        error = (torch.minimum(largest, typical) * self.dtype.unit).clamp(min=self.dtype.floor) * (
            largest > 0
        )
        error = torch.where(largest > self.dtype.largest * min(1, self._scale), torch.inf, error)
        total = total.add_error(variance=error.square() * ((count - 1) / 3))
        if self._scale == 1:
            return total
        # The factor may come after the sum, and then it magnifies each term's underflow.
        return total.add_error(bound=(largest > 0) * (count * self.dtype.floor * self._scale)).rounded(
            self.dtype
        )

    def normed(self, values: Tensor) -> Estimate:
        error = _NORM_ROUNDINGS * (self.dtype.unit * values.abs() + self.dtype.floor)
        return self.exact(values).add_error(bound=error + FUNCTION_ERROR * values.abs())

    def gated(self, y: Estimate, logit: Estimate) -> Estimate:
        gate = logit.add_error(bound=2 * FP32.unit * logit.max_magnitude).mapped(torch.sigmoid)
        gate = gate.add_error(bound=FUNCTION_ERROR * gate.value).rounded(self.dtype, correlated=True)
        return (y * gate).rounded(self.dtype)

    def added(self, routed: Estimate, shared: Estimate) -> Estimate:
        return (routed.rounded(self.dtype) + shared).rounded(self.dtype)

    def output(self, y: Estimate) -> Estimate:
        return y if self._out_dtype is self.dtype else y.rounded(self._out_dtype)


def _covariance(terms: Estimate, ids: Tensor) -> Tensor | float:
    """Slots that name one expert compute the same row, so their deviations add, and not their variances.

    `terms` is [T, ranks * k, H], and `ids` [T, k].
    """
    ordered = ids.sort(1).values
    if not ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any():
        return 0.0
    deviations: Tensor = terms.variance.sqrt().unflatten(1, (-1, ids.shape[1]))
    same = (ids[:, :, None] == ids[:, None, :]).to(deviations)
    same.diagonal(dim1=1, dim2=2).zero_()
    # An infinite deviation gives NaN here, in an element whose budget is infinite anyway.
    return (deviations * (same[:, None] @ deviations)).sum((1, 2)).nan_to_num(torch.inf, torch.inf)
