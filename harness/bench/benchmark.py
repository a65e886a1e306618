"""A whole benchmark, in waves. Fresh workers each prepare one layer in parallel, then time one at a time."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from threading import Semaphore
from typing import Any

from moehunt.cases.benchmarks import BenchConfig, of_ops, usual_ops
from moehunt.harness.bench.results import Pending, Results, resident_bytes, weight_bytes
from moehunt.harness.bench.sampling import interleaved, median_interval
from moehunt.harness.execute.timing import jobs
from moehunt.harness.jobs import InternalError, Job, R, Refusal, TargetInfo
from moehunt.harness.targets.signature import Signature
from moehunt.harness.workers.cores import default_workers
from moehunt.harness.workers.environment import find_environment
from moehunt.harness.workers.worker import IMPORT_SECONDS, Worker
from moehunt.reports.records.findings import Failure

_OWN_FAULT = "a fault of moehunt's own"
_NO_PROFILE = "some kernels' times are missing"
_MEMORY_FRACTION = 0.8  # the rest is for the references
MAX_JUDGING = 4  # workers at once; more would only wait for each other on the GPU, in smaller chunks
# Seconds. After heavy work a GPU stays slow for a moment: up to 18% at one token.
_COOL_DOWN_AFTER_PREPARING, _COOL_DOWN_AFTER_LARGE, _LARGE_TOKENS = 1.0, 0.25, 1024


@dataclass(frozen=True, kw_only=True)
class Settings:
    device: str
    workers: int | None  # layers to prepare at once; None: as many as cores and memory allow
    timeout: float  # seconds, for one call into a target
    profile: bool
    sustained: bool = True  # on a GPU, time each forward config under sustained load too
    python: Path | None = None  # the targets' own environment
    infer_ops: bool = False  # if the first target has no layer, its stages are timed in the layers' place


class Benchmark:
    """Benchmarks each (config, target) pair. A crash or a hang costs only that target on that layer.

    Args:
        results: says what is still to be timed, and gets each result as it comes.
        settings: how to run.
        scratch: a folder for the workers' checkpoints.
        on_progress: gets lines for the user, from any thread.
        on_start: is called once, before weights are allocated; raise from it to abort.
        on_results: is called when a wave has added to `results`, and nothing is being timed.
    """

    def __init__(
        self,
        results: Results,
        settings: Settings,
        scratch: Path,
        on_progress: Callable[[str], None],
        on_start: Callable[[TargetInfo], None],
        on_results: Callable[[], None] = lambda: None,
    ) -> None:
        self._results, self._settings, self._scratch = results, settings, scratch
        self._on_progress, self._on_start, self._on_results = on_progress, on_start, on_results
        self._environment = find_environment(settings.python) if settings.python else None
        self._machine: TargetInfo | None = None
        self._signatures: dict[str, list[Signature]] = {}
        self._judging = Semaphore(MAX_JUDGING)  # the reference needs much of the device's memory
        self._layers: dict[Worker, Pending] = {}
        self._workers: list[Worker] = []
        self._alive: set[Worker] = set()
        self._spent: dict[BenchConfig, dict[str, float]] = defaultdict(
            dict
        )  # seconds, for the progress lines
        self.roofline: jobs.Roofline | None = None
        self.unimportable: dict[str, str] = {}
        self.faults: list[str] = []  # moehunt's own
        self.notes: dict[str, None] = {}

    def run(self) -> None:
        most = self._settings.workers or default_workers()
        with ExitStack() as stack:
            stack.callback(self._close, self._workers)
            self._threads = stack.enter_context(ThreadPoolExecutor(most))
            stack.callback(_kill, self._workers)
            stack.callback(self._alive.clear)  # first, so that the kills are blamed on nobody
            while layers := self._results.layers():
                self._run_wave(min(most, len(layers)))

    def _run_wave(self, size: int) -> None:
        """A worker whose layer does not fit waits for the next wave, since an import may take long."""
        faults_before, waiting = len(self.faults), len(self._workers)
        for _ in range(size - waiting):
            self._workers.append(Worker(self._settings.device, 1, environment=self._environment))
        self._layers = {}
        self._alive.update(self._workers)
        self._in_parallel(self._import_targets, self._workers[waiting:])
        if alive := [worker for worker in self._workers if worker in self._alive]:
            machine = self._machine = self._machine or self._start(alive[0])
            self._layers = dict(zip(alive, self._fitting_layers(machine.memory), strict=False))
            if self._layers:
                self._prepare()
                self._measure(on_gpu=machine.device != "cpu")
        elif len(self.faults) > faults_before:
            self._results.give_up(self._results.configs, "failed", f"{_OWN_FAULT}: {self.faults[-1]}")
        self._close([each for each in self._workers if each in self._layers or each not in self._alive])

    def _close(self, workers: list[Worker]) -> None:
        self._alive.difference_update(workers)
        _kill(workers)  # all first, since a CUDA context takes a moment to go
        for worker in list(workers):
            self._workers.remove(worker)
            worker.close()

    def _in_parallel(self, task: Callable[[Worker], object], workers: Iterable[Worker]) -> None:
        list(self._threads.map(task, workers))

    def _import_targets(self, worker: Worker) -> None:
        for target in dict.fromkeys(name for names in self._results.pending().values() for name in names):
            match self._run(worker, jobs.ImportJob(target), IMPORT_SECONDS):
                case list() as signatures:
                    self._signatures[target] = signatures
                case Refusal(reason):
                    self._cannot_import(target, reason)
                case Failure() as failure:
                    self._cannot_import(target, f"target {target} fails to import: {failure.summary}")

    def _cannot_import(self, target: str, error: str) -> None:
        self.unimportable[target] = error
        self._results.give_up(self._results.configs, "failed", error, target)

    def _start(self, worker: Worker) -> TargetInfo:
        """Asks what the machine is, and records the refusals that need no weights."""
        machine = worker.run(jobs.DescribeJob(), self._settings.timeout)
        if not isinstance(machine, TargetInfo):
            raise InternalError(f"a worker cannot describe its device: {machine}")
        results = self._results
        if self._settings.infer_ops and (first := self._signatures.get(results.targets[0])):
            ops = usual_ops({each.op for each in first}, backward=results.configs[0].name.backward)
            results.configs = of_ops(results.configs, ops)
        self._on_start(machine)
        for config, targets in self._results.pending().items():
            for target in targets:
                if isinstance(choice := jobs.choose_function(self._signatures[target], config), Refusal):
                    self._results.give_up([config], "refused", choice.reason, target)
        return machine

    def _fitting_layers(self, memory: int) -> list[Pending]:
        """Those that fit together, and at least one. With `--workers`, the user answers for the memory.

        Waves are about equally full, which leaves each the most room for its references.
        """
        for layer in self._results.layers():
            if weight_bytes(layer) > memory:
                sizes = f"{weight_bytes(layer) / 2**30:.0f} GiB, and the device has {memory / 2**30:.0f}"
                self._results.give_up(layer, "refused", f"the copies of its weights take {sizes}; try --tp")
        layers, room = self._results.layers(), memory * _MEMORY_FRACTION
        if self._settings.workers or not layers:
            return layers
        total = sum(map(resident_bytes, layers))
        chosen: list[Pending] = []
        for layer in layers:
            held = sum(map(resident_bytes, chosen))
            if not chosen or (
                held < total / math.ceil(total / room) and held + resident_bytes(layer) <= room
            ):
                chosen.append(layer)
        return chosen

    def _prepare(self) -> None:
        """Tuning needs the GPU alone, so the layers with a target to tune are judged after the others."""
        self._on_progress(f"preparing {len(self._layers)} of {len(self._results.layers())} layers")
        untuned: dict[Worker, list[jobs.TuneJob]] = {}

        def start(worker: Worker) -> None:
            if tunings := self._make_first_calls(worker):
                untuned[worker] = tunings
            else:
                self._judge(worker)

        self._in_parallel(start, self._layers)
        if untuned:
            self._on_progress("tuning")
        for worker, tunings in untuned.items():
            for job in tunings:
                self._timed_step(worker, job)
            self._run(worker, jobs.ReleaseJob())
        self._in_parallel(self._judge, untuned)

    def _make_first_calls(self, worker: Worker) -> list[jobs.TuneJob]:
        """On all configs before any is captured, as in an engine: a workspace must not grow under a graph."""
        tunings = [
            jobs.TuneJob(target, config)
            for config, targets in self._layers[worker].items()
            for target in targets
            if self._timed_step(worker, jobs.FirstCallJob(target, config, self._scratch))
        ]
        self._run(worker, jobs.ReleaseJob())
        return tunings

    def _timed_step(self, worker: Worker, job: jobs.TargetJob[R]) -> R | None:
        started, spent = time.monotonic(), self._spent[job.config]
        answer = self._step(worker, job)
        spent[job.target] = spent.get(job.target, 0) + time.monotonic() - started
        return answer

    def _judge(self, worker: Worker) -> None:
        for config, targets in self._layers[worker].items():
            with self._judging:
                started = time.monotonic()
                for target in targets:
                    self._step(worker, jobs.VerifyJob(target, config))
                self._run(worker, jobs.ReleaseJob(judged=config))
            spent = self._spent.pop(config, {}) | {"judging": time.monotonic() - started}
            if worker in self._alive:
                parts = (f"{name} {seconds:.1f} s" for name, seconds in spent.items())
                self._on_progress(f"{config.name} prepared: {', '.join(parts)}")
        self._run(worker, jobs.ReleaseJob(layer_is_prepared=True))

    def _measure(self, *, on_gpu: bool) -> None:
        """One worker at a time, the fewest tokens first.

        Sustained load heats the GPU and profiling slows later launches, so they come last.
        """
        order = [
            (worker, each) for worker, layer in self._layers.items() for each in self._results.pending(layer)
        ]
        order.sort(key=lambda pair: pair[1].name.tokens)
        cool_down, timed = _COOL_DOWN_AFTER_PREPARING, []
        self._on_progress("timing")
        for worker, config in order:
            if worker in self._alive:
                time.sleep(cool_down if on_gpu else 0)
                timed.append((worker, config, self._time(worker, config)))
                cool_down = _COOL_DOWN_AFTER_LARGE if config.name.tokens >= _LARGE_TOKENS else 0
        if not on_gpu:
            return
        alive = [worker for worker in self._layers if worker in self._alive]
        if alive and self.roofline is None:
            self.roofline = self._optional(alive[-1], jobs.RooflineJob(), "no roofline")
        self._on_results()
        if self._settings.sustained and (graphs := [each for each in timed if not each[1].case.backward]):
            self._on_progress("timing under sustained load")
            for each in graphs:
                self._sustain(*each)
            self._on_results()
        if self._settings.profile:
            self._on_progress("profiling")
            self._in_parallel(lambda each: self._optional(each, jobs.StartProfilerJob(), _NO_PROFILE), alive)
            for each in timed:
                self._profile(*each)

    def _sustain(self, worker: Worker, config: BenchConfig, targets: list[str]) -> None:
        """The last target also goes first, uncounted, so that each follows work of its own size.

        The outputs are checked afterwards, since that is a pause. A failure takes the rested time away too.
        """
        steps: list[jobs.TargetJob[Any]] = [jobs.SustainJob(each, config) for each in targets[-1:] + targets]
        steps += [jobs.CheckAgainJob(each, config) for each in targets]
        sustained: dict[str, float] = {}
        for job in steps:
            key = config.name, job.target
            if (timing := self._results.by_key[key]).outcome != "timed":
                continue
            answer = self._run(worker, job)
            if isinstance(answer, Failure | Refusal):
                del self._results.by_key[key]
                self._record_problem(worker, job, answer)
            elif isinstance(answer, float):
                sustained[job.target] = answer
            elif worker in self._alive:
                timing.sustained = sustained[job.target]
            else:
                self.notes["some times under sustained load are missing, since their worker had ended"] = None

    def _profile(self, worker: Worker, config: BenchConfig, targets: list[str]) -> None:
        for timing in (self._results.by_key[config.name, target] for target in targets):
            if timing.outcome == "timed":
                kernels = self._optional(worker, jobs.ProfileJob(timing.target, config), _NO_PROFILE)
                timing.kernels = kernels or {}
                if kernels == {}:
                    self.notes[f"{_NO_PROFILE}: torch's profiler saw no kernel"] = None

    def _time(self, worker: Worker, config: BenchConfig) -> list[str]:
        """Returns the targets that got a timing."""
        targets, timed = self._results.pending([config]).get(config, []), []
        samples: dict[str, list[float]] = defaultdict(list)
        for target, counts in interleaved(targets):
            if (sample := self._step(worker, jobs.SampleJob(target, config))) is not None and counts:
                samples[target].append(sample)
        for target in targets:
            if timing := self._step(worker, jobs.FinishJob(target, config)):
                timing.median, timing.low, timing.high = median_interval(samples[target])
                timing.samples = len(samples[target])
                self._results.by_key[config.name, target] = timing
                timed.append(target)
        self._run(worker, jobs.ReleaseJob())
        return timed

    def _step(self, worker: Worker, job: jobs.TargetJob[R]) -> R | None:
        """Skips a pair that already has a result. A refusal or a failure becomes its result."""
        if (job.config.name, job.target) in self._results.by_key:
            return None
        answer = self._run(worker, job)
        if isinstance(answer, Failure | Refusal):
            self._record_problem(worker, job, answer)
            return None
        return answer

    def _record_problem(self, worker: Worker, job: jobs.TargetJob[R], problem: Failure | Refusal) -> None:
        target, config = job.target, job.config
        if isinstance(problem, Refusal):
            self._results.give_up([config], "refused", problem.reason, target)
            return
        evidence = "" if problem.check == "hang" else problem.evidence.partition("\n")[0]
        reason = f"{problem.summary} ({evidence})" if evidence else problem.summary
        self._results.give_up([config], "failed", reason, target)
        self._on_progress(f"{target} FAILED {config.name}: {reason}")
        if problem.stage == jobs.CAPTURE and self._machine and self._machine.device != "cpu":
            self._retire(worker)  # after a failed capture, the process cannot capture again
        if not worker.is_running:  # the next wave prepares the rest of the layer again
            self._on_progress(f"{target} ended its worker on {config.name}; the other targets start again")
            later = [each for each in self._layers[worker] if each.name.tokens >= config.name.tokens]
            self._results.give_up(
                later, "failed", f"not run, after it ended its worker on {config.name}", target
            )

    def _run(self, worker: Worker, job: Job[R], timeout: float | None = None) -> R | Failure | Refusal | None:
        """None if the worker is gone. A fault outside the targets' code fails the worker's whole layer."""
        if worker not in self._alive:
            return None
        try:
            answer = worker.run(job, timeout or self._settings.timeout)
            if isinstance(answer, Failure) and answer.check == "crash" and not answer.stage:
                raise InternalError(answer.summary)
        except InternalError as fault:
            if worker in self._alive:
                self._retire(worker)
                self._on_progress("".join(getattr(fault, "__notes__", ())) or str(fault))
                self.faults.append(str(fault))
                self._results.give_up(self._layers.get(worker, ()), "failed", f"{_OWN_FAULT}: {fault}")
            return None
        if not worker.is_running:
            self._retire(worker)
        return answer

    def _optional(self, worker: Worker, job: Job[R], loss: str) -> R | None:
        """For what the timings can do without. If it fails, the run gets a note that starts with `loss`."""
        if worker not in self._alive:
            return None
        try:
            answer = worker.run(job, self._settings.timeout)
            if not isinstance(answer, Failure | Refusal):
                return answer
            reason = answer.summary if isinstance(answer, Failure) else answer.reason
        except InternalError as fault:
            reason = str(fault)
        if worker in self._alive:
            self._retire(worker)
            self.notes[f"{loss}: {reason}"] = None
        return None

    def _retire(self, worker: Worker) -> None:
        self._alive.discard(worker)
        worker.stop()


def _kill(workers: Iterable[Worker]) -> None:
    for worker in workers:
        worker.kill()
