"""The ranks and weights that a correct router may compute, as intervals."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moehunt.cases.tensors.problem import Problem, dtype_of
from moehunt.reference.arithmetic.budget import FUNCTION_ERROR, Budget
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.arithmetic.floats import FLOATS, FP32, Float
from moehunt.reference.layer import router_logits
from moehunt.reference.stages import routing
from moehunt.reference.stages.permute import is_local

LARGEST_EPSILON = 1e-20  # DeepSeek's, added to the sum before renormalizing
_SPARSEMIXER_ROUNDINGS = 3  # the difference, the quotient and the threshold


class Interval(NamedTuple):
    """Of numbers that are not negative, until a bias is added."""

    low: Tensor
    high: Tensor

    def rounded(self, to: Float) -> "Interval":
        return Interval((self.low - to.half_step(self.low)).clamp(min=0), self.high + to.half_step(self.high))

    def times(self, low: Tensor | float, high: Tensor | float) -> "Interval":
        return Interval(self.low * low, self.high * high)

    def within(self, relative: float) -> "Interval":
        return self.times(1 - relative, 1 + relative)

    def of(self, ids: Tensor) -> "Interval":
        return Interval(self.low.gather(1, ids), self.high.gather(1, ids))


class RouterBudget:
    """Scores and weights may be held at the logits' precision, and weights at the layer's."""

    def __init__(self, problem: Problem, budget: Budget) -> None:
        self.problem, self.routing, self._dtype = problem, problem.layer.spec.routing, budget.dtype
        if problem.topk_ids is not None:
            return
        given = problem.router_logits
        self._precision = budget.dtype if given is None else FLOATS[dtype_of(given)]
        self.logits = router_logits(problem, budget)
        bias = problem.layer.selection_bias
        self._bias = None if bias is None else bias.to(self.logits.value)
        self._scores, self._normalizer = self._score_intervals()

    def ids(self) -> Tensor:
        if self.problem.topk_ids is not None:
            return self.problem.topk_ids.long()
        return routing.choose(self.logits.value, self.routing, self._bias)

    def _score_intervals(self) -> tuple[Interval, Interval]:
        """Each score by itself, and the factor that a softmax's sum puts on all of a token's scores."""
        z, kind = self.logits.value, self.routing.score
        # exp scales its argument by log2(e), and a softmax subtracts the largest logit before or after.
        size = z.abs() if kind in ("sigmoid", "sqrtsoftplus") else z.abs() + z.amax(1, keepdim=True).abs()
        error = self.logits.allowed + 2 * FP32.unit * size
        one = torch.ones_like(z[:, :1])
        normalizer = Interval(one, one)
        if kind == "sigmoid":
            scores = Interval((z - error).sigmoid(), (z + error).sigmoid())
        elif kind == "sqrtsoftplus":
            inner = Interval(routing.softplus(z - error), routing.softplus(z + error)).rounded(
                self._precision
            )
            scores = Interval(inner.low.sqrt(), inner.high.sqrt())
        else:
            total = z.logsumexp(1, keepdim=True)
            scores = Interval((z - error - total).exp(), (z + error - total).exp())
            normalizer = Interval(1 / scores.high.sum(1, keepdim=True), 1 / scores.low.sum(1, keepdim=True))
            normalizer = normalizer.within(_sum_error(z.shape[1]))
        scores = scores.within(FUNCTION_ERROR)
        if kind in ("sigmoid", "sqrtsoftplus"):
            return scores.rounded(self._precision), normalizer
        unit, floor = self._precision.unit, self._precision.floor  # the normalizer may change the binade
        return Interval(
            (scores.low * (1 - unit) - floor).clamp(min=0), scores.high * (1 + unit) + floor
        ), normalizer

    def ranks(self) -> Interval:
        if self.routing.score == "sparsemixer":
            return Interval(self.logits.value - self.logits.allowed, self.logits.value + self.logits.allowed)
        if self._bias is None:
            return self._scores
        low, high = (each + self._bias for each in self._scores.times(*self._normalizer))
        return Interval(low - self._rank_error(low), high + self._rank_error(high))

    def group_ranks(self, ranks: Interval) -> Interval:
        low, high = (routing.group_scores(each, self.routing) for each in ranks)
        if self.routing.group_score == "max":
            return Interval(low, high)
        return Interval(low - self._rank_error(low), high + self._rank_error(high))

    def _rank_error(self, ranks: Tensor) -> Tensor:
        bias = self.problem.layer.selection_bias
        return (FP32 if bias is not None and bias.dtype == torch.float32 else self._precision).half_step(
            ranks
        )

    def weights(self, ids: Tensor) -> Estimate:
        """With the scaling factor; 0 in empty and non-local slots."""
        problem, scale = self.problem, self.routing.scale
        if problem.topk_weights is not None:
            value, precision = problem.topk_weights.double(), FLOATS[dtype_of(problem.topk_weights)]
            weights = Estimate.exactly(value)
        else:
            value = routing.weigh(self.logits.value, ids, self.routing)
            precision, (low, high) = self._precision, self._chosen(ids)
            weights = Estimate.between(low, value, high)
            if problem.layer.expert_scale is not None:
                factors = Estimate.exactly(problem.layer.expert_scale.to(value)[ids])
                weights = (weights * factors).rounded(precision, alike=True)
        weights = weights.rounded(self._dtype, alike=True)  # equal weights are common, and round alike
        if scale != 1:
            factor = Estimate.exactly(value.new_tensor(scale)).rounded(FP32, alike=True)
            narrowest = max(precision, self._dtype, key=lambda each: each.unit)
            weights = (weights * factor).rounded(narrowest, alike=True)
        local = is_local(ids, problem.expert_map)
        # An unused slot's weight still counts in a per-tensor scale of the weighted input, or may.
        unused = weights.reach.nan_to_num(0) * self.routing.weight_on_input
        return Estimate(
            torch.where(local, weights.value, 0),
            torch.zeros_like(value),
            torch.where(local, weights.bound, unused),
        )

    def _chosen(self, ids: Tensor) -> Interval:
        if self.routing.score == "sparsemixer":
            return self._sparsemixer(ids)
        low, high = scores = self._scores.of(ids)
        if not routing.normalizes(self.routing):
            return scores.times(*self._normalizer)
        least = self.routing.min_sum
        largest_sum = (low + _others(high) + LARGEST_EPSILON).clamp(min=least / self._normalizer.low)
        smallest_sum = (high + _others(low)).clamp(min=least / self._normalizer.high)
        shares = Interval(low / largest_sum, high / smallest_sum)
        return shares.within(self._precision.unit + _sum_error(ids.shape[1])).rounded(self._precision)

    def _sparsemixer(self, ids: Tensor) -> Interval:
        z, threshold = self.logits.value, 2 * self.routing.jitter
        error = self.logits.allowed + 4 * FP32.unit * z.abs()
        picked, own_error = z.gather(1, ids)[:, :, None], error.gather(1, ids)[:, :, None]
        gap = (picked - z[:, None, :]).abs()
        slack = (own_error + error[:, None, :]) * (
            1 + threshold
        ) + gap * _SPARSEMIXER_ROUNDINGS * self._precision.unit
        others = ~torch.nn.functional.one_hot(ids, z.shape[1]).bool()

        def share(sign: int) -> Tensor:
            rivals = routing.rivals(z, ids, threshold, sign * slack) & others
            odds = (z[:, None, :] - picked + sign * (own_error + error[:, None, :])).exp()
            return 1 / (1 + torch.where(rivals, odds, 0).sum(2))

        return (
            Interval(share(1), share(-1))
            .within(FUNCTION_ERROR + _sum_error(z.shape[1]))
            .rounded(self._precision)
        )


def _others(values: Tensor) -> Tensor:
    return (values.sum(1, keepdim=True) - values).clamp(min=0)


def _sum_error(count: int) -> float:
    """Of a positive fp32 sum and a division by it: 6 deviations of `count` roundings, and 2 ulps."""
    return (2 * math.sqrt(count) + 4) * FP32.unit
