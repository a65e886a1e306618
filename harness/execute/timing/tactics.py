"""The search for a peer's fastest tactic, among those that its own autotuner would try.

A library's autotuner would run beside the other workers' judging, and choose by noise.
"""

from collections.abc import Callable, Iterator, Sequence

from moehunt.harness.adapters.autotuning import Family, Tactic


def covering(families: Sequence[Family]) -> Iterator[Tactic]:
    """The fewest tactics that hold every configuration of every kernel, so that all get compiled."""
    for family in families:
        for at in range(max(map(len, family))):
            yield tuple(configs[min(at, len(configs) - 1)] for configs in family)


def fastest(families: Sequence[Family], time_of: Callable[[Tactic], float]) -> Tactic:
    """Tunes a family's kernels in turn, each with the others at their best so far. Their times add up."""
    winners = []
    for family in families:
        best = tuple(configs[0] for configs in family)
        least = time_of(best)
        for kernel, configs in enumerate(family):
            for config in configs[1:]:
                tactic = (*best[:kernel], config, *best[kernel + 1 :])
                if (time := time_of(tactic)) < least:
                    best, least = tactic, time
        winners.append((least, best))
    return min(winners, key=lambda each: each[0])[1]
