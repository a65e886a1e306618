"""What the stages that compute floats share: rounding at named steps, and a budget of few roundings."""

from collections.abc import Mapping

import torch
from torch import Tensor

from moehunt.reference.arithmetic.emulation import rounded
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.arithmetic.floats import Float


class Steps:
    """Rounds each step as `profile` says, and notes the steps that ran. Without a profile it is exact."""

    def __init__(self, profile: Mapping[str, str] | None = None) -> None:
        self.profile = profile or {}
        self.seen: dict[str, None] = {}

    def __call__(self, step: str, values: Tensor) -> Tensor:
        return rounded(values, how) if (how := self.how(step)) else values

    def how(self, step: str) -> str | None:
        self.seen[step] = None
        return self.profile.get(step)


def within(value: Tensor, allowed: Tensor) -> Estimate:
    return Estimate(value, torch.zeros_like(value), allowed)


def rounding_error(magnitude: Tensor, to: Float) -> Tensor:
    """The worst error of rounding any number up to `magnitude`. It is infinite where that may overflow."""
    return torch.minimum(to.half_step(magnitude), magnitude).where(magnitude <= to.largest, torch.inf)


def stored_in(x: Estimate, to: Float) -> Estimate:
    """After one more rounding. A stage makes so few that their worst case is less than six deviations."""
    return x.add_error(bound=rounding_error(x.max_magnitude, to))
