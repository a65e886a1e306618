"""Bisecting a slowdown, from interleaved timings of two revisions."""

import statistics
from collections.abc import Callable, Collection
from dataclasses import dataclass
from time import monotonic

from moehunt.cases.benchmarks import BenchConfig, of_ops, parse_cell, usual_ops
from moehunt.cases.errors import InvalidInput
from moehunt.harness.bench.sampling import median_interval
from moehunt.harness.bisect.history import Checkouts
from moehunt.harness.bisect.search import Inconclusive, Predicate, ResultPair, RevisionResult
from moehunt.harness.jobs import Refusal, TimeJob
from moehunt.harness.workers.pool import Pool

Sampler = Callable[[], float]  # times the target once, in microseconds

# Two processes with the same code can differ a little for as long as they live, which no interval shows.
_MIN_SLOWDOWN = 0.02
_PAIR_COUNTS = (16, 32, 64, 128, 256, 512)  # the interval is computed only at these counts
_RISK = 0.001  # that the truth is beyond one end of one interval; six intervals of two ends make about 1%
_MAX_SECONDS = 120  # after which the count is not doubled again
_DEFAULT_CONFIGS = {"cpu": "8x2x256x128:bf16:16:even", "cuda": "qwen3-30b:bf16:16:even"}


def default_configs(ops: Collection[str], *, on_gpu: bool) -> list[BenchConfig]:
    """For a bare --bench, on a target that computes these ops."""
    return of_ops([parse_cell(_DEFAULT_CONFIGS["cuda" if on_gpu else "cpu"])], usual_ops(ops))


@dataclass(frozen=True)
class Slowdown:
    """The median of new time / old time - 1 with its confidence interval, so 0.1 is 10% slower."""

    median: float
    low: float
    high: float
    pairs: int
    old_us: float  # the median time of each side
    new_us: float

    def text(self, old_name: str) -> str:
        interval = f"{self.low:+.1%} to {self.high:+.1%}, {self.pairs} pairs"
        return f"{self.new_us:,.1f} us, {self.median:+.1%} ({interval}) against {old_name}"


def measure(old: Sampler, new: Sampler, is_decided: Callable[[Slowdown], bool]) -> Slowdown:
    """Time `old` and `new` in pairs until `is_decided`. They alternate in going first, so drift cancels."""
    pairs: list[tuple[float, float]] = []
    started = monotonic()
    for count in _PAIR_COUNTS:
        while len(pairs) < count:
            pairs += [(old(), new()), (new(), old())[::-1]]
        interval = median_interval((after / before - 1 for before, after in pairs), _RISK)
        old_us, new_us = map(statistics.median, zip(*pairs, strict=True))
        slowdown = Slowdown(*interval, len(pairs), old_us, new_us)
        if is_decided(slowdown) or monotonic() - started > _MAX_SECONDS:
            break
    return slowdown


class Timers:
    """Times two revisions side by side on `config`. A worker judges its output before it times it."""

    def __init__(self, checkouts: Checkouts, new: Pool, old: Pool, config: BenchConfig | None) -> None:
        self._checkouts, self._new, self._old, self.config = checkouts, new, old, config

    def old(self, revision: str, *, fresh: bool = False) -> Sampler:
        return self._sampler(self._checkouts.start(self._old, revision, fresh=fresh))

    def new(self, revision: str, *, fresh: bool = False) -> Sampler:
        return self._sampler(self._checkouts.start(self._new, revision, fresh=fresh))

    def _sampler(self, pool: Pool) -> Sampler:
        if self.config is None:
            first, *others = default_configs({each.op for each in pool.info.signatures}, on_gpu=pool.on_gpu)
            if others:
                raise InvalidInput(
                    f"the target has several stages to time; name one, as --bench={first.name}"
                )
            self.config = first
        config = self.config

        def sample() -> float:
            answer = pool.submit(TimeJob(config.case, 0, config)).result().answer
            if not isinstance(answer, float):
                reason = answer.reason if isinstance(answer, Refusal) else answer.summary
                raise InvalidInput(f"{config.name} is not timed: {reason}")
            return answer

        sample()  # the first call loads, compiles and judges
        return sample


class SpeedPredicate(Predicate):
    """Times each revision against --good, and at the end the culprit against its parent."""

    def __init__(self, checkouts: Checkouts, timers: Timers) -> None:
        self._timers, self._good = timers, checkouts.history.good
        with checkouts.at_end("good") as revision:
            good = timers.old(revision)
        with checkouts.at_end("bad") as revision:
            total = measure(good, timers.new(revision), _is_precise)
        if total.low <= _MIN_SLOWDOWN:
            doubt = "is not" if total.high < _MIN_SLOWDOWN else "is too noisy to be shown"
            raise Inconclusive(f"--bad {doubt} over {_MIN_SLOWDOWN:.0%} slower: {total.text('--good')}")
        self._total = total.median
        self._fast, self._slow = 0.0, total.median  # the slowdowns at the ends of the remaining range
        self.subject = f"a slowdown of {total.median:.1%}\non {timers.config and timers.config.name}"
        self.ends = (
            RevisionResult("good", f"{total.old_us:,.1f} us"),
            RevisionResult("bad", total.text("--good")),
        )

    def test(self, revision: str) -> RevisionResult:
        """Bad is over 1/3 of the remaining slowdown and good is under 2/3, so that a half is decided too."""
        third = (self._slow - self._fast) / 3
        if 3 * third < _MIN_SLOWDOWN:
            raise Inconclusive(f"the slowdown is gradual: under {_MIN_SLOWDOWN:.0%} of it is in this range")
        bad_above, good_below = self._fast + third, self._slow - third

        def is_decided(so_far: Slowdown) -> bool:
            return (
                so_far.low > bad_above or so_far.high < good_below
            ) and so_far.high - so_far.low < 1.5 * third

        found = measure(self._timers.old(self._good), self._timers.new(revision), is_decided)
        # If the slowdown came in several steps, the search goes on for the part that is still in range.
        if found.low > bad_above:
            self._slow = found.median if found.high < self._slow else self._slow
            return RevisionResult("bad", found.text("--good"))
        if found.high < good_below:
            self._fast = found.median if found.low > self._fast else self._fast
            return RevisionResult("good", found.text("--good"))
        return RevisionResult("skip", f"undecided: {found.text('--good')}", noisy=True)

    def confirm(self, parent: str, culprit: str, result: RevisionResult) -> ResultPair:
        """In new processes. A gradual drift also crosses the threshold somewhere, but fails this test."""
        old, new = self._timers.old(parent, fresh=True), self._timers.new(culprit, fresh=True)
        step = measure(old, new, _is_precise)
        before, summary = RevisionResult("good", f"{step.old_us:,.1f} us"), step.text("the one before")
        if step.low <= _MIN_SLOWDOWN:
            return before, RevisionResult(
                "skip", f"{summary}, so the slowdown is gradual or noise", noisy=True
            )
        return before, RevisionResult("bad", summary, f"--bad is {self._total:.1%} slower than --good")


def _is_precise(slowdown: Slowdown) -> bool:
    is_narrow = slowdown.high - slowdown.low < slowdown.median / 2
    return slowdown.high < _MIN_SLOWDOWN or (slowdown.low > _MIN_SLOWDOWN and is_narrow)
