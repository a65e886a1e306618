"""Timing the runners of one cell in turn, so that all of them meet the same clocks and temperature."""

import random
from collections.abc import Iterator, Sequence
from statistics import median
from time import monotonic

from moehunt.harness.bench.clock import Loop
from moehunt.harness.bench.heat import Runner

_SECONDS = 0.4
_WARM_ROUNDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 2, 9, 101
_EAGER_SAMPLES = 3


def rounds(runners: Sequence[Runner]) -> Iterator[tuple[Runner, bool]]:
    """Whose turn it is, and whether the sample counts. Each round has another order."""
    order, started = random.Random(0), monotonic()
    for done in range(-_WARM_ROUNDS, _MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and monotonic() - started > _SECONDS:
            return
        for runner in order.sample(runners, len(runners)):
            yield runner, done >= 0


def eager_time(runner: Runner) -> float:
    """Calls from Python one after another, without a graph."""
    with runner.contender.watch("timing"):
        loop = Loop(runner.calls)
        return median(loop.sample() for _ in range(_EAGER_SAMPLES))
