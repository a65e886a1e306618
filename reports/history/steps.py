"""Steps in series of nightly measurements, found by PELT on their logarithms."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from ruptures import KernelCPD
from scipy.special import ndtri, stdtrit

from moehunt.reports.history.noise import Floats, estimate_noise, medians

MOST_MEASUREMENTS = 16  # of one series in one night
RECENT = 7  # nights; an older step is no news
_CONFIRMING = 3  # measurements
_FALSE_ODDS = 0.0007  # of one look at one night, over all its series
_MISS_DEVIATIONS = 2.5  # a series is let go when it lies this far under a step that is sought
_STRAY_DEVIATIONS = 3


class Scale(NamedTuple):
    """As logarithms of ratios."""

    usual_noise: float
    least_step: float  # half of the step that is sought


TIME, ERROR = Scale(0.02, math.log(1.025)), Scale(0.2, math.log(1.5))


class Step(NamedTuple):
    night: int  # the first at the new level
    before: float
    after: float

    @property
    def ratio(self) -> float:
        return self.after / self.before

    @property
    def middle(self) -> float:
        return math.sqrt(self.before * self.after)


class Signals:
    """`samples` is [series, night, measurement]: positive, or NaN. The last night is tonight."""

    def __init__(self, samples: Floats, scale: Scale) -> None:
        self._samples, self._scale = samples, scale
        logs = np.log(samples)
        noise = estimate_noise(logs, scale.usual_noise)
        self.counts, self._variance = np.isfinite(logs).sum(2), noise.variance
        # How many independent measurements each night is worth.
        self._weights = 1 / (noise.lasting + (1 - noise.lasting) / np.maximum(self.counts, 1))
        odds = _FALSE_ODDS / max(1, int(np.count_nonzero(self.counts[:, -1])))
        self._penalty = noise.variance * stdtrit(noise.degrees, odds) ** 2
        self._least_deviations = -float(ndtri(odds))  # what a step needs even if the noise is known exactly
        self._means = self._without_strays(logs)
        self._earlier: dict[int, Signals] = {}

    def values(self, row: int) -> Floats:
        """One for each night."""
        return np.asarray(np.exp(self._means[row]))

    def steps(self, row: int) -> list[Step]:
        levels = [(int(each[0]), math.exp(self._level(row, each))) for each in self._segments(row)]
        return [Step(night, before, after) for (_, before), (night, after) in pairwise(levels)]

    def recent(self, row: int) -> Step | None:
        """The last step of a series that was measured tonight, unless it is old."""
        steps = self.steps(row) if self.counts[row, -1] else []
        return steps[-1] if steps and steps[-1].night >= self.counts.shape[1] - RECENT else None

    def rise(self, row: int) -> Step | None:
        """A recent step up that no earlier night has confirmed."""
        step = self.recent(row)
        if step is None or step.ratio < 1:
            return None
        risen = step.before * step.ratio**0.25  # its first nights may have shown only a part of it
        for night in range(max(1, step.night - 2), self.counts.shape[1] - 1):  # its start may have moved
            if self.counts[row, night] >= _CONFIRMING:
                then = self._until(night)
                seen = then.recent(row)
                if seen and seen.ratio > 1 and seen.after > risen and then.confirms(row, seen):
                    return None
        return step

    def is_first_shown(self, row: int, step: Step) -> bool:
        """Whether it took tonight's measurement to show this step."""
        last = int(np.flatnonzero(self.counts[row, :-1])[-1])
        seen = self._until(last).recent(row)
        return seen is None or seen.night < step.night - 2 or (seen.ratio > 1) != (step.ratio > 1)

    def confirms(self, row: int, step: Step) -> bool:
        """Whether tonight's repeats, which played no part in raising the suspicion, show the step too."""
        repeats = self._samples[row, -1, 1 : self.counts[row, -1]]
        return self.counts[row, -1] >= _CONFIRMING and bool(np.median(repeats) > step.middle)

    def is_suspect(self, row: int) -> bool:
        """Whether to measure it once more tonight."""
        count, least = self.counts[row, -1], self._scale.least_step
        if not 0 < count < MOST_MEASUREMENTS or not self.counts[row, :-1].any():
            return False
        if step := self.rise(row):
            return not self.confirms(row, step)
        before = self._segments(row, tonight=False)[-1]
        shift = self._means[row, -1] - self._level(row, before)
        tonight, earlier = (
            math.sqrt(self._variance[row] / self._weights[row, each].sum()) for each in (-1, before)
        )
        if shift + tonight < self._least_deviations * earlier:
            return False  # the earlier nights are too few to tell, however well tonight is measured
        error = math.hypot(tonight, earlier)
        return bool(shift > max(error / 4, min(least, 2 * least - _MISS_DEVIATIONS * error)))

    def _until(self, night: int) -> "Signals":
        if night not in self._earlier:
            self._earlier[night] = Signals(self._samples[:, : night + 1], self._scale)
        return self._earlier[night]

    def _without_strays(self, logs: Floats) -> Floats:
        """Each night's mean. One measurement that something disturbed is pulled in towards the others."""
        means = logs[:, :, 0].copy()
        rows, nights = np.nonzero(self.counts > 1)
        repeated = logs[rows, nights]
        middle = medians(repeated)
        reach = _STRAY_DEVIATIONS * np.sqrt(self._variance[rows, None])
        means[rows, nights] = np.nanmean(repeated.clip(middle - reach, middle + reach), axis=1)
        return means

    def _level(self, row: int, nights: NDArray[np.intp]) -> float:
        weights = self._weights[row, nights]
        return float(self._means[row, nights] @ weights / weights.sum())

    def _segments(self, row: int, *, tonight: bool = True) -> list[NDArray[np.intp]]:
        """The measured nights, split at each step."""
        nights = np.flatnonzero(self.counts[row, : None if tonight else -1])
        segments = self._split(row, nights)
        spikes = [
            each[0]
            for before, each, after in zip(segments, segments[1:], segments[2:], strict=False)
            if self.counts[row, each].sum() < _CONFIRMING and len(each) == 1
            if np.prod(np.diff([self._level(row, part) for part in (before, each, after)])) < 0
        ]
        if spikes:
            segments = self._split(row, np.setdiff1d(nights, spikes))
        while len(segments) > 1:
            sizes = np.abs(np.diff([self._level(row, each) for each in segments]))
            if sizes[at := int(sizes.argmin())] >= self._scale.least_step:
                break
            segments[at : at + 2] = [np.concatenate(segments[at : at + 2])]
        return segments

    def _split(self, row: int, nights: NDArray[np.intp]) -> list[NDArray[np.intp]]:
        if len(nights) < 2:
            return [nights] * len(nights)
        copies = self._weights[row, nights].round().astype(int)  # PELT takes no weights
        signal = np.repeat(self._means[row, nights], copies)
        ends = KernelCPD(min_size=1).fit_predict(signal - signal.mean(), pen=self._penalty[row])
        return [each for each in np.split(nights, np.searchsorted(copies.cumsum(), ends) + 1) if len(each)]
