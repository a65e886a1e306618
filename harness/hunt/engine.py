"""The engine: sends tasks to the workers, records their verdicts, and yields events."""

import shlex
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from time import monotonic
from typing import Any

from msgspec import structs

from moehunt.cases.case import Case
from moehunt.cases.fields import describe
from moehunt.cases.search.production import estimated_seconds
from moehunt.cases.search.space import Space
from moehunt.harness.hunt.baseline import Baseline, is_shipped, refusal_of_pinned_path
from moehunt.harness.hunt.coverage import Coverage, DecodeCoverage, FunctionCoverage
from moehunt.harness.hunt.events import CaseFinished, Event, Note, ProbeFinished, RunFinished
from moehunt.harness.hunt.hints import RoundingHints
from moehunt.harness.hunt.schedule.paths import code_paths, named_apart, plain_layer
from moehunt.harness.hunt.schedule.steering import Steering
from moehunt.harness.hunt.tasks import Task, earlier_calls, supporting_functions
from moehunt.harness.hunt.triage.attempts import OutOfTime
from moehunt.harness.hunt.triage.conditions import is_large
from moehunt.harness.hunt.triage.triage import Triage
from moehunt.harness.jobs import FEWEST_ROUNDING_TOKENS, INCONCLUSIVE_REASON, CheckJob, RoundingQuery, Verdict
from moehunt.harness.workers.pool import Pool, Result
from moehunt.reports.folder import finding_path
from moehunt.reports.records.findings import LOADING_STAGE, Failure, Finding, save_finding
from moehunt.reports.records.known import KnownFinding
from moehunt.reports.records.run import Recheck, Run, StopReason
from moehunt.reports.render.text import counted

_SLOWEST_SHIPPED_SECONDS = 30  # the default timeout without a GPU, past which a case would count as a hang

# Tasks in flight for each worker, so that one slow case does not idle the others. On a GPU it may compile.
_WINDOW, _GPU_WINDOW = 8, 64
_MAX_UNJUDGED = 1000  # after this many in a row, the target is taken to refuse everything
_MAX_FOLLOW_UPS = 3  # cases derived, one from the other, from a case that failed or was refused
# A run ends within 20 s of its time limit. These are the seconds of that which go to starting the workers,
# and to finishing the calls and the investigations under way. The rest is for starting Python and the report.
_FREE_START, _LAST_CALLS, _OVERTIME = 3, 3, 7
_TRIAGE_SHARE = 0.5
# A small case is taken to be stuck after these seconds, a third of the run, and thrice its slowest call.
_STUCK_SECONDS, _STUCK_FACTOR = 10, 3
# Of a known finding's outcomes in several functions, the last of these is recorded.
_OUTCOMES = ("refused", "passed", "inconclusive", "failed_otherwise", "failed")

_InFlight = deque[tuple[Task, Future[Result[CheckJob]]]]
Events = Generator[Event, None, None]  # closing it cancels the tasks in flight


@dataclass(frozen=True)
class Limits:
    """A run stops at whichever limit comes first, or when its tasks run out."""

    examples: int | None = None
    seconds: float | None = None
    # No limit was asked for. On the interpreter, sample the pinned paths and skip slow cases.
    # Wait for the first verdict, however long the target takes to import and compile.
    quick: bool = False

    @property
    def seconds_to_start(self) -> float | None:
        """How long the target may take to import."""
        return None if self.quick or self.seconds is None else self.seconds + _FREE_START + _OVERTIME


