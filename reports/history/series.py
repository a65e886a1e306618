"""A history's times and error ratios, as arrays with one column for each night."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from moehunt.cases.benchmarks import CellName
from moehunt.reports.history.nights import History
from moehunt.reports.history.steps import ERROR, MAX_MEASUREMENTS, TIME, Floats, StepDetector, row_medians
from moehunt.reports.records.timings import Timing
from moehunt.reports.render.tables import FormatAccuracy, accuracy_by_format
from moehunt.reports.speed import is_peer

_MIN_CASES = 8  # the mean of fewer says more about the seed than about the target


@dataclass(frozen=True)
class Series:
    """Each array is computed on first use, so make a new `Series` after adding a run to the history."""

    history: History

    @cached_property
    def configs(self) -> list[CellName]:
        """The benchmark configs on which the target was timed: the rows of `times` and `config_errors`."""
        return list(dict.fromkeys(timing.cell for _, timing in self._timings[self.history.target]))

    @cached_property
    def times(self) -> StepDetector:
        return StepDetector(self._time_samples(self.history.target), TIME)

    @cached_property
    def peer_times(self) -> dict[str, Floats]:
        """Those of `other_times` that are of peers."""
        return {name: times for name, times in self.other_times.items() if is_peer(name, self.history.target)}

    @cached_property
    def other_times(self) -> dict[str, Floats]:
        """For each target that was timed beside this one, [config, night]: the median of its times."""
        peers = [each for each in self._timings if each != self.history.target]
        samples = {peer: self._time_samples(peer) for peer in peers}
        return {
            peer: row_medians(each.reshape(-1, each.shape[2])).reshape(each.shape[:2])
            for peer, each in samples.items()
        }

    @cached_property
    def leads(self) -> Floats:
        """[config, night]: the fastest peer's time over the target's."""
        leads = np.full(self.times.counts.shape, np.nan)
        for times in self.peer_times.values():
            for row in range(len(self.configs)):
                leads[row] = np.fmin(leads[row], times[row] / self.times.values(row))
        return leads

    @cached_property
    def config_errors(self) -> StepDetector:
        ratios = [(each.cell, night, each.share) for night, each in self._timings[self.history.target]]
        # A repeat has the same inputs, so it adds nothing.
        return StepDetector(self._samples(self.configs, ratios)[:, :, :1], ERROR)

    @cached_property
    def formats(self) -> list[tuple[str, str]]:
        """Each (format, dtype) with a passing case: the rows of `format_means` and `format_errors`."""
        return list(dict.fromkeys((each.format, each.dtype) for _, each in self._accuracy))

    @cached_property
    def format_means(self) -> Floats:
        """[format, night]: the mean error ratio of the passing cases, however few they are."""
        return self._accuracy_samples(min_cases=1)[:, :, 0]

    @cached_property
    def format_errors(self) -> StepDetector:
        return StepDetector(self._accuracy_samples(min_cases=_MIN_CASES), ERROR)

    def configs_to_repeat(self) -> list[CellName]:
        """Those that may have become slower tonight, and need another measurement to tell."""
        return [config for row, config in enumerate(self.configs) if self.times.needs_repeat(row)]

    @cached_property
    def _timings(self) -> dict[str, list[tuple[int, Timing]]]:
        """By target: each valid timing, with the index of its night."""
        timings = defaultdict(list)
        for index, night in enumerate(self.history.nights):
            for each in night.timings:
                if each.outcome == "timed" and 0 < each.median < np.inf:
                    timings[each.target].append((index, each))
        return timings

    @cached_property
    def _accuracy(self) -> list[tuple[int, FormatAccuracy]]:
        return [
            (index, each)
            for index, night in enumerate(self.history.nights)
            for each in accuracy_by_format(night.forward_paths)
        ]

    def _time_samples(self, target: str) -> Floats:
        times = [(each.cell, night, each.median) for night, each in self._timings[target]]
        return self._samples(self.configs, times)

    def _accuracy_samples(self, *, min_cases: int) -> Floats:
        means = [
            ((each.format, each.dtype), night, each.mean)
            for night, each in self._accuracy
            if each.passed >= min_cases
        ]
        return self._samples(self.formats, means)

    def _samples(self, names: Sequence[Hashable], measured: Iterable[tuple[Hashable, int, float]]) -> Floats:
        """[name, night, measurement] from (name, night, value). What is missing or not positive is NaN."""
        rows = {name: row for row, name in enumerate(names)}
        samples = np.full((len(names), len(self.history.nights), MAX_MEASUREMENTS), np.nan)
        counts = Counter[tuple[int, int]]()
        for name, night, value in measured:
            if name in rows and 0 < value < np.inf and counts[at := (rows[name], night)] < MAX_MEASUREMENTS:
                samples[*at, counts[at]] = value
                counts[at] += 1
        return samples[:, :, : max(counts.values(), default=1)]
