"""Running the plugin's tests. The target is in worker processes, so a crash or a hang fails only a test."""

import os
import secrets
import site
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import pytest

from moehunt.cases.errors import InvalidInput
from moehunt.harness.config.options import RunOptions, parse_duration, parse_only
from moehunt.harness.hunt.engine import Engine, Limits
from moehunt.harness.hunt.events import Event, FindingFound, FindingSeenAgain, ProbeFinished
from moehunt.harness.hunt.replay import functions_for, lack_of_memory, still_missing, tries
from moehunt.harness.hunt.session import explore
from moehunt.harness.hunt.tasks import Task, adapted, narrowed, supporting_functions
from moehunt.harness.jobs import INCONCLUSIVE_REASON, InternalError, Verdict
from moehunt.harness.testing.collecting import HuntConfig, Item
from moehunt.harness.workers.cores import default_workers
from moehunt.harness.workers.pool import Pool
from moehunt.reports.folder import write_run
from moehunt.reports.records.findings import CaseFile, Finding
from moehunt.reports.records.known import KnownFinding
from moehunt.reports.render import text

_FOLDER = Path(".moehunt", "pytest")  # not among the runs, which are the nightly's history
_RECORDED_OPTIONS = ("target", "device", "contract", "known", "python", "only")
_DEFAULT_LIMITS = Limits(examples=100)  # as in Hypothesis


class TargetSession:
    """The tests of one `hunt(...)` in one process. They share an engine, so that a bug is shrunk once."""

    def __init__(self, config: HuntConfig, pool: Pool) -> None:
        self.config, self._pool = config, pool
        self._new_engine()
        whole = self._engine.spaces
        self._spaces = narrowed(whole, parse_only(config.options.get("only", ()), whole))

    def run(self, item: Item) -> None:
        if item.saved:
            self._saved(item.saved, is_own=item.is_own)
        elif item.known:
            self._known(item.known)
        else:
            self._hunt()

    def _new_engine(self) -> None:
        options = self.config.options
        recorded = {name: options[name] for name in _RECORDED_OPTIONS if name in options}
        run = RunOptions(**recorded, timeout=parse_duration("timeout", options.get("timeout"))).new_run(
            "hunt"
        )
        folder = _FOLDER / f"{run.started:%Y%m%d-%H%M%S}-{os.getpid()}-{secrets.token_hex(2)}"
        self._engine = Engine(self._pool, run, folder, self.config.baseline, run.flags)
        self._found: set[str] = set()  # the ids of all findings so far
        self._has_run_known = False

    def _consume(self, events: Iterable[Event]) -> tuple[list[Finding], list[Verdict]]:
        """The findings that `events` find or see again, and the verdicts of their saved cases."""
        findings, verdicts = {}, []
        for event in events:
            if isinstance(event, FindingFound | FindingSeenAgain):
                findings[event.finding.id] = event.finding
                self._found.add(event.finding.id)
            elif isinstance(event, ProbeFinished):
                verdicts.append(event.verdict)
        return list(findings.values()), verdicts

    def _hunt(self) -> None:
        self._new_engine()  # its counts start at zero, also if the test is run again
        engine, run, options = self._engine, self._engine.run, self.config.options
        limits = Limits(options.get("examples"), parse_duration("time", options.get("time")))
        limits = _DEFAULT_LIMITS if limits == Limits() else limits
        seed = run.seed = options.get("seed", secrets.randbelow(2**31))
        try:
            self._consume(explore(engine, self._spaces, limits, seed))
        except (InvalidInput, InternalError) as error:
            self._consume(engine.finish("error"))
            for finding in run.new_findings:  # the error is all that pytest will show
                error.add_note(text.finding_text(finding))
            raise
        self._consume(engine.finish())
        self._has_run_known, summary = True, "\n".join(text.summary(run))
        if run.failed:
            write_run(run, engine.folder)
            _fail(run.new_findings, f"{summary}\nreport: {engine.folder / 'report.html'}")
        print(summary)

    def _known(self, known: KnownFinding) -> None:
        tasks = [task for task in self._engine.known_tasks() if task.known is known]
        findings, _ = self._consume(self._engine.work(tasks, Limits()))
        _fail_on_new(findings)
        if known.id in self._found:
            pytest.xfail(f"{known.id} is known: {known.reason}")
        if known.id not in self._engine.run.fixed:
            why = next(each.detail for each in self._engine.run.rechecks if each.finding == known.id)
            pytest.skip(f"{known.id} is neither fixed nor as recorded: {why or INCONCLUSIVE_REASON}")
        warnings.warn(text.no_longer_fails(known.id), stacklevel=1)
        pytest.skip(f"{known.id} no longer fails as recorded")

    def _saved(self, saved: CaseFile, *, is_own: bool) -> None:
        engine = self._engine
        if not self._has_run_known:  # they come first, since one of them may explain this case's failure
            self._consume(engine.work(engine.known_tasks(), Limits()))
            self._has_run_known = True
        saved = saved if is_own else adapted(self._spaces, saved)
        findings, verdicts = self._replay(saved)
        _fail_on_new(findings)
        if findings:
            pytest.xfail(f"{findings[0].id} is known: {findings[0].known}")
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

    def _replay(self, saved: CaseFile) -> tuple[list[Finding], list[Verdict]]:
        engine = self._engine
        if failure := still_missing(engine, saved):
            engine.add_broken_contract(failure, saved.case)
        tasks = [self._task(saved, index) for index in functions_for(saved, engine.info, self._spaces)]
        if tasks and (reason := lack_of_memory(saved, engine.info)):
            return self._consume(engine.events())[0], [Verdict("refused", refusal=reason)]
        return self._consume(engine.work(tasks * tries(saved), Limits()))

    def _task(self, saved: CaseFile, index: int) -> Task:
        """A case about rounding runs as a probe, so that the hints from earlier cases cannot affect it."""
        baseline, info = self.config.baseline, self._engine.info
        name = baseline.path_of(info, index, saved.case)
        path = name or ("saved case" if saved.failure and saved.failure.rounds is not None else None)
        pinned = baseline.paths(info, index)[name] if name else None
        return Task(index, saved.case, saved.source, saved.after, path, pinned, counted=False)


