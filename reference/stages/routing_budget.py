"""The ranks and weights that a correct router may compute, as intervals."""

import math
from typing import NamedTuple, assert_never

import torch
from torch import Tensor

from moehunt.cases.spec import Routing
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.arithmetic.floats import FP32, FUNCTION_ERROR, Float
from moehunt.reference.stages import routing

LARGEST_EPSILON = 1e-20  # DeepSeek's, added to the sum before renormalizing
_SPARSEMIXER_ROUNDINGS = 3  # the difference, the quotient and the threshold


class Interval(NamedTuple):
    """Of numbers that are not negative, until a bias is added."""

    low: Tensor
    high: Tensor

    def rounded(self, to: Float) -> "Interval":
        return Interval((self.low - to.half_step(self.low)).clamp(min=0), self.high + to.half_step(self.high))

    def widened(self, error: float) -> "Interval":
        return Interval((self.low - error).clamp(min=0), self.high + error) if error else self

    def times(self, low: Tensor | float, high: Tensor | float) -> "Interval":
        return Interval(self.low * low, self.high * high)

    def within(self, relative: float) -> "Interval":
        return self.times(1 - relative, 1 + relative)

    def of(self, ids: Tensor) -> "Interval":
        return Interval(self.low.gather(1, ids), self.high.gather(1, ids))


