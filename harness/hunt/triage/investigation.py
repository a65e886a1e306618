"""Investigating one failure: shrink it, confirm it in a fresh process, find its conditions, diagnose it."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from msgspec.structs import replace as changed

from moehunt.harness.hunt.triage.attempts import VALUES, Attempt, AttemptRunner
from moehunt.harness.hunt.triage.conditions import ConditionSearch, is_large
from moehunt.harness.hunt.triage.dedupe import kind_from_conditions
from moehunt.harness.hunt.triage.shrink import Shrinker
from moehunt.harness.jobs import CheckJob
from moehunt.reports.records.extent import Extent, FailureRate
from moehunt.reports.records.findings import NONDETERMINISM

FLAKY_TRIES = 5
_RATE_TRIES = 24
_SHRINKING_RISK = 0.05  # of rejecting a smaller case that is as flaky; the shrinker has more candidates


class Investigation:
    """Its attributes hold what is known so far, even if it is cut short. `avoided` is as for `Shrinker.run`.

    `names` has those of the target's functions.
    """

    def __init__(
        self, runner: AttemptRunner, attempt: Attempt, avoided: Collection[int], names: Sequence[str]
    ) -> None:
        self.failure = runner.failure
        self.rate: FailureRate | None = None  # set if it is flaky
        self.extent: Extent | None = None  # set once its conditions are found
        self._runner, self._first, self._avoided, self._names = runner, attempt, avoided, names
        self._shrinker = Shrinker(runner, attempt)

    @property
    def smallest(self) -> Attempt:
        return self._shrinker.best

    def run(self, earlier: Sequence[CheckJob]) -> None:
        """`earlier` is what the process had run before the case failed."""
        runner, start = self._runner, self._first
        if self.failure.kind == NONDETERMINISM:
            self._measure_rate(start)
        elif self.failure.check != "hang" and not self._is_steady(start, 2):
            start = self._in_fresh_processes(earlier)
        if not self._shrink_and_confirm(start):
            start = self._in_fresh_processes(earlier)
            if not self._shrink_and_confirm(start):
                self._measure_rate(start)
                self._shrink_and_confirm(start)
        enlarged = self.smallest
        if self.rate and not self.rate.failed:  # nothing can be learned from a case that no longer fails
            return
        if not (enlarged.after or enlarged.job.source):
            search = ConditionSearch(runner, enlarged)
            conditions, enlarged = tuple(search.run()), search.enlarged
            if search.by_chance and not self.rate and not self._is_steady(self.smallest, FLAKY_TRIES):
                self._measure_rate(self.smallest)
            self.extent = Extent(conditions=conditions, by_chance=search.by_chance, rate=self.rate)
        if runner.symptom == VALUES and not self.rate:
            self._diagnose(enlarged)
        if enlarged.after:
            self.failure = changed(self.failure, kind="stale state")
        elif self.extent:
            self.failure = changed(self.failure, kind=kind_from_conditions(self.failure, self.extent))
            self.extent = changed(self.extent, functions=self._functions())

    def _is_steady(self, attempt: Attempt, tries: int) -> bool:
        verdicts = self._runner.repeated(attempt, tries)
        varies = any(each.failure and each.failure.kind == NONDETERMINISM for each in verdicts)
        return all(map(self._runner.fails, verdicts)) and not varies

    def _measure_rate(self, attempt: Attempt) -> None:
        """Marks it as flaky. A race can give any kind of wrong value, and is best named by varying bits."""
        runner = self._runner
        self.rate, runner.only_alike = self.rate or FailureRate(1, 1), False
        verdicts = runner.repeated(attempt, _RATE_TRIES // (3 if is_large(attempt.case) else 1))
        self.rate = runner.rate(verdicts)
        runner.repeats = self.rate.tries_to_rule_out(_SHRINKING_RISK, _RATE_TRIES) if self.rate.passed else 1
        failures = (each.failure for each in verdicts if each.failure and runner.fails(each))
        self.failure = min(failures, key=lambda each: each.kind != NONDETERMINISM, default=self.failure)

    def _shrink_and_confirm(self, attempt: Attempt) -> bool:
        self._shrinker = Shrinker(self._runner, attempt)
        if self.rate and not self.rate.failed:
            return True
        if attempt.job.source is None:
            try:
                self._shrinker.run(self._avoided)
            finally:  # time often runs out on a hang. The smallest case's verdict is cached
                if self.failure.check == "hang" and self.smallest != attempt:
                    seen = self._runner.failure_of(self.smallest)
                    self.failure = self.failure.with_evidence_of(seen or self.failure)
        if self.rate:
            self._measure_rate(self.smallest)
            return True
        if self.failure.check == "hang":  # each try has had a fresh process already, and costs a timeout
            return True
        confirmed = self._runner.in_fresh_process(self.smallest)
        self.failure = confirmed or self.failure
        return confirmed is not None and confirmed.kind != NONDETERMINISM

    def _in_fresh_processes(self, earlier: Sequence[CheckJob]) -> Attempt:
        """Tells a flaky failure from one that earlier calls hide or cause. Returns the attempt to shrink."""
        first, runner = self._first, self._runner
        self._shrinker = Shrinker(runner, first)
        failures = [runner.in_fresh_process(first) for _ in range(FLAKY_TRIES)]
        if not any(failures) and earlier:
            later = replace(first, after=tuple(earlier))
            failures, first = [runner.in_fresh_process(later)], later
            if failures[0]:  # a flaky one may fail there by luck
                failures.append(runner.in_fresh_process(later))
        if all(each and each.kind != NONDETERMINISM for each in failures):
            runner.use_fresh_processes()
            return first
        self._measure_rate(self._first)
        return self._first

    def _diagnose(self, enlarged: Attempt) -> None:
        """In a tiny case several mistakes give the same output, so the diagnosis comes from `enlarged`."""
        failing = self._runner.first_failing(map(enlarged.reseeded, range(FLAKY_TRIES)))
        large = self._runner.diagnosis(failing or self.smallest)
        if large is None or large.check != self.failure.check:
            return
        suspect = large.mistake_code
        small = self._runner.diagnosis(self.smallest, suspect) if suspect else None
        if large.code == large.check == self.failure.code and large.gradient == self.failure.gradient:
            large = changed(large, summary=self.failure.summary)  # undiagnosed, it goes with the evidence
        self.failure = large.with_evidence_of(small if small and small.code == suspect else self.failure)

    def _functions(self) -> tuple[str, ...]:
        """The names of the functions that have the failure, beginning with that of the smallest case."""
        runner, own = self._runner, self.smallest.job.function_index
        others = [index for index in range(len(self._names)) if index != own]
        failing = [
            index
            for index in others
            if runner.first_failing(filter(None, [runner.moved(self.smallest, index)]))
        ]
        return tuple(self._names[index] for index in (own, *failing)) if others else ()
