"""Investigating one failure: shrink it, confirm it in a fresh process, find its conditions, diagnose it."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from msgspec.structs import replace as changed

from moehunt.harness.hunt.triage.attempts import VALUES, Attempt, AttemptRunner
from moehunt.harness.hunt.triage.conditions import Condition, checked_on_smallest, find_conditions
from moehunt.harness.hunt.triage.dedupe import kind_from_conditions
from moehunt.harness.hunt.triage.shrink import Shrinker
from moehunt.harness.jobs import CheckJob
from moehunt.reports.records.findings import Failure

FLAKY_TRIES = 5


class Investigation:
    """Its attributes hold what is known so far, even after Ctrl-C. `avoided` is as for `Shrinker.run`."""

    def __init__(
        self, runner: AttemptRunner, attempt: Attempt, failure: Failure, avoided: Collection[int]
    ) -> None:
        self.failure, self.flaky = failure, False
        self.conditions: list[Condition] = []
        self._runner, self._first, self._avoided = runner, attempt, avoided
        self._shrinker = Shrinker(runner, attempt)

    @property
    def smallest(self) -> Attempt:
        return self._shrinker.best

    def run(self, earlier: Sequence[CheckJob]) -> None:
        """`earlier` is what the process had run before the case failed."""
        # Earlier calls can hide a failure too, for example by growing a workspace.
        if self.failure.check != "hang" and not self._runner.fails(self._runner.verdicts([self._first])[0]):
            self._runner.use_fresh_processes()
        if not self._shrink_and_confirm(self._first):
            self._retry_in_fresh_processes(earlier)
        if self.flaky:
            return
        enlarged = self.smallest
        if not (enlarged.after or enlarged.job.source):
            self.conditions, enlarged = find_conditions(self._runner, enlarged, self.failure.check)
            if enlarged != self.smallest:
                self.conditions = checked_on_smallest(self._runner, self.smallest, self.conditions)
        if self._runner.symptom == VALUES:
            self._diagnose(enlarged)
        kind = "stale state" if enlarged.after else kind_from_conditions(self.failure, self.conditions)
        self.failure = changed(self.failure, kind=kind)

    def _shrink_and_confirm(self, attempt: Attempt) -> bool:
        self._shrinker = Shrinker(self._runner, attempt)
        if attempt.job.source is None:
            self._shrinker.run(self._avoided)
        if self.failure.check == "hang":  # each try has had a fresh process already, and costs a timeout
            return True
        confirmed = self._runner.in_fresh_process(self.smallest)
        self.failure = confirmed or self.failure
        return confirmed is not None

    def _retry_in_fresh_processes(self, earlier: Sequence[CheckJob]) -> None:
        """The shrunk case passed in a fresh process. Tell a flaky failure from one that needs `earlier`."""
        first, runner = self._first, self._runner
        self._shrinker = Shrinker(runner, first)
        failures = sum(runner.in_fresh_process(first) is not None for _ in range(FLAKY_TRIES))
        start = first if failures == FLAKY_TRIES else None
        if not failures and earlier and runner.in_fresh_process(replace(first, after=tuple(earlier))):
            start = replace(first, after=tuple(earlier))
        runner.use_fresh_processes()
        if start is None or not self._shrink_and_confirm(start):
            self._shrinker, self.flaky = Shrinker(runner, start or first), True

    def _diagnose(self, enlarged: Attempt) -> None:
        """In a tiny case several mistakes give the same output, so the diagnosis comes from `enlarged`."""
        large = self._runner.verdicts([enlarged.with_case(enlarged.case, explain=True)])[0].failure
        if large is None or large.check != self.failure.check:
            return
        suspect = large.mistake_code
        again = self.smallest.with_case(self.smallest.case, explain=bool(suspect), suspect=suspect)
        small = self._runner.verdicts([again])[0].failure
        measured = small if small and small.mistake_code == suspect else self.failure
        self.failure = large.with_evidence_of(measured)
