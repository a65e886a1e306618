"""Comparisons of timings: a target with its peers, and a run with an earlier one."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from msgspec.structs import replace

from moehunt.cases.benchmarks import CellName
from moehunt.reports.records.timings import Timing

# Runs vary more than the confidence intervals within a run suggest, so a smaller change is never a slowdown.
MIN_SLOWDOWN = 0.03
_BUILT_IN = {"triton", "triton-function"}  # two ways to call the same kernels, so neither is the other's peer


def is_peer(other: str, target: str) -> bool:
    return other != target and not {other, target} <= _BUILT_IN


def fastest_peers(timings: Iterable[Timing], target: str) -> dict[CellName, Timing]:
    timed = (each for each in timings if _has_time(each) and is_peer(each.target, target))
    return {each.cell: each for each in sorted(timed, key=lambda each: -each.median)}


def leads(timings: Collection[Timing], target: str) -> dict[CellName, float]:
    """For each config in `timings` that has both: the fastest peer's time over that of `target`."""
    best = fastest_peers(timings, target)
    own = (each for each in timings if each.target == target and _has_time(each))
    return {each.cell: best[each.cell].median / each.median for each in own if each.cell in best}


def under_load(timings: Collection[Timing]) -> list[Timing]:
    """With the sustained times as the medians. A config that lacks one is left out: it may be the best."""
    partial = {each.cell for each in timings if each.outcome == "timed" and not each.sustained}
    whole = {each.cell for each in timings if each.sustained} - partial
    return [
        replace(each, median=each.sustained or 0, before=None, slower=False)
        for each in timings
        if each.cell in whole
    ]


class FormatLead(NamedTuple):
    """The target's lead on the configs of one format and op."""

    name: str
    configs: int
    mean: float  # geometric
    worst: float
    worst_config: CellName
    worst_peer: str
    sustained: float | None  # the mean under sustained load, if all of the configs have that


def format_leads(timings: Collection[Timing], target: str) -> Iterator[FormatLead]:
    rested, loaded = leads(timings, target), leads(under_load(timings), target)
    peers = fastest_peers(timings, target)
    for op, format in dict.fromkeys((cell.work, cell.format) for cell in rested):
        cells = [cell for cell in rested if (cell.work, cell.format) == (op, format)]
        worst = min(cells, key=rested.__getitem__)
        yield FormatLead(
            format if op == "layer" else f"{op} in {format}",
            len(cells),
            geometric_mean(rested[cell] for cell in cells),
            rested[worst],
            worst,
            peers[worst].target,
            geometric_mean(loaded[cell] for cell in cells) if loaded.keys() >= set(cells) else None,
        )


def _has_time(timing: Timing) -> bool:
    return timing.outcome == "timed" and timing.median > 0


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
