"""Several workers for one target, and how long to wait for them."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Self

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.harness.protocol import Request, Verdict
from moehunt.harness.targets.resolve import split_name
from moehunt.harness.workers.worker import Worker

_MOST_WORKERS = 16  # by default; each holds a CUDA context
_TIMEOUTS = {"cpu": 30.0, "cuda": 180.0}  # seconds; a GPU's first call compiles
_SLOWEST_FLOPS = 2e7  # of the interpreter on a busy core; large cases get time at this rate on top
_PATIENCE, _LEAST_SECONDS = 20, 2.0  # once a target has hung: times the longest call so far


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
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.size = workers or min(cores, _MOST_WORKERS)
        self._workers = [Worker(device, max(1, cores // self.size)) for _ in range(self.size)]
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        self._threads = ThreadPoolExecutor(self.size)
        for worker in self._workers:
            self._idle.put(worker)
        try:
            self.switch_to(target)
        except BaseException:
            self.close()
            raise
        self._timeout = timeout or _TIMEOUTS[self.description.device.partition(":")[0]]

    def switch_to(self, target: str) -> None:
        """Fresh processes for another target, without importing torch again."""
        workers = [self._idle.get() for _ in self._workers]
        self.target, self._longest, self._has_hung = target, 0.0, False
        try:
            for worker in workers:
                worker.target = target
            self.description, *_ = self._threads.map(Worker.start, workers)
        finally:
            for worker in workers:
                self._idle.put(worker)

    @property
    def on_gpu(self) -> bool:
        return self.description.device != "cpu"

    def submit(self, request: Request, *, after: Sequence[Request] | None = None) -> Future[Result]:
        """With `after`, even an empty one, a fresh process runs those requests and then this one."""
        return self._threads.submit(self._run, request, after)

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
        timeout = self._timeout
        if self._has_hung and self._longest:
            timeout = min(timeout, max(_LEAST_SECONDS, _PATIENCE * self._longest))
        flops = (case.tokens * case.top_k + case.experts) * case.hidden * case.intermediate * 6
        return timeout + (0 if self.on_gpu else flops // _SLOWEST_FLOPS)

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
