"""A pool's workers: which are idle, how much device memory they use, and restarting lost ones."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from threading import Condition
from typing import Any, Protocol

from moehunt.cases.errors import InvalidInput
from moehunt.harness.jobs import InternalError, Job, R, Refusal, Revision, TargetInfo
from moehunt.harness.workers.worker import WorkerLost
from moehunt.reports.records.findings import Failure

_MEMORY_FRACTION = 0.5  # for the cases in flight; the rest is for the workers themselves and the reference
_MAX_RESTARTS = 3  # attempts in a row
_MUST_MATCH = ("gpu", "torch", "triton")  # a finding must reproduce on any worker of the pool


class AnyWorker(Protocol):
    """A `Worker`, here or on a cluster."""

    history: list[Job[Any]]
    target: str
    origin: Revision | None
    machine: str  # workers with the same machine and device share its memory

    def start(self) -> TargetInfo: ...
    def run(self, job: Job[R], timeout: float, *, fresh: bool = False) -> R | Failure | Refusal: ...
    def printed(self) -> str: ...
    def kill(self) -> None: ...
    def close(self) -> None: ...


class Roster:
    """Each worker is idle, taken by one caller, being restarted, or left out for good."""

    info: TargetInfo  # of the first worker, which the others must match

    def __init__(self, workers: Sequence[AnyWorker]) -> None:
        self.workers = list(workers)
        self.limit: int | None = None  # set: only so many are taken at once, and always the same ones
        self.losses: Counter[str] = Counter()  # by cause
        self.left_out: Counter[str] = Counter()
        self._idle, self._usable = deque(workers), list(workers)
        self._started: dict[AnyWorker, tuple[int, TargetInfo]] = {}
        self._switches = 0
        self._queue_for_first: deque[object] = deque()
        self._taken: Counter[tuple[str, str]] = Counter()  # bytes, by machine and device
        self._changed, self._closed = Condition(), False
        self._starters = ThreadPoolExecutor(max_workers=2**16)

    def add(self, workers: Sequence[AnyWorker]) -> None:
        """They take jobs after the next `switch_to`."""
        self.workers += workers
        self._idle += workers
        self._usable += workers

    def switch_to(self, target: str, origin: Revision | None) -> TargetInfo:
        """No job may be running. A worker that is being restarted switches when it is next taken."""
        with self._changed:
            self._target, self._origin, self._switches = target, origin, self._switches + 1
            self._changed.wait_for(lambda: self._idle or not self._usable)
            present = list(self._idle)
        starting = {worker: self._starters.submit(self._start, worker) for worker in present}
        wait(starting.values())  # also if one fails: none may still be starting at the next switch
        lost = {
            each: error for each in present if isinstance(error := starting[each].exception(), WorkerLost)
        }
        started = {each: starting[each].result() for each in present if each not in lost}
        if not started and self._switches == 1:
            raise next(iter(lost.values()))
        self.info = next(iter(started.values()), None) or self.info
        for worker in present:
            with self._changed:
                self._idle.remove(worker)
            if worker in lost:
                self._lose(worker, lost[worker])
            else:
                self._admit(worker, started[worker])
        if not started:
            with self.taken() as worker:
                self.info = self._started[worker][1]
        return self.info

    @contextmanager
    def taken(self, *, first: bool = False) -> Iterator[AnyWorker]:
        """A worker that runs the current target. One that raises `WorkerLost` is started again meanwhile.

        Under a `limit`, `first` asks for the same worker every time, and callers get it in their order.
        """
        with self._changed:
            queue = self._queue_for_first if first else deque()
            queue.append(ticket := object())
            try:
                self._changed.wait_for(
                    lambda: (queue[0] is ticket and self._on_offer(first)) or not self._usable or self._closed
                )
            finally:
                queue.remove(ticket)
                self._changed.notify_all()
            if self._closed or not self._idle:
                reason = next(reversed(self.left_out), "the run is over")
                raise InvalidInput(f"no worker is left ({reason}); fix that, and run the command again")
            self._idle.remove(worker := self._on_offer(first)[0])
        try:
            if self._started[worker][0] != self._switches:
                self._start(worker)
            yield worker
        except WorkerLost as error:
            self._lose(worker, error)
            raise
        except BaseException:
            self._free(worker)
            raise
        self._free(worker)

    def _on_offer(self, first: bool) -> Sequence[AnyWorker]:
        """The idle workers that may be taken, the best one in front."""
        if self.limit is None:
            return self._idle
        return [each for each in reversed(self._usable[: 1 if first else self.limit]) if each in self._idle]

    @contextmanager
    def memory(self, worker: AnyWorker, needed: int) -> Iterator[None]:
        """Reserves `needed` bytes of the worker's device, so that large cases wait and do not run out."""
        info = self._started[worker][1]
        device, room = (worker.machine, info.device), info.memory * _MEMORY_FRACTION
        with self._changed:
            self._changed.wait_for(lambda: not self._taken[device] or self._taken[device] + needed <= room)
            self._taken[device] += needed
        try:
            yield
        finally:
            with self._changed:
                self._taken[device] -= needed
                self._changed.notify_all()

    def _start(self, worker: AnyWorker) -> TargetInfo:
        with self._changed:
            switch, worker.target, worker.origin = self._switches, self._target, self._origin
        self._started[worker] = switch, worker.start()
        return self._started[worker][1]

    def _admit(self, worker: AnyWorker, info: TargetInfo) -> None:
        ours, theirs = self.info.environment, info.environment
        if name := next((name for name in _MUST_MATCH if theirs.get(name) != ours.get(name)), None):
            self._leave_out(worker, f"its {name} is {theirs.get(name)}, and the first one's {ours.get(name)}")
        else:
            self._free(worker)

    def _free(self, worker: AnyWorker) -> None:
        with self._changed:
            self._idle.append(worker)
            self._changed.notify_all()

    def _lose(self, worker: AnyWorker, error: BaseException) -> None:
        with self._changed:
            if not self._closed:
                self.losses[str(error)] += 1
                self._starters.submit(self._restart, worker)

    def _restart(self, worker: AnyWorker) -> None:
        for _ in range(_MAX_RESTARTS):
            try:
                return self._admit(worker, self._start(worker))
            except (InvalidInput, InternalError, OSError) as error:
                reason = str(error)
        return self._leave_out(worker, reason)

    def _leave_out(self, worker: AnyWorker, reason: str) -> None:
        worker.kill()
        with self._changed:
            self._usable.remove(worker)
            if not self._closed:
                self.left_out[reason] += 1
            self._changed.notify_all()

    def kill(self) -> None:
        """Ends all workers. Whoever is waiting for one gets an error."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for worker in self.workers:
            worker.kill()

    def close(self) -> None:
        self._starters.shutdown()
        for worker in self.workers:
            worker.close()
