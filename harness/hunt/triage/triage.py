"""From failing cases to findings: each new failure is investigated, and what is one bug is merged."""

import hashlib
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import msgspec
from msgspec.structs import replace as changed

from moehunt.cases.case import Case
from moehunt.cases.fields import NEEDS_PROOF, active_options, flatten
from moehunt.cases.search.space import Space
from moehunt.harness.hunt.events import Event, FailureSeen, FindingFound, FindingSeenAgain
from moehunt.harness.hunt.tasks import Task, earlier_calls
from moehunt.harness.hunt.triage.attempts import (
    VALUES,
    Attempt,
    AttemptRunner,
    Clock,
    OutOfTime,
    Symptom,
    symptom_of,
)
from moehunt.harness.hunt.triage.dedupe import Deduplicator, FailureSignature
from moehunt.harness.hunt.triage.investigation import Investigation
from moehunt.harness.hunt.triage.known import KnownBugs
from moehunt.harness.jobs import CheckJob, Verdict
from moehunt.harness.workers.pool import Pool, Result
from moehunt.reports.records.extent import Condition
from moehunt.reports.records.findings import CAST, Failure, Finding
from moehunt.reports.records.known import KnownFinding
from moehunt.reports.records.run import Counts

_LISTED_PATHS = 4


@dataclass(frozen=True)
class _Failed:
    task: Task
    result: Result[CheckJob]
    failure: Failure
    judged: int  # how many cases had been by then


