"""A whole benchmark, in waves. Fresh workers each prepare one layer in parallel, then time one at a time."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from threading import Semaphore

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
    """

    def __init__(
        self,
        results: Results,
        settings: Settings,
        scratch: Path,
        on_progress: Callable[[str], None],
        on_start: Callable[[TargetInfo], None],
    ) -> None:
        self._results, self._settings, self._scratch = results, settings, scratch
        self._on_progress, self._on_start = on_progress, on_start
        self._environment = find_environment(settings.python) if settings.python else None
        self._machine: TargetInfo | None = None
        self._signatures: dict[str, list[Signature]] = {}
        self._judging = Semaphore(MAX_JUDGING)  # the reference needs much of the device's memory
        self._layers: dict[Worker, Pending] = {}
        self._alive: set[Worker] = set()
        self.roofline: jobs.Roofline | None = None
        self.unimportable: dict[str, str] = {}
        self.faults: list[str] = []  # moehunt's own
        self.notes: dict[str, None] = {}

    def run(self) -> None:
        while layers := self._results.layers():
            size = min(self._settings.workers or default_workers(), len(layers))
            with ExitStack() as stack:
                workers = [
                    Worker(self._settings.device, 1, environment=self._environment) for _ in range(size)
                ]
                for worker in workers:
                    stack.callback(worker.close)
                self._threads = stack.enter_context(ThreadPoolExecutor(size))
                for worker in workers:
                    stack.callback(worker.kill)
                self._layers, self._alive = {}, set(workers)
                stack.callback(self._alive.clear)  # first, so that the kills are blamed on nobody
                self._run_wave(workers)

    def _run_wave(self, workers: list[Worker]) -> None:
        faults_before = len(self.faults)
        self._in_parallel(self._import_targets, workers)
        if not (alive := [worker for worker in workers if worker in self._alive]):
            if len(self.faults) > faults_before:
                self._results.give_up(self._results.configs, "failed", f"{_OWN_FAULT}: {self.faults[-1]}")
            return
        machine = self._machine = self._machine or self._start(alive[0])
        self._layers = dict(zip(alive, self._fitting_layers(machine.memory), strict=False))
        for worker in alive[len(self._layers) :]:
            worker.stop()
        if self._layers:
            self._on_progress(f"preparing {len(self._layers)} of {len(self._results.layers())} layers")
            self._in_parallel(self._prepare, self._layers)
            self._measure(on_gpu=machine.device != "cpu")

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
        """Those that fit together, and at least one. With `--workers`, the user answers for the memory."""
        chosen: list[Pending] = []
        for layer in self._results.layers():
            needed = sum(map(resident_bytes, [*chosen, layer]))
            if weight_bytes(layer) > memory:
                sizes = f"{weight_bytes(layer) / 2**30:.0f} GiB, and the device has {memory / 2**30:.0f}"
                self._results.give_up(layer, "refused", f"the copies of its weights take {sizes}; try --tp")
            elif not chosen or self._settings.workers or needed <= memory * _MEMORY_FRACTION:
                chosen.append(layer)
        return chosen

    def _prepare(self, worker: Worker) -> None:
        for config, targets in self._layers[worker].items():
            spent = []
            for target in targets:
                started = time.monotonic()
                self._step(worker, jobs.FirstCallJob(target, config, self._scratch))
                spent.append(f"{target} {time.monotonic() - started:.1f} s")
            with self._judging:
                started = time.monotonic()
                for target in targets:
                    self._step(worker, jobs.VerifyJob(target, config))
                self._run(worker, jobs.ReleaseJob())
            if worker in self._alive:
                judging = f"judging {time.monotonic() - started:.1f} s"
                self._on_progress(f"{config.name} prepared: {', '.join(spent)}, {judging}")
        self._run(worker, jobs.ReleaseJob(layer_is_prepared=True))

    def _measure(self, *, on_gpu: bool) -> None:
        """One worker at a time, the fewest tokens first. Profiling slows later launches, so it comes last."""
        order = [
            (worker, each) for worker, layer in self._layers.items() for each in self._results.pending(layer)
        ]
        order.sort(key=lambda pair: pair[1].name.tokens)
        cool_down, timed = _COOL_DOWN_AFTER_PREPARING, []
        self._on_progress("timing")
        for worker, config in order:
            if worker in self._alive:
                time.sleep(cool_down if on_gpu else 0)
                timed += [(worker, config, target) for target in self._time(worker, config)]
                cool_down = _COOL_DOWN_AFTER_LARGE if config.name.tokens >= _LARGE_TOKENS else 0
        alive = [worker for worker in self._layers if worker in self._alive]
        if on_gpu and alive and self.roofline is None:
            self.roofline = self._optional(alive[-1], jobs.RooflineJob(), "no roofline")
        if on_gpu and self._settings.profile:
            self._on_progress("profiling")
            missing = "some kernels' times are missing"
            self._in_parallel(lambda worker: self._optional(worker, jobs.StartProfilerJob(), missing), alive)
            for worker, config, target in timed:
                kernels = self._optional(worker, jobs.ProfileJob(target, config), missing)
                self._results.by_key[config.name, target].kernels = kernels or {}
                if kernels == {}:
                    self.notes[f"{missing}: torch's profiler saw no kernel"] = None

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
        target, config = job.target, job.config
        if (config.name, target) in self._results.by_key:
            return None
        answer = self._run(worker, job)
        if isinstance(answer, Refusal):
            self._results.give_up([config], "refused", answer.reason, target)
        elif isinstance(answer, Failure):
            evidence = "" if answer.check == "hang" else answer.evidence.partition("\n")[0]
            reason = f"{answer.summary} ({evidence})" if evidence else answer.summary
            self._results.give_up([config], "failed", reason, target)
            self._on_progress(f"{target} FAILED {config.name}: {reason}")
            if answer.stage == jobs.CAPTURE and self._machine and self._machine.device != "cpu":
                self._retire(worker)  # after a failed capture, the process cannot capture again
            if not worker.is_running:  # the next wave prepares the rest of the layer again
                self._on_progress(
                    f"{target} ended its worker on {config.name}; the other targets start again"
                )
                later = [each for each in self._layers[worker] if each.name.tokens >= config.name.tokens]
                reason = f"not run, after it ended its worker on {config.name}"
                self._results.give_up(later, "failed", reason, target)
        else:
            return answer
        return None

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
