"""A worker's side of a benchmark: one layer with all its targets, prepared first and timed when told."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

import torch

from moehunt.cases.errors import InvalidInput
from moehunt.harness.bench.cells import BenchConfig
from moehunt.harness.bench.contender import Contender, use_device
from moehunt.harness.bench.heat import CAPTURE, Entrant, Heat, Runner
from moehunt.harness.bench.interval import median_interval
from moehunt.harness.bench.profiling import kernel_times
from moehunt.harness.bench.protocol import Ceilings, Lineup, Machine, Running, untimed
from moehunt.harness.bench.race import eager_time, rounds
from moehunt.harness.bench.rig import Rig
from moehunt.harness.bench.turns import turn_at_reference
from moehunt.harness.execute import loop as serving
from moehunt.harness.judge.raised import Failed, Refused
from moehunt.reports.records.timings import Timing

_GPU_THREADS = 2  # the host only repacks weights, beside many other workers


class Spoilt(Exception):
    """A target has left the process unable to use its device."""


class Station:
    """The benchmark calls the public methods by name. `send` gets each `Running`, `Timing` and remark."""

    def __init__(self, send: Callable[[Running | Timing | str], None]) -> None:
        self._send, self._device = send, "cpu"
        self._contenders: dict[str, Contender] = {}
        self._runners: dict[BenchConfig, dict[str, Runner]] = defaultdict(dict)
        self._cell: BenchConfig | None = None

    def open(self, device: str) -> None:
        self._device = use_device(device)
        if self._device != "cpu":
            torch.set_num_threads(_GPU_THREADS)

    def enlist(self, targets: Sequence[str]) -> dict[str, str]:
        """Import them. Returns those that cannot be, with the reason."""
        errors = {}
        for name in targets:
            self._announce(name)
            try:
                self._contenders[name] = Contender(name, self._device, self._announce)
            except InvalidInput as error:
                errors[name] = str(error)
        self._announce(None)
        return errors

    def describe(self) -> Machine:
        threads = {"threads": str(torch.get_num_threads())} if self._device == "cpu" else {}
        environment = serving.environment_of(self._device) | threads
        return Machine(self._device, environment, serving.memory_of(self._device))

    def screen(self, lineup: Lineup) -> None:
        """Report the refusals that need no weights."""
        for cell, targets in lineup.items():
            for name in targets:
                try:
                    self._contenders[name].entry_for(cell)
                except Refused as refusal:
                    self._send(untimed(name, cell, "refused", str(refusal)))

    def prepare(self, lineup: Lineup, scratch: Path) -> None:
        rig = Rig(next(iter(lineup)).layer, self._device, scratch)
        for cell, targets in lineup.items():
            self._prepare_cell(Heat(rig, cell), cell, targets, scratch)
        del rig
        gc.collect()
        gc.freeze()  # a collection of everything that was imported would land in some eager time
        self._release_memory()

    def _prepare_cell(self, heat: Heat, cell: BenchConfig, targets: Sequence[str], scratch: Path) -> None:
        entrants: dict[str, Entrant] = {}
        spent = []
        for name in targets:
            started = monotonic()
            with self._guard(name, cell):
                entrants[name] = heat.enter(self._contenders[name])
            spent.append(f"{name} {monotonic() - started:.1f} s")
        with turn_at_reference(scratch):
            started = monotonic()
            for name, entrant in entrants.items():
                with self._guard(name, cell):
                    self._runners[cell][name] = heat.qualify(entrant)
            heat.dismiss_referees()
            self._release_memory()
        self._send(f"{cell.name} prepared: {', '.join(spent)}, judging {monotonic() - started:.1f} s")

    def time(self, cell: BenchConfig) -> None:
        runners = self._runners[cell]
        samples: dict[str, list[float]] = defaultdict(list)
        for runner, counts in rounds(list(runners.values())):
            if (name := runner.contender.name) in runners:
                with self._guard(name, cell):
                    sample = runner.sample()
                    samples[name] += [sample] * counts
        for name, runner in list(runners.items()):
            with self._guard(name, cell):
                runner.check()
                median, low, high = median_interval(samples[name])
                timing = Timing(
                    target=name,
                    **cell.name._asdict(),
                    case=runner.case,
                    share=runner.share,
                    median=median,
                    low=low,
                    high=high,
                    samples=len(samples[name]),
                    eager=None if self._device == "cpu" else eager_time(runner),
                    peak_bytes=runner.peak_bytes,
                    weight_bytes=runner.weight_bytes,
                )
                self._send(timing)
        self._release_memory()

    def ceilings(self) -> Ceilings:
        from moehunt.harness.bench.ceilings import measure_ceilings  # Triton, once its mode is settled

        ceilings = measure_ceilings()
        self._release_memory()
        return ceilings

    def start_profiler(self) -> None:
        """Its first run takes seconds, which all workers can spend at once."""
        kernel_times([lambda: torch.ones(1, device=self._device)])

    def profile(self, cell: BenchConfig) -> dict[str, dict[str, float]]:
        self._cell, times = cell, {}
        for name, runner in self._runners.pop(cell, {}).items():
            with runner.contender.watch("profiling"):
                times[name] = kernel_times(runner.calls)
        self._release_memory()
        return times

    def _announce(self, target: str | None) -> None:
        self._send(Running(target, self._cell.name if self._cell else None))

    @contextmanager
    def _guard(self, target: str, cell: BenchConfig) -> Iterator[None]:
        """A target that refuses or fails is reported and leaves this cell. The others go on."""
        self._cell = cell
        try:
            yield
            return
        except Refused as refusal:
            self._send(untimed(target, cell, "refused", str(refusal)))
        except Failed as failed:
            failure = failed.failure
            evidence = failure.evidence.partition("\n")[0]
            self._send(untimed(target, cell, "failed", failure.summary + (evidence and f" ({evidence})")))
            if self._device != "cpu" and (failure.stage == CAPTURE or not serving.tidy_device()):
                self._announce(target)
                raise Spoilt from failed
        self._runners[cell].pop(target, None)
        self._announce(None)

    def _release_memory(self) -> None:
        if self._device != "cpu":
            torch.cuda.empty_cache()