class Triage:
    """Holds a run's findings by id, and calls `emit` for each one that it adds or sees again.

    Each investigation has a thread. Failures with its symptom wait for it, since it may explain them.
    Findings change only in the caller's thread, so the same calls give the same findings.

    Args:
        save: writes a finding's case file, and returns the finding with its replay command.
        follow_up: gets a failed task, and a similar case that avoids its bug, which may have hidden another.
        taken_ids: no new finding gets one of these.
    """

    def __init__(
        self,
        pool: Pool,
        spaces: Sequence[Space],
        counts: Counts,
        save: Callable[[Finding], Finding],
        emit: Callable[[Event], None],
        follow_up: Callable[[Task, Case | None], None],
        taken_ids: Collection[str] = (),
    ) -> None:
        self.findings: dict[str, Finding] = {}
        self.unfinished: list[str] = []  # the ids of those whose investigation was cut short
        self.search_spaces = spaces  # the engine narrows them to --only
        self.clock, self._names = Clock(pool), [signature.name for signature in pool.info.signatures]
        self.known = KnownBugs(self.clock, spaces, self._names)
        self._spaces, self._counts, self._taken_ids = spaces, counts, taken_ids
        self._save, self._emit, self._follow_up = save, emit, follow_up
        self._seen = Deduplicator(lambda failure: AttemptRunner(self.clock, spaces, failure))
        self._waiting: deque[_Failed] = deque()
        self._has_raised = False
        self._running: dict[Symptom, tuple[Future[None], Investigation, _Failed]] = {}

    @property
    def investigations(self) -> list[Future[None]]:
        return [future for future, _, _ in self._running.values()]

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def add(self, task: Task, result: Result[CheckJob]) -> None:
        """Attribute a failure to an earlier finding, or start to investigate it."""
        assert result.verdict.failure is not None
        self._waiting.append(_Failed(task, result, result.verdict.failure, self._counts.judged))
        self._attribute_waiting()

    def collect(self, *, wait: bool) -> None:
        """Make findings of the investigations that have ended. With `wait`, of the oldest, once it has."""
        ended = [symptom for symptom, (future, _, _) in self._running.items() if wait or future.done()]
        for symptom in ended[: 1 if wait else None]:
            future, found, failed = self._running[symptom]
            error = future.exception()
            self._conclude(found, failed, is_finished=error is None)
            del self._running[symptom]  # only now, so that Ctrl-C loses none
            if error and not isinstance(error, OutOfTime) and not self._has_raised:
                self._has_raised = True  # it ends the run, which must still keep the other findings
                raise error
        if ended:
            self._attribute_waiting()

    def stop(self) -> None:
        """Run no more attempts, and keep every failure, as far as it was shrunk."""
        self.clock.stop()
        self._attribute_waiting()
        while self._running:
            self.collect(wait=True)

    def recheck(self, known: KnownFinding, result: Result[CheckJob]) -> tuple[Verdict, str | None]:
        """As `KnownBugs.recheck`. If the case still fails as it was accepted, it becomes a finding."""
        attempt = replace(
            attempt_for(result.job, known.failure), after=tuple(earlier_calls(self._spaces, known.after))
        )
        job = replace(attempt.job, explain=result.job.explain, suspect=result.job.suspect)
        verdict, difference = self.known.recheck(known, attempt, job, result.verdict)
        if difference is None and verdict.failure and known.id not in self.findings:
            failure = known.failure.with_evidence_of(verdict.failure)
            finding = known.as_case_file().as_finding(known.id, failure, ())
            self.add_finding(changed(finding, known=known.reason, extent=known.extent))
        return verdict, difference

    def add_broken_contract(self, failure: Failure, case: Case, path: str | None) -> None:
        """A pinned probe is not shrunk. In place of conditions, its finding lists the paths that broke."""
        needs = () if path is None else (path,)
        finding = Finding(id="", failure=failure, case=case, needs=needs, first_seen=self._counts.judged)
        self._record(FailureSignature("", failure, case), finding, None)

    def add_finding(
        self, finding: Finding, origin: Result[CheckJob] | None = None, *, save: bool = True
    ) -> None:
        self.findings[finding.id] = self._save(finding) if save else finding
        self._emit(FindingFound(self.findings[finding.id], origin))

    def _attribute_waiting(self) -> None:
        """A failure leaves the queue only when it has been dealt with, so that Ctrl-C loses none."""
        for failed in list(self._waiting):
            if symptom_of(failed.failure) not in self._running:
                self._attribute(failed)
                self._waiting.remove(failed)

    def _attribute(self, failed: _Failed) -> None:
        job, failure = failed.result.job, failed.failure
        attempt = attempt_for(job, failure)
        earlier = [CheckJob(each.case, each.function_index, each.source) for each in failed.result.earlier]
        if bug := self.known.excusing(attempt, failure, earlier):
            self._seen_again(bug.known.id)
            self._follow_up(failed.task, self._without_a_condition(job, bug.conditions))
        elif signature := self._seen.match(failure, attempt):
            self._seen_again(signature.finding_id)
            self._follow_up(failed.task, self._without_a_condition(job, signature.conditions))
        else:
            runner = AttemptRunner(self.clock, self.search_spaces, failure, self.known.excusing)
            # A NaN may shrink to a wrong number, unless that may be another finding's.
            runner.only_alike = any(
                symptom_of(each.failure) == runner.symptom for each in self.findings.values()
            )
            if any(each.stateful for each in self._seen.signatures):
                runner.use_fresh_processes()
            avoided = self._seen.functions_with_other_bugs(failure, attempt)
            found, thread = Investigation(runner, attempt, avoided, self._names), ThreadPoolExecutor(1)
            self._running[runner.symptom] = thread.submit(found.run, earlier), found, failed
            thread.shutdown(wait=False)
            self._emit(FailureSeen(failure, job.case))

    def _conclude(self, found: Investigation, failed: _Failed, *, is_finished: bool) -> None:
        smallest, failure, extent = found.smallest, found.failure, found.extent
        job, after = smallest.job, tuple(each.case for each in smallest.after)
        conditions = extent.conditions if extent else ()
        # One cast shows as a rounding in this case, and as a wrong value in that.
        for bug in (
            self.known.with_cast_in(failure.stage, smallest) if failure.kind == CAST and extent else ()
        ):
            accepted = str(bug.known.failure.rounds or bug.known.failure.code)
            if bug.runner.symptom != symptom_of(failure) and _cast_format(failure) in accepted:
                self.known.add(bug.known, smallest, failure, extent=extent)
                return self._seen_again(bug.known.id)
        finding = Finding(
            id="",
            failure=failure,
            case=job.case,
            after=after,
            source=job.source,
            needs=tuple(str(each) for each in conditions if each.confirmed),
            flaky=found.rate is not None,
            extent=extent,
            first_seen=failed.judged,
        )
        functions = frozenset([failed.result.job.function_index, job.function_index])
        signature = FailureSignature("", failure, job.case, functions, conditions, bool(after), found.rate)
        before = len(self.findings)
        finding_id = self._record(signature, finding, failed.result)
        if not is_finished and len(self.findings) > before:
            self.unfinished.append(finding_id)
        return None

    def _record(self, signature: FailureSignature, finding: Finding, origin: Result[CheckJob] | None) -> str:
        """Merge `finding` into an earlier one of the same bug, or add it under a new id. Returns the id."""
        if same := next((each for each in self._seen.signatures if each.is_same_bug(signature)), None):
            finding_id = same.finding_id
            self._seen_again(finding_id, finding.needs if finding.failure.check == "contract" else ())
        else:
            finding_id = _new_id(finding, [*self.findings, *self._taken_ids])
            self.add_finding(changed(finding, id=finding_id), origin)
        self._seen.signatures.append(replace(signature, finding_id=finding_id))
        return finding_id

    def _seen_again(self, finding_id: str, paths: tuple[str, ...] = ()) -> None:
        finding = self.findings[finding_id]
        if finding.failure.check == "contract":
            finding = changed(finding, needs=tuple(dict.fromkeys(finding.needs + paths))[:_LISTED_PATHS])
        self.findings[finding_id] = changed(finding, occurrences=finding.occurrences + 1)
        self._emit(FindingSeenAgain(self.findings[finding_id]))

    def _without_a_condition(self, job: CheckJob, conditions: Sequence[Condition]) -> Case | None:
        usable = [each for each in conditions if each.is_option or each.is_edge] or conditions
        if not usable:
            return None
        chosen, space = usable[job.case.seed % len(usable)], self.search_spaces[job.function_index]
        value = min(chosen.passing_above) if chosen.passing_above else chosen.passing[0]
        return space.nearest_valid(flatten(job.case) | {chosen.name: value}, [chosen.name])


