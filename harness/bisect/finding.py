"""Following one finding: a revision is bad if its case fails in the same way."""

from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import describe
from moehunt.harness.bisect.likeness import is_same_failure, times_over_budget
from moehunt.harness.bisect.rig import Rig
from moehunt.harness.bisect.search import Look, at_end
from moehunt.harness.hunt.baseline import Baseline, refusal_of_pinned_path
from moehunt.harness.hunt.replay import entries_for
from moehunt.harness.hunt.tasks import supporting_functions
from moehunt.harness.jobs import CheckJob, RoundingQuery, Verdict
from moehunt.harness.workers.pool import Pool
from moehunt.reports.records.findings import CaseFile, Failure

_STEADY = 3  # failures in a row, after which one pass is trusted until the last step
_ENOUGH_FAILURES, _MOST_TRIES = 8, 100  # to learn how often a flaky case fails
_TRIES_OF_A_PASS = 10  # before a case that is not known as flaky counts as passing at the bad end
_LUCKY_PASS = 0.005  # the chance that a bad revision passes every try


class FindingQuestion:
    def __init__(
        self, rig: Rig, saved: CaseFile, terms: Baseline, pool: Pool, baseline: Pool | None = None
    ) -> None:
        """`baseline` runs the good end, if `pool` is to stay at the bad one."""
        self._rig, self._saved, self._terms, self._pool = rig, saved, terms, pool
        # The saved diagnosis came from a larger case, so this one's is taken from the bad end.
        self._failure = saved.failure and replace(saved.failure, mistake="", code=saved.failure.check)
        self._size: float | None = None
        self._function: str | None = None  # of several, the one that fails
        with at_end(rig, rig.history.bad):
            failures, tries = self._study(rig.start(pool, rig.history.bad))
        self._failure, rate = failures[0], f"fails {len(failures)} of {tries} tries"
        is_flaky = saved.flaky or tries > len(failures)
        self._hard_tries = tries_to_trust(len(failures), tries)
        self._tries = self._hard_tries if is_flaky else 1
        sizes = {times_over_budget(each) for each in failures}
        self._size = sizes.pop() if len(sizes) == 1 and not is_flaky else None
        with at_end(rig, rig.history.good):
            good = self._look(rig.start(baseline or pool, rig.history.good), max(self._tries, _STEADY))
            if good.mark != "good":
                raise InvalidInput(f"the case must pass, but it {good.summary}")
        self.ends = good, Look("bad", rate if is_flaky else "fails", self._evidence(failures[0]))
        self.subject = f"{self._failure.kind}: {self._failure.summary}\non {describe(saved.case)}"

    def look(self, revision: str) -> Look:
        return self._look(self._rig.start(self._pool, revision), self._tries)

    def confirm(self, before: str, culprit: str, seen: Look) -> tuple[Look, Look]:
        self._tries = self._hard_tries  # if the search has to go on, the case is flaky after all
        return self.look(before), seen

    def _study(self, pool: Pool) -> tuple[list[Failure], int]:
        """The failures at the bad end, and how many tries they took."""
        failures: list[Failure] = []
        for tries, (function, verdict) in enumerate(islice(self._tries_on(pool), _MOST_TRIES), 1):
            if self._shows(verdict):
                assert verdict.failure is not None
                failures.append(verdict.failure)
                self._function, self._failure = function, failures[0]
            is_steady = tries == len(failures) and not self._saved.flaky
            needed = (1 if failures[0].check == "hang" else _STEADY) if is_steady else _ENOUGH_FAILURES
            if len(failures) >= needed or not (failures or self._saved.flaky or tries < _TRIES_OF_A_PASS):
                break
        if not failures:
            raise InvalidInput(
                f"the case must fail{' as saved' * bool(self._failure)}, but it {_did(verdict)}"
            )
        return failures, tries

    def _look(self, pool: Pool, most: int) -> Look:
        for tries, (_, verdict) in enumerate(islice(self._tries_on(pool), most), 1):
            if verdict.failure and self._shows(verdict):
                summary = f"fails at try {tries}" if tries > 1 else "fails"
                return Look("bad", summary, self._evidence(verdict.failure))
            if verdict.outcome != "passed":
                return Look("skip", self._rig.without_folders(_did(verdict)))
            if self._failure and _is_of_rounding(self._failure) and verdict.rounding is None:
                return Look("skip", "has a rounding that cannot be read")
        summary = f"passes {most} of {most} tries" if most > 1 else "passes"
        return Look("good", summary, f"{verdict.error_ratio:.0%} of the error budget used")

    def _tries_on(self, pool: Pool) -> Iterator[tuple[str | None, Verdict]]:
        """Without end, each in a fresh process. Of the target's functions, the one that looks worst."""
        description, saved = pool.info, self._saved
        spaces = [interface.space() for interface in description.signatures]
        names = [interface.name for interface in description.signatures]
        after = [
            CheckJob(case, entry) for case in saved.after for entry in supporting_functions(spaces, case)[:1]
        ]
        entries = entries_for(saved, description, spaces)
        lost = [each for each, _ in self._terms.losses(description) if self._is_same(each)]
        refusal = Verdict("refused", refusal=str(spaces[-1].why_unsupported(saved.case)))
        while True:
            if lost and self._failure:
                yield None, Verdict("failed", lost[0])
                continue
            chosen = [entry for entry in entries if names[entry] == self._function] or entries
            runs = [
                (names[entry], pool.submit(self._request(pool, entry), after=after, urgent=True))
                for entry in chosen
            ]
            verdicts = [(name, self._as_finding(run.result().verdict)) for name, run in runs]
            yield max(
                verdicts or [(self._function or "", self._as_finding(refusal))],
                key=lambda each: (self._shows(each[1]), each[1].failure is not None, each[1].is_judged),
            )

    def _request(self, pool: Pool, entry: int) -> CheckJob:
        saved, failure, question = self._saved, self._failure, None
        if failure is None or _is_of_rounding(failure):
            paths = self._terms.paths(pool.info, entry).values()
            question = RoundingQuery(
                (failure.rounds,) if failure and failure.rounds else (),
                self._terms.accepted(pool.info, entry),
                next((path.rounds for path in paths if path.case == saved.case), None),
            )
        suspect = saved.failure.mistake_code if saved.failure else ""
        return CheckJob(saved.case, entry, saved.source, explain=True, suspect=suspect, rounding=question)

    def _as_finding(self, verdict: Verdict) -> Verdict:
        """A refusal is the failure, where a pinned path's is followed."""
        refusal = refusal_of_pinned_path(verdict.refusal)
        follows_it = verdict.outcome == "refused" and self._failure and self._failure.site == refusal.site
        return Verdict("failed", refusal) if follows_it else verdict

    def _shows(self, verdict: Verdict) -> bool:
        return verdict.failure is not None and self._is_same(verdict.failure)

    def _is_same(self, failure: Failure) -> bool:
        return self._failure is None or is_same_failure(self._failure, failure, self._size)

    def _evidence(self, failure: Failure) -> str:
        return self._rig.without_folders(f"{failure.summary}\n{failure.evidence}".strip())


def tries_to_trust(failures: int, tries: int) -> int:
    """Passes in a row that a revision as flaky as that would reach only by `_LUCKY_PASS`.

    The rate is uncertain too: under a flat prior, each further pass has the chance in the loop.
    """
    passes, chance = 0, 1.0
    while chance > _LUCKY_PASS and passes < 10 * _MOST_TRIES:
        chance *= (tries - failures + passes + 1) / (tries + passes + 2)
        passes += 1
    return passes


def _is_of_rounding(failure: Failure) -> bool:
    return failure.check == "rounding" or (
        failure.kind in ("cast", "changed rounding") and failure.check == "contract"
    )


def _did(verdict: Verdict) -> str:
    if failure := verdict.failure:
        size = f" ({times:,g}x)" if (times := times_over_budget(failure)) else ""
        return f"fails in another way: {failure.summary}{size}"
    if verdict.outcome == "passed":
        return "passes, but no contract fits its rounding" if verdict.unread else "passes"
    return f"is refused: {verdict.refusal}" if verdict.refusal else "has a budget larger than its signal"
