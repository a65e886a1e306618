"""A track's measurements as series: times, and shares of the error budget."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from moehunt.reports.history.nights import Track
from moehunt.reports.history.noise import Floats
from moehunt.reports.history.steps import ERROR, MOST_MEASUREMENTS, TIME, Signals
from moehunt.reports.records.timings import CellName
from moehunt.reports.render.tables import mean_error_ratios

_FEWEST_CASES = 8  # the mean of fewer says more about the seed than about the target


@dataclass(frozen=True)
class Series:
    track: Track

    @cached_property
    def _timings(self) -> pd.DataFrame:
        rows = [
            (night, timing.cell, timing.median, timing.share)
            for night, each in enumerate(self.track.nights)
            for run in each.runs
            for timing in run.timings
            if timing.target == self.track.target and timing.outcome == "timed" and 0 < timing.median < np.inf
        ]
        return pd.DataFrame(rows, columns=["night", "name", "median", "share"])

    @cached_property
    def _shares(self) -> pd.DataFrame:
        shares = mean_error_ratios(
            [[each for run in night.of("hunt") for each in run.paths] for night in self.track.nights]
        )
        return shares.assign(
            name=pd.Series(list(zip(shares["weights"], shares["dtype"], strict=True)), dtype=object)
        )

    @cached_property
    def cells(self) -> list[CellName]:
        """The rows of `times` and `cell_errors`."""
        return list(dict.fromkeys(self._timings["name"]))

    @cached_property
    def paths(self) -> list[tuple[str, str]]:
        """The rows of `path_errors` and `path_shares`: the weights' format, and the dtype."""
        return list(dict.fromkeys(self._shares["name"]))

    @cached_property
    def times(self) -> Signals:
        return Signals(self._samples(self._timings, self._timings["median"]), TIME)

    @cached_property
    def cell_errors(self) -> Signals:
        # A repeat has the same inputs, so it adds nothing.
        return Signals(self._samples(self._timings, self._timings["share"])[:, :, :1], ERROR)

    @cached_property
    def path_shares(self) -> Floats:
        return self._samples(self._shares, self._shares["mean"])[:, :, 0]

    @cached_property
    def path_errors(self) -> Signals:
        shares = self._shares
        return Signals(self._samples(shares, shares["mean"].where(shares["passed"] >= _FEWEST_CASES)), ERROR)

    def _samples(self, frame: pd.DataFrame, values: "pd.Series[float]") -> Floats:
        rows, names = pd.factorize(frame["name"])
        nights, numbers = frame["night"].to_numpy(int), values.to_numpy(float)
        repeats = frame.groupby([rows, nights]).cumcount().to_numpy(int)
        kept = (repeats < MOST_MEASUREMENTS) & (numbers > 0) & np.isfinite(numbers)
        samples = np.full((len(names), len(self.track.nights), repeats[kept].max(initial=0) + 1), np.nan)
        samples[rows[kept], nights[kept], repeats[kept]] = numbers[kept]
        return samples

    def suspects(self) -> list[CellName]:
        """The cells to measure once more tonight."""
        return [cell for row, cell in enumerate(self.cells) if self.times.is_suspect(row)]
