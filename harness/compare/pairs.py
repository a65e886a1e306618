"""A pool that runs each case on OLD and then on NEW, and fails it only for what NEW has made worse.

The engine and triage take it for one target's pool, so they shrink and explain a difference as they do a bug.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.cases.shapes import peak_bytes
from moehunt.harness.compare.sides import Side
from moehunt.harness.hunt.tasks import supporting_functions
from moehunt.harness.hunt.triage.attempts import VALUES, is_alike, symptom_of
from moehunt.harness.hunt.triage.conditions import is_large
from moehunt.harness.hunt.triage.known import has_grown
from moehunt.harness.jobs import CaseJob, CheckJob, OutputsJob, RoundingQuery, SameErrorJob, Verdict
from moehunt.harness.workers.pool import Pool, Result
from moehunt.reports.records.comparison import Outcome
from moehunt.reports.records.findings import Failure

_DIAGNOSES = 3  # of OLD's failures with one symptom, dtype and format; each tries many mistakes
_MAX_SENT_BYTES = 2**33  # a larger case's outputs are not sent between workers
_BITS = Failure(check="bits", kind="other bits", summary="the output's bits are not OLD's")


@dataclass(frozen=True, kw_only=True)
class PairedVerdict(Verdict):
    """NEW's verdict. Where OLD fails alike, its outcome is "failed", but it has no failure to follow."""

    old: Verdict
    difference: Outcome
    detail: str = ""


def refusal(reason: str, old_failure: Failure | None = None, *, was_run: bool = False) -> Failure:
    """NEW's refusal of a case that OLD supports. `was_run` says if OLD was called on it."""
    evidence = "OLD takes it" if was_run else "OLD declares it, and is too slow here to be tried on it"
    if old_failure:
        evidence += f", but fails: {old_failure.summary}"
    site = re.sub(r"\b\d+\b", "N", reason)
    return Failure(check="refusal", kind="newly refused", summary=reason, evidence=evidence, site=site)


