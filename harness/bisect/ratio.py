"""How much slower one thing is than another, from samples taken in turn."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic

from moehunt.harness.bench.interval import median_interval

Sampler = Callable[[], float]  # microseconds

_PAIRS = (16, 32, 64, 128, 256, 512)  # the interval is looked at only at these counts
_RISK = 0.001  # that the truth is beyond one end of one interval; six looks at both ends make about 1%
_LONGEST_SECONDS = 120  # after which the count is not doubled again


@dataclass(frozen=True)
class Ratio:
    """The median of candidate over baseline, less 1: 0.1 is 10% slower."""

    median: float
    low: float
    high: float
    pairs: int
    baseline: float  # the median time of each
    candidate: float

    def __str__(self) -> str:
        return f"{self.median:+.1%} ({self.low:+.1%} to {self.high:+.1%}, {self.pairs} pairs)"


def measure(baseline: Sampler, candidate: Sampler, is_decided: Callable[[Ratio], bool]) -> Ratio:
    """Drift hits both of a pair alike, and they take turns at going first."""
    pairs: list[tuple[float, float]] = []
    started = monotonic()
    for count in _PAIRS:
        while len(pairs) < count:
            pairs += [(baseline(), candidate()), (candidate(), baseline())[::-1]]
        ratio = _ratio(pairs)
        if is_decided(ratio) or monotonic() - started > _LONGEST_SECONDS:
            break
    return ratio


def _ratio(pairs: Sequence[tuple[float, float]]) -> Ratio:
    changes = median_interval((after / before - 1 for before, after in pairs), _RISK)
    baseline, candidate = map(statistics.median, zip(*pairs, strict=True))
    return Ratio(*changes, len(pairs), baseline, candidate)
