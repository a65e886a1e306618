"""Change-point detection on nightly measurements.

A step is a lasting change in the level of a series. Steps are found by PELT on the logarithms, with a
penalty that follows from the series' noise. The noise is estimated from the measurements themselves.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from ruptures import KernelCPD
from scipy.special import ndtri, stdtrit

Floats = NDArray[np.float64]

MAX_MEASUREMENTS = 16  # of one series in one night
RECENT_NIGHTS = 7
_CONFIRMING_MEASUREMENTS = 3
_FALSE_ALARM_RATE = 0.0007  # of one test of one night, over all its series
_CLEARING_SIGMAS = 2.5  # repeats stop once a series lies this far below the step that must be found
_OUTLIER_SIGMAS = 3

# The weights of the noise estimate's priors, in degrees of freedom.
_DEFAULT_NOISE_DOF = 4
_POOLED_NOISE_DOF = 10
_PERSISTENT_DOF = 20
_DEFAULT_PERSISTENT = 0.25
_STEP_OVER_MEDIAN = 4.5  # a change between nights of this many median changes is left out of the noise
_KEPT_VARIANCE = 0.975  # the fraction of a normal distribution's variance under that cutoff


class Sensitivity(NamedTuple):
    """Both are logarithms of ratios."""

    default_noise: float  # the standard deviation that is assumed before anything is measured
    min_step: float  # smaller steps are ignored; it is half of the step that must be found


TIME, ERROR = Sensitivity(0.02, math.log(1.025)), Sensitivity(0.2, math.log(1.5))


class Step(NamedTuple):
    night: int  # the index of the first night at the new level
    before: float
    after: float

    @property
    def ratio(self) -> float:
        return self.after / self.before

    @property
    def midpoint(self) -> float:
        return math.sqrt(self.before * self.after)


class StepDetector:
    """Finds the steps in several series of one kind. They share one noise estimate and one false alarm rate.

    Args:
        samples: [series, night, measurement], positive or NaN. The last night is tonight. The `row` of
            each method is an index into the first axis.
        sensitivity: `TIME` or `ERROR`.
    """

    def __init__(self, samples: Floats, sensitivity: Sensitivity) -> None:
        self._samples, self._sensitivity = samples, sensitivity
        logs = np.log(samples)
        noise = _estimate_noise(logs, sensitivity.default_noise)
        self.counts, self._variance = np.isfinite(logs).sum(2), noise.variance
        # How many independent measurements each night is worth.
        self._weights = 1 / (noise.persistent + (1 - noise.persistent) / np.maximum(self.counts, 1))
        alpha = _FALSE_ALARM_RATE / max(1, int(np.count_nonzero(self.counts[:, -1])))
        self._penalty = noise.variance * stdtrit(noise.dof, alpha) ** 2
        self._min_sigmas = -float(ndtri(alpha))  # what a step needs even if the noise is known exactly
        self._means = self._clipped_means(logs)
        self._earlier: dict[int, StepDetector] = {}
        self._steps: dict[int, list[Step]] = {}

    def values(self, row: int) -> Floats:
        """The geometric mean of each night's measurements."""
        return np.asarray(np.exp(self._means[row]))

    def steps(self, row: int) -> list[Step]:
        """The oldest first."""
        if row not in self._steps:
            levels = [(int(each[0]), math.exp(self._level(row, each))) for each in self._segments(row)]
            self._steps[row] = [Step(night, old, new) for (_, old), (night, new) in pairwise(levels)]
        return self._steps[row]

    def recent_step(self, row: int) -> Step | None:
        """The last step, if it is recent and the series was measured tonight."""
        steps = self.steps(row) if self.counts[row, -1] else []
        return steps[-1] if steps and steps[-1].night >= self.counts.shape[1] - RECENT_NIGHTS else None

    def lasting_increases(self, row: int) -> list[Step]:
        """The steps up, of any age, of which no later step has undone half."""
        steps = self.steps(row)
        return [
            step
            for index, step in enumerate(steps)
            if step.ratio > 1 and all(later.after > step.midpoint for later in steps[index + 1 :])
        ]

    def new_increase(self, row: int) -> Step | None:
        """A recent step up that no earlier night has confirmed."""
        step = self.recent_step(row)
        if step is None or step.ratio < 1:
            return None
        # On earlier nights, the same step may have looked smaller, and started up to two nights sooner.
        threshold = step.before * step.ratio**0.25
        for night in range(max(1, step.night - 2), self.counts.shape[1] - 1):
            if self.counts[row, night] >= _CONFIRMING_MEASUREMENTS:
                then = self._as_of(night)
                seen = then.recent_step(row)
                if seen and seen.ratio > 1 and seen.after > threshold and then.is_confirmed(row, seen):
                    return None
        return step

    def is_first_detected_tonight(self, row: int, step: Step) -> bool:
        last = int(np.flatnonzero(self.counts[row, :-1])[-1])
        seen = self._as_of(last).recent_step(row)
        return seen is None or seen.night < step.night - 2 or (seen.ratio > 1) != (step.ratio > 1)

    def is_confirmed(self, row: int, step: Step) -> bool:
        """Whether tonight's repeats show the step too. The first measurement is biased, so is left out."""
        count = self.counts[row, -1]
        repeats = self._samples[row, -1, 1:count]
        return count >= _CONFIRMING_MEASUREMENTS and bool(np.median(repeats) > step.midpoint)

    def needs_repeat(self, row: int) -> bool:
        """Whether tonight's measurements have neither confirmed a step up nor ruled one out."""
        count, min_step = self.counts[row, -1], self._sensitivity.min_step
        if not 0 < count < MAX_MEASUREMENTS or not self.counts[row, :-1].any():
            return False
        if step := self.new_increase(row):
            return not self.is_confirmed(row, step)
        before = self._segments(row, tonight=False)[-1]
        shift = self._means[row, -1] - self._level(row, before)
        sigma_tonight, sigma_before = (
            math.sqrt(self._variance[row] / self._weights[row, each].sum()) for each in (-1, before)
        )
        if shift + sigma_tonight < self._min_sigmas * sigma_before:
            return False  # the earlier nights are too few to tell, however well tonight is measured
        sigma = math.hypot(sigma_tonight, sigma_before)
        return bool(shift > max(sigma / 4, min(min_step, 2 * min_step - _CLEARING_SIGMAS * sigma)))

    def _as_of(self, night: int) -> "StepDetector":
        if night not in self._earlier:
            self._earlier[night] = StepDetector(self._samples[:, : night + 1], self._sensitivity)
        return self._earlier[night]

    def _clipped_means(self, logs: Floats) -> Floats:
        """Each night's mean, with outliers clipped to a band around the night's median."""
        means = logs[:, :, 0].copy()
        rows, nights = np.nonzero(self.counts > 1)
        repeated = logs[rows, nights]
        median = row_medians(repeated)
        band = _OUTLIER_SIGMAS * np.sqrt(self._variance[rows, None])
        means[rows, nights] = np.nanmean(repeated.clip(median - band, median + band), axis=1)
        return means

    def _level(self, row: int, nights: NDArray[np.intp]) -> float:
        weights = self._weights[row, nights]
        return float(self._means[row, nights] @ weights / weights.sum())

    def _segments(self, row: int, *, tonight: bool = True) -> list[NDArray[np.intp]]:
        """The measured nights, split at each step. One-night spikes and small steps are dropped."""
        nights = np.flatnonzero(self.counts[row, : None if tonight else -1])
        segments = self._pelt(row, nights)
        spikes = [
            each[0]
            for before, each, after in zip(segments, segments[1:], segments[2:], strict=False)
            if self.counts[row, each].sum() < _CONFIRMING_MEASUREMENTS and len(each) == 1
            if np.prod(np.diff([self._level(row, part) for part in (before, each, after)])) < 0
        ]
        if spikes:
            segments = self._pelt(row, np.setdiff1d(nights, spikes))
        while len(segments) > 1:
            sizes = np.abs(np.diff([self._level(row, each) for each in segments]))
            if sizes[at := int(sizes.argmin())] >= self._sensitivity.min_step:
                break
            segments[at : at + 2] = [np.concatenate(segments[at : at + 2])]
        return segments

    def _pelt(self, row: int, nights: NDArray[np.intp]) -> list[NDArray[np.intp]]:
        if len(nights) < 2:
            return [nights] if len(nights) else []
        copies = self._weights[row, nights].round().astype(int)  # PELT takes no weights
        signal = np.repeat(self._means[row, nights], copies)
        ends = KernelCPD(min_size=1).fit_predict(signal - signal.mean(), pen=self._penalty[row])
        return [each for each in np.split(nights, np.searchsorted(copies.cumsum(), ends) + 1) if len(each)]