class RouterBudget:
    """The error bounds of one router.

    Args:
        logits: [T, E], with the error that they may already have.
        spec: The routing options.
        bias: The selection bias [E], in its stored dtype, or None.
        precision: The format in which scores and weights may be held.
        score_error: An absolute error of the sigmoid or the softplus. It is for mistakes alone.
    """

    def __init__(
        self, logits: Estimate, spec: Routing, bias: Tensor | None, precision: Float, score_error: float = 0
    ) -> None:
        self.logits, self.routing, self._precision = logits, spec, precision
        self._bias = None if bias is None else bias.to(logits.value)
        self._rank_precision = FP32 if bias is not None and bias.dtype == torch.float32 else precision
        self._scores, self._normalizer = self._score_intervals(score_error)

    def ids(self) -> Tensor:
        return routing.choose(self.logits.value, self.routing, self._bias)

    def scores(self) -> Interval:
        """[T, E]."""
        return self._scores.times(*self._normalizer)

    def weights(self, ids: Tensor) -> Estimate:
        """Of these experts, before the scaling factor."""
        low, high = self._chosen(ids)
        return Estimate.between(low, routing.weigh(self.logits.value, ids, self.routing), high)

    def output(self, ids: Tensor) -> Estimate:
        """The weights as a router that stands alone returns them."""
        return scaled(self.weights(ids), self.routing.scale, self._precision, self._precision)

    def _score_intervals(self, score_error: float) -> tuple[Interval, Interval]:
        """Each score by itself, and the factor that a softmax's sum puts on all of a token's scores."""
        z = self.logits.value
        # exp scales its argument by log2(e), and a softmax subtracts the largest logit before or after.
        error = self.logits.allowed + 2 * FP32.unit * z.abs()
        one = torch.ones_like(z[:, :1])
        match self.routing.score:
            case "sigmoid":
                scores = Interval((z - error).sigmoid(), (z + error).sigmoid()).widened(score_error)
            case "sqrtsoftplus":
                inner = Interval(routing.softplus(z - error), routing.softplus(z + error))
                inner = inner.widened(score_error).rounded(self._precision)
                scores = Interval(inner.low.sqrt(), inner.high.sqrt())
            case "softmax" | "topk_softmax" | "sparsemixer":
                size = z.abs() + z.amax(1, keepdim=True).abs()
                return self._softmax_intervals(self.logits.allowed + 2 * FP32.unit * size)
            case unknown:
                assert_never(unknown)
        return scores.within(FUNCTION_ERROR).rounded(self._precision), Interval(one, one)

    def _softmax_intervals(self, error: Tensor) -> tuple[Interval, Interval]:
        z = self.logits.value
        total = z.logsumexp(1, keepdim=True)
        scores = Interval((z - error - total).exp(), (z + error - total).exp())
        normalizer = Interval(1 / scores.high.sum(1, keepdim=True), 1 / scores.low.sum(1, keepdim=True))
        low, high = scores.within(FUNCTION_ERROR)
        unit, floor = self._precision.unit, self._precision.floor  # the normalizer may change the binade
        rounded = Interval((low * (1 - unit) - floor).clamp(min=0), high * (1 + unit) + floor)
        return rounded, normalizer.within(_sum_error(z.shape[1]))

    def ranks(self) -> Interval:
        if self.routing.score == "sparsemixer":
            return Interval(self.logits.value - self.logits.allowed, self.logits.value + self.logits.allowed)
        if self._bias is None:
            return self._scores
        low, high = (each + self._bias for each in self.scores())
        return Interval(low - self._rank_error(low), high + self._rank_error(high))

    def group_ranks(self, ranks: Interval) -> Interval:
        low, high = (routing.group_scores(each, self.routing) for each in ranks)
        if self.routing.group_score == "max":
            return Interval(low, high)
        return Interval(low - self._rank_error(low), high + self._rank_error(high))

    def _rank_error(self, ranks: Tensor) -> Tensor:
        return self._rank_precision.half_step(ranks)

    def _chosen(self, ids: Tensor) -> Interval:
        if self.routing.score == "sparsemixer":
            return self._sparsemixer(ids)
        low, high = scores = self._scores.of(ids)
        if not routing.normalizes(self.routing):
            return scores.times(*self._normalizer)
        least, epsilon = self.routing.min_sum, max(LARGEST_EPSILON, self.routing.sum_epsilon)
        largest_sum = (low + _others(high) + epsilon).clamp(min=least / self._normalizer.low)
        smallest_sum = (high + _others(low)).clamp(min=least / self._normalizer.high)
        normalized = Interval(low / largest_sum, high / smallest_sum)
        return normalized.within(self._precision.unit + _sum_error(ids.shape[1])).rounded(self._precision)

    def sparsemixer_odds(self, ids: Tensor) -> Interval:
        """[T, k, E]: each other candidate's weight over the pick's. It is 0 for an expert that is none."""
        z, threshold = self.logits.value, 2 * self.routing.jitter
        error = self.logits.allowed + 4 * FP32.unit * z.abs()
        picked, own_error = z.gather(1, ids)[:, :, None], error.gather(1, ids)[:, :, None]
        gap = (picked - z[:, None, :]).abs()
        slack = (own_error + error[:, None, :]) * (
            1 + threshold
        ) + gap * _SPARSEMIXER_ROUNDINGS * self._precision.unit
        others = ~torch.nn.functional.one_hot(ids, z.shape[1]).bool()

        def odds(sign: int) -> Tensor:
            candidates = routing.candidates(z, ids, threshold, sign * slack) & others
            return (
                (z[:, None, :] - picked + sign * (own_error + error[:, None, :])).exp().where(candidates, 0)
            )

        return Interval(odds(-1), odds(1))

    def _sparsemixer(self, ids: Tensor) -> Interval:
        low, high = self.sparsemixer_odds(ids)
        return (
            Interval(1 / (1 + high.sum(2)), 1 / (1 + low.sum(2)))
            .within(FUNCTION_ERROR + _sum_error(low.shape[2]))
            .rounded(self._precision)
        )


def scaled(weights: Estimate, scale: float, stored_as: Float, precision: Float) -> Estimate:
    """Routing weights that are stored in one format, then multiplied by the scaling factor at a precision."""
    weights = weights.rounded(stored_as, True)  # equal weights are common, and have equal rounding errors
    if scale == 1:
        return weights
    factor = Estimate.exactly(weights.value.new_tensor(scale)).rounded(FP32, True)
    return (weights * factor).rounded(max(precision, stored_as, key=lambda each: each.unit), True)


def _others(values: Tensor) -> Tensor:
    return (values.sum(1, keepdim=True) - values).clamp(min=0)


def _sum_error(count: int) -> float:
    """Of a positive fp32 sum and a division by it: 6 deviations of `count` roundings, and 2 ulps."""
    return (2 * math.sqrt(count) + 4) * FP32.unit
