"""Several workers for one target: the queue of jobs, their timeouts, and retries."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from queue import PriorityQueue
from time import monotonic
from typing import Any, Generic, Self, TypeVar, cast

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import describe
from moehunt.cases.shapes import peak_bytes
from moehunt.harness.jobs import (
    TIMEOUTS,
    CaseJob,
    CheckJob,
    InternalError,
    R,
    Refusal,
    Revision,
    Verdict,
    check_device_name,
    failure_in,
)
from moehunt.harness.targets import registry
from moehunt.harness.targets.resolve import split_name
from moehunt.harness.workers.cores import default_workers, group_workers, usable_cores
from moehunt.harness.workers.environment import find_environment
from moehunt.harness.workers.roster import AnyWorker, Roster
from moehunt.harness.workers.worker import Worker, WorkerLost, was_killed
from moehunt.reports.records.findings import Failure
from moehunt.reports.render.text import counted

_KILLS_TO_BLAME = 3  # in a row on one case; fewer may come from a person, a scheduler or a lack of memory
_SLOWEST_SLOTS = 2000  # a second, for a Python loop over the tokens
_SLOWEST_FLOPS = 2e7  # of the interpreter on a busy core; large cases get time at this rate on top
_SLOWEST_LOADING = 2e6  # weights a second, for a loader that repacks them on a busy core
_TIMEOUT_FACTOR, _MIN_TIMEOUT = 20, 2.0  # once a target has hung, the timeout follows its longest call so far
_MAX_JOBS = 2000  # for one process; it bounds a target's leaks, and the history that a finding may need

J_co = TypeVar("J_co", bound=CaseJob[Any], covariant=True)
J = TypeVar("J", bound=CaseJob[Any])
_Queued = tuple[bool, int, "Future[Result[Any]]", CaseJob[Any], Sequence[CheckJob] | None]


@dataclass(frozen=True)
class Result(Generic[J_co]):
    """A job and the worker's answer to it."""

    job: J_co
    _answer: Any
    earlier: list[CheckJob]  # what the same process had run before, if the job failed
    seconds: float = 0.0  # for which it had a worker

    @property
    def answer(self: "Result[CaseJob[R]]") -> R | Failure | Refusal:
        return cast("R | Failure | Refusal", self._answer)

    @property
    def verdict(self: "Result[CheckJob]") -> Verdict:
        """The answer to a check. A crash or a hang is a verdict too."""
        answer = self.answer
        if isinstance(answer, Refusal):
            return Verdict("refused", refusal=answer.reason)
        return Verdict("failed", answer) if isinstance(answer, Failure) else answer