def _fail_on_new(findings: Sequence[Finding]) -> None:
    if new := [each for each in findings if each.known is None]:
        _fail(new)


def _fail(findings: Sequence[Finding], *more: str) -> None:
    pytest.fail("\n\n".join([*map(text.finding_text, findings), *more]), pytrace=False)


class ModuleRunner:
    """Runs a module's tests on one pool of workers. `processes` of xdist share the machine's cores."""

    def __init__(self, processes: int) -> None:
        self._processes = processes
        self._pool: Pool | None = None
        self._pool_options: dict[str, Any] = {}
        self._session: TargetSession | None = None
        self._unusable: dict[HuntConfig, str] = {}  # errors on import, so that each is met only once

    def run(self, item: Item) -> None:
        config = item.config
        problem = self._unusable.get(config)
        if problem is None:
            try:
                with chdir(config.cwd):
                    self._session_for(config).run(item)
            except (InvalidInput, InternalError) as error:
                problem = "\n".join([f"moehunt: {error}", *getattr(error, "__notes__", ())])
                if self._session is None:
                    self._unusable[config] = problem
                if isinstance(error, InternalError):
                    self.close()
        if problem is not None:
            pytest.fail(problem, pytrace=False)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = self._session = None

    def _session_for(self, config: HuntConfig) -> TargetSession:
        if self._session is None or self._session.config is not config:
            self._session = None
            pool = self._pool_for(config.options)
            pool.switch_to(config.options["target"])
            self._session = TargetSession(config, pool)
        return self._session

    def _pool_for(self, options: Mapping[str, Any]) -> Pool:
        arguments = {
            "device": options.get("device", "auto"),
            "workers": max(1, options.get("workers", default_workers()) // self._processes),
            "timeout": parse_duration("timeout", options.get("timeout")),
            "python": options.get("python"),
        }
        if self._pool is None or arguments != self._pool_options:
            self.close()
            with nullcontext() if arguments["python"] else _import_path_shared():
                self._pool, self._pool_options = Pool(None, **arguments), arguments
        return self._pool


@contextmanager
def _import_path_shared() -> Iterator[None]:
    """Give the workers the folders that pytest and conftest.py have added to `sys.path`."""
    libraries = [str(Path(os.__file__).parent), *site.getsitepackages(), site.getusersitepackages()]
    folders = (Path(each).absolute() for each in sys.path)
    added = [str(each) for each in folders if each.is_dir() and not any(map(each.is_relative_to, libraries))]
    with pytest.MonkeyPatch.context() as patch:
        if added:
            patch.setenv("PYTHONPATH", os.pathsep.join(added), prepend=os.pathsep)
        yield
