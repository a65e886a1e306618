"""The cases that one target takes, and the way from any wish to the nearest of them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from moehunt.cases.case import DEFAULTS, MAX_TOKENS, MAX_WIDTH, SIZES, Case
from moehunt.cases.fields import OPTIONS, Values, flatten, unflatten
from moehunt.cases.formats.table import FORMAT_OPTIONS, FORMATS
from moehunt.cases.search.constraints import RULES, Rule
from moehunt.cases.spec import MAX_EXPERTS

_MOST_REPAIRS = 150  # tried for one wish; those that can be met take a few dozen at most
_SIZE_REACH = 1024  # how far a size moves to satisfy a rule: 8 ranks of 128-wide groups

# Where two fields conflict, the earlier one keeps its value.
_FIRST = (
    "format",
    "family",
    "routing",
    "damage",
    "weight_scales",
    "input_quant",
    "activation",
    "scoring_func",
)
_LAST = ("experts", "top_k", "hidden", "intermediate", "tokens")
PRIORITY = (*_FIRST, *(name for name in OPTIONS if name not in _FIRST), *_LAST)


@dataclass(frozen=True)
class Range:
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
    """An option without a limit may be anything. A limit on a name that `Case` lacks makes a knob."""

    def __init__(self, limits: Mapping[str, Limit], rules: Sequence[Rule] = ()) -> None:
        self.limits: dict[str, Limit] = {**SIZE_RANGES, **limits}
        self.extra_rules = tuple(rules)
        self.options = OPTIONS | {
            name: limit for name, limit in limits.items() if name not in SIZES and isinstance(limit, tuple)
        }
        self._rules = (*self.extra_rules, *RULES)
        self._rules_of: dict[str, list[Rule]] = defaultdict(list)
        for rule in self._rules:
            for name in rule.fields:
                self._rules_of[name].append(rule)

    def narrowed(self, only: Mapping[str, tuple[Any, ...]]) -> "Space | None":
        """None if it has none of the values asked for."""
        kept = {
            name: tuple(value for value in values if self.allows(name, value))
            for name, values in only.items()
        }
        return Space(self.limits | kept, self.extra_rules) if all(kept.values()) else None

    def allows(self, name: str, value: object) -> bool:
        return (
            value in self.limits[name] if name in self.limits else name in (*OPTIONS, "seed") or value is None
        )

    def simplest(self, name: str) -> Any:
        """The neutral value if it is allowed."""
        return DEFAULTS.get(name) if DEFAULTS.get(name) in self.options[name] else self.options[name][0]

    def reaches(self, name: str, value: object) -> bool:
        """Whether some valid case has this value."""
        return self.nearest_valid(PLAIN_SIZES | {name: value}, [name]) is not None

    def why_unsupported(self, case: Case) -> str | None:
        """Why the case is not in this space. Another target's knobs are no reason."""
        values = flatten(case)
        for name, limit in self.limits.items():
            if name in values and values[name] not in limit:
                return f"it does not take {name}={values[name]}"
        return next((rule.message for rule in self.extra_rules if not rule.holds(values)), None)

    def nearest_valid(self, wish: Mapping[str, Any], keep: Collection[str] = ()) -> Case | None:
        """The valid case nearest to the wish, with the fields in `keep` just as wished, if one is found."""
        if not all(self.allows(name, wish.get(name, DEFAULTS.get(name))) for name in keep):
            return None
        values = {"seed": wish.get("seed", 0)}
        for name in (*SIZES, *self.options):
            wished = wish.get(name, DEFAULTS.get(name))
            values[name] = wished if self.allows(name, wished) else next(self._candidates(name, wished), None)
        if any(values[name] is None for name in SIZES):
            return None
        fixed = {name for name, limit in self.limits.items() if isinstance(limit, tuple) and len(limit) == 1}
        self._fit_format(values, fixed.union(keep))
        settled = self._repair(values, frozenset(fixed.union(keep)), count())
        return None if settled is None else unflatten(settled)

    def _fit_format(self, values: Values, locked: Collection[str]) -> None:
        """What a format cannot hold is mended first. Left to the search, it would use up its steps."""
        row = FORMATS[values["format"]]
        for name in (name for name in FORMAT_OPTIONS if name not in locked):
            held = [value for value in getattr(row, name) if self.allows(name, value)]
            values[name] = values[name] if values[name] in held or not held else held[0]
        if "group_size" not in locked and values["weight_scales"] in ("group", "block"):
            values["group_size"] = values["group_size"] or next(
                filter(None, self.options["group_size"]), None
            )

    def _repair(self, values: Values, locked: frozenset[str], steps: Iterator[int]) -> Values | None:
        """Mend the first broken rule by changing its least important field, which is then locked."""
        broken = next((rule for rule in self._rules if not rule.holds(values)), None)
        if broken is None:
            return values
        free = sorted(set(broken.fields) - locked, key=PRIORITY.index, reverse=True)
        for gently in (True, False):  # gently: without breaking a rule that only a weightier field can mend
            for name in free:
                standing = locked.union(PRIORITY[: PRIORITY.index(name) + 1] if gently else [name])
                rules = [broken, *(rule for rule in self._rules_of[name] if standing.issuperset(rule.fields))]
                for mended in islice(self._mendings(values, name, rules), 2 if name in SIZES else None):
                    if next(steps) > _MOST_REPAIRS:
                        return None
                    if settled := self._repair(mended, locked | {name}, steps):
                        return settled
        return None

    def _mendings(self, values: Values, name: str, rules: list[Rule]) -> Iterator[Values]:
        trial = dict(values)
        for candidate in self._candidates(name, values[name]):
            trial[name] = candidate
            if all(rule.holds(trial) for rule in rules):
                yield dict(trial)

    def _candidates(self, name: str, near: Any) -> Iterator[Any]:
        if name not in SIZES:
            return iter(dict.fromkeys([self.simplest(name), *self.options[name]]))
        limit = self.limits[name]
        if isinstance(limit, tuple):
            return iter(sorted(limit, key=lambda size: abs(size - near)))
        start = min(max(near, limit.low), limit.high) // limit.multiple
        around = (
            (start + side * step) * limit.multiple
            for step in range(_SIZE_REACH)
            for side in (1, -1)[: step + 1]
        )
        return (size for size in around if size in limit)
