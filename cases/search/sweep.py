"""The sweep: cases that take every value, every path and every pair of values that a space has."""

import random
from collections.abc import Iterator
from itertools import combinations, islice, product
from typing import Any

from moehunt.cases.case import SIZES, Case
from moehunt.cases.fields import Values, flatten
from moehunt.cases.formats.table import FORMAT_OPTIONS, FORMATS
from moehunt.cases.search.space import PLAIN_SIZES, Space
from moehunt.cases.search.strategies import in_format

Goal = tuple[tuple[str, Any], ...]

# Run in full. All other combinations are covered pair by pair.
PATH = ("format", "input_quant", "dtype", "out_dtype")
# These choose a kernel or a loader's branch, so they come first.
_BRANCHES = (
    ("format", "weight_bits", "input_quant"),
    ("format", "weight_bits", "zero_points", "act_order"),
    ("format", "weight_scales", "dtype"),
    ("format", "act_order", "tp_size"),
    ("format", "act_order", "joint_order"),
    ("input_quant", "group_size"),
)
_PRODUCTS = (
    ("format", "input_quant", "dtype"),
    ("routing", "dtype", "logits_dtype"),
    ("scoring_func", "renormalize", "e_score_correction_bias"),
    ("format", "weight_bits", "weight_scales", "input_quant"),
    ("format", "routing", "dtype"),
)
# Too rare to leave to chance. The first size of each is its point; the others keep it cheap.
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
_PACKED, _LOOK_AHEAD = 4, 150  # open goals that are tried along with each one, and how far they are sought


class Sweep:
    def __init__(self, space: Space, wishes: Iterator[Values], seed: int) -> None:
        self._space, self._wishes, self._random = space, wishes, random.Random(seed)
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
        self._fields = {tuple(name for name, _ in goal) for goal in self._unjudged}

    @property
    def open_goals(self) -> int:
        return len(self._unjudged)

    def judged(self, case: Case) -> None:
        if self._unjudged:
            self._strike(case, self._unjudged)

    def round(self) -> Iterator[Case]:
        """Cases for the goals that no judged case has met. A later round retries what was refused."""
        untried = dict(self._unjudged)
        while untried:
            goal = next(iter(untried))
            del untried[goal]
            if not self._is_possible(goal):
                self._unjudged.pop(goal, None)
                continue
            wish, keep = next(self._wishes), dict(goal)
            wish |= {"damage": None, "tokens": wish["tokens"] or 1}  # they would leave nothing to judge
            case = self._settle(wish, keep) or self._settle({}, keep)
            fitting = (dict(other) for other in islice(untried, _LOOK_AHEAD) if _can_join(keep, other))
            for other in islice(fitting, _PACKED):
                if fuller := self._settle(wish, keep | other):
                    case = fuller
                    keep |= other
            assert case is not None
            self._strike(case, untried)
            yield case

    def _goals(self, fields: tuple[str, ...]) -> list[Goal]:
        combined = (
            dict(zip(fields, values, strict=True))
            for values in product(*(self._space.options[name] for name in fields))
        )
        return [tuple(goal.items()) for goal in combined if _is_plausible(goal)]

    def _is_possible(self, goal: Goal) -> bool:
        return self._settle({}, dict(goal)) is not None

    def _settle(self, wish: Values, keep: Values) -> Case | None:
        edge = next((PLAIN_SIZES | edge for edge in _EDGES if next(iter(edge.items())) in keep.items()), {})
        if wish and "format" in keep:
            wish = in_format(self._space, wish, keep, random.Random(wish["seed"]).choice)
        return self._space.nearest_valid(PLAIN_SIZES | wish | edge | keep, keep)

    def _strike(self, case: Case, goals: dict[Goal, None]) -> None:
        values = flatten(case)
        empty = "damage" if case.damage else "tokens" if not case.tokens else None  # it shows nothing else
        for fields in (fields for fields in self._fields if empty is None or empty in fields):
            goals.pop(tuple((name, values.get(name)) for name in fields), None)


def _can_join(keep: Values, other: Goal) -> bool:
    agrees = all(keep.get(name, value) == value and name not in (*SIZES, "damage") for name, value in other)
    return agrees and not keep.get("damage") and keep.get("tokens") != 0 and _is_plausible(keep | dict(other))


def _is_plausible(goal: Values) -> bool:
    """A quick way to drop most of what no case can meet, and what only repeats another goal."""
    if goal.get("out_dtype") is not None and goal["out_dtype"] == goal.get("dtype"):
        return False
    row = FORMATS.get(goal.get("format", ""))
    return row is None or all(goal[name] in getattr(row, name) for name in goal.keys() & FORMAT_OPTIONS)
