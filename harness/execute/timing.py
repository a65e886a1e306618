"""A worker's samples of its target's speed."""

from collections.abc import Callable

from moehunt.harness.bench.cells import BenchConfig
from moehunt.harness.bench.stopwatch import Failed, Refused, Stopwatch
from moehunt.harness.jobs import Verdict


class Laps:
    """`announce` is told the stage when a sample starts, and None when it ends."""

    def __init__(self, target: str, device: str, announce: Callable[[str | None], None]) -> None:
        self._target, self._device, self._announce = target, device, announce
        self._stopwatches: dict[BenchConfig, Stopwatch] = {}

    def run(self, cell: BenchConfig) -> Verdict:
        self._announce("timing")
        try:
            if cell not in self._stopwatches:
                self._stopwatches[cell] = Stopwatch(self._target, cell, self._device)
            return Verdict("passed", microseconds=self._stopwatches[cell].sample())
        except Refused as refusal:
            return Verdict("refused", refusal=str(refusal))
        except Failed as failed:
            return Verdict("failed", failed.failure)
        finally:
            self._announce(None)
