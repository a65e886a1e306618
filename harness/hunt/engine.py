"""One run: tasks go to the workers, and their verdicts into a record, in the order of the tasks."""

import shlex
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic

import msgspec

from moehunt.cases.case import Case
from moehunt.cases.search.space import Space
from moehunt.harness.hunt.baseline import Baseline, refusal_of_pinned_path
from moehunt.harness.hunt.coverage import Coverage
from moehunt.harness.hunt.hints import Hints
from moehunt.harness.hunt.schedule.paths import code_paths, plain_layer
from moehunt.harness.hunt.schedule.steering import Steering
from moehunt.harness.hunt.tasks import Task, supporting_functions
from moehunt.harness.hunt.triage.dedupe import is_as_recorded
from moehunt.harness.hunt.triage.triage import Triage
from moehunt.harness.jobs import CheckJob, RoundingQuery, Verdict
from moehunt.harness.workers.pool import Pool, Result
from moehunt.reports.folder import finding_path
from moehunt.reports.records.findings import Finding, save_finding
from moehunt.reports.records.run import Run

# Tasks in flight for each worker, so that one slow case does not idle the others. A GPU's may compile.
_WINDOW, _GPU_WINDOW = 8, 64
_MOST_UNJUDGED = 1000  # in a row: the target refuses everything
_MOST_FOLLOWING = 3
_PINS_SKIPPED = "the pinned paths outside --only were not checked"


@dataclass(frozen=True)
class Limits:
    examples: int | None = None
    seconds: float | None = None
    findings: int | None = None