class Engine:
    """Runs tasks on the target that `pool` has loaded, and fills in `run`.

    Verdicts are processed in the order of the tasks, so a seed gives the same findings whichever worker
    answers first. Only a run limited by time alone takes each verdict and investigation as it comes.
    A finding is saved under `folder` before its event is yielded, with a replay command that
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
        self._coverage, self._decode, self._hints = Coverage(run), DecodeCoverage(), RoundingHints()
        self._should_triage, ids = should_triage, [known.id for known in baseline.known]
        self._longest = 0.0  # seconds, of a call that did not fail
        self._triage = Triage(
            pool, self.spaces, run.counts, self._save, self._events.append, self._follow_up, ids
        )
        self._accepted = [baseline.accepted(self.info, index) for index in range(len(self.spaces))]
        self._follow_ups: deque[Task] = deque()
        self._failed: deque[tuple[Task, Result[CheckJob]]] = deque()  # not yet given to triage
        self._steering: dict[int, Steering] = {}
        run.environment = run.environment | self.info.environment  # a cluster's node knows its own machine

    def search_within(self, spaces: Sequence[Space | None]) -> None:
        """Count coverage, shrink and steer within `spaces`: what --only leaves of each function's space."""
        self._coverage = Coverage(self.run, self.spaces, spaces)
        self._triage.search_spaces = [part or whole for part, whole in zip(spaces, self.spaces, strict=True)]
        self._steering = {
            index: Steering(space, interpreted=self.info.interpreted)
            for index, space in enumerate(spaces)
            if space
        }

    def known_tasks(self) -> Iterator[Task]:
        """The case of each accepted finding, for every function that supports it."""
        for text in self.baseline.notes_on_known(self.info):
            self.note(text)
        for known in self.baseline.known:
            is_slow = estimated_seconds(known.case, "interpreter") > _SLOWEST_SHIPPED_SECONDS
            if is_slow and self.info.interpreted and is_shipped(known):
                self.note(f"known finding {known.id} was not rechecked: too slow on the interpreter")
                continue
            functions = supporting_functions(self.spaces, known.case)
            if not functions:
                self._rechecked(known, "refused", str(self.spaces[-1].why_unsupported(known.case)))
            for index in functions:
                yield Task(index, known.case, after=known.after, counted=False, known=known)

    def probes(self, spaces: Sequence[Space | None], *, every_path: bool) -> Iterator[Task]:
        """Rounding probes within `spaces`: the pinned paths, then with `every_path` all the other paths.

        Without it, a function that has no pinned path gets one probe for each dtype.
        """
        for text in self.baseline.notes_on_pins(self.info):
            self.note(text)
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
                paths = named_apart(paths, whole, space) if every_path else paths
                yield from (Task(index, paths[name], path=name) for name in paths if name not in pinned)

    def execute(self, tasks: Iterable[Task], limits: Limits) -> Events:
        """Run `tasks` until they end or one of `limits` is reached. It may be called again with more."""
        triage, clock = self._triage, self._triage.clock
        waiting, started, unjudged, in_flight = iter(tasks), monotonic(), 0, _InFlight()
        seconds = inf if limits.seconds is None else limits.seconds
        deadline = started + seconds - (0 if limits.quick else max(self.run.seconds - _FREE_START, 0))
        clock.start(deadline + _OVERTIME, max(_TRIAGE_SHARE * seconds, _OVERTIME))
        is_repeatable, overlap = limits.examples is not None or limits.seconds is None, 0
        try:
            while not (reason := self._stop_reason(limits, unjudged)):
                has_verdict = bool(self.run.counts.judged or self.run.counts.refused)
                end = deadline if has_verdict else inf if limits.quick else deadline + _OVERTIME
                if end == inf:  # the first failure may come late, and still needs shrinking
                    clock.deadline = max(clock.deadline, monotonic() + _TRIAGE_SHARE * seconds)
                if monotonic() >= end:
                    reason = "time"
                    break
                window = self._window(limits)
                if (
                    not is_repeatable
                    and triage.investigations
                    and clock.spent < _TRIAGE_SHARE * (monotonic() - started)
                ):
                    window = self.pool.size - 1  # or each step of shrinking would wait for a whole case
                while (
                    len(in_flight) < window
                    and monotonic() < end
                    and (task := self._follow_ups.popleft() if self._follow_ups else next(waiting, None))
                ):
                    in_flight.append((task, self._submit(task)))
                if not in_flight and not triage.investigations and monotonic() < end:
                    break
                # A known finding is rechecked before any failure that it may explain.
                in_order = is_repeatable or any(task.known for task, _ in in_flight)
                next_up = list(in_flight)[: 1 if in_order else None]
                awaited: list[Future[Any]] = [future for _, future in next_up]
                awaited += () if is_repeatable and in_flight else triage.investigations
                wait(awaited, min(end - monotonic(), 0.25), FIRST_COMPLETED)
                for task, future in [each for each in next_up if each[1].done()][:1]:
                    in_flight.remove((task, future))
                    unjudged = 0 if future.result().verdict.is_judged else unjudged + 1
                    self._process(task, future.result())
                    if not any(each.known for each, _ in in_flight):
                        self._triage_failures()
                    overlap = overlap + 1 if triage.investigations else 0
                    yield from self.events()
                # To be repeatable, the hunt waits for an investigation at points that no timing decides.
                is_due = triage.has_waiting or not in_flight or overlap > _WINDOW * (self.pool.size - 1)
                if is_due or not is_repeatable:
                    yield from self._collect(until_done=is_repeatable)
            self.run.stopped_by = reason or "done"
            for task, future in in_flight:
                if task.counted or reason != "examples":
                    future.cancel()
            if reason == "examples":
                self._finish_uncounted(in_flight)
            elif reason == "time":
                self._finish_calls(in_flight, min(monotonic() + _LAST_CALLS, clock.deadline))
                self._note_stuck_calls(in_flight, seconds)
            self._triage_failures()
            yield from self._collect(until_done=True)
        finally:
            for _, future in in_flight:
                future.cancel()
            clock.stop()
            self._triage_failures()
            triage.stop()
            self._follow_ups.clear()
            self.run.counts.probes += clock.take_job_count()
        yield from self.events()

    def work(self, tasks: Iterable[Task], limits: Limits) -> list[Event]:
        """`execute` to its end, for a caller with few tasks."""
        return list(self.execute(tasks, limits))

    def events(self) -> Events:
        """The events that have not been yielded yet."""
        while self._events:
            yield self._events.popleft()

    def finish(self, stopped_by: StopReason | None = None) -> Events:
        """Complete the record. `stopped_by` is for a run that was cut short, as by Ctrl-C."""
        self._triage.stop()
        if ids := ", ".join(self._triage.unfinished):
            self.note(f"{ids}: not fully shrunk and explained in the time; such a finding can hide others")
        if ids := ", ".join(sorted(self._triage.known.unverified)):
            self.note(f"{ids}: no time was left to test every failure that meets its conditions")
        for each in self.run.rechecks:
            if each.outcome not in ("passed", "failed"):
                what = (
                    "is not as it was accepted"
                    if each.outcome == "failed_otherwise"
                    else "could not be judged"
                )
                self.note(f"known finding {each.finding} {what}: {each.detail or INCONCLUSIVE_REASON}")
        for text in (*self._decode.notes(), *self.pool.notes):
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

    def _collect(self, *, until_done: bool) -> Events:
        yield from self.events()
        self._triage.collect(wait=until_done)
        yield from self.events()
        while until_done and self._triage.investigations:
            self._triage.collect(wait=True)
            yield from self.events()

    def _finish_calls(self, in_flight: _InFlight, deadline: float) -> None:
        """Record the tasks that have begun. One that is still running at `deadline` has no verdict."""
        begun = [(task, future) for task, future in in_flight if not future.cancelled()]
        done = wait([future for _, future in begun], max(deadline - monotonic(), 0)).done
        for task, future in begun:
            if future in done:
                self._process(task, future.result())
            elif task.known:
                self._rechecked(task.known, "inconclusive", "the time ran out")
        if cut := [task.case for task, future in begun if future not in done]:
            cases = counted(len(cut), "case")
            self.note(f"the time limit cut off {cases}, neither passed nor hung: {describe(cut[0])}")

    def _finish_uncounted(self, in_flight: _InFlight) -> None:
        """Saved cases and a known finding's neighbors are checked, however few examples were asked for."""
        for task, future in in_flight:
            if not task.counted:
                self._process(task, future.result())
        neighbors = [task for task in self._follow_ups if not task.counted]
        for task, future in [(task, self._submit(task)) for task in neighbors]:
            self._process(task, future.result())

    def _note_stuck_calls(self, in_flight: _InFlight, seconds: float) -> None:
        """The time limit may come before --timeout does. A hang must not pass for that."""
        suspicious = max(_STUCK_SECONDS, seconds / _STUCK_FACTOR, _STUCK_FACTOR * self._longest)
        for task, future in in_flight:
            running = 0 if future.done() else self.pool.seconds_running(task.case)
            if running > suspicious and not task.known and not is_large(task.case):
                self.run.stuck = self.run.stuck or task.case

    def _process(self, task: Task, result: Result[CheckJob]) -> None:
        self._longest = max(self._longest, 0 if result.verdict.failure else result.seconds)
        self._record(task, result.verdict)
        self._hints.learn(result.job, result.verdict)
        if task.decode:
            self._record_decode(task, result.verdict)
        self._steer(task, result.verdict)
        verdict = self._recheck(task, task.known, result) if task.known else result.verdict
        if task.pinned and verdict.outcome == "refused":
            self.add_broken_contract(
                refusal_of_pinned_path(verdict.refusal), task.case, self._path_name(task)
            )
        elif verdict.failure and verdict.failure.check == "contract":
            self.add_broken_contract(verdict.failure, task.case, self._path_name(task))
        elif verdict.failure and self._should_triage(result := replace(result, _answer=verdict)):
            self._failed.append((task, result))
        if not task.known:  # on another device, one known finding's case may fail as a later one does
            self._triage_failures()

    def _triage_failures(self) -> None:
        while self._failed:
            self._triage.add(*self._failed.popleft())

    def _recheck(self, task: Task, known: KnownFinding, result: Result[CheckJob]) -> Verdict:
        """Record what became of `known`. The verdict that is returned has a failure only if that is new."""
        try:
            verdict, difference = self._triage.recheck(known, result)
        except OutOfTime:
            self._rechecked(known, "inconclusive", "the time ran out")
            return result.verdict
        if difference is not None:
            self._rechecked(known, "failed_otherwise" if verdict.failure else verdict.outcome, difference)
            return verdict
        self._rechecked(known, "failed", "")
        space = self._triage.search_spaces[task.function_index]
        for case in self._triage.known.neighbors(known, task.function_index):  # it may have spread to these
            if not space.why_unsupported(case):
                self._follow_ups.append(Task(task.function_index, case, counted=False))
        return replace(verdict, failure=None)

    def _rechecked(self, known: KnownFinding, outcome: Any, detail: str) -> None:
        """It is fixed only if it passes in every function that could judge it."""
        run = self.run
        checks = [each for each in run.rechecks if each.finding == known.id]
        checks.append(
            Recheck(finding=known.id, case=known.case, after=known.after, outcome=outcome, detail=detail)
        )
        deciding = max(checks, key=lambda each: _OUTCOMES.index(each.outcome))
        run.rechecks = [*(each for each in run.rechecks if each.finding != known.id), deciding]
        run.fixed = [each.finding for each in run.rechecks if each.outcome == "passed"]

    def _window(self, limits: Limits) -> int:
        """How many tasks to keep in flight."""
        counts, workers = self.run.counts, self.pool.size
        window = _WINDOW * workers
        if self.pool.on_gpu:  # it starts small, since later tasks use the first ones' hints and findings
            window = min(_GPU_WINDOW * workers, 2 * window + 4 * (counts.judged + counts.probes))
        return min(window, limits.examples - counts.judged + 2 * workers) if limits.examples else window

    def _stop_reason(self, limits: Limits, unjudged: int) -> StopReason | None:
        counts = self.run.counts
        if limits.examples is not None and counts.judged >= limits.examples:
            return "examples"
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
        after = earlier_calls(self.spaces, task.after)
        # Only in a fresh process does a larger call surely grow a cached workspace under a captured graph.
        return self.pool.submit(job, after=after if after or task.case.claim == "cuda_graph" else None)

    def _record(self, task: Task, verdict: Verdict) -> None:
        self.functions.add(task, verdict)
        if task.path is None and task.counted:
            self.count(task.case, verdict)
            self._events.append(CaseFinished(task, verdict, structs.replace(self.run.counts)))
            return
        self.run.counts.probes += 1
        if task.path and (verdict.rounding is not None or verdict.rounding_unidentified):
            self.run.roundings[self._path_name(task)] = verdict.rounding
        self._events.append(ProbeFinished(task, verdict, structs.replace(self.run.counts)))

    def _record_decode(self, task: Task, verdict: Verdict) -> None:
        """A refused one is retried only in another dtype: `nearer` would change what it is there to test."""
        steering = self._steering[task.function_index]
        if verdict.outcome == "refused" and (case := steering.in_accepted_dtype(task.case)):
            self._follow_ups.append(replace(task, case=case))
        else:
            self._decode.add(verdict)

    def _steer(self, task: Task, verdict: Verdict) -> None:
        """After a refusal, try a similar case that is closer to those that the target has accepted."""
        steering = self._steering.get(task.function_index)
        # A checkpoint that does not load is no example, or the hunt would keep coming back to it.
        has_loaded = not (verdict.failure and verdict.failure.stage == LOADING_STAGE)
        if steering and verdict.outcome == "refused" and task.follows is not None:
            self._follow_up(task, steering.nearer(task.case, task.follows + 1))
        elif steering and verdict.outcome != "refused" and not task.case.damage and has_loaded:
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
