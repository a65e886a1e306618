"""The decision on speed, with simulated clocks: no test here depends on how long something takes."""

import math
import random
from collections import Counter

import pytest
from typer.testing import CliRunner

from moehunt.cases.benchmarks import parse_cell
from moehunt.cases.errors import InvalidInput
from moehunt.harness.bisect.commits import Commits
from moehunt.harness.bisect.history import Checkouts
from moehunt.harness.bisect.releases import Releases
from moehunt.harness.bisect.search import Inconclusive, Search
from moehunt.harness.bisect.speed import SpeedPredicate, Timers, measure
from moehunt.harness.cli import app, bisect

REVISIONS, RUNS = 32, 40


class NumberedReleases(Releases):
    """Revisions "0" to "31", with nothing to install."""

    def __init__(self):
        self._package, self._versions = "line", [str(each) for each in range(REVISIONS)]
        self.good, self.bad = self._versions[0], self._versions[-1]


class SimulatedTimers:
    """Noise in each sample, a bias in each process, a clock that drifts, and now and then a stall."""

    config = None

    def __init__(self, steps, noise, seed, broken):
        self._steps, self._noise, self._random, self._broken = steps, noise, random.Random(seed), broken
        self._ticks = 0

    def new(self, revision, *, fresh=False):
        if int(revision) in self._broken:
            raise InvalidInput("it does not build")
        level = math.prod(factor for at, factor in self._steps.items() if at <= int(revision))
        level *= 100 * self._random.gauss(1, 0.004)

        def sample():
            self._ticks += 1
            stall = 3 if self._random.random() < 0.02 else 1
            drift = 1 + 0.2 * math.sin(self._ticks / 150)
            return level * drift * stall * self._random.lognormvariate(0, self._noise)

        return sample

    old = new


@pytest.fixture
def outcomes(tmp_path):
    """How often each revision is blamed; None counts the inconclusive searches."""

    def blamed(*simulation):
        checkouts = Checkouts(NumberedReleases(), tmp_path)
        try:
            predicate = SpeedPredicate(checkouts, SimulatedTimers(*simulation))
            return int(Search(checkouts, predicate, lambda revision, result: None).run()[0])
        except Inconclusive:
            return None

    return lambda steps, noise=0.02, broken=(): Counter(
        blamed(steps, noise, seed, broken) for seed in range(RUNS)
    )


@pytest.mark.parametrize("at", [1, 13, REVISIONS - 1])
def test_a_step_is_found(outcomes, at):
    assert outcomes({at: 1.1}) == {at: RUNS}


def test_a_small_step_takes_more_samples_and_is_found(outcomes):
    found = outcomes({13: 1.05}, noise=0.04)
    assert found[13] >= 0.95 * RUNS
    assert found.keys() <= {13, None}


@pytest.mark.parametrize("noise", [0.005, 0.02, 0.3])
def test_without_a_step_nothing_is_blamed(outcomes, noise):
    assert outcomes({}, noise) == {None: RUNS}


def test_a_speed_up_is_never_blamed(outcomes):
    assert outcomes({13: 0.8}) == {None: RUNS}
    assert outcomes({5: 0.8, 20: 1.4}) == {20: RUNS}
    assert outcomes({5: 1.4, 20: 0.8}) == {5: RUNS}


def test_noise_gives_inconclusive_and_not_a_wrong_revision(outcomes):
    found = outcomes({13: 1.1}, noise=0.3)
    assert found[None] > 0
    assert found.keys() <= {13, None}


def test_a_drift_has_no_culprit(outcomes):
    assert outcomes(dict.fromkeys(range(1, REVISIONS), 1.004)) == {None: RUNS}


def test_one_of_two_equal_steps_is_named(outcomes):
    assert outcomes({8: 1.08, 24: 1.08}).keys() <= {8, 24}


def test_what_cannot_be_timed_is_skipped(outcomes):
    assert outcomes({13: 1.1}, broken=(15, 16, 8)) == {13: RUNS}
    assert outcomes({13: 1.1}, broken=(12,)) == {None: RUNS}


def test_the_two_take_turns_at_going_first():
    order = []
    ratio = measure(lambda: order.append("a") or 2, lambda: order.append("b") or 3, lambda ratio: True)
    assert "".join(order) == "abba" * 8
    assert (ratio.low, ratio.high, ratio.old_us, ratio.new_us) == (0.5, 0.5, 2, 3)


def test_workers_time_only_an_output_that_passed(repo, pools, tmp_path):
    once = "import torch; torch.library.define('my::op', '() -> ()'); from layers.plain import minimal as moe"
    good = repo.commit("Register an op, which a second import could not", {"kernel.py": once})
    bad = repo.commit("Be quick and wrong", repo.layer(("weighted.to(dtype)", "0")))
    checkouts = Checkouts(Commits("kernel.py:moe", repo.folder, good, bad, tmp_path), tmp_path)
    timers = Timers(checkouts, *pools, parse_cell("4x2x32x32:bf16:4:even"))
    assert timers.old(good)() > 0
    with pytest.raises(InvalidInput, match="not timed: the output is outside its error budget"):
        timers.new(bad)


@pytest.mark.parametrize(
    ("words", "config"),
    [
        ("--bench --good A", ""),
        ("--good A --bench", ""),
        ("--bench CONFIG --good A", "CONFIG"),
        ("--good A", None),
    ],
)
def test_the_benchmark_config_may_be_left_out(monkeypatch, words, config):
    calls = []
    monkeypatch.setattr(bisect, "bisect", lambda *arguments: calls.append(arguments))
    CliRunner().invoke(app, ["bisect", "vllm", *words.split()])
    ((options,),) = calls
    assert (options.target, options.good, options.bench) == ("vllm", "A", config)
