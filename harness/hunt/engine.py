"""The engine: sends tasks to the workers, records their verdicts, and yields events."""

import shlex
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic

from msgspec import structs

from moehunt.cases.case import Case
from moehunt.cases.search.space import Space
from moehunt.harness.hunt.baseline import Baseline, refusal_of_pinned_path
from moehunt.harness.hunt.coverage import Coverage, FunctionCoverage
from moehunt.harness.hunt.events import CaseFinished, Event, Note, ProbeFinished, RunFinished
from moehunt.harness.hunt.hints import RoundingHints
from moehunt.harness.hunt.schedule.paths import code_paths, plain_layer
from moehunt.harness.hunt.schedule.steering import Steering
from moehunt.harness.hunt.tasks import Task, earlier_calls, supporting_functions
from moehunt.harness.hunt.triage.dedupe import is_as_recorded
from moehunt.harness.hunt.triage.triage import Triage
from moehunt.harness.jobs import FEWEST_ROUNDING_TOKENS, CheckJob, RoundingQuery, Verdict
from moehunt.harness.workers.pool import Pool, Result
from moehunt.reports.folder import finding_path
from moehunt.reports.records.findings import Failure, Finding, save_finding
from moehunt.reports.records.run import Run, StopReason

# Tasks in flight for each worker, so that one slow case does not idle the others. On a GPU it may compile.
_WINDOW, _GPU_WINDOW = 8, 64
_MAX_UNJUDGED = 1000  # after this many in a row, the target is taken to refuse everything
_MAX_FOLLOW_UPS = 3  # cases derived, one from the other, from a case that failed or was refused

Events = Generator[Event, None, None]  # closing it cancels the tasks in flight


@dataclass(frozen=True)
class Limits:
    """A run stops at whichever limit comes first, or when its tasks run out."""

    examples: int | None = None
    seconds: float | None = None
    quick: bool = False  # on the interpreter, sample the pinned paths and skip slow cases


