"""The conditions under which a failure occurs, found by varying its case one field at a time."""

from collections.abc import Collection, Mapping
from typing import Any

from msgspec.structs import replace

from moehunt.cases.case import SIZES, Case
from moehunt.cases.fields import DISTRIBUTIONS, VARIANTS, active_options, flatten
from moehunt.cases.ops import OPS
from moehunt.cases.shapes import peak_bytes
from moehunt.harness.hunt.triage.attempts import ONLY_KNOWN, Attempt, AttemptRunner
from moehunt.harness.jobs import STATISTICAL_CHECKS
from moehunt.reports.records.extent import SHOWN_VALUES, SMALLEST_TILE, Condition

# Sizes to try besides the shrunk one. The case grows to the first if that fails too, as a larger case
# depends less on chance.
_LARGER = {
    "tokens": (16, 64, 128),
    "hidden": (16, 32, 64, 128, 256),
    "intermediate": (16, 32, 64, 128, 256),
    "experts": (4, 8, 16),
    "top_k": (2, 3, 4),
}
_MANY_TOKENS = 256  # for a failure that few tokens show
_RISK = 0.01  # of stating that a value passes when it fails as often as the case itself
_MOST_SEEDS = 32
LARGE_BYTES, _LONG_BATCH = 2**27, 2048  # past either, a few hundred variations would take minutes


def is_large(case: Case) -> bool:
    return peak_bytes(case) > LARGE_BYTES or case.tokens > _LONG_BATCH


