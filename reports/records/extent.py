"""Where a bug shows: the conditions that trigger it, in which functions, and how reliably."""

from collections.abc import Iterable
from math import prod
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from moehunt.cases.case import DEFAULTS, SIZES, Case, Knob
from moehunt.cases.errors import unknown
from moehunt.cases.fields import DISTRIBUTIONS, INCIDENTAL, flatten, setting

NONE = "None"  # stands for None in a list of values, since TOML has no null
SMALLEST_TILE = 16  # a size threshold below this is no tile's edge
SHOWN_VALUES = 4


class Condition(Struct, frozen=True, omit_defaults=True):
    """The failure depends on the field `name`, which is `value` in the shrunk case. Printed as `needs`."""

    name: str
    value: Knob = None
    failing: tuple[Knob, ...] = ()  # other values that fail too
    passing: Annotated[tuple[Knob, ...], Meta(min_length=1)] = (None,)
    only_when_larger: bool = False  # the shrunk case still fails with a passing value
    besides_known: bool = False  # a passing value still shows a known finding
    confirmed: bool = True  # False: the failure is too rare to be sure of a pass, so this is not printed
    # For a threshold on a product, such as tokens * top_k: the other sizes, as they are in the shrunk case.
    times: dict[str, Annotated[int, Meta(ge=1)]] = {}

    def __post_init__(self) -> None:
        for name in ("failing", "passing"):
            values = tuple(None if each == NONE else each for each in getattr(self, name))
            structs.force_setattr(self, name, values)
        sizes = (self.value, *self.failing, *self.passing) if self.name in SIZES else ()
        if not all(isinstance(each, int) for each in sizes):
            raise ValueError(f"the values of {self.name} must be whole numbers")
        if others := self.times.keys() - SIZES:
            raise ValueError(unknown("size", min(others), SIZES))

    @property
    def is_option(self) -> bool:
        """The field selects code. A size, a dtype or a distribution often only makes an error visible."""
        return self.name not in INCIDENTAL and self.value != DEFAULTS.get(self.name)

    @property
    def passing_below(self) -> list[Any]:
        """The sizes that pass and are smaller than `value`."""
        return [each for each in self._sizes(self.passing) if each < self.value]

    @property
    def passing_above(self) -> list[Any]:
        return [each for each in self._sizes(self.passing) if each > self.value]

    @property
    def is_edge(self) -> bool:
        """It looks like a tile's edge: a larger size passes, or the failure starts at a tile's size."""
        starts_at_tile = max(self.passing_below, default=0) + 1 >= SMALLEST_TILE
        return self.confirmed and (bool(self.passing_above) or starts_at_tile)

    def is_met_by(self, case: Case) -> bool:
        """Whether `case` has a failing value. For a value that was not tried, this is a guess."""
        value: Any = flatten(case).get(self.name)
        default = DEFAULTS.get(self.name)
        if value == self.value or value in self.failing:
            return True
        if self.name in SIZES:
            factor = prod(getattr(case, name) / size for name, size in self.times.items())
            return value * max(factor, 1) > max(self.passing_below, default=-1) and self._fails_above(value)
        if self.name in DISTRIBUTIONS and self.only_when_larger:  # other values have the same by chance
            return True
        if isinstance(self.value, float) and self.is_option:  # a limit or a factor: any value may trigger it
            return bool(value != default)
        return value not in self.passing and default not in (value, self.value)

    def _fails_above(self, size: int) -> bool:
        """A guess at a size past the threshold, from the pattern of the larger sizes that were tried."""
        passing, failing = self.passing_above, self._sizes([self.value, *self.failing])
        if not passing:
            return True
        if max(failing) < min(passing):  # only small sizes fail; a lone one has no neighbors that do
            return bool(size < min(passing) and (self.failing or size < failing[0]))
        if failing[0] > 1 and not any(each % failing[0] for each in failing):  # only its multiples fail
            return size not in passing and not size % failing[0]
        tiles = [tile for tile in passing if all(each % tile for each in failing)]
        return size not in passing and all(size % tile for tile in tiles)

    def _sizes(self, values: Iterable[Any]) -> list[Any]:
        return list(values) if self.name in SIZES else []

    def __str__(self) -> str:
        lowest = min(self._sizes([self.value, *self.failing]), default=0)
        if (
            self.name in SIZES
            and not self.passing_above
            and (lowest == self.value or lowest - 1 in self.passing)
        ):
            smaller = f", or less with larger {' or '.join(self.times)}" if self.times else ""
            return f"{self.name} of {lowest} or more{smaller}"
        if isinstance(self.value, bool):
            return setting(self.name, self.value)
        failing, passing = _listed([self.value, *self.failing], " or "), _listed(self.passing, ", ")
        where = ", but only in a larger case" if self.only_when_larger else ""
        where += ", apart from a known finding" if self.besides_known else ""
        return f"{self.name}={failing}; passes with {passing}{where}"


def _listed(values: Iterable[Any], separator: str) -> str:
    names = [str(each) for each in values]
    more = f" and {len(names) - SHOWN_VALUES} more" if names[SHOWN_VALUES:] else ""
    return separator.join(names[:SHOWN_VALUES]) + more


class FailureRate(Struct, frozen=True):
    failed: Annotated[int, Meta(ge=0)]
    passed: Annotated[int, Meta(ge=0)]

    def tries_to_rule_out(self, risk: float = 1e-4, most: int = 500) -> int:
        """How many passes in a row this failure would give with a chance below `risk`, up to `most`.

        By Laplace's rule of succession, a try passes with the chance (passed + 1) / (tried + 2).
        """
        chance, tries = 1.0, 0
        while chance >= risk and tries < most:
            tries += 1
            chance *= (self.passed + tries) / (self.failed + self.passed + tries + 1)
        return tries


class Extent(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What was measured when a finding was made. Once it is accepted, a failure beyond this is new."""

    conditions: tuple[Condition, ...] = ()
    by_chance: bool = False  # the seed decides if the shrunk case, or one near it, fails
    functions: tuple[str, ...] = ()  # those of the target's that have it, if the target has several
    rate: FailureRate | None = None  # of a flaky finding, on repeats of its case
