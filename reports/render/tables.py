"""The tables that a run's page and the nightly page share."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pandas as pd
from msgspec.structs import replace

from moehunt.reports.records.run import PathResult
from moehunt.reports.records.timings import Timing
from moehunt.reports.speed import leads


class Layer(NamedTuple):
    """The cells that differ only in their number of tokens."""

    name: str
    targets: list[str]  # the first is the one under test
    rows: dict[int, dict[str, Timing]]  # by tokens, then by target

    def median(self, tokens: int, target: str) -> float | None:
        timing = self.rows[tokens].get(target)
        return timing.median if timing and timing.outcome == "timed" and timing.median > 0 else None

    @property
    def floors(self) -> list[float | None]:
        return [next((each.floor for each in row.values() if each.floor), None) for row in self.rows.values()]

    def lead(self, tokens: int) -> float | None:
        return next(iter(leads(self.rows[tokens].values(), self.targets[0]).values()), None)

    @property
    def mean_lead(self) -> float | None:
        known = list(filter(None, map(self.lead, self.rows)))
        return statistics.geometric_mean(known) if known else None

    @property
    def untimed(self) -> list[str]:
        every = (each for row in self.rows.values() for each in row.values())
        return list(
            dict.fromkeys(f"{each.target} {each.outcome}: {each.reason}" for each in every if each.reason)
        )


def layers(timings: Sequence[Timing]) -> list[Layer]:
    """A cell that was measured several times gets the median of its times."""
    repeats: dict[str, dict[tuple[int, str], list[Timing]]] = defaultdict(lambda: defaultdict(list))
    for each in timings:
        repeats[layer_name(each.shape, each.format, each.routing)][each.tokens, each.target].append(each)
    targets, found = list(dict.fromkeys(each.target for each in timings)), []
    for name, cells in repeats.items():
        rows: dict[int, dict[str, Timing]] = {tokens: {} for tokens, _ in sorted(cells)}
        for (tokens, target), every in cells.items():
            times = [each.median for each in every if each.outcome == "timed"]
            rows[tokens][target] = replace(every[0], median=statistics.median(times or [0]))
        found.append(Layer(name, targets, rows))
    return found


def layer_name(shape: str, format: str, routing: str) -> str:
    return f"{shape}, {format}, {routing} routing"


def mean_error_ratios(nights: Iterable[Iterable[PathResult]]) -> pd.DataFrame:
    """The cases that passed, by night, format and dtype: how many, and their mean and worst share."""
    rows = [
        (
            night,
            f"{each.format} {each.input_quant or ''}".strip(),
            each.dtype,
            passed,
            passed * each.mean_error_ratio,
            each.max_error_ratio,
        )
        for night, paths in enumerate(nights)
        for each in paths
        if (passed := each.judged - each.failed) > 0
    ]
    frame = pd.DataFrame(rows, columns=["night", "weights", "dtype", "passed", "total", "worst"])
    merged = frame.groupby(["night", "weights", "dtype"], as_index=False).agg(
        {"passed": "sum", "total": "sum", "worst": "max"}
    )
    return merged.assign(mean=merged["total"] / merged["passed"])
