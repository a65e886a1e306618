"""An exact value, with the error that a correct kernel's value may have."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from moehunt.reference.arithmetic.floats import Float

# Sums of bounded, independent errors have tails no heavier than a normal's, which passes 6 deviations
# twice in a billion draws. The variances are also upper estimates, as few kernels make every rounding.
SIGMAS = 6


@dataclass(frozen=True)
class Estimate:
    """Exact float64 values, each with the error that a correct kernel may have there.

    Invariant: |error| <= SIGMAS * sqrt(variance) + bound + gain * |value|. Where that is not finite,
    a correct kernel may overflow.
    """

    value: Tensor
    variance: Tensor  # of the errors that are independent from element to element
    bound: Tensor  # on the errors that may not be
    gain: Tensor | None = None  # [rows, 1]: one relative error for a whole row, on its way into a GEMM

    @classmethod
    def exactly(cls, values: Tensor) -> "Estimate":
        """`values`, with no error."""
        zero = torch.zeros_like(values, dtype=torch.float64)
        return cls(values.double(), zero, zero)

    @classmethod
    def between(cls, low: Tensor, value: Tensor, high: Tensor) -> "Estimate":
        """`value`, with an error that covers the interval from `low` to `high`."""
        return cls(value, torch.zeros_like(value), torch.maximum(high - value, value - low).clamp(min=0))

    @cached_property
    def allowed(self) -> Tensor:
        """The largest error that a correct kernel may have."""
        allowed = SIGMAS * self.variance.sqrt() + self.bound
        return allowed if self.gain is None else allowed + self.gain * self.value.abs()

    @property
    def max_magnitude(self) -> Tensor:
        """The largest magnitude that a correct kernel may hold."""
        return self.value.abs() + self.allowed

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Estimate":
        """With `move`, which selects, reorders or sums elements, applied to the values and their errors."""
        assert self.gain is None
        return Estimate(move(self.value), move(self.variance), move(self.bound))

    def add_error(self, *, variance: Tensor | float = 0.0, bound: Tensor | float = 0.0) -> "Estimate":
        """With more error: `variance` if it is independent between elements, else `bound`."""
        return Estimate(self.value, self.variance + variance, self.bound + bound, self.gain)

    def with_errors_of(self, other: "Estimate") -> "Estimate":
        """With the errors of `other` too, but not its value."""
        return self.add_error(variance=other.variance, bound=other.bound)

    def add_uniform_error(self, error: Tensor, correlated: Tensor | bool = False) -> "Estimate":
        """With one more error, uniform within +-`error`. Where `correlated`, it counts in full as a bound."""
        bound = error * correlated
        return self.add_error(variance=(error - bound).square() / 3, bound=bound)

    def rounded(self, to: Float, correlated: Tensor | bool = False) -> "Estimate":
        """With the error of rounding to format `to`. `correlated` marks values that round the same way."""
        size = self.max_magnitude
        error = torch.where(size > to.largest, torch.inf, torch.minimum(to.half_step(size), size))
        underflows = self.value.abs() < 2 * to.floor  # these all go to 0, so their errors are correlated
        return self.add_uniform_error(error, underflows | correlated)

    def mapped(self, function: Callable[[Tensor], Tensor], turning_point: float | None = None) -> "Estimate":
        """`function` of the values. `turning_point` is where it has an extremum, if it has one.

        Errors grow by the steepest secant within their range, because a tangent misses kinks and tails.
        """
        steps = self.allowed * self.value.new_tensor([-1, -1 / SIGMAS, 1 / SIGMAS, 1]).view(4, 1, 1)
        if turning_point is not None:  # inside the range, the function changes most there
            steps = torch.cat([steps, (turning_point - self.value).clamp(-self.allowed, self.allowed)[None]])
        value = function(self.value)
        rise = (function(self.value + steps) - value).abs()
        slope = (rise / steps.abs().clamp(min=torch.finfo(steps.dtype).tiny)).amax(0)
        return Estimate(value, self.variance * slope.square(), self.bound * slope)

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value + other.value, self.variance + other.variance, self.bound + other.bound)

    def __mul__(self, other: "Estimate") -> "Estimate":
        mine, theirs = self.value.abs() + self.bound, other.value.abs() + other.bound
        return Estimate(
            self.value * other.value,
            self.variance * (theirs.square() + SIGMAS**2 * other.variance) + other.variance * mine.square(),
            self.bound * theirs + other.bound * self.value.abs(),
        )
