"""The logits' gradient, through the renormalization and the scores. Which experts are chosen has none."""

from typing import assert_never

import torch
from torch import Tensor

from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.arithmetic.floats import FP16, FP32, FUNCTION_ERROR
from moehunt.reference.backward.arithmetic import GradientBudget, either_side, masked, negated, selected
from moehunt.reference.stages import routing
from moehunt.reference.stages.routing_budget import Interval, RouterBudget

# sigmoid / (2 softplus) is at most 1/2, and a subnormal rounding changes either by a factor of 2 at most.
_LARGEST_LOG_SLOPE = 2.0


def logits_gradient(router: RouterBudget, ids: Tensor, d: Estimate, a: GradientBudget) -> Estimate:
    """[T, E], from the gradient `d` [T, k] of the unscaled weights. `a` has the router's precision."""
    spec, weights = router.routing, router.weights(ids)
    if spec.score == "sparsemixer":
        return _sparsemixer(router, ids, a.product(d, weights, roundings=1), weights, a)
    scores, largest = router.scores(), d.max_magnitude
    if routing.normalizes(spec):
        low, high = (each.sum(1, keepdim=True) for each in scores.of(ids))
        mean = _row_sum(a.product(d, weights, roundings=2), a)
        if spec.min_sum:
            total = routing.scores(router.logits.value, spec).gather(1, ids).sum(1, keepdim=True)
            mean = mean * either_side(total >= spec.min_sum, (low <= spec.min_sum) & (spec.min_sum <= high))
        d = d.rounded(a.dtype)
        d = d if a.mistake in ("renormalization", "softmax_sum") else d + negated(mean)
        largest = (largest + mean.max_magnitude) / low.clamp(min=spec.min_sum)  # the scores' gradient
    by_log_score = a.product(d, weights, roundings=2)
    match spec.score:
        case "softmax" | "topk_softmax":
            exact = Estimate.between(scores.low, routing.scores(router.logits.value, spec), scores.high)
            result = _scattered(by_log_score, ids, exact.value)
            if a.mistake != "softmax_sum":
                result = result + negated(a.product(exact, _row_sum(by_log_score, a), roundings=1))
        case "sigmoid":
            low, high = scores.of(ids)
            rest = Estimate.between(1 - high, (-router.logits.value.gather(1, ids)).sigmoid(), 1 - low)
            result = _scattered(a.product(by_log_score, rest, roundings=2), ids, scores.low)
        case "sqrtsoftplus":
            slope = _sqrtsoftplus_log_slope(router, ids, a)
            result = _scattered(a.product(by_log_score, slope, roundings=2), ids, scores.low)
            largest = largest / (2 * scores.of(ids).low)
        case unknown:
            assert_never(unknown)
    if a.dtype is FP16:  # in a wider range, an epsilon or another order of steps avoids the overflow
        overflows = (largest > FP16.largest).any(1, keepdim=True)
        result = result.add_error(bound=torch.where(overflows, torch.inf, 0))
    return result.rounded(a.dtype)


def _row_sum(x: Estimate, a: GradientBudget) -> Estimate:
    """[T, 1], added in fp32 and then stored."""
    total = x.moved(lambda each: each.sum(1, keepdim=True))
    error = x.value.shape[1] * FP32.unit * x.max_magnitude.sum(1, keepdim=True)
    return total.add_error(bound=error).rounded(a.dtype)


def _scattered(x: Estimate, ids: Tensor, like: Tensor) -> Estimate:
    return x.moved(lambda each: torch.zeros_like(like).scatter_add(1, ids, each))


def _sqrtsoftplus_log_slope(router: RouterBudget, ids: Tensor, a: GradientBudget) -> Estimate:
    """d log(score) / d logit = sigmoid / (2 score^2)."""
    z = router.logits.value.gather(1, ids)
    error = router.logits.allowed.gather(1, ids) + 2 * FP32.unit * z.abs()
    sigmoid = Interval((z - error).sigmoid(), (z + error).sigmoid()).within(FUNCTION_ERROR).rounded(a.dtype)
    low, high = router.scores().of(ids)
    least, exact, most = (
        (above / (2 * below)).nan_to_num(0.5).clamp(max=_LARGEST_LOG_SLOPE)
        for above, below in (
            (sigmoid.low, high.square()),
            (z.sigmoid(), routing.softplus(z)),
            (sigmoid.high, low.square()),
        )
    )
    return Estimate.between(least, exact, most)


def _sparsemixer(
    router: RouterBudget, ids: Tensor, by_log_weight: Estimate, weights: Estimate, a: GradientBudget
) -> Estimate:
    """Each pick is a softmax over its candidates, which stay as they are."""
    z = router.logits.value
    own = torch.nn.functional.one_hot(ids, z.shape[1]).bool()
    others = routing.candidates(z, ids, 2 * router.routing.jitter) & ~own
    low, high = router.sparsemixer_odds(ids).within(FUNCTION_ERROR)
    exact = (z[:, None, :] - z.gather(1, ids)[:, :, None]).exp().where(others, 0)
    odds = Estimate.between(low + own, exact + own, high + own)
    d, weights = (selected(each, slice(None), slice(None), None) for each in (by_log_weight, weights))
    result = masked(d, own)
    if a.mistake != "softmax_sum":
        result = result + negated(a.product(d, weights, odds, roundings=3))
    return result.rounded(a.dtype).moved(lambda each: each.sum(1)).rounded(a.dtype)