class Engine:
    """Fills in `run`, and saves each finding under `folder` as soon as it is known."""

    def __init__(
        self,
        pool: Pool,
        run: Run,
        folder: Path,
        terms: Baseline,
        replay_options: Sequence[str] = (),
        on_finding: Callable[[Finding], None] = lambda finding: None,
    ) -> None:
        self.pool, self.run, self.baseline = pool, run, terms
        self.spaces = [interface.space() for interface in pool.info.signatures]
        self.tally = Coverage(run, ())
        self.triage = Triage(pool, self.spaces, run.counts, self._save, on_finding)
        self.folder, self._replay_options = folder, replay_options
        self._accepted = [terms.accepted(pool.info, entry) for entry in range(len(self.spaces))]
        self._hints = Hints()
        self._following: deque[Task] = deque()
        self._steering: dict[int, Steering] = {}
        run.environment = pool.info.environment

    def explore(self, wanted: Sequence[Space | None]) -> None:
        """Count coverage, shrink and steer within these parts of the target's spaces."""
        self.tally = Coverage(self.run, list(filter(None, wanted)))
        self.triage.wanted = [part or whole for part, whole in zip(wanted, self.spaces, strict=True)]
        self._steering = {entry: Steering(space) for entry, space in enumerate(wanted) if space}

    def known_tasks(self) -> Iterator[Task]:
        for known in self.baseline.known:
            entries = supporting_functions(self.spaces, known.case)
            self.run.fixed += [known.id] * (not entries)
            yield from (
                Task(entry, known.case, after=known.after, counted=False, known=known) for entry in entries
            )

    def probes(self, wanted: Sequence[Space | None], *, every_path: bool) -> Iterator[Task]:
        """The pinned paths; then the others, or for a hunt without a contract only the plain layer."""
        description = self.pool.info
        losses = list(self.baseline.losses(description))
        for failure, sample in losses:
            self.triage.add_broken_contract(failure, sample.case)
        for entry, (whole, space) in enumerate(zip(self.spaces, wanted, strict=True)):
            pinned = self.baseline.paths(description, entry)
            for name, path in pinned.items():
                if (objection := whole.why_unsupported(path.case)) and not losses:
                    self.triage.add_broken_contract(refusal_of_pinned_path(objection), path.case, name)
                elif space and not space.why_unsupported(path.case):
                    yield Task(entry, path.case, path=name, pinned=path)
                elif not objection and _PINS_SKIPPED not in self.run.notes:
                    self.run.notes.append(_PINS_SKIPPED)
            if space and (every_path or not pinned):
                paths = (
                    code_paths(space, plain_layer(self.pool, entry, space))
                    if every_path
                    else code_paths(space, only_dtypes=True)
                )
                yield from (
                    Task(entry, case, path=name) for name, case in paths.items() if name not in pinned
                )

    def work(
        self,
        tasks: Iterable[Task],
        limits: Limits,
        on_result: Callable[[Task, Result[CheckJob]], object] = lambda task, result: None,
    ) -> None:
        waiting, started, unjudged = iter(tasks), monotonic(), 0
        flying: deque[tuple[Task, Future[Result[CheckJob]]]] = deque()
        try:
            while not self._is_over(limits, monotonic() - started, unjudged):
                room = self._room(limits)
                while len(flying) < room and (
                    task := self._following.popleft() if self._following else next(waiting, None)
                ):
                    flying.append((task, self._submit(task)))
                if not flying:
                    return
                task, future = flying.popleft()
                result = future.result()
                unjudged = 0 if result.verdict.is_judged else unjudged + 1
                self._absorb(task, result)
                on_result(task, result)
        finally:
            for _, future in flying:
                future.cancel()
            self.run.findings = list(self.triage.findings.values())

    def _room(self, limits: Limits) -> int:
        counts, workers = self.run.counts, self.pool.size
        room = _WINDOW * workers
        if self.pool.on_gpu:  # it grows, as later tasks gain from what the first ones teach
            room = min(_GPU_WINDOW * workers, 2 * room + 4 * (counts.judged + counts.probes))
        return min(room, (limits.examples or counts.judged + room) - counts.judged + 2 * workers)

    def _is_over(self, limits: Limits, seconds: float, unjudged: int) -> bool:
        run = self.run
        if limits.findings is not None and len(self.triage.findings) >= limits.findings:
            return True
        if limits.examples is not None and run.counts.judged >= limits.examples:
            run.stopped_by = "examples"
        elif (
            limits.seconds is not None
            and seconds >= limits.seconds
            and (run.counts.judged or run.counts.refused)
        ):
            run.stopped_by = "time"
        elif unjudged >= _MOST_UNJUDGED:
            run.stopped_by = "refusals"
        return run.stopped_by != "done"

    def _submit(self, task: Task) -> Future[Result[CheckJob]]:
        job = CheckJob(
            task.case, task.function_index, task.source, options_to_prove=self.tally.unproven(task.case)
        )
        # A probe is read without hints, so that its reading does not depend on what ran before.
        hints = () if task.path else self._hints.for_request(job)
        if task.known and task.known.failure.rounds is not None:
            hints = (task.known.failure.rounds,)
        if hints is not None:
            question = RoundingQuery(
                hints, self._accepted[task.function_index], task.pinned.rounds if task.pinned else None
            )
            job = replace(job, rounding=question)
        if task.known and task.known.failure.mistake_code:
            job = replace(job, explain=True, suspect=task.known.failure.mistake_code)
        return self.pool.submit(job, after=self.earlier_calls(task.after))

    def earlier_calls(self, cases: Sequence[Case]) -> list[CheckJob] | None:
        return [
            CheckJob(case, entry) for case in cases for entry in supporting_functions(self.spaces, case)[:1]
        ] or None

    def _absorb(self, task: Task, result: Result[CheckJob]) -> None:
        verdict, failure = result.verdict, result.verdict.failure
        self._hints.learn(result.job, verdict)
        self._steer(task, verdict)
        if task.path is None and task.counted:
            self.tally.add(task.case, verdict)
        else:
            self.run.counts.probes += 1
            if task.path and (verdict.rounding is not None or verdict.unread):
                self.run.roundings[self.path_name(task)] = verdict.rounding
        is_known = bool(task.known and failure and is_as_recorded(task.known.failure, failure))
        if task.known and task.known.id not in self.triage.findings:  # it may fail in only one function
            others = [name for name in self.run.fixed if name != task.known.id]
            self.run.fixed = others if is_known else [*others, task.known.id]
        if task.pinned and verdict.outcome == "refused":
            failure = refusal_of_pinned_path(verdict.refusal)
        if failure is None:
            return
        if failure.check == "contract":
            self.triage.add_broken_contract(failure, task.case, self.path_name(task))
        elif task.known and is_known:
            self.triage.add_known(result, task.known)
        else:
            self._follow(task, self.triage.add(result))

    def _steer(self, task: Task, verdict: Verdict) -> None:
        steering = self._steering.get(task.function_index)
        if steering and verdict.outcome == "refused" and task.follows is not None:
            self._follow(task, steering.nearer(task.case, task.follows + 1))
        elif steering and verdict.outcome != "refused" and not task.case.damage:
            steering.taken(task.case)

    def _follow(self, task: Task, case: Case | None) -> None:
        if case and case != task.case and task.follows is not None and task.follows < _MOST_FOLLOWING:
            self._following.append(Task(task.function_index, case, follows=task.follows + 1))

    def path_name(self, task: Task) -> str:
        interfaces = self.pool.info.signatures
        return (
            f"{interfaces[task.function_index].name}: {task.path}" if len(interfaces) > 1 else str(task.path)
        )

    def _save(self, finding: Finding) -> Finding:
        path = finding_path(self.folder, finding.id)
        save_finding(finding, path)
        command = ["moehunt", "replay", str(path), "--target", self.pool.target, *self._replay_options]
        return msgspec.structs.replace(finding, replay=shlex.join(command))
