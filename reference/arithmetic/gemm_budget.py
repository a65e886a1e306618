"""The error of a GEMM: the inputs' error carried through it, plus that of quantizing and accumulating."""

import torch
from torch import Tensor

from moehunt.cases.tensors.problem import dtype_of
from moehunt.reference.arithmetic.estimate import SIGMAS, Estimate
from moehunt.reference.arithmetic.floats import E4M3, FLOATS, FP32, Float, binade
from moehunt.reference.decode import Decoded, Decoder
from moehunt.reference.stages.permute import GroupedWeights
from moehunt.reference.stages.quantize import INPUT_FORMATS, Quantizer

# Besides one rounding for each term: two scale factors, their product, a weight's own decoding.
_EXTRA_FP32_ROUNDINGS = 4
# A tensor core truncates its sum, by up to an ulp, after every 16 terms (Fasi et al., 2021), and aligns
# the terms by truncating them too. Hence an ulp for every 8.
_TERMS_PER_TRUNCATION = 8
# Hopper's fp8 product keeps fewer bits. Measured: 1.3e-4 at K = 128, 5.6e-4 at 1,024, 2e-3 at 8,192.
_FP8_ERROR_AT_128, _FP8_ERROR_POWER = 1.3e-4, 0.7
# It cuts every term, and the sum so far, 13 bits below the largest of them. The tests emulate that, and get
# the bits that DeepGEMM gave on an H200.
_FP8_TRUNCATION = 2.0**-13
# amax / 448 and x / scale may each be done as a reciprocal and a product.
SCALE_ERROR = 4 * FP32.unit
# vLLM and SGLang keep a dynamic scale above 1 / (448 * 512), for the sake of all-zero rows.
LARGEST_SCALE_FLOOR = 1 / (448 * 512)
_SMALLEST_E4M3 = 2 * E4M3.floor


def product(
    x: Estimate, weights: GroupedWeights, decode: Decoder, dtype: Float, *, tensor_cores: bool
) -> Estimate:
    """x @ W.T in an fp32 accumulator, where each run of x's rows has its own W in `weights`."""
    k = x.value.shape[1]
    signed = torch.stack([x.value, x.bound, x.bound * x.value.sign()])
    squared = torch.stack([x.value.square(), x.bound.square(), x.variance])
    by_weight, by_square = (x.value.new_zeros(3, len(x.value), weights.width) for _ in range(2))
    worst, weight_error = torch.zeros_like(by_weight[0]), torch.zeros_like(by_weight[0])
    relative_variance = x.value.new_zeros(len(x.value), 1)
    relative_bound = relative_variance.clone()
    for projection, rows in weights:
        decoded = decode(projection)
        weight = decoded.weight.T
        by_weight[:, rows] = signed[:, rows] @ weight
        by_square[:, rows] = squared[:, rows] @ weight.square()
        worst[rows] = x.bound[rows] @ weight.abs()
        if dtype is not FP32 and (
            decoded.scales is not None or FLOATS[dtype_of(projection.parts["weight"])] is not dtype
        ):
            weight_error[rows] = _narrowing_error(x.value[rows], decoded, dtype)
            relative_variance[rows] = dtype.unit**2 / 3  # for kernels that dequantize in some other order
        quantized_inputs = projection.scheme.inputs
        if tensor_cores and (dtype is not FP32 or quantized_inputs):
            relative_bound[rows] = tensor_core_error(k)
            if quantized_inputs and INPUT_FORMATS[quantized_inputs].element is E4M3:
                # The columns under one scale.
                run = projection.scheme.input_group if quantized_inputs == "fp8_group" else k
                relative_bound[rows] = tensor_core_error(k, run)
                relative_variance[rows] += relative_bound[rows].square()

    value, one_signed, value_signed = by_weight
    terms, bounds_squared, variance = by_square
    # The inputs' bounded errors are independent of the weights' signs, so many of them add like noise.
    # They may all have one sign, or the sign of their own element: those two sums are computed exactly.
    aligned = torch.maximum(one_signed.abs(), value_signed.abs())
    like_noise = aligned + SIGMAS * bounds_squared.sqrt() < worst
    result = Estimate(value, variance + bounds_squared * like_noise, torch.where(like_noise, aligned, worst))
    return accumulated(result, terms, k, relative_bound).add_error(
        variance=terms * relative_variance,
        bound=weight_error + (0 if x.gain is None else x.gain * value.abs()),
    )


