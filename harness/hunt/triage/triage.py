"""From failing cases to findings: each new failure is investigated, and what is one bug is merged."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec
from msgspec.structs import replace as changed

from moehunt.cases.case import Case
from moehunt.cases.fields import flatten
from moehunt.cases.search.space import Space
from moehunt.harness.hunt.events import Event, FindingFound, FindingSeenAgain
from moehunt.harness.hunt.triage.attempts import Attempt, AttemptRunner, symptom_of
from moehunt.harness.hunt.triage.conditions import Condition
from moehunt.harness.hunt.triage.dedupe import IDENTIFIED_BY_SYMPTOM, Deduplicator, FailureSignature
from moehunt.harness.hunt.triage.investigation import Investigation
from moehunt.harness.jobs import CheckJob
from moehunt.harness.workers.pool import Pool, Result
from moehunt.reports.records.findings import Failure, Finding
from moehunt.reports.records.known import KnownFinding
from moehunt.reports.records.run import Counts

_LISTED_PATHS = 4


class Triage:
    """Holds a run's findings by id, and calls `emit` for each one that it adds or sees again.

    `save` writes a finding's case file, and returns the finding with its replay command.
    """

    def __init__(
        self,
        pool: Pool,
        spaces: Sequence[Space],
        counts: Counts,
        save: Callable[[Finding], Finding],
        emit: Callable[[Event], None],
        should_triage: Callable[[Result[CheckJob]], bool],
    ) -> None:
        self.findings: dict[str, Finding] = {}
        self.search_spaces = spaces  # the engine narrows them to --only
        self._pool, self._counts = pool, counts
        self._save, self._emit, self._should_triage = save, emit, should_triage
        self._seen = Deduplicator(lambda failure: self._runner(spaces, failure))

    def add(self, result: Result[CheckJob]) -> Case | None:
        """Attribute a failure to an earlier finding, or investigate it.

        If an earlier finding explains it, returns a similar case that avoids that bug: it may hide another.
        """
        job, failure = result.job, result.verdict.failure
        if failure is None or not self._should_triage(result):
            return None
        attempt, runner = _attempt(job, failure), self._runner(self.search_spaces, failure)
        match self._seen.match(failure, attempt):
            case FailureSignature() as signature:
                self._seen_again(signature.finding_id)
                return self._without_a_condition(job, signature.conditions)
            case Attempt() as simpler:
                again = self._pool.submit(simpler.job, urgent=True).result()
                if again.verdict.failure:
                    return self.add(again)
        stale = [each for each in self._seen.signatures if each.stateful and each.symptom == runner.symptom]
        if stale and not runner.in_fresh_process(attempt):
            self._seen_again(stale[0].finding_id)
            return None
        avoided = self._seen.functions_with_other_bugs(failure, attempt)
        found = Investigation(runner, attempt, failure, avoided)
        checks = (each for each in result.earlier if isinstance(each, CheckJob))
        try:
            found.run([CheckJob(each.case, each.function_index, each.source) for each in checks])
        except KeyboardInterrupt:  # keep it, as far as it was shrunk
            self._conclude(found, result)
            raise
        self._conclude(found, result)
        return None

    def add_known(self, result: Result[CheckJob], known: KnownFinding) -> None:
        """Record that the case of `known` still fails as it did when it was accepted."""
        assert result.verdict.failure is not None
        failure, after = known.failure.with_evidence_of(result.verdict.failure), known.after
        if known.id not in self.findings:
            finding = Finding(id=known.id, failure=failure, case=known.case, after=after, known=known.reason)
            self.add_finding(finding)
        functions = frozenset([result.job.function_index])
        signature = FailureSignature(known.id, failure, known.case, functions, (), bool(after), known=True)
        if signature.stateful or failure.check in IDENTIFIED_BY_SYMPTOM:
            self._seen.signatures.append(signature)
        else:
            self._seen.pending.append((signature, _attempt(result.job, result.verdict.failure)))

    def add_broken_contract(self, failure: Failure, case: Case, path: str | None) -> None:
        """A pinned probe is not shrunk. In place of conditions, its finding lists the paths that broke."""
        finding = Finding(id="", failure=failure, case=case, needs=() if path is None else (path,))
        self._record(FailureSignature("", failure, case), finding, None)

    def add_finding(
        self, finding: Finding, origin: Result[CheckJob] | None = None, *, save: bool = True
    ) -> None:
        self.findings[finding.id] = self._save(finding) if save else finding
        self._emit(FindingFound(self.findings[finding.id], origin))

    def _runner(self, spaces: Sequence[Space], failure: Failure) -> AttemptRunner:
        runner = AttemptRunner(self._pool, spaces, self._counts, symptom_of(failure))
        if any(each.stateful for each in self._seen.signatures):
            runner.use_fresh_processes()
        return runner

    def _conclude(self, found: Investigation, origin: Result[CheckJob]) -> None:
        job, after = found.smallest.job, tuple(each.case for each in found.smallest.after)
        finding = Finding(
            id="",
            failure=found.failure,
            case=job.case,
            after=after,
            source=job.source,
            needs=tuple(map(str, found.conditions)),
            flaky=found.flaky,
        )
        self._seen.resolve_pending(found.failure, job.function_index)
        functions = frozenset([origin.job.function_index, job.function_index])
        signature = FailureSignature("", found.failure, job.case, functions, found.conditions, bool(after))
        self._record(signature, finding, origin)

    def _record(self, signature: FailureSignature, finding: Finding, origin: Result[CheckJob] | None) -> None:
        """Merge `finding` into an earlier one of the same bug, or add it under a new id."""
        if same := next((each for each in self._seen.signatures if each.is_same_bug(signature)), None):
            finding_id = same.finding_id
            self._seen_again(finding_id, finding.needs if finding.failure.check == "contract" else ())
        else:
            finding_id = self._new_id(finding)
            self.add_finding(changed(finding, id=finding_id, first_seen=self._counts.judged), origin)
        self._seen.signatures.append(replace(signature, finding_id=finding_id))

    def _seen_again(self, finding_id: str, paths: tuple[str, ...] = ()) -> None:
        finding = self.findings[finding_id]
        if finding.failure.check == "contract":
            finding = changed(finding, needs=tuple(dict.fromkeys(finding.needs + paths))[:_LISTED_PATHS])
        self.findings[finding_id] = changed(finding, occurrences=finding.occurrences + 1)
        self._emit(FindingSeenAgain(self.findings[finding_id]))

    def _new_id(self, finding: Finding) -> str:
        """A hash of the symptom and the shrunk case, so that it is the same from run to run."""
        identity = msgspec.json.encode([symptom_of(finding.failure), finding.case.replace(seed=0)])
        digest = hashlib.sha256(identity).hexdigest()
        return next(
            name for length in range(4, len(digest)) if (name := f"F-{digest[:length]}") not in self.findings
        )

    def _without_a_condition(self, job: CheckJob, conditions: Sequence[Condition]) -> Case | None:
        usable = [each for each in conditions if each.is_option or each.is_edge] or conditions
        if not usable:
            return None
        chosen, space = usable[job.case.seed % len(usable)], self.search_spaces[job.function_index]
        value = max(chosen.passing) if chosen.is_edge else chosen.passing[0]
        return space.nearest_valid(flatten(job.case) | {chosen.name: value}, [chosen.name])


def _attempt(job: CheckJob, failure: Failure) -> Attempt:
    """The job without its extra work. The rounding is searched for again only if it is the failure."""
    query = None
    if failure.rounds is not None and job.rounding is not None:
        query = replace(job.rounding, hints=(failure.rounds,), pinned=None)
    return Attempt(CheckJob(job.case, job.function_index, job.source, rounding=query))
