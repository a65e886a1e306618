"""Learns from refusals what a target supports, so that one without `supports` can still be hunted."""

import math
import random
from collections import Counter, deque

from moehunt.cases.case import Case
from moehunt.cases.fields import TRAINING, Values, flatten
from moehunt.cases.formats.table import FORMAT_OPTIONS
from moehunt.cases.search.production import Device, production_sizes, retry_at_same_size
from moehunt.cases.search.space import Space
from moehunt.cases.search.strategies import fit_to_format
from moehunt.harness.hunt.schedule.paths import PREFERRED_DTYPES

_FORMAT_FIELDS = ("format", "group_size", *FORMAT_OPTIONS)  # only valid together, so replaced together
_ROUND_SIZES = {"tokens": 16, "experts": 8, "top_k": 2, "hidden": 128, "intermediate": 128}
_REMEMBERED = 8  # accepted cases of each format


class Steering:
    """Turns a refused case into a similar one of `space` that the target is more likely to accept."""

    def __init__(self, space: Space, *, interpreted: bool = False) -> None:
        self._device: Device = "interpreter" if interpreted else "cpu"
        self._space = space
        self._accepted: dict[str, deque[Values]] = {}
        self._narrowest: dict[str, Case] = {}  # the accepted case of each format that is cheapest to enlarge
        self._accepted_traits: set[tuple[str, object]] = set()
        self._tried: Counter[tuple[str, object]] = Counter()
        self._rng = random.Random(0)

    def taken(self, case: Case) -> None:
        """Records that the target accepted `case`."""
        values = flatten(case)
        self._accepted.setdefault(case.format, deque(maxlen=_REMEMBERED)).append(values)
        self._accepted_traits |= {_trait(*each) for each in values.items()}
        if case.tokens:
            self._narrowest[case.format] = min(self._narrowest.get(case.format, case), case, key=_width)

    def nearer(self, refused: Case, refusals: int) -> Case | None:
        """`refused`, with values from an accepted case: more of them after more `refusals` in a row."""
        values, rng = flatten(refused), self._rng
        unproven = [
            name for name, value in values.items() if _trait(name, value) not in self._accepted_traits
        ]
        if production_sizes(refused):
            example_case = self._narrow_example(refused.format, refusals)
            return example_case and retry_at_same_size(
                self._space, refused, refusals, flatten(example_case), unproven, self._device
            )
        if not self._accepted:
            kept = (*_FORMAT_FIELDS, "family") if refusals == 1 else ("format",) if refusals == 2 else ()
            return self._space.nearest_valid(
                _ROUND_SIZES | {name: values[name] for name in (*kept, "dtype", "seed")}
            )
        tries = {name: self._tried[_trait(name, values[name])] for name in unproven}
        suspect = next((name for name in ("family", "format") if name in unproven), None)  # the usual causes
        likeliest = [name for name in unproven if name == suspect or tries[name]]
        if suspect == "format":
            self._tried["format", refused.format] += 1
        if not unproven:  # it refuses a combination
            constant = ("seed", *(() if refused.backward else TRAINING))
            replaced = [name for name in values if name not in constant and rng.random() < 0.5]
        elif refusals < 3 and likeliest and rng.random() < 0.8:
            replaced = likeliest
        elif refusals < 3:  # one unproven value stays, to learn about it
            tested = min(unproven, key=lambda name: (tries[name], rng.random()))
            self._tried[_trait(tested, values[tested])] += 1
            replaced = [
                name for name in unproven if name not in (_FORMAT_FIELDS if tested == "format" else [tested])
            ]
        else:
            replaced = unproven
        example = rng.choice(self._accepted.get(refused.format) or rng.choice(list(self._accepted.values())))
        replaced = [*replaced, *_FORMAT_FIELDS] if "format" in replaced else replaced
        partial = values | {name: example.get(name) for name in replaced}
        if "format" in replaced and refusals == 1:
            partial = fit_to_format(self._space, partial, {}, rng.choice)
        return self._space.nearest_valid(partial)

    def in_accepted_dtype(self, refused: Case) -> Case | None:
        """`refused` with only its dtype changed, if the target has accepted another and never this one."""
        accepted = [each for each in PREFERRED_DTYPES if ("dtype", each) in self._accepted_traits]
        if not accepted or refused.dtype in accepted:
            return None
        kept = {"dtype": accepted[0], "tokens": refused.tokens, "format": refused.format}
        return self._space.nearest_valid(flatten(refused) | kept, kept)

    def _narrow_example(self, format: str, refusals: int) -> Case | None:
        """An accepted case, if possible of this `format`. Before there is one, a guess with round sizes."""
        if self._narrowest:
            return self._narrowest.get(format) or min(self._narrowest.values(), key=_width)
        dtype = PREFERRED_DTYPES[(refusals - 1) % len(PREFERRED_DTYPES)]
        return self._space.nearest_valid(_ROUND_SIZES | {"dtype": dtype})


def _width(case: Case) -> tuple[bool, int]:
    """Orders cases by their widths. Those too narrow to show much come last."""
    return min(case.hidden, case.intermediate) < 4, case.hidden * case.intermediate


def _trait(name: str, value: object) -> tuple[str, object]:
    """What about a value could cause a refusal: a width's divisors, a count's magnitude, or the value."""
    if name == "seed":
        return name, None
    if isinstance(value, int) and name in ("hidden", "intermediate"):
        return name, math.gcd(value, 128)
    if isinstance(value, int) and name in ("tokens", "experts", "top_k"):
        return name, (value.bit_length(), value.bit_count() == 1)
    return name, value
