"""Worker processes that work at the same time, or one while the others are idle."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

from moehunt.harness.bench.worker import Worker
from moehunt.reports.records.timings import Timing

T = TypeVar("T")


class Crew:
    def __init__(self, size: int, timeout: float, report: Callable[[Timing | str], None]) -> None:
        self.workers = [Worker(timeout, report) for _ in range(size)]
        self.disbanded = False  # from then on, a lost worker is nobody's fault
        self._threads = ThreadPoolExecutor(size)

    def at_once(self, task: Callable[[Worker], T], workers: Iterable[Worker]) -> list[T]:
        return list(self._threads.map(task, [worker for worker in workers if worker.is_alive]))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.disbanded = True
        for worker in self.workers:
            worker.signal_end()
        self._threads.shutdown(cancel_futures=True)
        for worker in self.workers:
            worker.kill()
            worker.close()
