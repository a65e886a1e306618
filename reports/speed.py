"""Timings against each other: a target against its rivals, and a run against an earlier one."""

from collections.abc import Iterable, Sequence

from moehunt.reports.records.timings import CellName, Timing

# Runs differ by more than one run's intervals say, so a smaller change is no slowdown, however sure it looks.
LEAST_CHANGE = 0.03


def leads(timings: Iterable[Timing], target: str) -> dict[CellName, float]:
    """The best other target's time over this one's, in each cell that has both."""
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
    """Set `before` and `slower`, wherever the same target was timed on the same work."""
    known = {(each.target, each.cell): each for each in earlier if each.outcome == "timed"}
    for timing in timings:
        old = known.get((timing.target, timing.cell))
        if old is not None and timing.outcome == "timed" and timing.case.routing == old.case.routing:
            timing.before = old.median
            timing.slower = timing.low > old.high and timing.median > old.median * (1 + LEAST_CHANGE)


def change(timing: Timing) -> float | None:
    return None if timing.before is None else timing.median / timing.before - 1
