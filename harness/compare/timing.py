"""The change in time, from interleaved samples of both targets. Each judges its output before it is timed."""

from collections.abc import Callable
from math import inf
from time import monotonic

from moehunt.cases.benchmarks import BenchConfig
from moehunt.harness.bisect.speed import Slowdown, measure
from moehunt.harness.jobs import Refusal, TimeJob
from moehunt.harness.workers.pool import Pool
from moehunt.reports.records.comparison import TimeChange
from moehunt.reports.records.findings import Failure
from moehunt.reports.speed import MIN_SLOWDOWN


class NotTimed(Exception):
    """`answer` is what the target called `side` gave in place of a time. `old_was_timed` on this config."""

    def __init__(self, side: str, answer: Failure | Refusal, old_was_timed: bool) -> None:
        is_refusal = isinstance(answer, Refusal)
        reason = answer.reason if isinstance(answer, Refusal) else answer.summary
        super().__init__(f"{side} {'refuses it' if is_refusal else 'fails'}: {reason}")
        self.answer, self.is_regression = answer, side == "NEW" and old_was_timed


def time_change(old: Pool, new: Pool, config: BenchConfig, deadline: float) -> TimeChange:
    """Each pool has one worker. Raises `NotTimed`, or at `deadline` `TimeoutError`."""
    timed: set[str] = set()

    def sampler(side: str, pool: Pool) -> Callable[[], float]:
        def sample() -> float:
            future = pool.submit(TimeJob(config.case, 0, config))
            answer = future.result(None if deadline == inf else max(deadline - monotonic(), 0)).answer
            if isinstance(answer, Failure | Refusal):
                raise NotTimed(side, answer, "OLD" in timed)
            timed.add(side)
            return answer

        sample()  # the first call loads, compiles and judges
        return sample

    samplers, started = (sampler("OLD", old), sampler("NEW", new)), monotonic()

    def is_decided(found: Slowdown) -> bool:
        is_last = 2 * monotonic() - started > deadline  # as many samples again would not fit
        return is_last or found.high - found.low < max(MIN_SLOWDOWN, abs(found.median) / 2)

    found = measure(*samplers, is_decided)
    return TimeChange(
        config=str(config.name),
        old_us=found.old_us,
        new_us=found.new_us,
        change=found.median,
        low=found.low,
        high=found.high,
        pairs=found.pairs,
    )
