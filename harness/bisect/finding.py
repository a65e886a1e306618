"""Bisecting a finding: a revision is bad if the saved case fails there in the same way as at --bad."""

import math
from collections.abc import Callable, Iterator
from itertools import islice

from msgspec.structs import replace

from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import describe
from moehunt.harness.bisect.history import Checkouts
from moehunt.harness.bisect.search import Predicate, ResultPair, RevisionResult, find_good
from moehunt.harness.hunt.baseline import Baseline, refusal_of_pinned_path
from moehunt.harness.hunt.replay import functions_for
from moehunt.harness.hunt.tasks import supporting_functions
from moehunt.harness.hunt.triage.attempts import VALUES, symptom_of
from moehunt.harness.jobs import CheckJob, RoundingQuery, Verdict
from moehunt.harness.workers.pool import Pool
from moehunt.reports.records.findings import CaseFile, Failure

_STEADY = 3  # failures in a row at --bad, after which each revision is tried only once
_FLAKY_FAILURES, _MAX_TRIES = 8, 100  # to estimate how often a flaky case fails
_PASSES_AT_BAD = 10  # after which a case that was not saved as flaky counts as passing there
_FALSE_PASS_RATE = 0.005  # the accepted chance that a bad revision passes every try


class FindingPredicate(Predicate):
    """Runs `saved` in fresh processes of `pool`, and at --good in those of `good_pool` if there is one.

    Without a --good, it searches backwards for one, and calls `show` with each result on the way.
    """

    def __init__(
        self,
        checkouts: Checkouts,
        saved: CaseFile,
        baseline: Baseline,
        pool: Pool,
        good_pool: Pool | None = None,
        show: Callable[[str, RevisionResult], None] = lambda revision, result: None,
    ) -> None:
        self._checkouts, self._saved, self._baseline, self._pool = checkouts, saved, baseline, pool
        # The saved diagnosis came from a larger case, so this case's own is taken from --bad.
        self._failure = saved.failure and replace(saved.failure, mistake="", code=saved.failure.check)
        self._error_ratio: float | None = None  # set if it is the same on every try
        self._function: str | None = None  # the one of the target's functions that fails
        with checkouts.at_end("bad") as revision:
            failures, tries = self._reproduce(checkouts.start(pool, revision))
        self._failure, is_flaky = failures[0], saved.flaky or tries > len(failures)
        self._tries_if_flaky = tries_to_trust(len(failures), tries)
        self._tries = self._tries_if_flaky if is_flaky else 1
        ratios = {each.error_ratio for each in failures}
        self._error_ratio = ratios.pop() if len(ratios) == 1 and not is_flaky else None
        checkouts.history.good = checkouts.history.good or find_good(checkouts, self, show)
        with checkouts.at_end("good") as revision:
            good = self._test(checkouts.start(good_pool or pool, revision), max(self._tries, _STEADY))
            if good.mark != "good":
                raise InvalidInput(f"the case must pass, but it {good.summary}")
        self.ends = (
            good,
            self._bad(f"fails {len(failures)} of {tries} tries" if is_flaky else "fails", failures[0]),
        )
        self.subject = f"{self._failure.kind}: {self._failure.summary}\non {describe(saved.case)}"

    def test(self, revision: str) -> RevisionResult:
        return self._test(self._checkouts.start(self._pool, revision), self._tries)

    def confirm(self, parent: str, culprit: str, result: RevisionResult) -> ResultPair:
        self._tries = self._tries_if_flaky  # if the search has to go on, the case is flaky after all
        return self.test(parent), result

    def _reproduce(self, pool: Pool) -> tuple[list[Failure], int]:
        """The failures at --bad, and how many tries they took."""
        failures: list[Failure] = []
        for tries, (function, verdict) in enumerate(islice(self._attempts(pool), _MAX_TRIES), 1):
            if verdict.failure and self._matches(verdict.failure):
                failures.append(verdict.failure)
                self._function, self._failure = function, failures[0]
            is_steady = tries == len(failures) and not self._saved.flaky
            needed = (1 if failures[0].check == "hang" else _STEADY) if is_steady else _FLAKY_FAILURES
            if len(failures) >= needed or not (failures or self._saved.flaky or tries < _PASSES_AT_BAD):
                break
        if not failures:
            expected = "fail as saved" if self._failure else "fail"
            raise InvalidInput(f"the case must {expected}, but it {_outcome_text(verdict)}")
        return failures, tries

    def _test(self, pool: Pool, max_tries: int) -> RevisionResult:
        for tries, (_, verdict) in enumerate(islice(self._attempts(pool), max_tries), 1):
            if verdict.failure and self._matches(verdict.failure):
                return self._bad(f"fails at try {tries}" if tries > 1 else "fails", verdict.failure)
            if verdict.outcome != "passed":
                return RevisionResult("skip", self._checkouts.relative_paths(_outcome_text(verdict)))
            if self._failure and _is_about_rounding(self._failure) and verdict.rounding is None:
                return RevisionResult("skip", "has a rounding that cannot be identified")
        summary = f"passes {max_tries} of {max_tries} tries" if max_tries > 1 else "passes"
        return RevisionResult("good", summary, f"{verdict.error_ratio:.0%} of the error budget used")

    def _attempts(self, pool: Pool) -> Iterator[tuple[str | None, Verdict]]:
        """Endless tries. Each yields the name and verdict of the target's function that did worst."""
        info, saved = pool.info, self._saved
        spaces = [signature.space() for signature in info.signatures]
        names = [signature.name for signature in info.signatures]
        after = [
            CheckJob(case, index) for case in saved.after for index in supporting_functions(spaces, case)[:1]
        ]
        indices = functions_for(saved, info, spaces)
        lost = [each for each, _ in self._baseline.losses(info) if self._failure and self._matches(each)]
        refusal = Verdict("refused", refusal=str(spaces[-1].why_unsupported(saved.case)))
        while lost:  # a pinned parameter or function is gone, which no call can show
            yield None, Verdict("failed", lost[0])
        while True:
            chosen = [index for index in indices if names[index] == self._function] or indices
            runs = {index: pool.submit(self._job(pool, index), after=after, urgent=True) for index in chosen}
            verdicts = [
                (names[index], self._with_refusal(run.result().verdict)) for index, run in runs.items()
            ]
            yield max(
                verdicts or [(self._function or "", self._with_refusal(refusal))],
                key=lambda each: (self._matches(each[1].failure), bool(each[1].failure), each[1].is_judged),
            )

    def _job(self, pool: Pool, index: int) -> CheckJob:
        saved, failure, query = self._saved, self._failure, None
        if failure is None or _is_about_rounding(failure):
            paths = self._baseline.paths(pool.info, index).values()
            query = RoundingQuery(
                (failure.rounds,) if failure and failure.rounds else (),
                self._baseline.accepted(pool.info, index),
                next((path.rounds for path in paths if path.case == saved.case), None),
            )
        suspect = saved.failure.mistake_code if saved.failure else ""
        return CheckJob(saved.case, index, saved.source, explain=True, suspect=suspect, rounding=query)

    def _with_refusal(self, verdict: Verdict) -> Verdict:
        """Turn a refusal into a failure, if the finding is that a pinned path is refused."""
        refusal = refusal_of_pinned_path(verdict.refusal)
        is_followed = verdict.outcome == "refused" and self._failure and self._failure.site == refusal.site
        return Verdict("failed", refusal) if is_followed else verdict

    def _matches(self, failure: Failure | None) -> bool:
        """Whether this is the failure that is followed. A bug's source line may move between revisions."""
        followed = self._failure
        if failure is None or followed is None:
            return failure is not None
        if followed.check == failure.check == "exception":
            message, other = (symptom_of(each)[1].removeprefix(each.site) for each in (followed, failure))
            return followed.site == failure.site or message == other
        if symptom_of(followed) != symptom_of(failure):
            return False
        if symptom_of(followed) != VALUES or followed.mistake_code:
            return followed.mistake_code == failure.mistake_code
        # Only its size tells unexplained errors apart. Other roundings move it by two budgets at most.
        ratio = failure.error_ratio or math.inf
        return self._error_ratio is None or math.isclose(ratio, self._error_ratio, rel_tol=0.1, abs_tol=2)

    def _bad(self, summary: str, failure: Failure) -> RevisionResult:
        evidence = f"{failure.summary}\n{failure.evidence}".strip()
        return RevisionResult("bad", summary, self._checkouts.relative_paths(evidence))


def tries_to_trust(failures: int, tries: int) -> int:
    """How many passes in a row make a revision good, for a case with `failures` in `tries` at --bad.

    The failure rate is itself uncertain, so the chance of each further pass is Laplace's rule of succession.
    """
    passes, chance = 0, 1.0
    while chance > _FALSE_PASS_RATE and passes < 10 * _MAX_TRIES:
        chance *= (tries - failures + passes + 1) / (tries + passes + 2)
        passes += 1
    return passes


def _is_about_rounding(failure: Failure) -> bool:
    is_changed_pin = failure.check == "contract" and failure.kind in ("cast", "changed rounding")
    return failure.check == "rounding" or is_changed_pin


def _outcome_text(verdict: Verdict) -> str:
    if failure := verdict.failure:
        ratio = f" ({failure.error_ratio:,.1f}x)" if failure.error_ratio else ""
        return f"fails in another way: {failure.summary}{ratio}"
    if verdict.outcome == "passed":
        return "passes, but its rounding is not identified" if verdict.rounding_unidentified else "passes"
    return (
        f"is refused: {verdict.refusal}" if verdict.refusal else "has an error budget larger than its output"
    )
