"""One target's tests in one process. They share their findings, so that a bug is shrunk once."""

import os
import secrets
import warnings
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from time import monotonic

import pytest

from moehunt.cases.errors import InvalidInput
from moehunt.harness.config.options import RunOptions, parse_duration, parse_only
from moehunt.harness.hunt.engine import Engine, Limits
from moehunt.harness.hunt.replay import entries_for, lack_of_memory, still_lost, tries
from moehunt.harness.hunt.session import search
from moehunt.harness.hunt.tasks import Task, adapted, narrowed, supporting_functions
from moehunt.harness.jobs import INCONCLUSIVE_REASON, InternalError, Verdict
from moehunt.harness.testing.collecting import Plan, Trial
from moehunt.harness.workers.pool import Pool
from moehunt.reports.folder import write_run
from moehunt.reports.records.findings import CaseFile, Finding
from moehunt.reports.records.known import KnownFinding
from moehunt.reports.records.run import Run
from moehunt.reports.render import text

_FOLDER = Path(".moehunt", "pytest")  # apart from the runs, which are the nightly's history
_REPLAYED = ("target", "device", "contract", "python")
_USUAL_LIMITS = Limits(examples=100)  # as Hypothesis


class Sitting:
    def __init__(self, plan: Plan, pool: Pool) -> None:
        self.plan, self.pool = plan, pool
        self._begin()
        whole = self._engine.spaces
        self._spaces = narrowed(whole, parse_only(plan.options.get("only", ()), whole))

    def run(self, trial: Trial) -> None:
        if trial.saved:
            self._saved(trial.saved, is_own=trial.is_own)
        elif trial.known:
            self._known(trial.known)
        else:
            self._hunt()

    def _begin(self) -> None:
        options, started = self.plan.options, datetime.now(UTC)
        run = Run(command="hunt", target=options["target"], started=started)
        folder = _FOLDER / f"{started:%Y%m%d-%H%M%S}-{os.getpid()}-{secrets.token_hex(2)}"
        setup = RunOptions(**{name: options[name] for name in _REPLAYED if name in options})
        self._engine = Engine(self.pool, run, folder, self.plan.baseline, setup.replay_options)
        self._has_met_known = False

    def _hunt(self) -> None:
        self._begin()  # its counts start at nothing, also if the test is run again
        engine, run, options, started = self._engine, self._engine.run, self.plan.options, monotonic()
        limits = Limits(options.get("examples"), parse_duration("time", options.get("time")))
        seed = run.seed = options.get("seed", secrets.randbelow(2**31))
        limits = _USUAL_LIMITS if limits == Limits() else limits
        try:
            search(engine, self._spaces, limits, seed, (), lambda: None)
        except (InvalidInput, InternalError) as error:
            for finding in run.new_findings:  # or nothing would tell of them
                error.add_note(text.finding_text(finding))
            raise
        run.seconds, self._has_met_known = monotonic() - started, True
        run.notes += self.pool.notes
        summary = "\n".join(text.summary(run))
        try:
            if run.new_findings or not run.counts.judged:
                write_run(run, engine.folder)
                _fail(run.new_findings, f"{summary}\nreport: {engine.folder / 'report.html'}")
            print(summary)
        finally:
            run.stopped_by = "done"  # or the engine would take no more tasks

    def _known(self, known: KnownFinding) -> None:
        tasks = [task for task in self._engine.known_tasks() if task.known is known]
        _fail_on_new(self._met(partial(self._work, tasks)))
        if known.id in self._engine.triage.findings:
            pytest.xfail(f"{known.id} is known: {known.reason}")
        warnings.warn(text.no_longer_fails(known.id), stacklevel=1)
        pytest.skip(f"{known.id} no longer fails as recorded")

    def _saved(self, saved: CaseFile, *, is_own: bool) -> None:
        engine, verdicts = self._engine, list[Verdict]()
        if not self._has_met_known:  # a failure may be one of theirs
            self._work(engine.known_tasks())
            self._has_met_known = True
        saved = saved if is_own else adapted(self._spaces, saved)
        met = self._met(lambda: verdicts.extend(self._replay(saved)))
        _fail_on_new(met)
        if met:
            pytest.xfail(f"{met[0].id} is known: {met[0].known}")
        if any(verdict.outcome == "passed" for verdict in verdicts):
            return
        if not verdicts and supporting_functions(engine.spaces, saved.case):
            pytest.skip("the case is outside `only`")
        if not verdicts and not is_own:
            pytest.skip("the target does not take this shipped case")
        refusal = verdicts[0].refusal if verdicts else engine.spaces[-1].why_unsupported(saved.case)
        why = f"refused: {refusal}" if refusal else INCONCLUSIVE_REASON
        if is_own and saved.failure:
            pytest.fail(f"this finding could not be judged, so it is not fixed; {why}", pytrace=False)
        pytest.skip(why)

    def _replay(self, saved: CaseFile) -> list[Verdict]:
        engine, description = self._engine, self.pool.info
        if lost := still_lost(engine, saved):
            engine.triage.add_broken_contract(lost, saved.case)
        entries = entries_for(saved, description, self._spaces)
        if entries and (lack := lack_of_memory(saved, description)):
            return [Verdict("refused", refusal=lack)]
        return self._work([self._task(saved, entry) for entry in entries] * tries(saved))

    def _task(self, saved: CaseFile, entry: int) -> Task:
        """As a probe, its rounding is read whatever ran before."""
        paths = self.plan.baseline.paths(self.pool.info, entry)
        name = next((name for name, path in paths.items() if path.case == saved.case), None)
        probe = name or ("saved case" if saved.failure and saved.failure.rounds is not None else None)
        return Task(entry, saved.case, saved.source, saved.after, probe, paths.get(name or ""), counted=False)

    def _work(self, tasks: Iterable[Task]) -> list[Verdict]:
        verdicts: list[Verdict] = []
        self._engine.work(tasks, Limits(), lambda task, result: verdicts.append(result.verdict))
        return verdicts

    def _met(self, action: Callable[[], object]) -> list[Finding]:
        """The findings that the action makes, or meets again."""
        findings = self._engine.triage.findings
        before = {name: each.occurrences for name, each in findings.items()}
        action()
        return [each for name, each in findings.items() if each.occurrences != before.get(name)]


def _fail_on_new(findings: Sequence[Finding]) -> None:
    if new := [each for each in findings if each.known is None]:
        _fail(new)


def _fail(findings: Sequence[Finding], *more: str) -> None:
    pytest.fail("\n\n".join([*map(text.finding_text, findings), *more]), pytrace=False)
