"""The steps that a backward pass adds to the forward's arithmetic: products, and sums over rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

from moehunt.reference.arithmetic import gemm_budget
from moehunt.reference.arithmetic.estimate import SIGMAS, Estimate
from moehunt.reference.arithmetic.floats import FP32, Float

Bilinear = Callable[[Tensor, Tensor], Tensor]
Index = tuple[Tensor | slice, ...]

CHUNK_ELEMENTS = {"cpu": 2**21, "cuda": 2**24}  # of one float64 intermediate


class Piece(NamedTuple):
    """`gradient[at]` of the parameter `name`. A real layer's gradients do not fit in memory at once."""

    name: str
    at: Index
    estimate: Estimate


@dataclass(frozen=True, kw_only=True)
class GradientBudget:
    """The error that a correct backward pass may make in each step.

    Attributes:
        dtype: In which any step may be stored.
        tensor_cores: Sums may truncate.
        repeats: `grad_output` has equal values, whose rounding errors are equal too.
        mistake: The code of a term to leave out, or of a rounding to allow. Only a diagnosis sets it.
    """

    dtype: Float
    tensor_cores: bool = False
    repeats: bool = False
    mistake: str = ""

    def upstream(self, grad_output: Tensor) -> Estimate:
        """It comes in the output's dtype, and a kernel may cast it to the layer's."""
        exact = grad_output.double()
        return Estimate.exactly(exact).add_error(bound=(self.dtype.nearest(exact) - exact).abs())

    def product(
        self, *factors: Estimate, roundings: int, beside: Sequence[Tensor] = (), correlated: bool = False
    ) -> Estimate:
        """The factors' product, in any order, with so many roundings.

        `beside` has the magnitudes of factors that a kernel may apply after one of those roundings, or hold
        in an intermediate. Any of them magnifies an underflow, and may make the intermediate overflow.
        """
        result = reduce(mul, factors)
        sizes = [*(each.max_magnitude for each in factors), *beside]
        reach = reduce(mul, (each.clamp(min=1) for each in sizes))
        error = torch.where(reach > self.dtype.largest, torch.inf, self.dtype.unit * result.max_magnitude)
        error = error * (roundings if correlated else math.sqrt(roundings))
        return result.add_uniform_error(error, correlated).add_error(
            bound=roundings * self.dtype.floor * reach
        )

    def contracted(
        self,
        a: Estimate,
        b: Estimate,
        contract: Bilinear,
        count: int,
        *,
        equal: bool = False,
        copies: int = 1,
        rounds_terms: bool = True,
    ) -> Estimate:
        """Sums of `count` products of a gradient `a` and a forward value `b`, in an fp32 accumulator.

        Negating one token's grad_output negates each of its errors exactly. So errors of different tokens
        have independent signs, and even bounded ones add like noise. An error that scales every term is
        computed exactly instead.

        Args:
            equal: Terms may be equal, so that their errors may also all have one sign.
            copies: How many of the terms may come from one token.
            rounds_terms: Each product may be stored in `dtype` before it is added.
        """
        a, b = self._flushed(a), self._flushed(b)
        value, terms = contract(a.value, b.value), contract(a.value.square(), b.value.square())
        result = Estimate.exactly(value)
        for x, other, apply in ((a, b, contract), (b, a, lambda x, other: contract(other, x))):
            if x.allowed.any():
                result = _with_errors_of(x, other, apply, result, equal, copies)
        relative = gemm_budget.tensor_core_error(count) if self.tensor_cores and self.dtype is not FP32 else 0
        if equal:  # a running sum of equal terms rounds the same way each time, at half its final size
            relative += count * FP32.unit / 2
            result = result.add_error(bound=contract(*(each.variance.sqrt() + each.bound for each in (a, b))))
        result = gemm_budget.accumulated(result, terms, count, relative)
        if not rounds_terms:
            return result
        unit = self.dtype.unit
        return result.add_error(
            variance=torch.where(terms > self.dtype.largest**2, torch.inf, terms * (copies * unit**2 / 3)),
            bound=(terms > 0) * (count * self.dtype.floor) + value.abs() * (unit * equal),
        )

    def dot(self, a: Estimate, b: Estimate) -> Estimate:
        """[rows, 1]: each row of `a` times that of `b`, not yet stored."""
        return self.contracted(a, b, lambda x, y: (x * y).sum(1, keepdim=True), a.value.shape[1])

    def of_weights(
        self, a: Estimate, b: Estimate, counts: Sequence[int], *, copies: int = 1, rounds_terms: bool = True
    ) -> Iterator[tuple[slice, Estimate]]:
        """a.T @ b for each run of `counts` rows, as [runs, N, K]. It comes in slices of N."""

        def by_run(x: Tensor, y: Tensor) -> Tensor:
            runs = zip(x.split(list(counts)), y.split(list(counts)), strict=True)
            return torch.stack([left.T @ right for left, right in runs])

        step = max(1, CHUNK_ELEMENTS[a.value.device.type] // (len(counts) * b.value.shape[1]))
        for part in (slice(start, start + step) for start in range(0, a.value.shape[1], step)):
            left = selected(a, slice(None), part)
            result = self.contracted(
                left, b, by_run, max(counts), equal=self.repeats, copies=copies, rounds_terms=rounds_terms
            )
            if self.mistake == "narrow_sum":
                partial_sums = result.value.square() + by_run(left.value.square(), b.value.square())
                result = result.add_error(
                    variance=partial_sums * (max(counts) * self.dtype.unit**2 / 3),
                    bound=result.value.abs() * (max(counts) * self.dtype.unit / 2 * self.repeats),
                )
            yield part, result.rounded(self.dtype, not rounds_terms)

    def _flushed(self, x: Estimate) -> Estimate:
        """A GEMM may read a subnormal number as 0."""
        if not self.dtype.may_flush:
            return x
        size = x.value.abs()
        return x.add_error(bound=size * (size < self.dtype.floor))


def _with_errors_of(
    x: Estimate, other: Estimate, contract: Bilinear, result: Estimate, equal: bool, copies: int
) -> Estimate:
    """`result`, with what the errors of `x` add to `contract(x, other)`."""
    signs, largest = x.value.sign(), other.max_magnitude

    def aligned(errors: Tensor) -> Tensor:
        scaling = contract(errors * signs, other.value).abs()
        return torch.maximum(scaling, contract(errors, other.value).abs()) if equal else scaling

    squares = largest.square() * copies
    variance = torch.maximum(contract(x.variance, squares), aligned(x.variance.sqrt()).square())
    worst, noise, shared = contract(x.bound, largest), contract(x.bound.square(), squares), aligned(x.bound)
    like_noise = shared + SIGMAS * noise.sqrt() < worst
    return result.add_error(
        variance=variance + noise * like_noise, bound=torch.where(like_noise, shared, worst)
    )


class RowSums:
    """Rows that gradients are added to, in any order and in `dtype`, as autograd adds them."""

    def __init__(self, like: Tensor, dtype: Float) -> None:
        self._sums = like.new_zeros(4, *like.shape, dtype=torch.float64)
        self._counts, self._dtype = like.new_zeros(len(like), 1, dtype=torch.float64), dtype

    def add(self, terms: Estimate, rows: Tensor | None = None) -> None:
        """`terms[i]` to row `rows[i]`; by default to row i."""
        rows = torch.arange(len(self._counts), device=self._counts.device) if rows is None else rows
        parts = terms.value, terms.variance, terms.bound, terms.value.square()
        self._sums.index_add_(1, rows, torch.stack(parts))
        self._counts.index_add_(0, rows, self._counts.new_ones(len(rows), 1))

    def total(self) -> Estimate:
        value, variance, bound, squares = self._sums
        total, additions = Estimate(value, variance, bound), (self._counts - 1).clamp(min=0)
        typical = (squares + value.square()).sqrt() + total.allowed  # of a partial sum
        largest = (squares * self._counts).sqrt() + total.allowed
        error = torch.where(largest > self._dtype.largest, torch.inf, typical * self._dtype.unit)
        return total.add_error(variance=error.square() * additions / 3, bound=additions * self._dtype.floor)


def selected(x: Estimate, *index: Tensor | slice | int | None) -> Estimate:
    return x.moved(lambda each: each[index])


def negated(x: Estimate) -> Estimate:
    return Estimate(-x.value, x.variance, x.bound)


def masked(x: Estimate, keep: Tensor) -> Estimate:
    """Exactly 0 outside `keep`."""
    return x.moved(lambda each: each.where(keep, 0))


def either_side(passes: Tensor, at_kink: Tensor) -> Estimate:
    """A factor of 1 where the gradient `passes` and else 0. At a kink it may be the other."""
    return Estimate.exactly(passes).add_error(bound=at_kink.double())


def zeros(name: str, rows: Tensor, shape: Sequence[int]) -> Iterator[Piece]:
    """The gradient of these idle experts' weights, each of this `shape`."""
    for some in rows.split(max(1, CHUNK_ELEMENTS[rows.device.type] // math.prod(shape))) if len(rows) else ():
        zero = rows.new_zeros((), dtype=torch.float64).expand(len(some), *shape)
        yield Piece(name, (some,), Estimate(zero, zero, zero))
