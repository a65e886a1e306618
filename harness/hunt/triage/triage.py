"""From failing cases to findings: each new failure is investigated, and what is one bug is merged."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec
from msgspec.structs import replace as changed

from moehunt.cases.case import Case
from moehunt.cases.fields import flatten
from moehunt.cases.search.space import Space
from moehunt.harness.hunt.triage.attempts import Attempt, Prober, symptom_of
from moehunt.harness.hunt.triage.conditions import Need
from moehunt.harness.hunt.triage.dedupe import TOLD_BY_SITE, Recognition, Shape
from moehunt.harness.hunt.triage.investigation import Investigation
from moehunt.harness.jobs import CheckJob
from moehunt.harness.workers.pool import Pool, Result
from moehunt.reports.records.findings import Failure, Finding
from moehunt.reports.records.known import KnownFinding
from moehunt.reports.records.run import Counts

_LISTED_PATHS = 4


class Triage:
    """`save` writes a finding's case file, and gives the finding back with its replay command."""

    def __init__(
        self,
        pool: Pool,
        spaces: Sequence[Space],
        counts: Counts,
        save: Callable[[Finding], Finding],
        show: Callable[[Finding], None],
    ) -> None:
        self.findings: dict[str, Finding] = {}
        self.wanted = spaces  # what --only leaves of them
        self._pool, self._counts = pool, counts
        self._save, self._show = save, show
        self._seen = Recognition(lambda failure: self._prober(spaces, failure))

    def add(self, result: Result[CheckJob]) -> Case | None:
        """If an earlier finding explains the failure: the case without that bug, where another may hide."""
        job, failure = result.job, result.verdict.failure
        assert failure is not None
        attempt, prober = _attempt(job, failure), self._prober(self.wanted, failure)
        match self._seen.of(failure, attempt):
            case Shape() as shape:
                self._seen_again(shape.finding)
                return self._cured(job, shape.needs)
            case Attempt() as plainer:
                again = self._pool.submit(plainer.job, urgent=True).result()
                if again.verdict.failure:
                    return self.add(again)
        stale = next(
            (each for each in self._seen.shapes if each.stateful and each.symptom == prober.symptom), None
        )
        if stale and not prober.alone(attempt):
            self._seen_again(stale.finding)
            return None
        found = Investigation(prober, attempt, failure, avoided=self._seen.lookalikes(failure, attempt))
        try:
            found.run(
                [
                    CheckJob(each.case, each.function_index, each.source)
                    for each in result.earlier
                    if isinstance(each, CheckJob)
                ]
            )
        except KeyboardInterrupt:
            self._conclude(found, job.function_index)
            raise
        self._conclude(found, job.function_index)
        return None

    def add_known(self, result: Result[CheckJob], known: KnownFinding) -> None:
        failure = result.verdict.failure
        assert failure is not None
        diagnosed = changed(known.failure, evidence=failure.evidence)
        if known.id not in self.findings:
            self.keep(
                Finding(
                    id=known.id, failure=diagnosed, case=known.case, after=known.after, known=known.reason
                )
            )
        shape = Shape(
            known.id,
            diagnosed,
            known.case,
            frozenset([result.job.function_index]),
            stateful=bool(known.after),
            known=True,
        )
        if shape.stateful or failure.check in TOLD_BY_SITE:
            self._seen.shapes.append(shape)
        else:
            self._seen.unstudied.append((shape, _attempt(result.job, failure)))

    def add_broken_contract(self, failure: Failure, case: Case, path: str | None = None) -> None:
        """The probe is the case, so there is nothing to shrink. What it needs is the list of paths."""
        paths = () if path is None else (path,)
        name = self._record(Shape("", failure, case), Finding(id="", failure=failure, case=case, needs=paths))
        finding = self.findings[name]
        if finding.failure.check == "contract":
            self.findings[name] = changed(
                finding, needs=tuple(dict.fromkeys(finding.needs + paths))[:_LISTED_PATHS]
            )

    def keep(self, finding: Finding, *, replayable: bool = True) -> None:
        """A finding that needs no investigation."""
        self.findings[finding.id] = self._save(finding) if replayable else finding
        self._show(self.findings[finding.id])

    def _prober(self, spaces: Sequence[Space], failure: Failure) -> Prober:
        prober = Prober(self._pool, spaces, self._counts, symptom_of(failure))
        if any(shape.stateful for shape in self._seen.shapes):
            prober.use_fresh_processes()
        return prober

    def _conclude(self, found: Investigation, first_entry: int) -> None:
        smallest = found.smallest
        finding = Finding(
            id="",
            failure=found.failure,
            case=smallest.case,
            after=tuple(each.case for each in smallest.after),
            source=smallest.job.source,
            needs=tuple(map(str, found.needs)),
            flaky=found.flaky,
        )
        entries = frozenset([first_entry, smallest.job.function_index])
        self._seen.study_known(found.failure, smallest.job.function_index)
        self._record(
            Shape("", found.failure, smallest.case, entries, found.needs, bool(smallest.after)), finding
        )

    def _record(self, shape: Shape, finding: Finding) -> str:
        if twin := next((each for each in self._seen.shapes if each.is_same_bug(shape)), None):
            name = twin.finding
            self._seen_again(name)
        else:
            name = self._new_id(finding)
            self.keep(changed(finding, id=name, first_seen=self._counts.judged))
        self._seen.shapes.append(replace(shape, finding=name))
        return name

    def _seen_again(self, name: str) -> None:
        self.findings[name] = changed(self.findings[name], occurrences=self.findings[name].occurrences + 1)

    def _new_id(self, finding: Finding) -> str:
        """The same for the same shrunk failure, from run to run."""
        identity = msgspec.json.encode([symptom_of(finding.failure), finding.case.replace(seed=0)])
        digest = hashlib.sha256(identity).hexdigest()
        return next(
            name for length in range(4, len(digest)) if (name := f"F-{digest[:length]}") not in self.findings
        )

    def _cured(self, job: CheckJob, needs: Sequence[Need]) -> Case | None:
        usable = [need for need in needs if need.is_option or need.is_edge] or list(needs)
        if not usable:
            return None
        need = usable[job.case.seed % len(usable)]
        value = max(need.passing) if need.is_edge else need.passing[0]
        return self.wanted[job.function_index].nearest_valid(
            flatten(job.case) | {need.name: value}, [need.name]
        )


def _attempt(job: CheckJob, failure: Failure) -> Attempt:
    """Rounding is read again only where it is the failure."""
    question = None
    if failure.rounds is not None and job.rounding is not None:
        question = replace(job.rounding, hints=(failure.rounds,), pinned=None)
    return Attempt(CheckJob(job.case, job.function_index, job.source, rounding=question))