class Pool:
    """Runs jobs on worker processes that have all imported one target. Lost workers are replaced.

    Args:
        target: its name. With None the pool returns at once, and torch is imported until `switch_to`.
        device: "auto", "cpu", "cuda" or "cuda:N".
        workers: how many. By default one for each core, and at least one for each GPU.
        timeout: the seconds after which a small case's call is a hang. Large cases get more.
        python: the target's own environment.
        ray: the address of a Ray cluster to work on, in place of this machine.
        start_within: the seconds after which a target that is still importing is an error.
        origin: the revision to import the target from.
    """

    def __init__(
        self,
        target: str | None,
        *,
        device: str = "auto",
        workers: int | None = None,
        timeout: float | None = None,
        python: Path | None = None,
        ray: str | None = None,
        start_within: float | None = None,
        origin: Revision | None = None,
    ) -> None:
        check_device_name(device)
        if target is not None:
            split_name(target)
        self._waiting: PriorityQueue[_Queued] = PriorityQueue()
        self._tickets = count()
        self._pending: set[Future[None]] = set()
        self._running: dict[AnyWorker, tuple[Case, float]] = {}  # each busy worker's case, and since when
        self._timeout, self._sizes_itself = timeout, not (workers or ray)
        self.origin: Revision | None = None
        with ExitStack() as stack:
            if ray is None:
                self._roster = Roster(_local(range(workers or default_workers()), device, python, target))
            else:
                from moehunt.harness.workers.ray_cluster import Cluster  # Ray is an extra

                cluster = Cluster(ray, device, python)
                stack.callback(cluster.close)
                self._roster = Roster(cluster.workers(workers))
            stack.callback(self._end_workers)
            self._threads = ThreadPoolExecutor(self.size)
            if target is not None:
                starting = self._threads.submit(self.switch_to, target, origin)
                if not wait([starting], start_within).done:
                    raise InvalidInput(
                        f"target {target} is still importing, and the time is up; raise --time"
                    )
                starting.result()
                wanted = default_workers(int(self.info.environment.get("gpus", 1)))
                started = len(self._roster.workers)
                if self._sizes_itself and wanted > started:  # only a worker could count the GPUs
                    self._roster.add(_local(range(started, wanted), device, python, target))
                    self._threads = ThreadPoolExecutor(wanted)
                    self.switch_to(target, origin)
            self._ending = stack.pop_all()

    @property
    def size(self) -> int:
        """How many jobs can run at once."""
        return self._roster.limit or len(self._roster.workers)

    @property
    def notes(self) -> list[str]:
        """For the run's record: the workers that were lost or left out."""
        losses, left_out = self._roster.losses.copy(), self._roster.left_out.copy()
        return [
            *(f"{counted(times, 'time')}, at no cost of a case: {why}" for why, times in losses.items()),
            *(f"{counted(workers, 'worker')} left out: {why}" for why, workers in left_out.items()),
        ]

    def switch_to(self, target: str, origin: Revision | None = None) -> None:
        """Starts fresh processes for `target`, imported from the revision `origin` if one is given."""
        self.wait_until_idle()
        self.target, self._longest, self._has_hung = target, 0.0, False
        self.origin = None  # until it is running
        self.info = self._roster.switch_to(target, origin)
        self.origin = origin
        has_groups = self._sizes_itself and any(each.has_group for each in self.info.signatures)
        gpus = int(self.info.environment.get("gpus", 1)) if self.on_gpu else 0
        self._roster.limit = min(group_workers(gpus), len(self._roster.workers)) if has_groups else None

    def printed(self) -> str:
        """What the target printed during each worker's last case."""
        return "".join(worker.printed() for worker in self._roster.workers)

    def wait_until_idle(self) -> None:
        wait(list(self._pending))

    @property
    def on_gpu(self) -> bool:
        return self.info.device != "cpu"

    @property
    def timeout(self) -> float:
        """The seconds after which a small case's call is a hang."""
        adapter = registry.OWN.get(self.target)
        may_compile = self.on_gpu and (adapter is None or adapter.compiles)
        return self._timeout or TIMEOUTS["cuda" if may_compile else "cpu"]

    def submit(
        self, job: J, *, after: Sequence[CheckJob] | None = None, urgent: bool = False
    ) -> Future[Result[J]]:
        """Queues `job` for the next free worker.

        Args:
            job: what to do.
            after: if given, even empty, a fresh process runs these checks and then `job`.
            urgent: go before the jobs that are waiting.
        """
        future: Future[Result[J]] = Future()
        self._waiting.put((not urgent, next(self._tickets), future, job, after))
        task = self._threads.submit(self._run_next)
        self._pending.add(task)
        task.add_done_callback(self._pending.discard)
        return future

    def seconds_running(self, case: Case) -> float:
        """For how long a worker has been on this case. 0 if it is done, or still waits for one."""
        times = (monotonic() - since for each, since in self._running.copy().values() if each == case)
        return max(times, default=0)

    def reserve(self) -> AbstractContextManager[AnyWorker]:
        """One worker for the caller alone, to `run` jobs whose handler keeps state between them.

        That state lasts until the target crashes or hangs, or `start` gives the worker a fresh process.
        """
        return self._roster.taken()

    def _run_next(self) -> None:
        _, _, future, job, after = self._waiting.get()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self.run(job, after))
            except Exception as error:  # noqa: BLE001 (raised again by `future.result()`)
                future.set_exception(error)

    def run(self, job: CaseJob[Any], after: Sequence[CheckJob] | None = None) -> Result[Any]:
        """As `submit`, but in the caller's thread, on the next free worker.

        A case whose worker dies from outside runs again. A whole node's workers may be found dead.
        """
        kills = losses = 0
        while True:
            try:
                result = self._run(job, after)
            except WorkerLost as error:
                if (losses := losses + 1) >= self.size + _KILLS_TO_BLAME:
                    raise InternalError(f"{error}, each time on {describe(job.case)}") from error
                continue
            if not was_killed(failure_in(result.answer)):
                if kills:
                    self._roster.losses["a worker was killed from outside"] += kills
                return result
            if (kills := kills + 1) == _KILLS_TO_BLAME:
                return result

    def _run(self, job: CaseJob[Any], after: Sequence[CheckJob] | None) -> Result[Any]:
        # Few cases have more than two ranks, so on a GPU only one worker keeps those groups' CUDA contexts.
        is_wide = self.on_gpu and bool(job.case.rank_tokens) and job.case.ep_size > 2
        with self._worker_for(job.case, first=is_wide) as (worker, started):
            for index, each in enumerate([*(after or ()), job]):
                fresh = not index and (after is not None or len(worker.history) >= _MAX_JOBS)
                answer = worker.run(each, self._seconds_for(each.case), fresh=fresh)
                failure = failure_in(answer)
                if failure and failure.check == "hang":  # a group's comes in a verdict, with the time waited
                    self._has_hung = True
                elif isinstance(answer, Verdict):
                    self._longest = max(self._longest, answer.seconds)
            earlier = worker.history[:-1] if failure else []
            return Result(
                job, answer, [each for each in earlier if isinstance(each, CheckJob)], monotonic() - started
            )

    @contextmanager
    def _worker_for(self, case: Case, *, first: bool) -> Iterator[tuple[AnyWorker, float]]:
        """Waits for a worker and for memory. Yields it, and when the wait ended."""
        with self._roster.taken(first=first) as worker, self._roster.memory(worker, peak_bytes(case)):
            self._running[worker] = case, (started := monotonic())
            try:
                yield worker, started
            finally:
                del self._running[worker]

    def _seconds_for(self, case: Case) -> float:
        timeout = self.timeout
        if self._has_hung and self._longest:
            timeout = min(timeout, max(_MIN_TIMEOUT, _TIMEOUT_FACTOR * self._longest))
        flops = (case.tokens * case.top_k + case.experts) * case.hidden * case.intermediate * 6
        weights = 3 * case.experts * case.hidden * case.intermediate
        timeout += case.tokens * case.top_k // _SLOWEST_SLOTS
        return timeout + (weights // _SLOWEST_LOADING if self.on_gpu else flops // _SLOWEST_FLOPS)

    def _end_workers(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._roster.kill()
        self._threads.shutdown()
        self._roster.close()

    def close(self) -> None:
        self._ending.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _local(indices: range, device: str, python: Path | None, target: str | None) -> list[AnyWorker]:
    environment = find_environment(python) if python else None
    threads = max(1, usable_cores() // indices.stop)
    return [
        Worker(device, threads, index=index, environment=environment, target=target or "")
        for index in indices
    ]
