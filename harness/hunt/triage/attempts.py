"""Running variations of a failing case, to see which of them fail in the same way."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from itertools import islice
from math import inf
from threading import Lock
from time import monotonic
from typing import Any

import msgspec

from moehunt.cases.case import Case
from moehunt.cases.fields import INCIDENTAL, MAGNITUDES, active_options, flatten
from moehunt.cases.search.space import Space
from moehunt.harness.jobs import CheckJob, Verdict
from moehunt.harness.workers.pool import Pool
from moehunt.reports.records.extent import FailureRate
from moehunt.reports.records.findings import NONDETERMINISM, Failure

Symptom = tuple[str, str]
# These checks share a symptom: one bug may give NaN here, a wrong number there, and vary between calls.
VALUES: Symptom = ("values", "")
INEXACT = ("budget", "rms", "mean")
_VALUE_CHECKS = ("finite", "repeat", *INEXACT)
# The parts of an error message that vary from case to case: numbers, shapes, dotted names and dtypes.
# A control character may be escaped or replaced, so its word goes too.
_VARYING = re.compile(  # a set of names has another order in each process, and may be cut short
    r"\{'[^}]*\}?|\[[^]]*\]|\([\d, ]*\)"
    r"|\S*(?:\d|\ufffd|\w[./]\w|::)\S*|\b(?:float|half|double|long|int|none)\b"
)
_SEED_STEP = 7919  # away from the first few seeds, on which shrinking has picked the case
GROSS_ERROR = 0.1  # a relative error that no rounding explains
ONLY_KNOWN = Verdict("passed")  # the verdict on an attempt that shows a known finding and nothing else


def symptom_of(failure: Failure) -> Symptom:
    """What must stay the same while a case is shrunk. Finding ids hash it, so it never changes."""
    if failure.check == "exception":  # the site is not enough: a C++ extension has one for all its errors
        return failure.check, f"{failure.site}: {_VARYING.sub('#', failure.summary.lower())}"
    return VALUES if failure.check in _VALUE_CHECKS else (failure.check, failure.site)


def is_alike(first: Failure, second: Failure) -> bool:
    """Stricter than one symptom: an inexact value, a NaN and a value that varies between calls differ."""
    same_check = first.check == second.check or {first.check, second.check} <= set(INEXACT)
    same_pass = bool(first.gradient) == bool(second.gradient)
    return same_check and same_pass and symptom_of(first) == symptom_of(second)


def can_cause(bug: Failure, failure: Failure, case: Case) -> bool:
    """Whether what gave `bug` could give `failure` on `case`. A gross error can also overflow fp16."""
    is_gross = bug.check == "budget" and bool(bug.mistake or (bug.relative_error or 0) > GROSS_ERROR)
    is_near_overflow = "fp16" in (case.dtype, case.output_dtype) and has_magnitudes(case)
    overflows = failure.check == "finite" and is_gross and is_near_overflow
    return is_alike(bug, failure) or (overflows and bool(bug.gradient) <= bool(failure.gradient))


def has_magnitudes(case: Case) -> bool:
    return not active_options(case).keys().isdisjoint(MAGNITUDES)


def code_options(case: Case) -> list[str]:
    """The active options that select code, but for those that only say how a function gets its inputs."""
    return [name for name in active_options(case) if name not in (*INCIDENTAL, "routing", "family")]


@dataclass(frozen=True)
class Attempt:
    """One try at reproducing a failure."""

    job: CheckJob
    after: tuple[CheckJob, ...] = ()  # run first, in the same fresh process
    repeat: int = 0  # tells apart tries of the same inputs

    @property
    def case(self) -> Case:
        return self.job.case

    def with_case(self, case: Case, **changes: Any) -> "Attempt":
        return replace(self, job=replace(self.job, case=case, **changes))

    def reseeded(self, step: int) -> "Attempt":
        return self.with_case(self.case.replace(seed=(self.case.seed + step * _SEED_STEP) % 2**63))


class OutOfTime(Exception):
    """Triage has had its share of the time, or the run is ending."""


class Clock:
    """Runs triage's attempts, from any thread, ahead of the hunt's own tasks and within its time."""

    def __init__(self, pool: Pool) -> None:
        self.pool, self._lock, self._jobs = pool, Lock(), 0
        self.start(inf, inf)

    def start(self, deadline: float, allowance: float) -> None:
        """Nothing runs past `deadline`, and budgeted attempts get `allowance` seconds of the whole pool."""
        self.deadline, self.allowance, self.spent = deadline, allowance, 0.0
        self._stopped: Future[Any] = Future()

    def stop(self) -> None:
        if not self._stopped.done():
            self._stopped.set_result(None)

    def take_job_count(self) -> int:
        """How many attempts have run since the last call."""
        with self._lock:
            jobs, self._jobs = self._jobs, 0
        return jobs

    def run(self, attempts: Sequence[Attempt], *, fresh: bool, budgeted: bool) -> list[Verdict]:
        def seconds_left() -> float | None:
            left = self.deadline - monotonic()
            if left <= 0 or self._stopped.done() or (budgeted and self.spent >= self.allowance):
                raise OutOfTime
            return None if left == inf else left

        seconds_left()
        futures = [
            self.pool.submit(each.job, after=each.after if each.after or fresh else None, urgent=True)
            for each in attempts
        ]
        try:
            for future in futures:
                while not future.done():
                    wait([future, self._stopped], seconds_left(), FIRST_COMPLETED)
                with self._lock:
                    self._jobs += 1
                    self.spent += future.result().seconds / self.pool.size if budgeted else 0
            return [future.result().verdict for future in futures]
        finally:
            for future in futures:
                future.cancel()


class AttemptRunner:
    """Runs each attempt only once, and tests it for `failure`. Any method may raise `OutOfTime`.

    An attempt whose failure `is_known` excuses counts as passing, so a new bug never shrinks to a known one.
    """

    def __init__(
        self,
        clock: Clock,
        spaces: Sequence[Space],
        failure: Failure,
        is_known: Callable[[Attempt, Failure], object] = lambda attempt, failure: False,
        *,
        budgeted: bool = True,
    ) -> None:
        self.spaces, self.failure, self.symptom = spaces, failure, symptom_of(failure)
        self.repeats = 1  # a candidate for shrinking fails if any of this many tries does
        self.only_alike = False  # the symptom is not enough
        self._clock, self._is_known, self._budgeted, self._fresh = clock, is_known, budgeted, False
        self._verdicts: dict[bytes, Verdict] = {}

    def use_fresh_processes(self) -> None:
        """From now on, start a process for each attempt. That is slower, but no earlier call can matter."""
        self._fresh, self._verdicts = True, {}

    def varied(self, attempt: Attempt, changes: Mapping[str, Any], keep: Collection[str]) -> Attempt | None:
        """`attempt` with `changes`, made valid without touching the fields in `keep`."""
        case = self.spaces[attempt.job.function_index].nearest_valid(
            flatten(attempt.case) | dict(changes), keep
        )
        return None if case is None else attempt.with_case(case)

    def moved(self, attempt: Attempt, function: int) -> Attempt | None:
        """The nearest attempt with the same code options that another of the target's functions supports."""
        there = attempt.with_case(attempt.case, function_index=function)
        is_same_op = self.spaces[function].op == attempt.case.op
        return self.varied(there, {}, code_options(attempt.case)) if is_same_op else None

    def fails(self, verdict: Verdict) -> bool:
        if verdict.failure is None or symptom_of(verdict.failure) != self.symptom:
            return False
        return not self.only_alike or is_alike(self.failure, verdict.failure)

    def passes(self, verdict: Verdict) -> bool:
        """Stricter than `not fails`: the case must have been able to show the failure."""
        could_show = self.symptom[0] != "rounding" or verdict.rounding is not None or verdict is ONLY_KNOWN
        return verdict.outcome == "passed" and could_show

    def verdicts(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        keys = [msgspec.json.encode(each) for each in attempts]
        unseen = {key: each for key, each in zip(keys, attempts, strict=True) if key not in self._verdicts}
        if unseen:
            self._verdicts |= zip(unseen, self._run(list(unseen.values()), self._fresh), strict=True)
        return [self._verdicts[key] for key in keys]

    def failure_of(self, attempt: Attempt | None) -> Failure | None:
        """The attempt's failure, if it is the one that is sought."""
        verdicts = self.verdicts([attempt] if attempt else [])
        return next((each.failure for each in verdicts if self.fails(each)), None)

    def diagnosis(self, attempt: Attempt, suspect: str = "") -> Failure | None:
        """As `failure_of`, but named after its mistake. The one with the code `suspect` is tried first."""
        return self.failure_of(attempt.with_case(attempt.case, explain=True, suspect=suspect))

    def in_fresh_process(self, attempt: Attempt) -> Failure | None:
        """As `failure_of`, but the result is not cached."""
        (verdict,) = self._run([attempt], True)
        return verdict.failure if self.fails(verdict) else None

    def first_failing(self, attempts: Iterable[Attempt]) -> Attempt | None:
        waiting = (
            (each, replace(each, repeat=repeat)) for each in attempts for repeat in range(self.repeats)
        )
        while batch := list(islice(waiting, self._clock.pool.size)):
            for (attempt, _), verdict in zip(batch, self.verdicts([each for _, each in batch]), strict=True):
                if self.fails(verdict):
                    return attempt
        return None

    def repeated(self, attempt: Attempt, tries: int) -> list[Verdict]:
        return self.verdicts([replace(attempt, repeat=repeat) for repeat in range(1, tries + 1)])

    def on_other_seeds(self, attempt: Attempt, tries: int) -> list[Verdict]:
        return self.verdicts([attempt.reseeded(step) for step in range(1, tries + 1)])

    def rate(self, verdicts: Sequence[Verdict]) -> FailureRate:
        return FailureRate(sum(map(self.fails, verdicts)), sum(map(self.passes, verdicts)))

    def is_flaky_too(self, attempt: Attempt, failure: Failure, rate: FailureRate) -> bool:
        """Whether `failure` may come from a flaky bug that has this `rate`, and not from a steady one."""
        if failure.kind == NONDETERMINISM:
            return True
        for repeat in range(1, FailureRate(rate.passed, rate.failed).tries_to_rule_out(1e-3, most=64) + 1):
            (verdict,) = self.verdicts([replace(attempt, repeat=repeat)])
            varies = verdict.failure is not None and verdict.failure.kind == NONDETERMINISM
            if not self.fails(verdict) or (varies and 4 * rate.passed < rate.failed):  # it may never pass
                return True
        return False

    def _run(self, attempts: Sequence[Attempt], fresh: bool) -> list[Verdict]:
        verdicts = self._clock.run(attempts, fresh=fresh, budgeted=self._budgeted)
        return [
            ONLY_KNOWN
            if each.failure and self.fails(each) and self._is_known(attempt, each.failure)
            else each
            for attempt, each in zip(attempts, verdicts, strict=True)
        ]