def tensor_core_error(k: int, fp8_run: int | None = None) -> float:
    """Of a sum of `k` products, relative to a partial sum. `fp8_run` is how many FP8 terms share a scale."""
    fp8 = 0 if fp8_run is None else _FP8_ERROR_AT_128 * max(1, fp8_run / 128) ** _FP8_ERROR_POWER
    return float(-(-k // _TERMS_PER_TRUNCATION) * 2 * FP32.unit + fp8)


def with_fp8_truncation(total: Estimate, terms: Tensor, net_signs: Tensor, k: int, run: int) -> Estimate:
    """`total`, with the noise of Hopper's FP8 product, for a GEMM that has no larger error to cover it.

    Args:
        total: The sum of `k` products, of which each `run` shares an accumulator.
        terms: The sum of their squares.
        net_signs: How many more of them are positive than negative. Each is cut towards 0.
    """
    # The accumulator's mean square is at most this, also where one early outlier makes the whole sum.
    step = _FP8_TRUNCATION * ((total.value.square() + terms) / 2).sqrt()
    one_signed = (net_signs.abs() - SIGMAS * k**0.5).clamp(min=0)  # beyond what chance gives
    return total.add_error(variance=step.square() * (run / 3), bound=step * one_signed * (run / k))


def accumulated(total: Estimate, terms: Tensor, k: int, relative_bound: Tensor | float) -> Estimate:
    """`total`, with the error of adding its `k` terms in fp32. `terms` is the sum of their squares."""
    partial_sums = total.value.square() + terms  # a partial sum's square is at most about this
    return total.add_error(
        variance=partial_sums * ((k + _EXTRA_FP32_ROUNDINGS) * FP32.unit**2 / 3),
        bound=partial_sums.sqrt() * relative_bound + (partial_sums > 0) * (k * FP32.floor),
    )


def _narrowing_error(x: Tensor, decoded: Decoded, dtype: Float) -> Tensor:
    """The error of dequantizing weights to 16 bits: the worst of the usual orders of doing it.

    It is computed, not estimated, because equal codes have equal rounding errors.
    """
    variants = [dtype.nearest(decoded.weight)]
    if decoded.scales is not None:
        narrow_scaled = decoded.codes * dtype.nearest(decoded.scales)
        variants += [
            dtype.nearest(decoded.codes * decoded.scales) * decoded.factor,
            narrow_scaled * decoded.factor,
            dtype.nearest(narrow_scaled) * decoded.factor,
        ]
    return torch.stack([(x @ (variant - decoded.weight).T).abs() for variant in variants]).amax(0)


def quantized(x: Estimate, quantizer: Quantizer) -> Estimate:
    """x after `quantizer`. Both ends of each element's interval are tried with both ends of the scale's."""
    element, magnitude, allowed = quantizer.element, x.value.abs(), x.allowed
    scale = quantizer.scale(quantizer.amax(magnitude))
    slack = 0 if quantizer.scaling == "mx" else SCALE_ERROR
    low_scale = quantizer.scale(quantizer.amax((magnitude - allowed).clamp(min=0)) * (1 - slack))
    high_scale = quantizer.scale(quantizer.amax(magnitude + allowed) * (1 + slack))
    if quantizer.kind == "nvfp4":
        high_scale = torch.maximum(high_scale, _SMALLEST_E4M3 * quantizer.stored)
    elif quantizer.follows_amax:
        high_scale = high_scale.clamp(min=LARGEST_SCALE_FLOOR)

    exact_division = (low_scale == high_scale) & (scale == binade(scale))
    margin = allowed + magnitude * SCALE_ERROR * ~exact_division
    ends = torch.stack([x.value - margin, x.value + margin])
    codes = element.saturated(torch.cat([ends / low_scale, ends / high_scale]))
    value = element.saturated(x.value / scale) * scale
    by_codes = (torch.cat([codes * low_scale, codes * high_scale]) - value).abs().amax(0)
    near = _as_rounding(x, quantizer, magnitude + margin, low_scale, high_scale)
    code_is_known = by_codes.square() <= near.variance + near.bound.square()
    return Estimate(
        torch.where(code_is_known, value, near.value),
        near.variance * ~code_is_known,
        torch.where(code_is_known, by_codes, near.bound),
    )


def quantized_in_any_groups(x: Estimate, quantizer: Quantizer) -> Estimate:
    """x after `quantizer`, where a kernel may choose which columns of a row share a scale.

    A rank whose slice cuts a group may start its groups at its own first column, keep the layer's groups and
    cut them, or take whole groups. Each scale then comes from an amax between the element and its row's, so
    no code is known and none is clipped: quantizing is one rounding, with the underflow of the row's scale.
    """
    row_scale = quantizer.scale(x.max_magnitude.amax(1, keepdim=True) * (1 + SCALE_ERROR))
    high_scale = row_scale.clamp(min=LARGEST_SCALE_FLOOR)
    return _as_rounding(x, quantizer, x.max_magnitude, torch.zeros_like(high_scale), high_scale)


def _as_rounding(
    x: Estimate, quantizer: Quantizer, largest: Tensor, low_scale: Tensor, high_scale: Tensor
) -> Estimate:
    """Where the code is uncertain, quantizing is one more rounding of the input."""
    element = quantizer.element
    step = torch.minimum(largest, torch.maximum(largest * element.unit, high_scale * element.floor))
    clipped = 0 if quantizer.follows_amax else (largest - element.largest * low_scale).clamp(min=0)
    magnitude = x.value.abs()
    # These errors are not random: underflows, repeated values, and int8's amax, which lies on a boundary.
    correlated = (magnitude < 2 * high_scale * element.floor) | _repeated(magnitude)
    if quantizer.kind == "int8_token":
        correlated |= magnitude == quantizer.amax(magnitude)
    # A code is uncertain within `near` half-steps of a boundary, and there the error is largest:
    # the mean of (1 - u)^2 over 0 < u < near runs from 1 down to a uniform error's 1/3.
    near = ((largest * high_scale / low_scale - magnitude) / step).nan_to_num(1).clamp(max=1)
    return x.add_error(
        variance=step.square() * (1 - near + near.square() / 3) * ~correlated,
        bound=step * correlated + clipped + largest * SCALE_ERROR,
    )


def _repeated(values: Tensor) -> Tensor:
    """Which values occur more than once in their row, as clamped ones do. Their rounding errors are equal."""
    ordered, order = values.sort(1)
    as_next = torch.nn.functional.pad(ordered[:, 1:] == ordered[:, :-1], (0, 1))
    return torch.empty_like(as_next).scatter(1, order, as_next | as_next.roll(1, 1))