def row_medians(rows: Floats) -> Floats:
    """[rows, 1]: each row's median without its NaNs. `nanmedian` is slow, and warns of an empty row."""
    counts = np.isfinite(rows).sum(1, keepdims=True)
    middles = np.take_along_axis(np.sort(rows), np.hstack([(counts - 1) // 2, counts // 2]), 1)
    return np.asarray(middles.mean(1, keepdims=True))


class _Noise(NamedTuple):
    variance: Floats  # of one measurement, by series
    dof: Floats  # the degrees of freedom of each variance
    persistent: float  # the fraction of the variance that lasts all night, which repeats do not average away


def _estimate_noise(logs: Floats, default: float) -> _Noise:
    if not len(logs):
        return _Noise(np.zeros(0), np.zeros(0), _DEFAULT_PERSISTENT)
    between, between_dof = _between_nights(logs[:, :-1, 0])  # tonight may hold a step
    within, within_dof = _within_nights(logs[:, :, 1:])  # the first is biased: it was repeated for being high
    nightly_variance, _ = _pooled(between, between_dof, default)
    prior = _PERSISTENT_DOF * nightly_variance.mean()
    independent = min(
        1,
        (within.sum() + prior * (1 - _DEFAULT_PERSISTENT)) / ((within_dof * nightly_variance).sum() + prior),
    )
    # Repeats that agree far better than nights do say nothing about the noise between nights.
    variance, dof = _pooled(between + within, between_dof + independent * within_dof, default)
    return _Noise(variance, dof, 1 - independent)


def _between_nights(firsts: Floats) -> tuple[Floats, Floats]:
    """A sum of squares and its degrees of freedom, by series, from each night's first measurement."""
    if firsts.shape[1] < 2:
        return np.zeros(len(firsts)), np.zeros(len(firsts))
    without_gaps = np.take_along_axis(firsts, np.isnan(firsts).argsort(axis=1, kind="stable"), 1)
    changes = np.abs(np.diff(without_gaps))
    typical = row_medians(changes)
    kept = changes <= _STEP_OVER_MEDIAN * np.fmax(typical, row_medians(typical.T))
    # Neighbouring changes share a measurement, so each is worth two thirds of an independent one.
    return (changes**2).sum(1, where=kept) / 3 / _KEPT_VARIANCE, kept.sum(1) * 2 / 3


def _within_nights(repeats: Floats) -> tuple[Floats, Floats]:
    """A sum of squares and its degrees of freedom, by series, from each night's repeats."""
    counts = np.isfinite(repeats).sum(2)
    means = np.nansum(repeats, 2) / np.maximum(counts, 1)
    return np.nansum((repeats - means[..., None]) ** 2, (1, 2)), np.maximum(counts - 1.0, 0).sum(1)


def _pooled(squares: Floats, dof: Floats, default: float) -> tuple[Floats, Floats]:
    """Shrinks each series' variance towards that of all series, and that towards the default."""
    total_dof = dof.sum() + _DEFAULT_NOISE_DOF
    shared = (squares.sum() + _DEFAULT_NOISE_DOF * default**2) / total_dof
    prior_dof = min(total_dof, _POOLED_NOISE_DOF)
    return (squares + prior_dof * shared) / (dof + prior_dof), dof + prior_dof
