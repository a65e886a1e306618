"""Hunting at the bad revision for a case that passes at the good one."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from moehunt.cases.errors import InvalidInput
from moehunt.harness.bisect.finding import FindingPredicate
from moehunt.harness.bisect.history import Checkouts
from moehunt.harness.config.options import parse_only
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Engine, Events, Limits
from moehunt.harness.hunt.events import FindingFound
from moehunt.harness.hunt.session import explore, shipped_cases
from moehunt.harness.hunt.tasks import narrowed, supporting_functions
from moehunt.harness.jobs import CheckJob
from moehunt.harness.workers.pool import Pool, Result
from moehunt.reports.records.findings import CaseFile, Finding
from moehunt.reports.records.run import Run


class RegressionHunt:
    """A failure is shrunk only if its case passes at the good revision, so older bugs cost little time."""

    def __init__(self, checkouts: Checkouts, bad_pool: Pool, good_pool: Pool, baseline: Baseline) -> None:
        with checkouts.at_end("good"):
            self._good_pool = checkouts.start(good_pool, checkouts.history.good)
        with checkouts.at_end("bad"):
            self._bad_pool = checkouts.start(bad_pool, checkouts.history.bad)
        self._checkouts = checkouts
        self._baseline = Baseline(known=baseline.known)  # the contract may describe neither revision
        self._good_spaces = [signature.space() for signature in good_pool.info.signatures]
        self.record = Run(command="bisect", target=bad_pool.target, started=datetime.now(UTC))

    def run(
        self, only: Sequence[str], limits: Limits, seed: int, progress: Callable[[Events, Limits], Events]
    ) -> tuple[Finding, FindingPredicate] | None:
        """The first regression, or None within `limits`. The hunt's events pass through `progress`."""
        with TemporaryDirectory(prefix="moehunt-bisect-") as scratch:
            engine = Engine(
                self._bad_pool, self.record, Path(scratch), self._baseline, (), self._passes_at_good
            )
            spaces = narrowed(engine.spaces, parse_only(only, engine.spaces))
            with closing(
                progress(explore(engine, spaces, limits, seed, shipped_cases(spaces)), limits)
            ) as events:
                for event in events:
                    if not (isinstance(event, FindingFound) and event.origin):
                        continue
                    # Shrinking may have ended on an older bug, so the original case is the second choice.
                    shrunk, origin = replace(event.finding, replay=""), event.origin
                    original = replace(shrunk, case=origin.job.case, failure=origin.verdict.failure, needs=())
                    for finding in (shrunk, original):
                        with suppress(InvalidInput):  # the two revisions do not differ on it
                            return finding, self._predicate(finding)
        return None

    def _predicate(self, finding: Finding) -> FindingPredicate:
        saved = CaseFile(case=finding.case, after=finding.after, failure=finding.failure, flaky=finding.flaky)
        return FindingPredicate(self._checkouts, saved, self._baseline, self._bad_pool, self._good_pool)

    def _passes_at_good(self, result: Result[CheckJob]) -> bool:
        job, failure = result.job, result.verdict.failure
        rounding = job.rounding if failure and failure.check == "rounding" else None
        runs = [
            self._good_pool.submit(CheckJob(job.case, index, rounding=rounding))
            for index in supporting_functions(self._good_spaces, job.case)
        ]
        return any(run.result().verdict.outcome == "passed" for run in runs)
