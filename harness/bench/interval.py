"""The median of some samples, and how sure it is."""

import math
import statistics
from collections.abc import Iterable
from itertools import accumulate


def median_interval(samples: Iterable[float], risk: float = 0.025) -> tuple[float, float, float]:
    """The median, and two of the samples that the true one lies beyond with at most `risk` each.

    This is the sign test's interval: it assumes no distribution, and shrugs off a stalled sample. Samples too
    few for that risk give their range.
    """
    ordered = sorted(samples)
    count = len(ordered)
    tails = accumulate(math.comb(count, each) / 2**count for each in range(count))
    outside = max(0, sum(tail <= risk for tail in tails) - 1)
    return statistics.median(ordered), ordered[outside], ordered[-1 - outside]
