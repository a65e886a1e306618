"""Learning what a target takes from what it refuses, so that one without a `supports` is still hunted."""

import math
import random
from collections import Counter, deque

from moehunt.cases.case import Case
from moehunt.cases.fields import Values, flatten
from moehunt.cases.formats.table import FORMAT_OPTIONS
from moehunt.cases.search.space import Space
from moehunt.cases.search.strategies import in_format

_WEIGHTS = ("format", "group_size", *FORMAT_OPTIONS)  # they make sense together
_ROUND = {"tokens": 16, "experts": 8, "top_k": 2, "hidden": 128, "intermediate": 128}
_REMEMBERED = 8  # accepted cases of each format


class Steering:
    def __init__(self, space: Space) -> None:
        self._space = space
        self._donors: dict[str, deque[Values]] = {}
        self._taken: set[tuple[str, object]] = set()
        self._tried: Counter[tuple[str, object]] = Counter()
        self._chance = random.Random(0)

    def taken(self, case: Case) -> None:
        values = flatten(case)
        self._donors.setdefault(case.format, deque(maxlen=_REMEMBERED)).append(values)
        self._taken |= {_trait(*each) for each in values.items()}

    def nearer(self, refused: Case, refusals: int) -> Case | None:
        """The case with values from one that was accepted: the more refusals led here, the more of them."""
        values, chance = flatten(refused), self._chance
        if not self._donors:
            kept = (*_WEIGHTS, "family") if refusals == 1 else ("format",) if refusals == 2 else ()
            return self._space.nearest_valid(
                _ROUND | {name: values[name] for name in (*kept, "dtype", "seed")}
            )
        doubtful = [name for name, value in values.items() if _trait(name, value) not in self._taken]
        tries = {name: self._tried[_trait(name, values[name])] for name in doubtful}
        blamed = next((name for name in ("family", "format") if name in doubtful), None)  # the usual reasons
        likeliest = [name for name in doubtful if name == blamed or tries[name]]
        if blamed == "format":
            self._tried["format", refused.format] += 1
        if not doubtful:  # it refuses a combination
            replaced = [name for name in values if name != "seed" and chance.random() < 0.5]
        elif refusals < 3 and likeliest and chance.random() < 0.8:
            replaced = likeliest
        elif refusals < 3:  # one doubtful value stays, to learn about it
            tested = min(doubtful, key=lambda name: (tries[name], chance.random()))
            self._tried[_trait(tested, values[tested])] += 1
            replaced = [
                name for name in doubtful if name not in (_WEIGHTS if tested == "format" else [tested])
            ]
        else:
            replaced = doubtful
        donor = chance.choice(self._donors.get(refused.format) or chance.choice(list(self._donors.values())))
        replaced = [*replaced, *_WEIGHTS] if "format" in replaced else replaced
        wish = values | {name: donor.get(name) for name in replaced}
        if "format" in replaced and refusals == 1:
            wish = in_format(self._space, wish, {}, chance.choice)
        return self._space.nearest_valid(wish)


def _trait(name: str, value: object) -> tuple[str, object]:
    """Kernels refuse a width for its divisors, and a count for its size."""
    if name == "seed":
        return name, None
    if isinstance(value, int) and name in ("hidden", "intermediate"):
        return name, math.gcd(value, 128)
    if isinstance(value, int) and name in ("tokens", "experts", "top_k"):
        return name, (value.bit_length(), value.bit_count() == 1)
    return name, value
