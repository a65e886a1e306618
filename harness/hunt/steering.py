"""Learning what a target takes from what it refuses, so that one without a `supports` is still hunted."""

import math
import random
from collections import Counter, deque

from moehunt.cases.case import Case
from moehunt.cases.dimensions import Values, flatten
from moehunt.cases.space import Space

_WEIGHTS = ("format", "weight_bits", "weight_scales", "group_size", "input_quant")  # they make sense together
_ROUND = {"tokens": 16, "experts": 8, "top_k": 2, "hidden": 128, "intermediate": 128}
_REMEMBERED = 32


class Steering:
    def __init__(self, space: Space) -> None:
        self._space = space
        self._donors: deque[Values] = deque(maxlen=_REMEMBERED)
        self._taken: set[tuple[str, object]] = set()
        self._tried: Counter[tuple[str, object]] = Counter()

    def taken(self, case: Case) -> None:
        values = flatten(case)
        self._donors.append(values)
        self._taken |= {_trait(*each) for each in values.items()}

    def nearer(self, refused: Case, *, explore: bool) -> Case | None:
        """The case, with what no accepted case had replaced from one. If it is to `explore`, one such value stays."""
        values, chance = flatten(refused), random.Random(refused.seed + sum(self._tried.values()))
        if not self._donors:
            kept = (*_WEIGHTS, "family", "dtype", "seed") if explore else ("format", "dtype", "seed")
            return self._space.settle(_ROUND | {name: values[name] for name in kept})
        doubtful = [name for name, value in values.items() if _trait(name, value) not in self._taken]
        stays: tuple[str, ...] = ()
        if not doubtful:  # it refuses a combination
            doubtful = [name for name in values if name != "seed" and chance.random() < 0.5]
        elif explore:
            name = min(doubtful, key=lambda name: (self._tried[_trait(name, values[name])], chance.random()))
            self._tried[_trait(name, values[name])] += 1
            stays = _WEIGHTS if name == "format" else (name,)
        if set(doubtful) & set(_WEIGHTS) - set(stays):
            doubtful += _WEIGHTS
        donor = chance.choice(self._donors)
        return self._space.settle(
            values | {name: donor.get(name) for name in doubtful if name not in stays}, stays
        )


def _trait(name: str, value: object) -> tuple[str, object]:
    """Kernels refuse a width for its divisors, and a count for its size."""
    if name == "seed":
        return name, None
    if isinstance(value, int) and name in ("hidden", "intermediate"):
        return name, math.gcd(value, 128)
    if isinstance(value, int) and name in ("tokens", "experts", "top_k"):
        return name, (value.bit_length(), value.bit_count() == 1)
    return name, value
