"""The combine: each token's expert outputs [T, k, H], times their routing weights, summed."""

import torch
from torch import Tensor

from moehunt.cases.tensors.problem import dtype_of
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.arithmetic.floats import FLOATS, FP32
from moehunt.reference.ops.rounding import Steps, rounding_error, stored_in, within

# The factor as an fp32 constant, its product with a weight, and a product that is rounded in fp32 first.
_FP32_ROUNDINGS = 3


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
    formats = dtype, FLOATS[dtype_of(topk_weights)]

    def weighted_sum(factor: float) -> Estimate:
        exact, narrow = weights * factor, dtype.nearest(weights) * factor
        held = torch.stack([narrow, *(to.nearest(each) for each in (exact, narrow) for to in formats)])
        held = torch.cat([held, dtype.nearest(held)])
        weight_error = (held - exact).abs().amax(0) + _FP32_ROUNDINGS * FP32.unit * exact.abs()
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
