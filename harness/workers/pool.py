"""Several workers for one target, and how long to wait for them."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import count
from queue import PriorityQueue, SimpleQueue
from threading import Condition
from typing import Self

from moehunt.cases.case import Case
from moehunt.cases.shapes import peak_bytes
from moehunt.harness.protocol import Origin, Request, Verdict, check_device_name
from moehunt.harness.targets.resolve import split_name
from moehunt.harness.workers.cores import default_workers, usable_cores
from moehunt.harness.workers.worker import Worker

_MEMORY_SHARE = 0.5  # for the cases in flight; the rest is for the workers themselves and the reference
_TIMEOUTS = {"cpu": 30.0, "cuda": 180.0}  # seconds; a GPU's first call compiles
_SLOWEST_FLOPS = 2e7  # of the interpreter on a busy core; large cases get time at this rate on top
_SLOWEST_LOADING = 2e6  # weights a second, for a loader that repacks them on a busy core
_PATIENCE, _LEAST_SECONDS = 20, 2.0  # once a target has hung: times the longest call so far


@dataclass(frozen=True)
class Result:
    request: Request
    verdict: Verdict
    earlier: list[Request]  # what the same process had run before, if the case failed


class Pool:
    """Without a target it returns at once, and imports torch until the caller can `switch_to` one."""

    def __init__(
        self,
        target: str | None,
        *,
        device: str = "auto",
        workers: int | None = None,
        timeout: float | None = None,
    ) -> None:
        check_device_name(device)
        if target is not None:
            split_name(target)
        self.size = workers or default_workers()
        self._workers = [Worker(device, max(1, usable_cores() // self.size)) for _ in range(self.size)]
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        self._threads = ThreadPoolExecutor(self.size)
        self._waiting: PriorityQueue[tuple[bool, int, Future[Result], Request, Sequence[Request] | None]] = (
            PriorityQueue()
        )
        self._tickets = count()
        self._pending: set[Future[None]] = set()
        self._memory_taken, self._memory_freed = 0, Condition()
        for worker in self._workers:
            self._idle.put(worker)
        self._timeout = timeout
        self.origin: Origin | None = None
        try:
            if target is not None:
                self.switch_to(target)
        except BaseException:
            self.close()
            raise

    def switch_to(self, target: str, origin: Origin | None = None) -> None:
        """Fresh processes for another target, without importing torch again."""
        self.wait_until_idle()
        self.target, self._longest, self._has_hung = target, 0.0, False
        self.origin = None  # until it is running
        for worker in self._workers:
            worker.target, worker.origin = target, origin
        starting = [self._threads.submit(worker.start) for worker in self._workers]
        wait(starting)  # also if one fails: the next switch must not meet another that is still starting
        self.description, *_ = [each.result() for each in starting]
        self.origin = origin

    def printed(self) -> str:
        """What the target printed during each worker's last case."""
        return "".join(worker.printed() for worker in self._workers)

    def wait_until_idle(self) -> None:
        wait(list(self._pending))

    @property
    def on_gpu(self) -> bool:
        return self.description.device != "cpu"

    def submit(
        self, request: Request, *, after: Sequence[Request] | None = None, urgent: bool = False
    ) -> Future[Result]:
        """With `after`, even an empty one, a fresh process runs those requests and then this one."""
        future: Future[Result] = Future()
        self._waiting.put((not urgent, next(self._tickets), future, request, after))
        turn = self._threads.submit(self._run_next)
        self._pending.add(turn)
        turn.add_done_callback(self._pending.discard)
        return future

    def _run_next(self) -> None:
        _, _, future, request, after = self._waiting.get()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self._run_within_memory(request, after))
            except Exception as error:  # noqa: BLE001 (raised again by `future.result()`)
                future.set_exception(error)

    def _run_within_memory(self, request: Request, after: Sequence[Request] | None) -> Result:
        """Large cases take turns, or one would run out of memory through no fault of the target's."""
        needed, room = peak_bytes(request.case), self.description.memory * _MEMORY_SHARE
        with self._memory_freed:
            self._memory_freed.wait_for(lambda: not self._memory_taken or self._memory_taken + needed <= room)
            self._memory_taken += needed
        try:
            return self._run(request, after)
        finally:
            with self._memory_freed:
                self._memory_taken -= needed
                self._memory_freed.notify_all()

    def _run(self, request: Request, after: Sequence[Request] | None) -> Result:
        worker = self._idle.get()
        try:
            for index, each in enumerate([*(after or ()), request]):
                verdict = worker.run(
                    each, self._seconds_for(each.case), fresh=after is not None and not index
                )
                self._longest = max(self._longest, verdict.seconds)
                self._has_hung |= verdict.failure is not None and verdict.failure.check == "hang"
            return Result(request, verdict, worker.history[:-1] if verdict.failure else [])
        finally:
            self._idle.put(worker)

    def _seconds_for(self, case: Case) -> float:
        timeout = self._timeout or _TIMEOUTS[self.description.device.partition(":")[0]]
        if self._has_hung and self._longest:
            timeout = min(timeout, max(_LEAST_SECONDS, _PATIENCE * self._longest))
        flops = (case.tokens * case.top_k + case.experts) * case.hidden * case.intermediate * 6
        weights = 3 * case.experts * case.hidden * case.intermediate
        return timeout + (weights // _SLOWEST_LOADING if self.on_gpu else flops // _SLOWEST_FLOPS)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
