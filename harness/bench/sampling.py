"""The order in which targets are sampled, and the confidence interval of their median."""

import math
import random
import statistics
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from time import monotonic

_SECONDS = 0.4
_WARMUP_ROUNDS, _MIN_ROUNDS, _MAX_ROUNDS = 2, 9, 101


def interleaved(targets: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """The target to sample next, and whether that sample counts.

    Each round has another order, so that all targets meet the same clocks and temperature.
    """
    order, started = random.Random(0), monotonic()
    for done in range(-_WARMUP_ROUNDS, _MAX_ROUNDS):
        if done >= _MIN_ROUNDS and monotonic() - started > _SECONDS:
            return
        for target in order.sample(targets, len(targets)):
            yield target, done >= 0


def median_interval(samples: Iterable[float], risk: float = 0.025) -> tuple[float, float, float]:
    """The median, and two of the samples that the true one lies beyond with at most `risk` each.

    This is the sign test's interval: it assumes no distribution, and one stalled sample does not move it.
    With too few samples for that risk, it is their range.
    """
    ordered = sorted(samples)
    count = len(ordered)
    tails = accumulate(math.comb(count, each) / 2**count for each in range(count))
    outside = max(0, sum(tail <= risk for tail in tails) - 1)
    return statistics.median(ordered), ordered[outside], ordered[-1 - outside]
