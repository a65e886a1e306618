"""Which workers are free, and bringing back those that were lost."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from threading import Condition
from typing import Protocol

from moehunt.cases.errors import InvalidInput
from moehunt.harness.jobs import InternalError, Job, Revision, TargetInfo, Verdict
from moehunt.harness.workers.worker import WorkerLost

_MEMORY_SHARE = 0.5  # for the cases in flight; the rest is for the workers themselves and the reference
_COMEBACKS = 3  # attempts to start a lost worker again
_KIND = ("gpu", "torch", "triton")  # a finding must show again on any worker, and a contract is for one card


class Member(Protocol):
    """A `Worker`, here or on a cluster."""

    history: list[Job]
    target: str
    origin: Revision | None
    machine: str  # workers with the same machine and device share its memory

    def start(self) -> TargetInfo: ...
    def run(self, job: Job, timeout: float, *, fresh: bool = False) -> Verdict: ...
    def printed(self) -> str: ...
    def kill(self) -> None: ...
    def close(self) -> None: ...


class Roster:
    info: TargetInfo  # of the first worker, which the others must resemble

    def __init__(self, workers: Sequence[Member]) -> None:
        self.workers = list(workers)
        self.losses: Counter[str] = Counter()  # by cause
        self.left_out: Counter[str] = Counter()
        self._idle, self._serving = deque(workers), len(workers)
        self._started: dict[Member, tuple[int, TargetInfo]] = {}
        self._switches = 0
        self._taken: Counter[tuple[str, str]] = Counter()  # bytes, by machine and device
        self._changed, self._closed = Condition(), False
        self._starters = ThreadPoolExecutor(max_workers=2**16)

    def add(self, workers: Sequence[Member]) -> None:
        """They serve after the next switch."""
        self.workers += workers
        self._idle += workers
        self._serving += len(workers)

    def switch_to(self, target: str, origin: Revision | None) -> TargetInfo:
        """No case may be running. A worker that is away starts the target when it is next taken."""
        with self._changed:
            self._target, self._origin, self._switches = target, origin, self._switches + 1
            self._changed.wait_for(lambda: self._idle or not self._serving)
            present = list(self._idle)
        starting = {worker: self._starters.submit(self._start, worker) for worker in present}
        wait(starting.values())  # also if one fails: the next switch must not meet one that is still starting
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
    def taken(self) -> Iterator[Member]:
        """A worker that runs the current target. One that raises `WorkerLost` is started again meanwhile."""
        with self._changed:
            self._changed.wait_for(lambda: self._idle or not self._serving or self._closed)
            if self._closed or not self._idle:
                reason = next(reversed(self.left_out), "the run is over")
                raise InvalidInput(f"no worker is left ({reason}); mend that, and run the command again")
            worker = self._idle.popleft()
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

    @contextmanager
    def memory(self, worker: Member, needed: int) -> Iterator[None]:
        """Large cases take turns on a device, or one would run out of memory through no fault of its own."""
        description = self._started[worker][1]
        device, room = (worker.machine, description.device), description.memory * _MEMORY_SHARE
        with self._changed:
            self._changed.wait_for(lambda: not self._taken[device] or self._taken[device] + needed <= room)
            self._taken[device] += needed
        try:
            yield
        finally:
            with self._changed:
                self._taken[device] -= needed
                self._changed.notify_all()

    def _start(self, worker: Member) -> TargetInfo:
        with self._changed:
            switch, worker.target, worker.origin = self._switches, self._target, self._origin
        self._started[worker] = switch, worker.start()
        return self._started[worker][1]

    def _admit(self, worker: Member, description: TargetInfo) -> None:
        ours, theirs = self.info.environment, description.environment
        if name := next((name for name in _KIND if theirs.get(name) != ours.get(name)), None):
            self._dismiss(worker, f"its {name} is {theirs.get(name)}, and the first one's {ours.get(name)}")
        else:
            self._free(worker)

    def _free(self, worker: Member) -> None:
        with self._changed:
            self._idle.append(worker)
            self._changed.notify_all()

    def _lose(self, worker: Member, error: BaseException) -> None:
        with self._changed:
            if not self._closed:
                self.losses[str(error)] += 1
                self._starters.submit(self._bring_back, worker)

    def _bring_back(self, worker: Member) -> None:
        for _ in range(_COMEBACKS):
            try:
                return self._admit(worker, self._start(worker))
            except (InvalidInput, InternalError, OSError) as error:
                reason = str(error)
        return self._dismiss(worker, reason)

    def _dismiss(self, worker: Member, reason: str) -> None:
        worker.kill()
        with self._changed:
            self._serving -= 1
            self.left_out[reason] += not self._closed
            self._changed.notify_all()

    def kill(self) -> None:
        """Whatever is waiting for a worker gets an error."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for worker in self.workers:
            worker.kill()

    def close(self) -> None:
        self._starters.shutdown()
        for worker in self.workers:
            worker.close()
