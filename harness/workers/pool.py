"""Several workers for one target, and how long to wait for them."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from queue import PriorityQueue
from typing import Any, Generic, Self, TypeVar

from moehunt.cases.case import Case
from moehunt.cases.fields import describe
from moehunt.cases.shapes import peak_bytes
from moehunt.harness.jobs import InternalError, Job, Revision, Verdict, check_device_name
from moehunt.harness.targets.resolve import split_name
from moehunt.harness.workers.cores import default_workers, usable_cores
from moehunt.harness.workers.endings import was_killed
from moehunt.harness.workers.environment import find_environment
from moehunt.harness.workers.roster import Member, Roster
from moehunt.harness.workers.worker import Worker, WorkerLost
from moehunt.reports.render.text import counted

_KILLS_TO_BLAME = 3  # in a row on one case; fewer may come from a person, a scheduler or a lack of memory
_TIMEOUTS = {"cpu": 30.0, "cuda": 180.0}  # seconds; a GPU's first call compiles
_SLOWEST_FLOPS = 2e7  # of the interpreter on a busy core; large cases get time at this rate on top
_SLOWEST_LOADING = 2e6  # weights a second, for a loader that repacks them on a busy core
_PATIENCE, _LEAST_SECONDS = 20, 2.0  # once a target has hung: times the longest call so far

J = TypeVar("J", bound=Job)


@dataclass(frozen=True)
class Result(Generic[J]):
    job: J
    verdict: Verdict
    earlier: list[Job]  # what the same process had run before, if the case failed


class Pool:
    """Without a target it returns at once, and imports torch until the caller can `switch_to` one."""

    def __init__(
        self,
        target: str | None,
        *,
        device: str = "auto",
        workers: int | None = None,
        timeout: float | None = None,
        python: Path | None = None,
        ray: str | None = None,
    ) -> None:
        check_device_name(device)
        if target is not None:
            split_name(target)
        self._waiting: PriorityQueue[tuple[bool, int, Future[Result[Any]], Job, Sequence[Job] | None]] = (
            PriorityQueue()
        )
        self._tickets = count()
        self._pending: set[Future[None]] = set()
        self._timeout = timeout
        self.origin: Revision | None = None
        with ExitStack() as stack:
            if ray is None:
                self._roster = Roster(_local(range(workers or default_workers()), device, python))
            else:
                from moehunt.harness.workers.ray_cluster import Cluster  # Ray is an extra

                cluster = Cluster(ray, device, python)
                stack.callback(cluster.close)
                self._roster = Roster(cluster.workers(workers))
            stack.callback(self._end_workers)
            self._threads = ThreadPoolExecutor(self.size)
            if target is not None:
                self.switch_to(target)
                wanted = default_workers(int(self.info.environment.get("gpus", 1)))
                if not (workers or ray) and wanted > self.size:  # only a worker could count the GPUs
                    self._roster.add(_local(range(self.size, wanted), device, python))
                    self._threads = ThreadPoolExecutor(self.size)
                    self.switch_to(target)
            self._ending = stack.pop_all()

    @property
    def size(self) -> int:
        return len(self._roster.workers)

    @property
    def notes(self) -> list[str]:
        """For the run's record: what befell the workers."""
        losses, left_out = self._roster.losses.copy(), self._roster.left_out.copy()
        return [
            *(f"{counted(times, 'time')}, at no cost of a case: {why}" for why, times in losses.items()),
            *(f"{counted(workers, 'worker')} left out: {why}" for why, workers in left_out.items()),
        ]

    def switch_to(self, target: str, origin: Revision | None = None) -> None:
        """Fresh processes for another target, without importing torch again."""
        self.wait_until_idle()
        self.target, self._longest, self._has_hung = target, 0.0, False
        self.origin = None  # until it is running
        self.info = self._roster.switch_to(target, origin)
        self.origin = origin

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
        """After which a small case's call is a hang."""
        return self._timeout or _TIMEOUTS[self.info.device.partition(":")[0]]

    def submit(
        self, job: J, *, after: Sequence[Job] | None = None, urgent: bool = False
    ) -> Future[Result[J]]:
        """With `after`, even an empty one, a fresh process runs those requests and then this one."""
        future: Future[Result[J]] = Future()
        self._waiting.put((not urgent, next(self._tickets), future, job, after))
        turn = self._threads.submit(self._run_next)
        self._pending.add(turn)
        turn.add_done_callback(self._pending.discard)
        return future

    def _run_next(self) -> None:
        _, _, future, job, after = self._waiting.get()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self._run_despite_losses(job, after))
            except Exception as error:  # noqa: BLE001 (raised again by `future.result()`)
                future.set_exception(error)

    def _run_despite_losses(self, job: Job, after: Sequence[Job] | None) -> Result[Job]:
        """A case whose worker dies from outside runs again. A whole node's workers may be found dead."""
        kills = losses = 0
        while True:
            try:
                result = self._run(job, after)
            except WorkerLost as error:
                if (losses := losses + 1) >= self.size + _KILLS_TO_BLAME:
                    raise InternalError(f"{error}, each time on {describe(job.case)}") from error
                continue
            if not was_killed(result.verdict):
                if kills:
                    self._roster.losses["a worker was killed from outside"] += kills
                return result
            if (kills := kills + 1) == _KILLS_TO_BLAME:
                return result

    def _run(self, job: Job, after: Sequence[Job] | None) -> Result[Job]:
        with self._roster.taken() as worker, self._roster.memory(worker, peak_bytes(job.case)):
            for index, each in enumerate([*(after or ()), job]):
                verdict = worker.run(
                    each, self._seconds_for(each.case), fresh=after is not None and not index
                )
                self._longest = max(self._longest, verdict.seconds)
                self._has_hung |= verdict.failure is not None and verdict.failure.check == "hang"
            return Result(job, verdict, worker.history[:-1] if verdict.failure else [])

    def _seconds_for(self, case: Case) -> float:
        timeout = self.timeout
        if self._has_hung and self._longest:
            timeout = min(timeout, max(_LEAST_SECONDS, _PATIENCE * self._longest))
        flops = (case.tokens * case.top_k + case.experts) * case.hidden * case.intermediate * 6
        weights = 3 * case.experts * case.hidden * case.intermediate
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


def _local(seats: range, device: str, python: Path | None) -> list[Member]:
    environment = find_environment(python) if python else None
    threads = max(1, usable_cores() // seats.stop)
    return [Worker(device, threads, seat=seat, environment=environment) for seat in seats]