class PairedPool(Pool):
    """NEW's pool. A check that asks for a digest itself, and any other job, runs on NEW alone.

    Call `pair_with` before the first job. The two take turns, so as many processes work as in a hunt.
    """

    def pair_with(self, old: Pool, side: Side, *, bitwise: bool) -> None:
        """`old` runs the target of `side`."""
        self.old, self._side, self._bitwise = old, side, bitwise
        self.spaces = [each.space() for each in self.info.signatures]
        self.old_spaces = [each.space() for each in old.info.signatures]
        self._diagnosed: Counter[object] = Counter()

    @property
    def notes(self) -> list[str]:
        return [*super().notes, *(f"OLD: {each}" for each in self.old.notes)]

    def seconds_running(self, case: Case) -> float:
        return max(super().seconds_running(case), self.old.seconds_running(case))

    def why_dropped(self, index: int, case: Case) -> str:
        """Why NEW takes no such case, in the words of its function `index` or else of one with the op."""
        alike = [each for each in (self.spaces[index], *self.spaces) if each.op == case.op]
        return str(alike[0].why_unsupported(case)) if alike else f"it computes no {case.op}"

    def run(self, job: CaseJob[Any], after: Sequence[CheckJob] | None = None) -> Result[Any]:
        if not isinstance(job, CheckJob) or job.digest:
            return super().run(job, after)
        asked = replace(job, digest=True)
        old = self._run_old(asked, after)
        new = self._run_new(asked, after, try_others=old.verdict.outcome != "refused")
        verdict = self._paired(old, new, after)
        return Result(job, verdict, new.earlier, old.seconds + new.seconds)

    def _run_old(self, job: CheckJob, after: Sequence[CheckJob] | None = None) -> Result[CheckJob]:
        """On OLD's function of the same name, or else on the first one that takes the case."""
        result = _refused(job, str(self.old_spaces[-1].why_unsupported(job.case)))
        for index in self._old_functions(job):
            result = self._on_old(replace(job, function_index=index), after)
            if result.verdict.outcome != "refused":
                break
        return result

    def as_shared(self, verdict: PairedVerdict, summary: str) -> PairedVerdict:
        """`verdict`, once other cases have shown that OLD has its bug. Other bits remain other bits."""
        failure = _BITS if self._bitwise and _bits_differ(verdict.old, verdict) else None
        return replace(verdict, failure=failure, difference="both_wrong", detail=summary)

    def _on_old(self, job: CaseJob[Any], after: Sequence[CheckJob] | None) -> Result[Any]:
        """`after` has NEW's jobs."""
        earlier = after and [
            replace(each, function_index=index) for each in after for index in self._old_functions(each)[:1]
        ]
        try:
            return self.old.run(job, earlier)
        except InvalidInput as error:
            raise self._side.error(error) from error

    def _old_functions(self, job: CheckJob) -> list[int]:
        name, theirs = self.info.signatures[job.function_index].name, self.old.info.signatures
        return sorted(supporting_functions(self.old_spaces, job.case), key=lambda at: theirs[at].name != name)

    def _run_new(
        self, job: CheckJob, after: Sequence[CheckJob] | None, *, try_others: bool
    ) -> Result[CheckJob]:
        """With `try_others`, a case that another of NEW's functions takes is no refusal of the target."""
        if self.spaces[job.function_index].why_unsupported(job.case):
            result = _refused(job, self.why_dropped(job.function_index, job.case))
        else:
            result = super().run(job, after)
        for index in supporting_functions(self.spaces, job.case) if try_others else ():
            if result.verdict.outcome == "refused" and index != job.function_index:
                other = super().run(replace(job, function_index=index), after)
                result = result if other.verdict.outcome == "refused" else other
        return result

    def _paired(
        self, old: Result[CheckJob], new: Result[CheckJob], after: Sequence[CheckJob] | None
    ) -> PairedVerdict:
        before, now = old.verdict, new.verdict
        difference, detail, failure = self._difference(old, new, after)
        if self._bitwise and _bits_differ(before, now) and not failure:
            if self._has_atomics(old):
                difference = "atomics"
            else:
                failure = _BITS
        paired = PairedVerdict(**vars(now), old=before, difference=difference, detail=detail)
        seconds = max(before.seconds, now.seconds)
        return replace(paired, outcome="failed" if failure else now.outcome, failure=failure, seconds=seconds)

    def _has_atomics(self, old: Result[CheckJob]) -> bool:
        return self.old.info.signatures[old.job.function_index].has_atomics(old.job.case)

    def _difference(
        self, old: Result[CheckJob], new: Result[CheckJob], after: Sequence[CheckJob] | None
    ) -> tuple[Outcome, str, Failure | None]:
        """What the case shows, in a word and in detail, and what of NEW's failure OLD lacks."""
        before, now = old.verdict, new.verdict
        if now.outcome == "refused":
            if before.outcome == "refused":
                return "both_refuse", "", None
            return "newly_refused", now.refusal, refusal(now.refusal, before.failure, was_run=True)
        # A broken pin is no wrong result. OLD may only have been pinned otherwise.
        old_bug, new_bug = (each.failure if _is_bug(each.failure) else None for each in (before, now))
        if old_bug and new_bug:
            new_bug = self._beyond_old(old, new, after)
            if new_bug is None:
                return "both_wrong", self._diagnosis(old, old_bug), None
        if new_bug:
            return "new_wrong", new_bug.summary, new_bug
        broken_pin = (
            None if before.failure and before.rounding == now.rounding and not old_bug else now.failure
        )
        if before.outcome == "refused":
            return "only_new", "", broken_pin
        if old_bug:
            return "old_wrong", self._diagnosis(old, old_bug), broken_pin
        if before.digest == now.digest:
            return "same_bits", "", broken_pin
        if self._has_atomics(old):
            return "atomics", "", broken_pin
        change = self._rounding_change(before, new)
        return "other_rounding" if change else "other_bits", change, broken_pin

    def _beyond_old(
        self, old: Result[CheckJob], new: Result[CheckJob], after: Sequence[CheckJob] | None
    ) -> Failure | None:
        """Both fail. None if NEW's failure is OLD's, and no worse."""
        before, now, query = old.verdict.failure, new.verdict.failure, new.job.rounding
        assert before is not None
        assert now is not None
        if before.check == now.check == "rounding" and query:  # it names only the first of several casts
            accepted = frozenset([*(query.accepted or ()), *(before.rounds or {}).items()])
            job = replace(new.job, rounding=replace(query, accepted=accepted))
            failure = super().run(job, after).verdict.failure
            return failure if _is_bug(failure) else None
        if before.check == now.check == "exception":  # its line may have been edited
            message, other = (symptom_of(each)[1].removeprefix(each.site) for each in (before, now))
            return None if (message, before.stage) == (other, now.stage) else now
        if not is_alike(before, now) or (now.check == "repeat" and before.kind != now.kind):
            return now
        if symptom_of(now) != VALUES:
            return None
        # There is no ratio where nothing is allowed, as for ids.
        if now.check == "budget" and has_grown(before.error_ratio or inf, now.error_ratio or inf):
            return now
        has_same_bits = bool(new.verdict.digest) and old.verdict.digest == new.verdict.digest
        return None if has_same_bits or self._adds_no_error(old.job, new.job, after) else now

    def _adds_no_error(self, old: CheckJob, new: CheckJob, after: Sequence[CheckJob] | None) -> bool:
        """A second bug may leave the worst element as it was, so all of the values are compared."""
        if peak_bytes(new.case) > _MAX_SENT_BYTES:
            return False
        outputs = self._on_old(OutputsJob(old.case, old.function_index), after).answer
        if not isinstance(outputs, bytes):
            return False
        return super().run(SameErrorJob(new.case, new.function_index, outputs), after).answer is True

    def _diagnosis(self, old: Result[CheckJob], failure: Failure) -> str:
        """OLD's failure in words. Only the first few of a kind are diagnosed."""
        case = old.job.case
        key = old.job.function_index, case.dtype, case.format, failure.check
        if symptom_of(failure) == VALUES and self._diagnosed[key] < _DIAGNOSES and not is_large(case):
            self._diagnosed[key] += 1
            job = replace(old.job, explain=True, rounding=None)
            failure = self._on_old(job, None).verdict.failure or failure
        return self._side.without_scratch(failure.summary)

    def _rounding_change(self, before: Verdict, new: Result[CheckJob]) -> str:
        """Holds NEW to OLD's rounding as to a pin, since two searches may name one rounding differently.

        That takes several calls, so it is left to the probes, which come without hints.
        """
        query = new.job.rounding
        if not query or query.hints or before.rounding in (None, new.verdict.rounding):
            return ""
        hints = () if new.verdict.rounding is None else (new.verdict.rounding,)
        pinned = RoundingQuery(hints, None, before.rounding, query.repeat_small)
        failure = super().run(replace(new.job, rounding=pinned)).verdict.failure
        if failure is None or _is_bug(failure):
            return ""
        return failure.summary if failure.site != "unread" else "OLD's no longer fits, and no other does"


def _bits_differ(old: Verdict, new: Verdict) -> bool:
    return bool(old.digest and new.digest) and old.digest != new.digest


def _is_bug(failure: Failure | None) -> bool:
    return failure is not None and failure.check != "contract"


def _refused(job: CheckJob, reason: str) -> Result[CheckJob]:
    return Result(job, Verdict("refused", refusal=reason), [])


def has_values(case: Case) -> bool:
    return case.tokens > 0 and not case.damage
