"""What a failure needs, found by varying its case one dimension at a time."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from moehunt.cases.case import DEFAULTS, SIZES, Case
from moehunt.cases.fields import DISTRIBUTIONS, active_options, flatten, setting
from moehunt.cases.shapes import peak_bytes
from moehunt.harness.hunt.triage.attempts import Attempt, Prober
from moehunt.harness.jobs import STATISTICAL_CHECKS
from moehunt.reports.records.findings import Check

# Sizes to try beside the smallest. The first is kept if it fails: a bigger case leaves less to chance.
_LARGER = {
    "tokens": (16, 64, 128),
    "hidden": (16, 32, 64, 128, 256),
    "intermediate": (16, 32, 64, 128, 256),
    "experts": (4, 8, 16),
    "top_k": (2, 3),
}
_LARGEST_VARIED = 2**27  # bytes; a hundred variations of a larger case would take minutes
_SMALLEST_EDGE = 16  # no tile is smaller, so a threshold below it is the bug's own logic
_SHOWN = 4
CHOICES = ("format", "family")  # each of their values brings other options with it
SOFT = (*SIZES, *DISTRIBUTIONS, "dtype", "logits_dtype", "group_size", "shared_intermediate", "topk_group")


@dataclass(frozen=True)
class Need:
    name: str
    value: Any
    failing: tuple[Any, ...]  # other values that fail too
    passing: tuple[Any, ...]
    only_when_larger: bool = False  # the smallest case still fails with a passing value

    @property
    def is_option(self) -> bool:
        """It selects code, as a size, a dtype or a regime may not: those often only make an error visible."""
        return self.name not in SOFT and self.value != DEFAULTS.get(self.name)

    @property
    def is_edge(self) -> bool:
        if self.name not in SIZES:
            return False
        return bool(max(self.passing) > self.value or self.value >= _SMALLEST_EDGE)

    def is_met_by(self, case: Case) -> bool:
        value = flatten(case).get(self.name)
        if value == self.value or value in self.failing:
            return True
        if isinstance(self.value, float) and self.is_option:  # a limit or a factor that bit on other values
            return bool(value != DEFAULTS.get(self.name))
        if self.name not in SIZES:
            return value not in self.passing and value != DEFAULTS.get(self.name) != self.value
        larger = [size for size in self.passing if size > self.value]
        return bool(
            value > self.value and all(value % size for size in larger) and (self.failing or not larger)
        )

    def __str__(self) -> str:
        if self.name in SIZES and max(self.passing) < self.value:
            return f"{self.name} of {self.value} or more"
        if isinstance(self.value, bool):
            return setting(self.name, self.value)
        failing, passing = _listed([self.value, *self.failing], " or "), _listed(self.passing, ", ")
        where = ", but only in a larger case" * self.only_when_larger
        return f"{self.name}={failing}; passes with {passing}{where}"


def _listed(values: Iterable[Any], joint: str) -> str:
    names = [str(each) for each in values]
    return joint.join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")


def can_be_varied(case: Case) -> bool:
    return peak_bytes(case) <= _LARGEST_VARIED


def find_needs(prober: Prober, smallest: Attempt, check: Check) -> tuple[list[Need], Attempt]:
    """Also a case that fails in the same way and is large enough to tell mistakes apart."""
    needs: list[Need] = []
    roomy = smallest
    sizes_matter = check not in STATISTICAL_CHECKS  # a statistic needs many values, whatever the bug
    thorough = check != "hang"  # each hang costs a timeout, so only what shrinking left is varied
    if not can_be_varied(smallest.case):
        return needs, roomy
    for name, larger in _LARGER.items():
        size = getattr(smallest.case, name)
        sizes = [each for each in (*larger, size + 1, 2 ** size.bit_length()) if each > size and thorough]
        options = active_options(smallest.case)
        tried = _sizes(prober, smallest, name, [size - 1] * (size > 1), options) | _sizes(
            prober, roomy, name, sizes, options
        )
        need = _need(prober, name, size, tried)
        needs += [need] * (sizes_matter and bool(need.passing))
        roomy = next((tried[each] for each in need.failing if size < each <= larger[0]), roomy)
    space, values = prober.spaces[smallest.job.function_index], flatten(smallest.case)
    active, variations = active_options(smallest.case), {}
    for name, choices in space.options.items():
        others = [each for each in choices if each != values.get(name)]
        if not thorough:
            others = [space.simplest(name)] * (name in active)
        elif name not in active and name != "dtype":
            others = others[: 0 if name in (*DISTRIBUTIONS, "claim", "damage") else 1]
        varied = {each: prober.varied(roomy, {name: each}, _kept(name, active)) for each in others}
        variations[name] = {each: attempt for each, attempt in varied.items() if attempt}
    # All at once, since on a GPU each may have to compile.
    prober.verdicts([attempt for tried in variations.values() for attempt in tried.values()])
    for name, tried in variations.items():
        need = _need(prober, name, values.get(name), tried)
        needs += [need] * bool(need.passing)
    return sorted(needs, key=lambda each: (not each.is_option, each.name in SIZES)), roomy


def held_to_smallest(prober: Prober, smallest: Attempt, needs: Sequence[Need]) -> list[Need]:
    """Options were varied in a larger case. Where the smallest disagrees, a second bug may have a part."""
    active = active_options(smallest.case)

    def still_fails(need: Need) -> bool:
        shown = () if need.name in SIZES or isinstance(need.value, bool) else need.passing[:_SHOWN]
        varied = (prober.varied(smallest, {need.name: each}, _kept(need.name, active)) for each in shown)
        return prober.first_failing(filter(None, varied)) is not None

    return [replace(need, only_when_larger=still_fails(need)) for need in needs]


def _kept(name: str, active: Collection[str]) -> list[str]:
    """The format and the family stay, and for an option that is not in use so do all the others."""
    if name in CHOICES:
        return [name]
    return [name, *(each for each in active if name not in active or each in CHOICES)]


def _sizes(
    prober: Prober, base: Attempt, name: str, sizes: list[int], options: Iterable[str]
) -> dict[Any, Attempt]:
    varied = (prober.varied(base, {name: size}, list(options)) for size in sizes)
    found = {getattr(each.case, name): each for each in varied if each}
    return {size: each for size, each in found.items() if size != getattr(base.case, name)}


def _need(prober: Prober, name: str, value: Any, tried: dict[Any, Attempt]) -> Need:
    verdicts = dict(zip(tried, prober.verdicts(list(tried.values())), strict=True))
    failing = tuple(each for each, verdict in verdicts.items() if prober.fails(verdict))
    return Need(
        name, value, failing, tuple(each for each, verdict in verdicts.items() if prober.passes(verdict))
    )
