"""How much each series varies when nothing has changed, from the series themselves."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_USUAL_DEGREES = 4  # what the usual noise counts for, in measurements, before any is seen
_BORROWED_DEGREES = 10  # and what the other series count for in one series' noise
_LASTING, _LASTING_DEGREES = 0.25, 20  # assumed until repeated measurements tell
_STEP_OVER_MEDIAN = 4.5  # a change between nights this far above the median one is no noise
_KEPT_VARIANCE = 0.975  # of normal noise, under that cut


@dataclass(frozen=True)
class Noise:
    variance: Floats  # of one measurement, by series
    degrees: Floats  # of freedom, behind each variance
    lasting: float  # the share of it that holds all night, which measuring again does not average away


def estimate_noise(samples: Floats, usual: float) -> Noise:
    """`samples` is [series, night, measurement], NaN where there is none."""
    if not len(samples):
        return Noise(np.zeros(0), np.zeros(0), _LASTING)
    nightly, nightly_degrees = _between_nights(samples[:, :-1, 0])  # tonight may hold the step
    repeated, repeated_degrees = _within_nights(samples[:, :, 1:])  # the first was repeated for being high
    alone, _ = _pooled(nightly, nightly_degrees, usual)
    prior = _LASTING_DEGREES * alone.mean()
    fresh = min(1, (repeated.sum() + prior * (1 - _LASTING)) / ((repeated_degrees * alone).sum() + prior))
    # Repeats that agree far better than nights do say nothing about the nights.
    variance, degrees = _pooled(nightly + repeated, nightly_degrees + fresh * repeated_degrees, usual)
    return Noise(variance, degrees, 1 - fresh)


def medians(rows: Floats) -> Floats:
    """A column of each row's median without its NaNs. `nanmedian` is slow, and warns of an empty row."""
    counts = np.isfinite(rows).sum(1, keepdims=True)
    middles = np.take_along_axis(np.sort(rows), np.hstack([(counts - 1) // 2, counts // 2]), 1)
    return np.asarray(middles.mean(1, keepdims=True))


def _between_nights(firsts: Floats) -> tuple[Floats, Floats]:
    """A sum of squares and its degrees of freedom, by series."""
    if firsts.shape[1] < 2:
        return np.zeros(len(firsts)), np.zeros(len(firsts))
    without_gaps = np.take_along_axis(firsts, np.isnan(firsts).argsort(axis=1, kind="stable"), 1)
    changes = np.abs(np.diff(without_gaps))
    usual = medians(changes)
    kept = changes <= _STEP_OVER_MEDIAN * np.fmax(usual, medians(usual.T))
    # Neighbouring changes share a measurement, so each is worth two thirds of an independent one.
    return (changes**2).sum(1, where=kept) / 3 / _KEPT_VARIANCE, kept.sum(1) * 2 / 3


def _within_nights(repeats: Floats) -> tuple[Floats, Floats]:
    counts = np.isfinite(repeats).sum(2)
    means = np.nansum(repeats, 2) / np.maximum(counts, 1)
    return np.nansum((repeats - means[..., None]) ** 2, (1, 2)), np.maximum(counts - 1.0, 0).sum(1)


def _pooled(squares: Floats, degrees: Floats, usual: float) -> tuple[Floats, Floats]:
    """A young series leans on all the others, and a young history on the usual noise."""
    known = degrees.sum() + _USUAL_DEGREES
    shared = (squares.sum() + _USUAL_DEGREES * usual**2) / known
    borrowed = min(known, _BORROWED_DEGREES)
    return (squares + borrowed * shared) / (degrees + borrowed), degrees + borrowed
