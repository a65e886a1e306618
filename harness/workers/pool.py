"""Several workers for one target, and how long to wait for them."""

import os
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from types import TracebackType
from typing import Self

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.harness.protocol import Request, Verdict
from moehunt.harness.targets.resolve import split_name
from moehunt.harness.workers.worker import Worker

_MOST_WORKERS = 16  # by default; each holds a CUDA context
_TIMEOUTS = {"cpu": 30.0, "cuda": 180.0}  # seconds; a GPU's first call compiles
_SLOWEST_FLOPS = 2e7  # of the interpreter on a busy core; large cases get time at this rate on top
_PATIENCE, _LEAST_SECONDS = 20, 2.0  # times the longest call so far, for a hang that is only suspected


@dataclass(frozen=True)
class Result:
    request: Request
    verdict: Verdict
    earlier: list[Request]  # what the same process had run before, if the case failed


class Pool:
    def __init__(
        self, target: str, *, device: str = "auto", workers: int | None = None, timeout: float | None = None
    ) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
            raise InvalidInput(f"unknown device {device!r}; use cpu, cuda or cuda:N")
        split_name(target)
        cores = len(os.sched_getaffinity(0))
        self.target, self.size = target, workers or min(cores, _MOST_WORKERS)
        self._workers = [Worker(target, device, max(1, cores // self.size)) for _ in range(self.size)]
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        self._threads = ThreadPoolExecutor(self.size)
        self._longest = 0.0
        try:
            self.description, *_ = self._threads.map(Worker.start, self._workers)
        except BaseException:
            self.close()
            raise
        self._timeout = timeout or _TIMEOUTS[self.description.device.partition(":")[0]]
        self._hurried = False
        for worker in self._workers:
            self._idle.put(worker)

    @property
    def on_gpu(self) -> bool:
        return self.description.device != "cpu"

    def submit(self, request: Request) -> Future[Result]:
        def run() -> Result:
            with self.borrow() as worker:
                verdict = self.run(worker, request)
                return Result(request, verdict, worker.history[:-1] if verdict.failure else [])

        return self._threads.submit(run)

    def run(self, worker: Worker, request: Request, *, fresh: bool = False, patient: bool = False) -> Verdict:
        """Once a target has hung, a call that is not `patient` waits only several times as long as any has taken."""
        timeout = self._timeout
        if self._hurried and self._longest and not patient:
            timeout = min(timeout, max(_LEAST_SECONDS, _PATIENCE * self._longest))
        verdict = worker.run(request, timeout + self._allowance(request.case), fresh=fresh)
        self._longest = max(self._longest, verdict.seconds)
        self._hurried |= verdict.failure is not None and verdict.failure.check == "hang"
        return verdict

    def _allowance(self, case: Case) -> float:
        rows = case.tokens * case.top_k + case.experts
        return 0 if self.on_gpu else rows * case.hidden * case.intermediate * 6 // _SLOWEST_FLOPS

    @contextmanager
    def borrow(self) -> Iterator[Worker]:
        worker = self._idle.get()
        try:
            yield worker
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
