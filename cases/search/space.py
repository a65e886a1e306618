"""The set of cases that a target supports, and the repair of any partial case into one of them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from moehunt.cases.case import DEFAULTS, MAX_TOKENS, MAX_WIDTH, SIZES, Case
from moehunt.cases.fields import OPTIONS, TRAINING, Values, flatten, unflatten
from moehunt.cases.formats.table import FORMAT_OPTIONS, FORMATS
from moehunt.cases.ops import OPS, QUANT_GROUP, with_article
from moehunt.cases.ranks import RANK_COUNTS, USUAL_RANK_COUNTS
from moehunt.cases.search.constraints import Rule, rules_of
from moehunt.cases.spec import MAX_EXPERTS

_MOST_REPAIRS = 150  # for one partial case; one that can be repaired takes a few dozen at most
_MOST_SIZE_STEPS = 1024  # how far a size moves to satisfy a rule: 8 ranks of 128-wide groups

# Where two fields conflict, the earlier one keeps its value.
_FIRST = (
    "backward",
    "format",
    "family",
    "routing",
    "hash_routing",
    "damage",
    "weight_scales",
    "input_quant",
    "activation",
    "scoring_func",
)
_LAST = ("experts", "top_k", "hidden", "intermediate", "tokens")
PRIORITY = (*_FIRST, *(name for name in OPTIONS if name not in _FIRST), QUANT_GROUP, *_LAST)


@dataclass(frozen=True)
class Range:
    """The sizes from `low` to `high`, both included, that are multiples of `multiple`."""

    low: int
    high: int
    multiple: int = 1

    def __contains__(self, size: Any) -> bool:
        return bool(self.low <= size <= self.high and size % self.multiple == 0)


PLAIN_SIZES = {"tokens": 5, "experts": 4, "top_k": 2, "hidden": 32, "intermediate": 32}
Limit = tuple[Any, ...] | Range
SIZE_RANGES = {
    "tokens": Range(0, MAX_TOKENS),
    "experts": Range(1, MAX_EXPERTS),
    "top_k": Range(1, MAX_EXPERTS),
    "hidden": Range(1, MAX_WIDTH),
    "intermediate": Range(1, MAX_WIDTH),
}


class Space:
    """The cases that a target supports. Every case that it returns satisfies its limits and all rules.

    Args:
        limits: The values that each field may have; a field without a limit may have any. A name that
            is not a field of `Case` is a knob, which the target gets as a parameter of its own.
        rules: Constraints of this target, beyond `constraints.RULES`.
        op: What the target computes.
        training: Backward cases are drawn. Otherwise they are drawn only if the limits allow no others.
    """

    def __init__(
        self,
        limits: Mapping[str, Limit],
        rules: Sequence[Rule] = (),
        op: str = "layer",
        *,
        training: bool = False,
    ) -> None:
        self.op, limits = op, {**OPS[op].knobs, **limits}
        self.limits: dict[str, Limit] = {**SIZE_RANGES, **limits}
        self.extra_rules = tuple(rules)
        self.options = OPTIONS | {
            name: limit for name, limit in limits.items() if name not in SIZES and isinstance(limit, tuple)
        }
        # The sweep, the code paths and repairs use only the core families, unless the limits have none.
        families = self.options["family"]
        self.options["family"] = tuple(each for each in families if each in OPTIONS["family"]) or families
        self.other_families = tuple(each for each in families if each not in self.options["family"])
        self.training = training or not self.allows("backward", False)
        if not self.training:
            self.options |= {name: (DEFAULTS[name],) for name in TRAINING}
        if self.options["ep_size"] == RANK_COUNTS:
            self.options["ep_size"] = USUAL_RANK_COUNTS
        self._rules = (*self.extra_rules, *rules_of(op))
        self._rules_of: dict[str, list[Rule]] = defaultdict(list)
        for rule in self._rules:
            for name in rule.fields:
                self._rules_of[name].append(rule)

    def narrowed(self, only: Mapping[str, tuple[Any, ...]]) -> "Space | None":
        """This space with each field in `only` limited to those values. None if that leaves a field none."""
        kept = {
            name: tuple(value for value in values if self.allows(name, value))
            for name, values in only.items()
        }
        training = self.training or any(set(kept[name]) - {DEFAULTS[name]} for name in kept.keys() & TRAINING)
        if not all(kept.values()):
            return None
        return Space(self.limits | kept, self.extra_rules, self.op, training=training)

    def allows(self, name: str, value: object) -> bool:
        """Whether the limits let field or knob `name` have `value`. The rules are not checked."""
        return (
            value in self.limits[name] if name in self.limits else name in (*OPTIONS, "seed") or value is None
        )

    def simplest(self, name: str) -> Any:
        """The default of option `name` if it is allowed, or else its first allowed value."""
        return DEFAULTS.get(name) if DEFAULTS.get(name) in self.options[name] else self.options[name][0]

    def with_knobs(self, case: Case) -> Case:
        """`case`, with the value that it gets for each knob it lacks. Findings' conditions name those too."""
        knobs = {name: self.simplest(name) for name in self.options.keys() - OPTIONS.keys()}
        lacking = {name: value for name, value in sorted(knobs.items()) if value is not None}
        return case.replace(knobs=lacking | case.knobs)

    def reaches(self, name: str, value: object) -> bool:
        """Whether some valid case has this `value` in field `name`."""
        return self.nearest_valid(PLAIN_SIZES | {name: value}, [name]) is not None

    def why_unsupported(self, case: Case) -> str | None:
        """Why `case` is not in this space, or None if it is. Another target's knobs are ignored."""
        if case.op != self.op:
            return f"it is {with_article(self.op)}, and the case is for {with_article(case.op)}"
        values = dict.fromkeys(OPS[self.op].knobs) | flatten(case)
        for name, limit in self.limits.items():
            if name in values and values[name] not in limit:
                return f"it does not take {name}={values[name]}"
        return next((rule.message for rule in self.extra_rules if not rule.holds(values)), None)

    def nearest_valid(self, partial: Mapping[str, Any], keep: Collection[str] = ()) -> Case | None:
        """Fills in defaults and repairs broken rules, changing the fields of lowest priority first.

        Args:
            partial: Values for any fields and knobs. It needs all five sizes.
            keep: The fields that must not change.

        Returns:
            A valid case, or None if the search finds none.
        """
        if not all(self.allows(name, partial.get(name, DEFAULTS.get(name))) for name in keep):
            return None
        values = {"seed": partial.get("seed", 0)}
        for name in (*SIZES, *self.options):
            wanted = partial.get(name, PLAIN_SIZES.get(name, DEFAULTS.get(name)))
            values[name] = wanted if self.allows(name, wanted) else next(self._candidates(name, wanted), None)
        if any(values[name] is None for name in SIZES):
            return None
        fixed = {name for name, limit in self.limits.items() if isinstance(limit, tuple) and len(limit) == 1}
        self._fit_format(values, fixed.union(keep))
        repaired = self._repair(values, frozenset(fixed.union(keep)), count())
        return None if repaired is None else unflatten(repaired, self.op)

    def _fit_format(self, values: Values, locked: Collection[str]) -> None:
        """Gives the format's options values that it can hold. The search would spend all its steps on it."""
        row = FORMATS[values["format"]]
        for name in (name for name in FORMAT_OPTIONS if name not in locked):
            possible = [value for value in getattr(row, name) if self.allows(name, value)]
            values[name] = values[name] if values[name] in possible or not possible else possible[0]
        if "group_size" not in locked and values["weight_scales"] in ("group", "block"):
            values["group_size"] = values["group_size"] or next(
                filter(None, self.options["group_size"]), None
            )

    def _repair(self, values: Values, locked: frozenset[str], steps: Iterator[int]) -> Values | None:
        """Repairs the first broken rule by changing one field, locks that field, and recurses."""
        broken = next((rule for rule in self._rules if not rule.holds(values)), None)
        if broken is None:
            return values
        free = sorted(set(broken.fields) - locked, key=PRIORITY.index, reverse=True)
        # First try values that break no rule which only a field of higher priority could then repair.
        for cautious in (True, False):
            for name in free:
                unchangeable = locked.union(PRIORITY[: PRIORITY.index(name) + 1] if cautious else [name])
                rules = [
                    broken,
                    *(rule for rule in self._rules_of[name] if unchangeable.issuperset(rule.fields)),
                ]
                for changed in islice(self._repairs(values, name, rules), 2 if name in SIZES else None):
                    if next(steps) > _MOST_REPAIRS:
                        return None
                    if repaired := self._repair(changed, locked | {name}, steps):
                        return repaired
        return None

    def _repairs(self, values: Values, name: str, rules: list[Rule]) -> Iterator[Values]:
        """`values` with each value of field `name` that satisfies `rules`."""
        trial = dict(values)
        for candidate in self._candidates(name, values[name]):
            trial[name] = candidate
            if all(rule.holds(trial) for rule in rules):
                yield dict(trial)

    def _candidates(self, name: str, near: Any) -> Iterator[Any]:
        """The values to try for field `name`: the simplest option first, or the sizes nearest to `near`."""
        if name not in SIZES:
            return iter(dict.fromkeys([self.simplest(name), *self.options[name]]))
        limit = self.limits[name]
        if isinstance(limit, tuple):
            return iter(sorted(limit, key=lambda size: abs(size - near)))
        start = min(max(near, limit.low), limit.high) // limit.multiple
        around = (
            (start + side * step) * limit.multiple
            for step in range(_MOST_SIZE_STEPS)
            for side in (1, -1)[: step + 1]
        )
        return (size for size in around if size in limit)
