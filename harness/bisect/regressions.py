"""Hunting at the bad end for a case that passes at the good one."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.harness.bisect.finding import FindingPredicate
from moehunt.harness.bisect.history import Checkouts
from moehunt.harness.cli.running import ProgressBar
from moehunt.harness.config.options import parse_only
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Engine, Limits
from moehunt.harness.hunt.session import SAVED_CASES, search
from moehunt.harness.hunt.tasks import narrowed, supporting_functions
from moehunt.harness.hunt.triage.triage import Triage
from moehunt.harness.jobs import CheckJob
from moehunt.harness.workers.pool import Pool, Result
from moehunt.reports.records.findings import CaseFile, Finding, case_files, load_case
from moehunt.reports.records.run import Run


class _Found(Exception):
    """Ends the hunt."""


class RegressionHunt(Triage):
    """A failure is shrunk only if its case passes at the good end, so that old bugs cost little time."""

    def __init__(self, rig: Checkouts, pool: Pool, baseline: Pool, terms: Baseline) -> None:
        with rig.at_end("good"):
            self._baseline = rig.start(baseline, rig.history.good)
        with rig.at_end("bad"):
            rig.start(pool, rig.history.bad)
        self._rig, self._terms = rig, Baseline(known=terms.known)  # a pinned contract is of neither end
        self._good_spaces = [interface.space() for interface in baseline.info.signatures]
        self.record = Run(command="bisect", target=pool.target, started=datetime.now(UTC))
        self._engine = Engine(pool, self.record, Path(), self._terms)
        super().__init__(pool, self._engine.spaces, self.record.counts, lambda each: each, lambda each: None)
        self._engine.triage = self
        self._found: tuple[Finding, FindingPredicate] | None = None

    def run(self, only: Sequence[str], limits: Limits, seed: int) -> tuple[Finding, FindingPredicate] | None:
        engine = self._engine
        spaces = narrowed(engine.spaces, parse_only(only, engine.spaces))
        saved = [file for file in map(load_case, case_files(SAVED_CASES)) if not file.source]
        with suppress(_Found), ProgressBar(engine, limits) as bar:
            search(engine, spaces, limits, seed, saved, bar.update)
        return self._found

    def add(self, result: Result[CheckJob]) -> Case | None:
        if not self._passes_at_good(result):
            return None
        before = set(self.findings)
        cured = super().add(result)
        for name in self.findings.keys() - before:
            small = self.findings[name]
            # Shrinking may have run into a bug that the good end has too.
            whole = replace(small, case=result.job.case, failure=result.verdict.failure, needs=())
            for finding in (small, whole):
                with suppress(InvalidInput):  # the ends do not differ on it
                    self._found = finding, self._question(finding)
                    raise _Found
        return cured

    def _question(self, finding: Finding) -> FindingPredicate:
        saved = CaseFile(case=finding.case, after=finding.after, failure=finding.failure, flaky=finding.flaky)
        return FindingPredicate(self._rig, saved, self._terms, self._pool, self._baseline)

    def _passes_at_good(self, result: Result[CheckJob]) -> bool:
        job, failure = result.job, result.verdict.failure
        rounding = job.rounding if failure and failure.check == "rounding" else None
        runs = [
            self._baseline.submit(CheckJob(job.case, entry, rounding=rounding))
            for entry in supporting_functions(self._good_spaces, job.case)
        ]
        return any(run.result().verdict.outcome == "passed" for run in runs)
