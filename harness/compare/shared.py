"""Bugs that both targets have, where one case alone does not show that.

Such a bug may be flaky, need earlier calls, barely exceed the budget, meet a second bug that NEW has fixed,
or show on a case that only NEW takes. So NEW's failure is shrunk without OLD, and OLD is tried on the result.
If it fails alike, the bug counts as a known finding does: it excuses only itself.
"""

from collections.abc import Sequence
from itertools import count
from math import inf

from moehunt.harness.compare.pairs import PairedPool, PairedVerdict
from moehunt.harness.hunt.triage.attempts import (
    INEXACT,
    VALUES,
    Attempt,
    AttemptRunner,
    Clock,
    OutOfTime,
    Symptom,
    symptom_of,
)
from moehunt.harness.hunt.triage.investigation import Investigation
from moehunt.harness.hunt.triage.known import KnownBugs, has_grown
from moehunt.harness.hunt.triage.triage import attempt_for
from moehunt.harness.jobs import STATISTICAL_CHECKS, CheckJob, Verdict
from moehunt.harness.workers.pool import Result
from moehunt.reports.records.findings import NONDETERMINISM, Failure
from moehunt.reports.records.known import KnownFinding

_SEEDS, _FLAKY_SEEDS = 5, 24  # on which both are tried
# A flaky bug of both fails NEW and passes OLD at most one time in four, so once in 256 on this many tries.
_REPEATS = 4
_FLAKIER = 3  # times OLD's rate of failing, which 24 tries of each seldom give by chance


class SharedBugs:
    def __init__(self, pool: PairedPool) -> None:
        self._spaces, self._names = pool.spaces, [each.name for each in pool.info.signatures]
        self.clock = Clock(pool)
        self._bugs = KnownBugs(self.clock, self._spaces, self._names)
        self._new: set[Symptom] = set()  # the run is red for these, so no more of them are shrunk here
        self._numbers = count()
        self.ran_out_of_time = False

    def excusing(self, result: Result[CheckJob], failure: Failure) -> str | None:
        """The summary of the shared bug that NEW's `failure` is shown to be, or None."""
        paired, symptom, bug = attempt_for(result.job, failure), symptom_of(failure), None
        alone = paired.with_case(paired.case, digest=True)
        earlier = [CheckJob(each.case, each.function_index) for each in result.earlier]
        try:
            if not self._is_surely_new(paired, result.verdict, failure):
                bug = self._bugs.excusing(alone, failure, earlier)
                if not bug and symptom not in self._new and self._learn(alone, failure, earlier):
                    bug = self._bugs.excusing(alone, failure, earlier)
            if self._bugs.unverified:  # a hunt would excuse it on trust
                raise OutOfTime
        except OutOfTime:
            self.ran_out_of_time, bug = self.ran_out_of_time or symptom not in self._new, None
        if bug is None:
            self._new.add(symptom)
            return None
        return bug.failure.summary

    def _is_surely_new(self, paired: Attempt, verdict: Verdict, failure: Failure) -> bool:
        """Whether OLD does better on this very case, and not by luck or through earlier calls."""
        old, runner = _old(verdict), AttemptRunner(self.clock, self._spaces, failure)
        if old.failure and runner.fails(old):
            if runner.symptom != VALUES or NONDETERMINISM in (failure.kind, old.failure.kind):
                return False
            # With one of two bugs fixed, NEW is nearer to the exact result, unless they happened to cancel.
            others = () if _is_nearer(verdict) else runner.on_other_seeds(paired, _SEEDS)
            return (
                bool(others)
                and 2 * sum(not runner.fails(each) or _is_nearer(each) for each in others) < _SEEDS
            )
        if old.outcome == "refused" or (old.failure and old.failure.check not in ("rounding", "contract")):
            return False
        if runner.symptom in self._new:
            return True
        if not runner.in_fresh_process(paired):
            return False
        if _is_marginal(failure):
            return not any(runner.fails(_old(each)) for each in runner.on_other_seeds(paired, _SEEDS))
        return all(
            runner.fails(each) and not runner.fails(_old(each))
            for each in runner.repeated(paired, _REPEATS - 1)
        )

    def _learn(self, alone: Attempt, failure: Failure, earlier: Sequence[CheckJob]) -> bool:
        """Shrinks NEW's failure, and keeps it if OLD has it too."""
        runner = AttemptRunner(self.clock, self._spaces, failure, self._bugs.excusing)
        found = Investigation(runner, alone, (), self._names)
        found.run(earlier)
        smallest = found.smallest
        paired = smallest.with_case(smallest.case, digest=False)
        tries = [paired.reseeded(step) for step in range(_FLAKY_SEEDS if found.rate else _SEEDS)]
        verdicts = self.clock.run(tries, fresh=False, budgeted=False)
        only_new = [each.failure for each in verdicts if each.failure and runner.fails(each)]
        in_old = [bug for each in verdicts if (bug := _old(each).failure) and runner.fails(_old(each))]
        alike = sum(isinstance(each, PairedVerdict) and each.difference == "both_wrong" for each in verdicts)
        if found.rate:  # its wrong values differ from call to call, so only the two rates can be compared
            is_shared = _FLAKIER * len(in_old) >= max(alike + len(only_new), 1)
        elif all(map(_is_marginal, [*only_new, *in_old])):  # the rounding decides which of them fails
            is_shared = 2 * len(in_old) >= max(alike + len(only_new), 1)
        else:
            is_shared = alike >= max(len(only_new), 1)
        if is_shared:
            known = KnownFinding(
                id=f"shared {next(self._numbers)}",
                reason="OLD has it too",
                case=smallest.case,
                after=tuple(each.case for each in smallest.after),
                failure=found.failure,
                extent=found.extent,
            )
            self._bugs.add(known, smallest, found.failure, found.rate, found.extent)
        return is_shared


def _old(verdict: Verdict) -> Verdict:
    assert isinstance(verdict, PairedVerdict)
    return verdict.old


def _is_nearer(verdict: Verdict) -> bool:
    return _old(verdict).failure is not None and verdict.distance < _old(verdict).distance


def _is_marginal(failure: Failure) -> bool:
    """Whether other roundings alone could make the same bug pass."""
    is_small = failure.check in INEXACT and not has_grown(1, failure.error_ratio or inf)
    return is_small or failure.check in STATISTICAL_CHECKS
