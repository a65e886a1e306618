"""The layer in float64, rounded at chosen steps as a particular kernel would round it."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from moehunt.cases.spec import Activation
from moehunt.cases.tensors.problem import Problem
from moehunt.cases.tensors.stored_layer import Projection
from moehunt.reference.arithmetic.floats import FLOATS, FP32, TF32
from moehunt.reference.decode import Decoder
from moehunt.reference.layer import USUAL, Conventions, forward, router_logits, table_ids
from moehunt.reference.stages import activations, routing
from moehunt.reference.stages.permute import GroupedWeights, is_local
from moehunt.reference.stages.quantize import quantizers

# A rounding profile. From a step's name to how it is rounded:
# a format, then any of "truncated", "by expert" and "every N".
Contract = Mapping[str, str]
NUMBER_FORMATS = {**{str(name): each for name, each in FLOATS.items()}, "tf32": TF32}
_GEMMS = {"gate_up": "gemm1", "down": "gemm2"}


def rounded(values: Tensor, how: str) -> Tensor:
    """`values` as a kernel stores them, from fp32.

    Going through fp32 decides ties. A saturated sigmoid is exactly 1 there, so a product with it can lie
    midway between two bf16 numbers, where float64 has it just below.
    """
    name, _, manner = how.partition(" ")
    number, held = NUMBER_FORMATS[name], values.float().double()
    return number.truncated(held) if "truncated" in manner else number.nearest(held)


class Emulation:
    """An `Arithmetic` on float64 tensors that rounds only at the steps that `contract` names.

    Args:
        problem: The layer and its inputs.
        contract: How each step is rounded. Without one, the result is exact.
        conventions: The choices on which correct kernels differ.
        decoder: Pass one to reuse its cache of decoded weights.
    """

    def __init__(
        self,
        problem: Problem,
        contract: Contract | None = None,
        conventions: Conventions = USUAL,
        decoder: Decoder | None = None,
    ) -> None:
        self.problem = problem
        self.contract = contract or {}
        self.conventions = conventions
        self.decode = decoder or Decoder(problem.hidden_states.device)
        self.steps: dict[str, None] = {}  # the steps that have run, in order
        self._scale = problem.layer.spec.routing.scale
        # A kernel that scales the sum rounds everything before it without the factor.
        self._unit = self._scale if "unscaled_sum" in self.contract else 1.0

    def ids(self) -> Tensor:
        """Each token's experts, [T, k]."""
        problem, bias = self.problem, self.problem.layer.selection_bias
        if problem.topk_ids is not None:
            return problem.topk_ids.long()
        if (ids := table_ids(problem)) is not None:
            return ids
        logits = self.stored("logits", router_logits(problem, self))
        bias = None if bias is None else self.stored("selection_bias", bias.to(logits))
        return routing.choose(logits, problem.layer.spec.routing, bias, self.stored)

    def weights(self, ids: Tensor) -> Tensor:
        """The routing weights [T, k] of the experts `ids`. Empty and non-local slots get 0."""
        problem, layer = self.problem, self.problem.layer
        if problem.topk_weights is not None:
            weights = problem.topk_weights.double()
        else:
            logits = self.stored("logits", router_logits(problem, self))
            weights = routing.weigh(logits, ids, layer.spec.routing, self.stored)
            if layer.expert_scale is not None:
                weights = weights * layer.expert_scale.to(weights)[ids]
        if self._scale != 1:
            weights = self.stored("unscaled_weights", weights) * self._scale
        return torch.where(is_local(ids, problem.expert_map), self.stored("routing_weights", weights), 0)

    def run(self, ids: Tensor | None = None) -> Tensor:
        """The layer's output [T, H], with the experts `ids`, or else those that the router chooses."""
        ids = self.ids() if ids is None else ids
        return forward(self.problem, ids, self.weights(ids), self)

    def stored(self, step: str, values: Tensor) -> Tensor:
        """`values`, rounded as the contract says for `step`."""
        self.steps[step] = None
        return rounded(values, self.contract[step]) if step in self.contract else values

    def exact(self, values: Tensor) -> Tensor:
        return values.double()

    normed = exact

    def moved(self, x: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
        return move(x)

    def joined(self, terms: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(terms), 1)

    def quantized(self, x: Tensor, weights: GroupedWeights) -> Tensor:
        # No kernel divides in float64, so only the exact result does.
        result, to_fp32 = x, FP32.nearest if self.contract else torch.clone
        for quantizer, rows in quantizers(weights, x, self.conventions):
            result = torch.where(rows, self.stored("dequantized_inputs", quantizer(x, to_fp32)), result)
        return result

    def linear(self, x: Tensor, weights: GroupedWeights) -> Tensor:
        step = _GEMMS.get(weights.stage, weights.stage)
        result = x.new_zeros(len(x), weights.width)
        x = self.stored(f"{step}_inputs", x)
        for projection, rows in weights:
            result[rows] = self._product(
                x[rows], self.stored(f"{step}_weights", self._weight(projection, step)), step
            )
        if (biases := weights.biases(result)) is not None:
            result = self.stored(f"{step}_before_bias", result) + biases
        return self.stored(step, result)

    def _weight(self, projection: Projection, step: str) -> Tensor:
        decoded = self.decode(projection)
        if decoded.scales is None:
            return decoded.weight
        scales = self.stored(f"{step}_scales", decoded.scales)
        return self.stored("dequantized_weights", decoded.codes * scales) * decoded.factor

    def _product(self, x: Tensor, weight: Tensor, step: str) -> Tensor:
        step = f"{step}_accumulator"
        self.steps[step] = None
        if step not in self.contract:
            return x @ weight.T
        block = int(self.contract[step].rpartition(" ")[2])
        total = x.new_zeros(len(x), len(weight))
        for start in range(0, x.shape[1], block):
            term = x[:, start : start + block] @ weight[:, start : start + block].T
            total = self.stored(
                step, total + (self.stored(step, term) if "terms" in self.contract[step] else term)
            )
        return total

    def activated(self, gate: Tensor | None, up: Tensor, activation: Activation) -> Tensor:
        return activations.FUNCTIONS[activation.kind].emulate(gate, up, activation, self.stored)

    def weighted_input(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.stored("weighted_input", x * weight)

    def before_down(self, h: Tensor, weight: Tensor) -> Tensor:
        self.steps["weighted_product"] = None
        if "weighted_product" not in self.contract:
            return h
        return torch.where(weight == 0, h, self.stored("weighted_product", h * weight) / weight)

    def weighted(self, y: Tensor, weight: Tensor) -> Tensor:
        return self.stored("weighted_result", y * weight / self._unit) * self._unit

    def combined(self, terms: Tensor, ids: Tensor) -> Tensor:
        terms = terms / self._unit
        if terms.shape[1] > 2:
            self.steps["partial_sums"] = None
        if terms.shape[1] > 2 and "partial_sums" in self.contract:
            if "by expert" in self.contract["partial_sums"] and terms.shape[1] == ids.shape[1]:
                terms = terms.gather(1, ids.argsort(dim=1, stable=True)[:, :, None].expand_as(terms))
            total = terms[:, 0]
            for term in terms.unbind(1)[1:]:
                total = self.stored("partial_sums", total) + term
        else:
            total = terms.sum(1)
        return total if self._scale == 1 else self.stored("unscaled_sum", total) * self._unit

    def gated(self, y: Tensor, logit: Tensor) -> Tensor:
        return self.stored("gated_shared", y * self.stored("shared_share", logit.sigmoid()))

    def added(self, routed: Tensor, shared: Tensor) -> Tensor:
        return self.stored("routed_sum", routed) + shared

    def output(self, y: Tensor) -> Tensor:
        return self.stored("output", y)