class ConditionSearch:
    """Finds the conditions for `smallest` to fail. A value passes only if it does on several seeds.

    A large case does not grow, and gets one other value of each option unless that passes.
    A hang costs a timeout, so options that are off stay off.
    With `unstated` they will not be printed, so one seed will do for a failure that every seed has.

    Attributes:
        enlarged: a failing case that is large enough to diagnose.
        by_chance: whether the seed decides if `smallest`, or a variation of it, fails.
    """

    def __init__(self, runner: AttemptRunner, smallest: Attempt, *, unstated: bool = False) -> None:
        self._runner, self._smallest, self.enlarged = runner, smallest, smallest
        self._space = runner.spaces[smallest.job.function_index]
        self._hangs, self._unstated = runner.failure.check == "hang", unstated
        self._thorough = not (self._hangs or is_large(smallest.case))
        self._controls = 0 if self._hangs else 6 if self._thorough else 3  # seeds that measure the rate
        self.by_chance = False

    def run(self) -> list[Condition]:
        runner, start = self._runner, self._smallest
        self.by_chance = runner.rate(runner.on_other_seeds(start, self._controls)).passed > 0
        sizes = self._sizes(start)
        if self.by_chance and (skewed := self._with_distribution(sizes)):
            sizes = self._sizes(skewed)
        if runner.failure.check in STATISTICAL_CHECKS:  # a statistic needs many values, whatever the bug
            sizes = []
        options = [self._checked_on_smallest(each) for each in self._options()]
        return sorted([*sizes, *options], key=lambda each: (not each.is_option, each.name in SIZES))

    def _sizes(self, start: Attempt) -> list[Condition]:
        """Also grows `enlarged`, which begins as `start`."""
        base, found = start, dict[str, Condition]()
        if self.by_chance and self._thorough and 0 < start.case.tokens < _MANY_TOKENS:
            many = self._resized(start, {"tokens": _MANY_TOKENS})
            base = many if many and self._seeds(many) <= min(self._seeds(start), _MOST_SEEDS) else start
        self.enlarged = base
        for name, larger in _LARGER.items():
            size, lower_base = getattr(start.case, name), start if name == "tokens" else base
            tried = self._smaller(lower_base, name)
            grown = start if name == "tokens" else self.enlarged
            variations = self._larger(grown, name, None)
            if any(fails is False for fails, _ in self._tried(variations, grown).values()):
                variations = self._larger(grown, name, found)
            tried |= self._tried(variations, grown)
            condition = self._condition(name, size, tried, lower_base)
            if condition and (condition.confirmed or size >= SMALLEST_TILE):
                found[name] = replace(condition, times=self._factors(lower_base, condition))
            limit = larger[1] if self.by_chance else larger[0]
            failing = [each for each in variations if tried[each][0] and each <= limit]
            if failing and max(failing) > getattr(self.enlarged.case, name):
                self.enlarged = variations[max(failing)]
        return list(found.values())

    def _smaller(self, base: Attempt, name: str) -> dict[Any, tuple[bool | None, bool]]:
        """The next smaller size. If chance or time ended the shrinking early, halves until one passes."""
        size, tried = getattr(base.case, name), dict[Any, tuple[bool | None, bool]]()
        for smaller in (size - 1, *(size >> shift for shift in range(1, size.bit_length()))):
            if smaller > 0 and (each := self._resized(base, {name: smaller})):
                if getattr(each.case, name) < size:
                    tried |= self._tried({getattr(each.case, name): each}, base)
                if not all(fails for fails, _ in tried.values()):
                    break
        return tried

    def _larger(self, base: Attempt, name: str, found: Mapping[str, Condition] | None) -> dict[Any, Attempt]:
        """`base` at larger sizes. With the other sizes' conditions `found`, it takes a closer look.

        That adds sizes that tell a limit from a tile's multiple, and leaves less to chance.
        """
        size = getattr(self._smallest.case, name)
        top = max(_LARGER[name][-1], 2 ** size.bit_length())
        sizes = [*_LARGER[name], size + 1, 2 ** size.bit_length()]
        sizes += [] if found is None else [8, top + 1, 3 * top]
        variations = {}
        for larger in (each for each in (sizes if self._thorough else [size + 1]) if each > size):
            changes = {name: larger}
            # Else no token may choose the wrong expert, or every token chooses all of them.
            other = {"experts": "tokens", "top_k": "experts"}.get(name, "")
            is_bounded = found is None or (other in found and found[other].passing_above)
            if self._thorough and other and not is_bounded:
                changes[other] = max(getattr(base.case, other), (4 if other == "tokens" else 2) * larger)
            each = self._resized(base, changes)
            if each and getattr(each.case, name) > size and not (self._thorough and is_large(each.case)):
                variations[getattr(each.case, name)] = each
        return variations

    def _factors(self, base: Attempt, threshold: Condition) -> dict[str, int]:
        """The other sizes of a product: twice as much makes up for half the threshold, and no more."""
        name, size, factors = threshold.name, getattr(base.case, threshold.name), {}
        for other in SIZES if threshold.is_edge and not (threshold.passing_above or self._hangs) else ():
            doubled = {other: 2 * getattr(base.case, other)}
            half, quarter = (self._resized(base, doubled | {name: -(-size // by)}) for by in (2, 4))
            is_candidate = other != name and half and quarter and getattr(half.case, name) < size
            if is_candidate and self._runner.failure_of(half) and not self._runner.failure_of(quarter):
                factors[other] = getattr(base.case, other)
        return factors

    def _with_distribution(self, sizes: list[Condition]) -> Attempt | None:
        """A small case may be so by chance, such as with all logits negative, while a larger one is not.

        If a distribution makes a larger size fail too, returns the smallest case with it.
        """
        runner, active = self._runner, active_options(self._smallest.case)
        for size in (each for each in sizes if each.passing_above and self._thorough):
            for name in (each for each in DISTRIBUTIONS if each not in active):
                for value in self._space.options[name][1:]:
                    skewed = runner.varied(self._smallest, {name: value}, [name, *active])
                    larger = skewed and self._resized(skewed, {size.name: max(size.passing_above)})
                    if runner.failure_of(larger) and runner.failure_of(skewed):
                        return skewed
        return None

    def _options(self) -> list[Condition]:
        base, variations = self.enlarged, {}
        values, active = flatten(base.case), active_options(base.case)
        for name, choices in self._space.options.items():
            others = [each for each in choices if each != values.get(name)]
            is_on = name in active or name == OPS[base.case.op].dtype
            if is_on or (not self._hangs and name not in (*DISTRIBUTIONS, "claim", "damage")):
                varied = {
                    each: self._runner.varied(base, {name: each}, _kept(name, active)) for each in others
                }
                variations[name] = {each: attempt for each, attempt in varied.items() if attempt}
        first = {}
        for name, tried in variations.items():  # one value stands for the rest, unless each names other code
            is_named = name not in VARIANTS and all(isinstance(each, str) for each in tried)
            first[name] = dict(
                list(tried.items())[: None if self._thorough and (is_named or name in active) else 1]
            )
        # Submit all at once, since on a GPU each may have to compile.
        self._runner.verdicts([attempt for tried in first.values() for attempt in tried.values()])
        found = []
        for name, some in first.items():
            if any(not fails for fails, _ in self._tried(some, base).values()):
                found.append(
                    self._condition(name, values.get(name), self._tried(variations[name], base), base)
                )
        return list(filter(None, found))

    def _checked_on_smallest(self, condition: Condition) -> Condition:
        """Marks it if a passing value still fails in the smallest case, perhaps because of a second bug."""
        name, smallest = condition.name, self._smallest
        shown = () if isinstance(condition.value, bool) else condition.passing[:SHOWN_VALUES]
        kept = _kept(name, active_options(smallest.case))
        varied = (self._runner.varied(smallest, {name: each}, kept) for each in shown)
        return replace(condition, only_when_larger=any(map(self._runner.failure_of, varied)))

    def _resized(self, base: Attempt, sizes: Mapping[str, int]) -> Attempt | None:
        """By the nearest sizes that the target supports. More choices for each token bring more experts."""
        experts = {"experts": max(base.case.experts, sizes.get("top_k", 1))}
        return self._runner.varied(base, experts | dict(sizes), active_options(base.case))

    def _seeds(self, base: Attempt) -> int:
        """On how many seeds a variation of `base` must pass, given how often `base` itself fails."""
        rate = self._runner.rate(self._runner.on_other_seeds(base, self._controls))
        if not rate.passed and (self._unstated or not self._thorough):
            return 1 if self._unstated else 3
        if rate.passed:  # a rare failure needs more seeds to be measured
            rate = self._runner.rate(self._runner.on_other_seeds(base, 4 * self._controls))
        return 1 + rate.tries_to_rule_out(_RISK, _MOST_SEEDS)

    def _tried(self, variations: dict[Any, Attempt], base: Attempt) -> dict[Any, tuple[bool | None, bool]]:
        """For each value: whether it fails, or None if it could not show that; and if it has a known bug."""
        runner, seeds = self._runner, self._seeds(base)
        is_sure = not runner.rate(runner.on_other_seeds(base, self._controls)).passed
        results: dict[Any, tuple[bool | None, bool]] = dict.fromkeys(variations, (False, False))
        for step in range(seeds):
            passing = [value for value, (fails, _) in results.items() if fails is False]
            passing = passing[: SHOWN_VALUES if is_sure and step else None]  # the rest are only counted
            verdicts = runner.verdicts([variations[value].reseeded(step) for value in passing])
            for value, verdict in zip(passing, verdicts, strict=True):
                goes_on = runner.passes(verdict) or (step > 0 and verdict.outcome == "inconclusive")
                fails = False if goes_on else runner.fails(verdict) or None
                self.by_chance |= bool(fails and step)
                results[value] = fails, results[value][1] or verdict is ONLY_KNOWN
        return results

    def _condition(
        self, name: str, value: Any, tried: dict[Any, tuple[bool | None, bool]], base: Attempt
    ) -> Condition | None:
        failing = tuple(each for each, (fails, _) in tried.items() if fails)
        passing = {each: known for each, (fails, known) in tried.items() if fails is False}
        if not passing:
            return None
        confirmed, known = self._seeds(base) <= _MOST_SEEDS, any(passing.values())
        return Condition(name, value, failing, tuple(passing), besides_known=known, confirmed=confirmed)


def _kept(name: str, active: Collection[str]) -> list[str]:
    """What stays while `name` is varied: the format and the family, and if `name` is off, all options."""
    if name in VARIANTS:
        return [name]
    return [name, *(each for each in active if name not in active or each in VARIANTS)]
