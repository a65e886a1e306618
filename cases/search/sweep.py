"""The sweep: cases that together cover every value, every code path and every pair of values of a space."""

import random
from collections.abc import Iterator
from itertools import combinations, islice, product
from typing import Any

from moehunt.cases.case import SIZES, Case
from moehunt.cases.fields import Values, flatten
from moehunt.cases.formats.table import FORMAT_OPTIONS, FORMATS
from moehunt.cases.search.space import PLAIN_SIZES, Space
from moehunt.cases.search.strategies import fit_to_format

Goal = tuple[tuple[str, Any], ...]  # (field, value) pairs that one case must have together

# Every combination of these is run. Combinations of other fields are covered pair by pair.
PATH = ("format", "input_quant", "dtype", "out_dtype")
# These choose a kernel or a loader's branch, so they come first.
_BRANCHES = (
    ("format", "weight_bits", "input_quant"),
    ("format", "weight_bits", "zero_points", "act_order"),
    ("format", "weight_scales", "dtype"),
    ("format", "act_order", "tp_size"),
    ("format", "act_order", "joint_order"),
    ("input_quant", "group_size"),
    ("format", "weight_values"),
)
_PRODUCTS = (
    ("format", "input_quant", "dtype"),
    ("routing", "dtype", "logits_dtype"),
    ("scoring_func", "renormalize", "e_score_correction_bias"),
    ("format", "weight_bits", "weight_scales", "input_quant"),
    ("format", "routing", "dtype"),
    ("input_quant", "hidden_values"),
)
# Sizes that are drawn too rarely. The first of each is the goal; the others keep the case cheap.
_EDGES: tuple[Values, ...] = (
    {"tokens": 0},
    {"tokens": 1},
    {"tokens": 300, "experts": 2},
    {"experts": 1, "top_k": 1},
    {"experts": 257, "tokens": 3},
    {"experts": 1024, "tokens": 2},
    {"top_k": 7, "experts": 7},
    {"hidden": 512, "experts": 2},  # a narrow accumulator needs K >= 256 to show
    {"intermediate": 512, "experts": 2},
)
_GOALS_JOINED = 4  # more open goals that each case tries to meet
_LOOK_AHEAD = 150  # how many open goals are searched for those


class Sweep:
    """Yields cases for a space's goals. A goal stays open until a case that meets it has been judged.

    Args:
        space: The cases that the target supports.
        partials: Random partial cases, which fill the fields that a goal leaves free.
        seed: Shuffles the goals.
    """

    def __init__(self, space: Space, partials: Iterator[Values], seed: int) -> None:
        self._space, self._partials, self._random = space, partials, random.Random(seed)
        options = space.options
        varied = [name for name, values in options.items() if len(values) > 1]
        edges = [next(iter(edge.items())) for edge in _EDGES]
        stages: list[list[Goal]] = [
            [(edge,) for edge in edges] + [((name, value),) for name in varied for value in options[name]],
            [
                (edge, (name, value))
                for edge in edges
                for name in ("dtype", "routing")
                for value in options[name]
            ],
            [goal for fields in _BRANCHES for goal in self._goals(fields)],
            [
                goal
                for fields in (*_PRODUCTS, *(("format", name) for name in varied))
                for goal in self._goals(fields)
            ],
            self._goals(PATH),
            [goal for fields in combinations(varied, 2) for goal in self._goals(fields)],
        ]
        for stage in stages:
            self._random.shuffle(stage)
        self._unjudged = {goal: None for stage in stages for goal in stage}
        self._has_begun = False
        self._fields = {tuple(name for name, _ in goal) for goal in self._unjudged}

    @property
    def open_goals(self) -> int:
        return len(self._unjudged)

    def judged(self, case: Case) -> None:
        """Closes the goals that `case` meets. The first round does not depend on what ran before it."""
        if self._has_begun and self._unjudged:
            self._remove_met(case, self._unjudged)

    def round(self) -> Iterator[Case]:
        """One pass over the open goals. A later round retries those whose case the target refused."""
        self._has_begun, untried = True, dict(self._unjudged)
        while untried:
            goal = next(iter(untried))
            del untried[goal]
            if not self._is_possible(goal):
                self._unjudged.pop(goal, None)
                continue
            partial, keep = next(self._partials), dict(goal)
            partial |= {"damage": None, "tokens": partial["tokens"] or 1}  # they would leave nothing to judge
            case = self._case_with(partial, keep) or self._case_with({}, keep)
            joinable = (dict(other) for other in islice(untried, _LOOK_AHEAD) if _can_join(keep, other))
            for other in islice(joinable, _GOALS_JOINED):
                if joined := self._case_with(partial, keep | other):
                    case = joined
                    keep |= other
            assert case is not None
            self._remove_met(case, untried)
            yield case

    def _goals(self, fields: tuple[str, ...]) -> list[Goal]:
        combined = (
            dict(zip(fields, values, strict=True))
            for values in product(*(self._space.options[name] for name in fields))
        )
        return [tuple(goal.items()) for goal in combined if _is_plausible(goal)]

    def _is_possible(self, goal: Goal) -> bool:
        return self._case_with({}, dict(goal)) is not None

    def _case_with(self, partial: Values, keep: Values) -> Case | None:
        """The valid case nearest to `partial` that has the values in `keep`."""
        edge = next((PLAIN_SIZES | edge for edge in _EDGES if next(iter(edge.items())) in keep.items()), {})
        if partial and "format" in keep:
            partial = fit_to_format(self._space, partial, keep, random.Random(partial["seed"]).choice)
        return self._space.nearest_valid(PLAIN_SIZES | partial | edge | keep, keep)

    def _remove_met(self, case: Case, goals: dict[Goal, None]) -> None:
        values = flatten(case)
        # A corrupt checkpoint or an empty batch computes nothing, so it meets only goals on that field.
        empty = "damage" if case.damage else "tokens" if not case.tokens else None
        for fields in (fields for fields in self._fields if empty is None or empty in fields):
            goals.pop(tuple((name, values.get(name)) for name in fields), None)


class ShardedSweep(Sweep):
    """Every shard computes the same first round and runs its part. It retries only the goals of that part.

    This one is number `index`, from 0, of `count` shards.
    """

    def __init__(self, space: Space, partials: Iterator[Values], seed: int, index: int, count: int) -> None:
        super().__init__(space, partials, seed)
        self._index, self._count = index, count

    def round(self) -> Iterator[Case]:
        if self._has_begun:
            yield from super().round()
            return
        unclaimed = dict(self._unjudged)
        for turn, case in enumerate(super().round()):
            before = set(unclaimed)
            self._remove_met(case, unclaimed)
            if turn % self._count == self._index:
                yield case
            else:
                for goal in before.difference(unclaimed):
                    self._unjudged.pop(goal, None)


def _can_join(keep: Values, other: Goal) -> bool:
    """Whether one case could meet the goal `other` as well as `keep`."""
    agrees = all(keep.get(name, value) == value and name not in (*SIZES, "damage") for name, value in other)
    return agrees and not keep.get("damage") and keep.get("tokens") != 0 and _is_plausible(keep | dict(other))


def _is_plausible(goal: Values) -> bool:
    """A cheap filter for goals that no case can meet, or that only repeat another goal."""
    if goal.get("out_dtype") is not None and goal["out_dtype"] == goal.get("dtype"):
        return False
    row = FORMATS.get(goal.get("format", ""))
    return row is None or all(goal[name] in getattr(row, name) for name in goal.keys() & FORMAT_OPTIONS)
