"""The conditions under which a failure occurs, found by varying its case one field at a time."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from moehunt.cases.case import DEFAULTS, SIZES, Case
from moehunt.cases.fields import DISTRIBUTIONS, INCIDENTAL, VARIANTS, active_options, flatten, setting
from moehunt.cases.ops import OPS
from moehunt.cases.shapes import peak_bytes
from moehunt.harness.hunt.triage.attempts import Attempt, AttemptRunner
from moehunt.harness.jobs import STATISTICAL_CHECKS
from moehunt.reports.records.findings import Check

# Sizes to try besides the shrunk one. The case grows to the first if that fails too, as a larger case
# depends less on chance.
_LARGER = {
    "tokens": (16, 64, 128),
    "hidden": (16, 32, 64, 128, 256),
    "intermediate": (16, 32, 64, 128, 256),
    "experts": (4, 8, 16),
    "top_k": (2, 3),
}
_MAX_VARIED_BYTES = 2**27  # a hundred variations of a larger case would take minutes
_SMALLEST_TILE = 16  # a size threshold below this is no tile's edge
_SHOWN = 4


@dataclass(frozen=True)
class Condition:
    """The failure depends on the field `name`, which is `value` in the shrunk case. Printed as `needs`."""

    name: str
    value: Any
    failing: tuple[Any, ...]  # other values that fail too
    passing: tuple[Any, ...]
    only_when_larger: bool = False  # the shrunk case still fails with a passing value

    @property
    def is_option(self) -> bool:
        """The field selects code. A size, a dtype or a distribution often only makes an error visible."""
        return self.name not in INCIDENTAL and self.value != DEFAULTS.get(self.name)

    @property
    def is_edge(self) -> bool:
        """It looks like a tile's edge: a larger size passes, or the failure starts at a tile's size."""
        return self.name in SIZES and (max(self.passing) > self.value or self.value >= _SMALLEST_TILE)

    def is_met_by(self, case: Case) -> bool:
        """Whether `case` has a failing value. For a value that was not tried, this is a guess."""
        value, default = flatten(case).get(self.name), DEFAULTS.get(self.name)
        if value == self.value or value in self.failing:
            return True
        if isinstance(self.value, float) and self.is_option:  # a limit or a factor: any value may trigger it
            return bool(value != default)
        if self.name not in SIZES:
            return value not in self.passing and default not in (value, self.value)
        # A larger size fails too, unless it is a multiple of one that passed, or all that were tried passed.
        larger = [size for size in self.passing if size > self.value]
        extends_upwards = bool(self.failing) or not larger
        return extends_upwards and value > self.value and all(value % size for size in larger)

    def __str__(self) -> str:
        if self.name in SIZES and max(self.passing) < self.value:
            return f"{self.name} of {self.value} or more"
        if isinstance(self.value, bool):
            return setting(self.name, self.value)
        failing, passing = _listed([self.value, *self.failing], " or "), _listed(self.passing, ", ")
        where = ", but only in a larger case" if self.only_when_larger else ""
        return f"{self.name}={failing}; passes with {passing}{where}"


def _listed(values: Iterable[Any], separator: str) -> str:
    names = [str(each) for each in values]
    return separator.join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if names[_SHOWN:] else "")


def can_be_varied(case: Case) -> bool:
    return peak_bytes(case) <= _MAX_VARIED_BYTES


def find_conditions(
    runner: AttemptRunner, smallest: Attempt, check: Check
) -> tuple[list[Condition], Attempt]:
    """The conditions for `smallest` to fail `check`, and a failing case large enough to diagnose."""
    if not can_be_varied(smallest.case):
        return [], smallest
    found, enlarged, active = [], smallest, active_options(smallest.case)
    thorough = check != "hang"  # each hang costs a timeout, so only what shrinking left is varied
    for name, larger in _LARGER.items():
        size = getattr(smallest.case, name)
        tried = _resized(runner, smallest, name, [size - 1] if size > 1 else [], active)
        if thorough:
            sizes = [each for each in (*larger, size + 1, 2 ** size.bit_length()) if each > size]
            tried |= _resized(runner, enlarged, name, sizes, active)
        condition = _condition(runner, name, size, tried)
        if check not in STATISTICAL_CHECKS:  # a statistic needs many values, whatever the bug
            found.append(condition)
        enlarged = next((tried[each] for each in condition.failing if size < each <= larger[0]), enlarged)
    space, values, variations = runner.spaces[smallest.job.function_index], flatten(smallest.case), {}
    for name, choices in space.options.items():
        others = [each for each in choices if each != values.get(name)]
        if not thorough:
            others = [space.simplest(name)] if name in active else []
        elif name not in active and name != OPS[smallest.case.op].dtype:
            others = [] if name in (*DISTRIBUTIONS, "claim", "damage") else others[:1]
        varied = {each: runner.varied(enlarged, {name: each}, _kept(name, active)) for each in others}
        variations[name] = {each: attempt for each, attempt in varied.items() if attempt}
    # Submit all at once, since on a GPU each may have to compile.
    runner.verdicts([attempt for tried in variations.values() for attempt in tried.values()])
    found += [_condition(runner, name, values.get(name), tried) for name, tried in variations.items()]
    conditions = (each for each in found if each.passing)
    return sorted(conditions, key=lambda each: (not each.is_option, each.name in SIZES)), enlarged


def checked_on_smallest(
    runner: AttemptRunner, smallest: Attempt, found: Sequence[Condition]
) -> list[Condition]:
    """Mark the conditions whose passing values still fail in `smallest`, perhaps because of a second bug."""
    active = active_options(smallest.case)

    def still_fails(condition: Condition) -> bool:
        name = condition.name
        shown = () if name in SIZES or isinstance(condition.value, bool) else condition.passing[:_SHOWN]
        varied = (runner.varied(smallest, {name: each}, _kept(name, active)) for each in shown)
        return runner.first_failing(filter(None, varied)) is not None

    return [replace(each, only_when_larger=still_fails(each)) for each in found]


def _kept(name: str, active: Collection[str]) -> list[str]:
    """What stays while `name` is varied: the format and the family, and if `name` is off, all options."""
    if name in VARIANTS:
        return [name]
    return [name, *(each for each in active if name not in active or each in VARIANTS)]


def _resized(
    runner: AttemptRunner, base: Attempt, name: str, sizes: list[int], keep: Collection[str]
) -> dict[Any, Attempt]:
    """`base` at each of `sizes`, by the nearest size that the target supports."""
    varied = (runner.varied(base, {name: size}, keep) for size in sizes)
    found = {getattr(each.case, name): each for each in varied if each}
    return {size: each for size, each in found.items() if size != getattr(base.case, name)}


def _condition(runner: AttemptRunner, name: str, value: Any, tried: dict[Any, Attempt]) -> Condition:
    verdicts = dict(zip(tried, runner.verdicts(list(tried.values())), strict=True))
    failing = tuple(each for each, verdict in verdicts.items() if runner.fails(verdict))
    passing = tuple(each for each, verdict in verdicts.items() if runner.passes(verdict))
    return Condition(name, value, failing, passing)