class Engine:
    """Runs tasks on the target that `pool` has loaded, and fills in `run`.

    Verdicts are processed in the order of the tasks, so a seed gives the same findings whichever worker
    answers first. A finding is saved under `folder` before its event is yielded, with a replay command that
    ends in `replay_options`. Failures that `should_triage` rejects are counted, but become no finding.
    """

    def __init__(
        self,
        pool: Pool,
        run: Run,
        folder: Path,
        baseline: Baseline,
        replay_options: Sequence[str] = (),
        should_triage: Callable[[Result[CheckJob]], bool] = lambda result: True,
    ) -> None:
        self.pool, self.run, self.folder, self.baseline, self.info = pool, run, folder, baseline, pool.info
        self.spaces = [signature.space() for signature in self.info.signatures]
        self._replay_options, self._started = replay_options, monotonic()
        self.functions = FunctionCoverage(run, self.info, baseline)
        self.on_save: Callable[[Iterable[Finding]], None] = lambda findings: None  # gets all so far
        self._events: deque[Event] = deque()
        self._coverage, self._hints = Coverage(run), RoundingHints()
        self._triage = Triage(pool, self.spaces, run.counts, self._save, self._events.append, should_triage)
        self._accepted = [baseline.accepted(self.info, index) for index in range(len(self.spaces))]
        self._follow_ups: deque[Task] = deque()
        self._steering: dict[int, Steering] = {}
        run.environment = run.environment | self.info.environment  # a cluster's node knows its own machine

    def search_within(self, spaces: Sequence[Space | None]) -> None:
        """Count coverage, shrink and steer within `spaces`: what --only leaves of each function's space."""
        self._coverage = Coverage(self.run, self.spaces, spaces)
        self._triage.search_spaces = [part or whole for part, whole in zip(spaces, self.spaces, strict=True)]
        self._steering = {index: Steering(space) for index, space in enumerate(spaces) if space}

    def known_tasks(self) -> Iterator[Task]:
        """The case of each accepted finding, for every function that supports it."""
        for known in self.baseline.known:
            functions = supporting_functions(self.spaces, known.case)
            if not functions:
                self.run.fixed.append(known.id)
            for index in functions:
                yield Task(index, known.case, after=known.after, counted=False, known=known)

    def probes(self, spaces: Sequence[Space | None], *, every_path: bool) -> Iterator[Task]:
        """Rounding probes within `spaces`: the pinned paths, then with `every_path` all the other paths.

        Without it, a function that has no pinned path gets one probe for each dtype.
        """
        missing = list(self.baseline.losses(self.info))
        for failure, sample in missing:
            self.add_broken_contract(failure, sample.case)
        for index, (whole, space) in enumerate(zip(self.spaces, spaces, strict=True)):
            pinned = self.baseline.paths(self.info, index)
            for name, path in pinned.items():
                if (reason := whole.why_unsupported(path.case)) and not missing:
                    self.add_broken_contract(refusal_of_pinned_path(reason), path.case, name)
                elif space and not space.why_unsupported(path.case):
                    yield Task(index, path.case, path=name, pinned=path)
                elif not reason:
                    self.run.functions[index].unchecked_pins[name] = "outside_only"
            if space and (every_path or not pinned):
                plain = plain_layer(self.pool, index, space) if every_path else None
                paths = code_paths(space, plain, only_dtypes=not every_path)
                yield from (Task(index, paths[name], path=name) for name in paths if name not in pinned)

    def execute(self, tasks: Iterable[Task], limits: Limits) -> Events:
        """Run `tasks` until they end or one of `limits` is reached. It may be called again with more."""
        waiting, started, unjudged = iter(tasks), monotonic(), 0
        in_flight: deque[tuple[Task, Future[Result[CheckJob]]]] = deque()
        try:
            while not (reason := self._stop_reason(limits, monotonic() - started, unjudged)):
                window = self._window(limits)
                while len(in_flight) < window and (
                    task := self._follow_ups.popleft() if self._follow_ups else next(waiting, None)
                ):
                    in_flight.append((task, self._submit(task)))
                if not in_flight:
                    break
                task, future = in_flight.popleft()
                result = future.result()
                unjudged = 0 if result.verdict.is_judged else unjudged + 1
                self._record(task, result.verdict)
                self._hints.learn(result.job, result.verdict)
                self._steer(task, result.verdict)
                self._triage_failure(task, result)
                yield from self.events()
            self.run.stopped_by = reason or "done"
            yield from self.events()
        finally:
            self._follow_ups.clear()
            for _, future in in_flight:
                future.cancel()

    def work(self, tasks: Iterable[Task], limits: Limits) -> list[Event]:
        """`execute` to its end, for a caller with few tasks."""
        return list(self.execute(tasks, limits))

    def events(self) -> Events:
        """The events that have not been yielded yet."""
        while self._events:
            yield self._events.popleft()

    def finish(self, stopped_by: StopReason | None = None) -> Events:
        """Complete the record. `stopped_by` is for a run that was cut short, as by Ctrl-C."""
        for text in self.pool.notes:
            self.note(text)
        self.run.stopped_by = stopped_by or self.run.stopped_by
        self.run.findings = list(self._triage.findings.values())
        self.run.seconds += monotonic() - self._started
        yield from self.events()
        yield RunFinished(self.run, self.folder)

    def note(self, text: str) -> None:
        """Add a line to the summary, unless it is there already."""
        if text not in self.run.notes:
            self.run.notes.append(text)
            self._events.append(Note(text))

    def count(self, case: Case, verdict: Verdict) -> None:
        """Count a verdict that `execute` does not: a probe's, or that of a job sent straight to the pool."""
        self._coverage.add(case, verdict)

    def add_finding(self, finding: Finding, *, save: bool = True) -> None:
        """Record a finding as it is, without shrinking. Without `save` it gets no case file."""
        self._triage.add_finding(finding, save=save)

    def add_broken_contract(self, failure: Failure, case: Case, path: str | None = None) -> None:
        """Record that the pinned contract no longer holds for `case`, the probe of the code path `path`."""
        self._triage.add_broken_contract(failure, case, path)

    def _window(self, limits: Limits) -> int:
        """How many tasks to keep in flight."""
        counts, workers = self.run.counts, self.pool.size
        window = _WINDOW * workers
        if self.pool.on_gpu:  # it starts small, since later tasks use the first ones' hints and findings
            window = min(_GPU_WINDOW * workers, 2 * window + 4 * (counts.judged + counts.probes))
        return min(window, limits.examples - counts.judged + 2 * workers) if limits.examples else window

    def _stop_reason(self, limits: Limits, seconds: float, unjudged: int) -> StopReason | None:
        counts = self.run.counts
        if limits.examples is not None and counts.judged >= limits.examples:
            return "examples"
        if limits.seconds is not None and seconds >= limits.seconds and (counts.judged or counts.refused):
            return "time"
        return "refusals" if unjudged >= _MAX_UNJUDGED else None

    def _submit(self, task: Task) -> Future[Result[CheckJob]]:
        index = task.function_index
        job = CheckJob(task.case, index, task.source, options_to_prove=self._coverage.unproven(task.case))
        # A probe gets no hints, so that its result does not depend on what ran before.
        hints = () if task.path else self._hints.for_job(job)
        if task.known and task.known.failure.rounds is not None:
            hints = (task.known.failure.rounds,)
        if hints is not None:
            pinned = task.pinned.rounds if task.pinned else None
            repeat_small = bool(task.path or task.known) and task.case.tokens < FEWEST_ROUNDING_TOKENS
            job = replace(job, rounding=RoundingQuery(hints, self._accepted[index], pinned, repeat_small))
        if task.known and task.known.failure.mistake_code:
            job = replace(job, explain=True, suspect=task.known.failure.mistake_code)
        return self.pool.submit(job, after=earlier_calls(self.spaces, task.after) or None)

    def _record(self, task: Task, verdict: Verdict) -> None:
        self.functions.add(task, verdict)
        if task.path is None and task.counted:
            self.count(task.case, verdict)
            self._events.append(CaseFinished(task, verdict, structs.replace(self.run.counts)))
            return
        self.run.counts.probes += 1
        if task.path and (verdict.rounding is not None or verdict.unread):
            self.run.roundings[self._path_name(task)] = verdict.rounding
        self._events.append(ProbeFinished(task, verdict, structs.replace(self.run.counts)))

    def _triage_failure(self, task: Task, result: Result[CheckJob]) -> None:
        failure, known = result.verdict.failure, task.known
        is_known = bool(known and failure and is_as_recorded(known.failure, failure))
        if known and known.id not in self._triage.findings:  # it is fixed only if no function shows it
            others = [name for name in self.run.fixed if name != known.id]
            self.run.fixed = others if is_known else [*others, known.id]
        if task.pinned and result.verdict.outcome == "refused":
            failure = refusal_of_pinned_path(result.verdict.refusal)
        if failure is None:
            return
        if failure.check == "contract":
            self.add_broken_contract(failure, task.case, self._path_name(task))
        elif known and is_known:
            self._triage.add_known(result, known)
        else:
            self._follow_up(task, self._triage.add(result))

    def _steer(self, task: Task, verdict: Verdict) -> None:
        """After a refusal, try a similar case that is closer to those that the target has accepted."""
        steering = self._steering.get(task.function_index)
        if steering and verdict.outcome == "refused" and task.follows is not None:
            self._follow_up(task, steering.nearer(task.case, task.follows + 1))
        elif steering and verdict.outcome != "refused" and not task.case.damage:
            steering.taken(task.case)

    def _follow_up(self, task: Task, case: Case | None) -> None:
        if case and case != task.case and task.follows is not None and task.follows < _MAX_FOLLOW_UPS:
            self._follow_ups.append(Task(task.function_index, case, follows=task.follows + 1))

    def _path_name(self, task: Task) -> str:
        function = self.info.signatures[task.function_index].name
        return f"{function}: {task.path}" if len(self.spaces) > 1 else str(task.path)

    def _save(self, finding: Finding) -> Finding:
        path = finding_path(self.folder, finding.id)
        save_finding(finding, path)
        command = ["moehunt", "replay", str(path), "--target", self.pool.target, *self._replay_options]
        saved = structs.replace(finding, replay=shlex.join(command))
        self.on_save((self._triage.findings | {saved.id: saved}).values())
        return saved
