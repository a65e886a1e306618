"""Real steps are found and reported once, and noise is not reported."""

import numpy as np
import pytest
from histories.simulate import history, night

from moehunt.reports.history.steps import ERROR, MAX_MEASUREMENTS, TIME, StepDetector


def steady(series=20, nights=30, noise=0.01):
    samples = np.full((series, nights, MAX_MEASUREMENTS), np.nan)
    samples[:, :, 0] = np.random.default_rng(0).lognormal(0, noise, (series, nights))
    return samples


def test_steps_of_five_percent_are_found_in_noise_of_two():
    tally = history(0, nights=35, starts=[*range(20, 30)] * 4)
    assert tally["found"] == tally["steps"] == 40
    assert tally["found at once"] >= 36
    assert tally["falsely red"] == 0


@pytest.mark.parametrize(
    "noise",
    [{"lasting": 1.0}, {"noise": 0.2}, {"noise": np.geomspace(0.002, 0.05, 20)}],
    ids=["lasting", "large", "uneven"],
)
def test_other_noise_turns_no_night_red(noise):
    assert history(0, nights=20, series=20, **noise)["falsely red"] == 0


def test_a_disturbed_measurement_is_repeated_and_cleared():
    samples, answers = steady(series=1), iter([1.6, *[1.0] * MAX_MEASUREMENTS])
    assert night(samples, lambda rows: next(answers)) == set()
    assert 1 < np.isfinite(samples[0, -1]).sum() < 8
    assert StepDetector(samples, TIME).steps(0) == []


def test_a_second_slowdown_on_the_next_night_is_raised_too():
    samples = steady(series=1)
    red = [
        night(samples[:, :end], lambda rows, time=time: time)
        for end, time in ((28, 1.2), (29, 1.4), (30, 1.4))
    ]
    assert red == [{0}, {0}, set()]


def test_a_spike_and_a_drift_too_small_to_matter_are_no_steps():
    samples = steady(nights=100, noise=0.001)
    samples[0, 40] *= 2
    samples[1, 50:] *= 1.015
    samples[2, 50:] *= 1.04
    samples[2, 45:50] = np.nan
    detector = StepDetector(samples, TIME)
    assert [[step.night for step in detector.steps(row)] for row in range(3)] == [[], [], [50]]


def test_an_error_that_never_varied_and_triples_is_a_step():
    samples = np.full((1, 10, 1), 0.1)
    samples[0, -1] = 0.3
    assert StepDetector(samples, ERROR).new_increase(0).ratio == pytest.approx(3)
