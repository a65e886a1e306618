"""Comparisons of timings: a target with its peers, and a run with an earlier one."""

from collections.abc import Iterable, Sequence

from moehunt.cases.benchmarks import CellName
from moehunt.reports.records.timings import Timing

# Runs vary more than the confidence intervals within a run suggest, so a smaller change is never a slowdown.
MIN_SLOWDOWN = 0.03


def leads(timings: Iterable[Timing], target: str) -> dict[CellName, float]:
    """For each config in `timings` that has both: the fastest peer's time over that of `target`."""
    timed = [each for each in timings if each.outcome == "timed" and each.median > 0]
    best: dict[CellName, float] = {}
    for each in timed:
        if each.target != target:
            best[each.cell] = min(each.median, best.get(each.cell, each.median))
    return {
        each.cell: best[each.cell] / each.median
        for each in timed
        if each.target == target and each.cell in best
    }


def hold_against(timings: Sequence[Timing], earlier: Sequence[Timing]) -> None:
    """Sets `before` and `slower` on each of `timings` whose target, config and routing are in `earlier`."""
    known = {(each.target, each.cell): each for each in earlier if each.outcome == "timed"}
    for timing in timings:
        old = known.get((timing.target, timing.cell))
        if old is not None and timing.outcome == "timed" and timing.case.routing == old.case.routing:
            timing.before = old.median
            timing.slower = timing.low > old.high and timing.median > old.median * (1 + MIN_SLOWDOWN)


def change(timing: Timing) -> float | None:
    """The relative change in time since the earlier run, if it was compared with one."""
    return None if timing.before is None else timing.median / timing.before - 1
