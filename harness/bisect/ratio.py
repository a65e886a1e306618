"""How much slower one thing is than another, from samples taken in turn."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from time import monotonic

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
    """The sign test's interval, which assumes no distribution and shrugs off a stalled sample."""
    changes, count = sorted(after / before - 1 for before, after in pairs), len(pairs)
    tails = accumulate(math.comb(count, each) / 2**count for each in range(count))
    outside = sum(tail <= _RISK for tail in tails) - 1
    baseline, candidate = map(statistics.median, zip(*pairs, strict=True))
    return Ratio(
        statistics.median(changes), changes[outside], changes[-1 - outside], count, baseline, candidate
    )
