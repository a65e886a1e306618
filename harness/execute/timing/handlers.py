"""The handlers of a benchmark's jobs, and of bisect's `TimeJob`."""

import gc
from dataclasses import replace
from statistics import median

import torch

from moehunt.cases.benchmarks import BenchConfig
from moehunt.cases.errors import InvalidInput
from moehunt.harness.execute.loop import DEFAULT_THREADS, Context, load_functions, tidy_device
from moehunt.harness.execute.timing import jobs
from moehunt.harness.execute.timing.timers import EagerTimer, kernel_times
from moehunt.harness.execute.timing.verify import Preparation, Verified
from moehunt.harness.execute.timing.workloads import TimedTarget, Workload, workload_of
from moehunt.harness.jobs import TargetInfo, TimeJob
from moehunt.harness.judge.raised import Refused
from moehunt.harness.targets.signature import Signature
from moehunt.reports.records.timings import Timing

_GPU_THREADS = 2  # the host only repacks weights, beside many other workers
_EAGER_SAMPLES = 3


class TimingHandlers:
    """Holds one layer's targets from their preparation to their profile. Only a `Verified` can be sampled."""

    def __init__(self, context: Context) -> None:
        self._context, self._device, self._on_gpu = context, context.device, context.device != "cpu"
        self._targets = {context.target: TimedTarget(context.functions, self._device, context.on_stage)}
        self._workloads: dict[str, Workload] = {}  # by the op's name in a config
        self._preparing: dict[BenchConfig, Preparation] = {}
        self._verified: dict[tuple[str, BenchConfig], Verified] = {}

    def time(self, job: TimeJob) -> float:
        """All steps at once, for the worker's own target."""
        key = self._context.target, job.config
        if key not in self._verified:
            preparation = Preparation(workload_of(job.config, self._device), job.config)
            preparation.first_call(self._targets[key[0]])
            self._verified[key] = preparation.verify(self._targets[key[0]])
            del preparation  # and with it the reference
            self._verified[key].sample()  # the first only finds out how often to repeat
            self._verified[key].check()
            self._context.check_imports(target_ran=True)
            if self._on_gpu:
                tidy_device()
        microseconds = self._verified[key].sample()
        self._verified[key].check()
        return microseconds

    def import_target(self, job: jobs.ImportJob) -> list[Signature]:
        """A target that cannot be imported is refused, so that the worker lives on for the others."""
        torch.set_num_threads(_GPU_THREADS if self._on_gpu else DEFAULT_THREADS)
        self._context.on_stage("import")
        try:
            functions = load_functions(job.target, self._device)
        except InvalidInput as error:
            raise Refused(str(error)) from error
        self._context.on_stage(None)
        self._targets[job.target] = TimedTarget(functions, self._device, self._context.on_stage)
        return [each.signature for each in functions]

    def describe(self, job: jobs.DescribeJob) -> TargetInfo:
        info = self._context.describe()
        threads = {} if self._on_gpu else {"threads": str(torch.get_num_threads())}
        return replace(info, environment=info.environment | threads)

    def first_call(self, job: jobs.FirstCallJob) -> bool:
        config = job.config
        workload = self._workloads.setdefault(config.name.op, workload_of(config, self._device, job.scratch))
        preparation = self._preparing.setdefault(config, Preparation(workload, config))
        preparation.first_call(self._targets[job.target])
        return preparation.compile_tactics(self._targets[job.target])

    def tune(self, job: jobs.TuneJob) -> None:
        self._preparing[job.config].tune(self._targets[job.target])

    def verify(self, job: jobs.VerifyJob) -> None:
        self._verified[job.target, job.config] = self._preparing[job.config].verify(self._targets[job.target])

    def release(self, job: jobs.ReleaseJob) -> None:
        """Frees a config's float64 references, or once the layer is prepared the generated weights."""
        if job.judged in self._preparing:
            self._preparing.pop(job.judged).release()
        if job.layer_is_prepared:
            self._workloads.clear()
            gc.collect()
            gc.freeze()  # or a full collection would land in some eager time
        self._empty_cache()

    def sample(self, job: jobs.SampleJob) -> float:
        return self._verified[job.target, job.config].sample()

    def finish(self, job: jobs.FinishJob) -> Timing:
        """Checks the sampled outputs, and times eager calls. The parent adds the samples' statistics."""
        verified, eager = self._verified[job.target, job.config], None
        verified.check()
        if self._on_gpu:
            with verified.target.watch("timing"):
                timer = EagerTimer(verified.calls)
                eager = median(timer.sample() for _ in range(_EAGER_SAMPLES))
        return Timing(
            target=job.target,
            **job.config.name._asdict(),
            case=verified.case,
            share=verified.error_ratio,
            eager=eager,
            peak_bytes=verified.peak_bytes,
            weight_bytes=verified.weight_bytes,
            tactic="; ".join(map(str, verified.tactic or ())),
        )

    def sustain(self, job: jobs.SustainJob) -> float:
        return self._verified[job.target, job.config].sustained()

    def check_again(self, job: jobs.CheckAgainJob) -> None:
        self._verified[job.target, job.config].check()

    def roofline(self, job: jobs.RooflineJob) -> jobs.Roofline:
        from moehunt.harness.execute.timing.roofline import measure_roofline  # it needs Triton

        roofline = measure_roofline()
        self._empty_cache()
        return roofline

    def start_profiler(self, job: jobs.StartProfilerJob) -> None:
        """Its first run takes seconds, which all workers can spend at once."""
        kernel_times([lambda: torch.ones(1, device=self._device)])

    def profile(self, job: jobs.ProfileJob) -> dict[str, float]:
        verified = self._verified.pop((job.target, job.config))
        with verified.target.watch("profiling"):
            times = kernel_times(verified.calls)
        del verified
        self._empty_cache()
        return times

    def _empty_cache(self) -> None:
        if self._on_gpu:
            torch.cuda.empty_cache()
