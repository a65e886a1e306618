"""A whole benchmark, in waves. Fresh workers prepare a layer each at the same time, then time in turn."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moehunt.harness.bench.cells import BenchConfig
from moehunt.harness.bench.crew import Crew
from moehunt.harness.bench.protocol import Ceilings, Lineup, Machine
from moehunt.harness.bench.sheet import Sheet, resident_bytes, weight_bytes
from moehunt.harness.bench.worker import Lost, Worker
from moehunt.harness.workers.cores import default_workers
from moehunt.reports.records.timings import Timing

_OWN_FAULT = "a fault of moehunt's own"
_MEMORY_SHARE = 0.8  # the rest is for the references
# Seconds. After heavy work a GPU stays slow for a moment: up to 18% at one token.
_REST_AFTER_PREPARING, _REST_AFTER_LARGE_CELL, _LARGE_TOKENS = 1.0, 0.25, 1024


@dataclass(frozen=True, kw_only=True)
class Settings:
    device: str
    workers: int | None
    timeout: float
    profile: bool


class Meet:
    """Fills the sheet. `greet` is told the machine before any layer is built, and may raise to stop."""

    def __init__(
        self,
        sheet: Sheet,
        settings: Settings,
        scratch: Path,
        say: Callable[[str], None],
        greet: Callable[[Machine], None],
    ) -> None:
        self._sheet, self._settings, self._scratch, self._say, self._greet = (
            sheet,
            settings,
            scratch,
            say,
            greet,
        )
        self._machine: Machine | None = None
        self._layers: dict[Worker, Lineup] = {}
        self.ceilings: Ceilings | None = None
        self.unimportable: dict[str, str] = {}
        self.faults: list[str] = []  # moehunt's own
        self.notes: dict[str, None] = {}

    def run_wave(self) -> None:
        size = min(self._settings.workers or default_workers(), len(self._sheet.layers()))
        self._layers, faults_before = {}, len(self.faults)
        with Crew(size, self._settings.timeout, self._report) as self._crew:
            self._crew.at_once(self._start, self._crew.workers)
            if not (alive := [worker for worker in self._crew.workers if worker.is_alive]):
                if len(self.faults) > faults_before:
                    self._sheet.close(self._sheet.cells, "failed", f"{_OWN_FAULT}: {self.faults[-1]}")
                return
            if self._machine is None:
                self._machine = alive[0].call("describe")
                self._greet(self._machine)
                alive[0].call("screen", self._sheet.lineup())
            self._layers = dict(zip(alive, self._fitting_layers(self._machine.memory), strict=False))
            for worker in set(alive) - self._layers.keys():
                worker.kill()
            if self._layers:
                self._say(f"preparing {len(self._layers)} of {len(self._sheet.layers())} layers")
                self._crew.at_once(self._prepare, self._layers)
                self._time(on_gpu=self._machine.device != "cpu")

    def _start(self, worker: Worker) -> None:
        self._ask(worker, "open", self._settings.device)
        targets = dict.fromkeys(name for names in self._sheet.lineup().values() for name in names)
        for target, error in (self._ask(worker, "enlist", list(targets)) or {}).items():
            self._cannot_import(target, error)

    def _fitting_layers(self, memory: int) -> list[Lineup]:
        """With `--workers`, memory is the user's business. One layer always gets its chance."""
        chosen: list[Lineup] = []
        for layer in self._sheet.layers():
            needed = sum(map(resident_bytes, [*chosen, layer]))
            if weight_bytes(layer) > memory:
                sizes = f"{weight_bytes(layer) / 2**30:.0f} GiB, and the device has {memory / 2**30:.0f}"
                self._sheet.close(layer, "refused", f"the copies of its weights take {sizes}; try --tp")
            elif not chosen or self._settings.workers or needed <= memory * _MEMORY_SHARE:
                chosen.append(layer)
        return chosen

    def _prepare(self, worker: Worker) -> None:
        self._ask(worker, "prepare", self._layers[worker], self._scratch)

    def _time(self, *, on_gpu: bool) -> None:
        turns = [
            (worker, cell) for worker, layer in self._layers.items() for cell in self._sheet.lineup(layer)
        ]
        turns.sort(key=lambda turn: turn[1].name.tokens)
        rest = _REST_AFTER_PREPARING
        self._say("timing")
        for worker, cell in turns:
            if worker.is_alive:
                time.sleep(rest * on_gpu)
                self._ask(worker, "time", cell)
                rest = _REST_AFTER_LARGE_CELL * (cell.name.tokens >= _LARGE_TOKENS)
        alive = [worker for worker in self._layers if worker.is_alive]
        if on_gpu and alive and self.ceilings is None:
            self.ceilings = self._try(alive[-1], "no floors", "ceilings")
        if on_gpu and self._settings.profile:
            self._profile(turns)

    def _profile(self, turns: Iterable[tuple[Worker, BenchConfig]]) -> None:
        self._say("profiling")
        missing = "some kernels' times are missing"
        self._crew.at_once(lambda worker: self._try(worker, missing, "start_profiler"), self._layers)
        for worker, cell in turns:
            for target, kernels in (self._try(worker, missing, "profile", cell) or {}).items():
                self._sheet.results[cell.name, target].kernels = kernels
                if not kernels:
                    self.notes[f"{missing}: torch's profiler saw no kernel"] = None

    def _report(self, news: Timing | str) -> None:
        if isinstance(news, str):
            self._say(news)
            return
        self._sheet.enter(news)
        if news.outcome == "failed":
            self._say(f"{news.target} FAILED {news.cell}: {news.reason}")

    def _try(self, worker: Worker, loss: str, method: str, *arguments: object) -> Any:
        """For what the timings can do without."""
        try:
            return worker.call(method, *arguments) if worker.is_alive else None
        except Lost as lost:
            if not self._crew.disbanded:
                self.notes[f"{loss}: {lost}"] = None
            return None

    def _ask(self, worker: Worker, method: str, *arguments: object) -> Any:
        """A lost worker costs the culprit its results. The next wave prepares the rest of the layer again."""
        try:
            return worker.call(method, *arguments) if worker.is_alive else None
        except Lost as lost:
            if not self._crew.disbanded:
                self._blame(lost, self._layers.get(worker, ()))
            return None

    def _blame(self, lost: Lost, cells: Iterable[BenchConfig]) -> None:
        target, culprit = lost.during.target, lost.during.cell
        if target is None:
            self._say(lost.trace or str(lost))
            self.faults.append(str(lost))
            self._sheet.close(cells, "failed", f"{_OWN_FAULT}: {lost}")
        elif culprit is None:
            self._cannot_import(target, f"target {target} fails to import: {lost}")
        else:
            self._say(f"{target} took its worker down on {culprit}; the other targets start again")
            self._sheet.close([cell for cell in cells if cell.name == culprit], "failed", str(lost), target)
            later = [cell for cell in cells if cell.name.tokens >= culprit.tokens]
            self._sheet.close(later, "failed", f"not run, after it took its worker down on {culprit}", target)

    def _cannot_import(self, target: str, error: str) -> None:
        self.unimportable[target] = error
        self._sheet.close(self._sheet.cells, "failed", error, target)