def _cast_format(failure: Failure) -> str:
    """Empty if the failure's code names none."""
    return failure.code.rpartition(":")[2] if failure.code.startswith("cast:") else ""


def _new_id(finding: Finding, taken: Collection[str]) -> str:
    """A hash of the symptom and the shrunk case, so that it is the same from run to run.

    Different wrong values can shrink to one case. The likeliest is hashed with no more than that: an
    ignored option if the case has one, or else an error that no mistake explains. The rest add what they are.
    """
    failure, case = finding.failure, finding.case.replace(seed=0)
    identity: list[object] = [symptom_of(failure), case]
    likeliest = "budget" if NEEDS_PROOF.isdisjoint(active_options(case)) else "ignored"
    if symptom_of(failure) == VALUES and (failure.check, failure.code.partition(":")[0]) != (
        "budget",
        likeliest,
    ):
        identity.append([failure.check, failure.code, failure.kind if failure.check == "repeat" else ""])
    if finding.after or finding.flaky:
        identity.append("stale" if finding.after else "flaky")
    digest = hashlib.sha256(msgspec.json.encode(identity)).hexdigest()
    return next(name for length in range(4, len(digest)) if (name := f"F-{digest[:length]}") not in taken)


def attempt_for(job: CheckJob, failure: Failure) -> Attempt:
    """The job without its extra work. The rounding is searched for again only if it is the failure."""
    query = None
    if failure.rounds is not None and job.rounding is not None:
        query = replace(job.rounding, hints=(failure.rounds,), pinned=None)
    return Attempt(CheckJob(job.case, job.function_index, job.source, rounding=query))
