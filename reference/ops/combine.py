"""The combine: each token's expert outputs [T, k, H], times their routing weights, summed."""

import torch
from torch import Tensor

from moehunt.cases.tensors.problem import dtype_of
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.arithmetic.floats import FLOATS, FP32, Float
from moehunt.reference.ops.rounding import Steps, rounding_error, stored_in, within

# The factor as an fp32 constant, its product with a weight, and a product that is rounded in fp32 first.
_FP32_ROUNDINGS = 3
# In ulps of a partial sum. A term below half of one is lost, and just above that it still rounds one way.
_SMALL_TERM = 2


def _live(expert_outputs: Tensor, is_live: Tensor | None) -> Tensor:
    return (
        expert_outputs.double() if is_live is None else expert_outputs.double().where(is_live[:, :, None], 0)
    )


def combined(
    expert_outputs: Tensor,
    topk_weights: Tensor,
    is_live: Tensor | None = None,
    scale: float = 1.0,
    steps: Steps | None = None,
) -> Tensor:
    """[T, H] in float64. A slot where `is_live` [T, k] is false adds 0, whatever it holds."""
    steps, weights = steps or Steps(), topk_weights.double()[:, :, None]
    # A kernel that scales the sum rounds everything before it without the factor.
    late = scale if scale != 1 and "unscaled_sum" in steps.profile else 1.0
    if scale != 1:
        weights = steps("unscaled_weights", weights) * (scale / late)
    terms = steps("weighted_result", _live(expert_outputs, is_live) * steps("routing_weights", weights))
    total = terms[:, 0]
    for index, term in enumerate(terms.unbind(1)[1:]):
        total = (steps("partial_sums", total) if index else total) + term
    return total if scale == 1 else steps("unscaled_sum", total) * late


def combine_budget(
    expert_outputs: Tensor, topk_weights: Tensor, is_live: Tensor | None = None, scale: float = 1.0
) -> Estimate:
    """Allows for weights, products and sums in the outputs' dtype, in any order, scaled early or late."""
    dtype, rows = FLOATS[dtype_of(expert_outputs)], _live(expert_outputs, is_live)
    weights = topk_weights.double()[:, :, None]

    def weighted_sum(factor: float) -> Estimate:
        exact, errors = weights * factor, _weight_errors(topk_weights, factor, dtype)
        weight_error = errors.abs().amax(0) + _FP32_ROUNDINGS * FP32.unit * exact.abs()
        flushed = (rows.abs() < dtype.floor) * exact.abs()  # a subnormal input may be read as 0
        terms = stored_in(within(rows * exact, rows.abs() * (weight_error + flushed)), dtype)
        total, additions = terms.moved(lambda each: each.sum(1)), rows.shape[1] - 1
        one_signed = (
            terms.value.abs().sum(1) + total.value.abs()
        ) / 2 + total.bound  # the largest partial sum
        largest = one_signed * (1 + dtype.unit) ** additions
        return total.add_error(bound=additions * rounding_error(largest, dtype)) if additions else total

    early = weighted_sum(scale)
    if scale == 1:
        return early
    late = stored_in(within(early.value, weighted_sum(1).bound * scale), dtype)
    return within(early.value, torch.maximum(early.bound, late.bound))


def combine_noise(
    expert_outputs: Tensor, topk_weights: Tensor, is_live: Tensor | None = None, scale: float = 1.0
) -> Estimate:
    """The roundings of `combine_budget` as noise, for statistics over these tokens and not for one element.

    That budget is their worst case, which at top-8 in bf16 lets a factor of 1.015 pass.
    """
    dtype, rows = FLOATS[dtype_of(expert_outputs)], _live(expert_outputs, is_live)
    exact, errors = topk_weights.double()[:, :, None] * scale, _weight_errors(topk_weights, scale, dtype)
    terms = rows * exact
    value = terms.sum(1)
    largest = (terms.abs().sum(1) + value.abs()) / 2
    # Rounded before or after the factor, whichever is coarser.
    term_step, sum_step = (
        torch.maximum(dtype.half_step(each), dtype.half_step(each / scale) * scale)
        for each in (terms, largest)
    )
    variance = (rows * errors.abs().amax(0)).square().sum(1)
    variance += (term_step.square().sum(1) + rows.shape[1] * sum_step.square()) / 3
    is_small = terms.abs() < 2 * _SMALL_TERM * sum_step[:, None]
    lost = (torch.minimum(terms.abs(), 2 * sum_step[:, None]) * is_small).sum(1)
    lost += (terms.abs() * (rows.abs() < dtype.floor)).sum(1)  # a subnormal input may be read as 0
    # Where all tokens have the same weights, their rounding scales the whole batch.
    shares = (rows * value[:, None]).sum(2, keepdim=True) / value.square().sum(1)[:, None, None]
    weight_gain = (errors * shares.nan_to_num(0, 0, 0)).sum(2).mean((1, 2)).abs().amax()
    # A weight near a power of two rounds most of its products the same way.
    return Estimate(value, variance, lost + (weight_gain + dtype.unit) * value.abs())


def _weight_errors(topk_weights: Tensor, factor: float, dtype: Float) -> Tensor:
    """[ways, T, k, 1]: of the weights times `factor`, by each order of scaling and rounding them."""
    weights, formats = topk_weights.double()[:, :, None], (dtype, FLOATS[dtype_of(topk_weights)])
    exact, narrow = weights * factor, dtype.nearest(weights) * factor
    held = torch.stack([narrow, *(to.nearest(each) for each in (exact, narrow) for to in formats)])
    return torch.cat([held, dtype.nearest(held)]) - exact
