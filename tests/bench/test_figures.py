"""From samples to what is reported."""

from itertools import groupby
from threading import Event, Semaphore, Thread

import numpy as np
import pytest
import torch
from support import DEVICE

from moehunt.cases.benchmarks import cells, parse_cell
from moehunt.harness.bench import benchmark
from moehunt.harness.bench.results import Results
from moehunt.harness.bench.sampling import median_interval
from moehunt.harness.execute.loop import load_functions
from moehunt.harness.execute.timing import jobs, timers
from moehunt.harness.execute.timing.jobs import DescribeJob, ImportJob, Roofline, VerifyJob
from moehunt.harness.execute.timing.roofline import read_through
from moehunt.harness.execute.timing.timers import EagerTimer, per_call
from moehunt.harness.jobs import Refusal, TargetInfo
from moehunt.reports.records.findings import Failure
from moehunt.reports.records.timings import Timing
from moehunt.reports.render.timing_text import timing_lines
from moehunt.reports.speed import hold_against


def timing(target, median, cell="mixtral:bf16:1:even", spread=0.001, **fields):
    cell = parse_cell(cell)
    interval = {"median": median, "low": median * (1 - spread), "high": median * (1 + spread)}
    return Timing(target=target, **cell.name._asdict(), case=cell.case, **interval, **fields)


@pytest.mark.parametrize("count", [9, 40])
def test_the_interval_holds_the_true_median_as_often_as_it_says(count):
    draws = np.random.default_rng(0).lognormal(size=(2000, count)).tolist()
    held = np.mean([low <= 1 <= high for _, low, high in map(median_interval, draws)])
    assert 0.945 < held < 0.98


def test_a_sample_is_the_time_of_one_call(monkeypatch):
    spent = []
    monkeypatch.setattr(timers, "perf_counter", lambda: sum(spent))
    timer = EagerTimer([lambda: spent.append(7e-6) or torch.zeros(1)] * 12)
    assert [timer.sample(), timer.sample()] == pytest.approx([7, 7])
    assert sum(spent) > 2e-3  # the second repeated the calls


@pytest.mark.parametrize(
    ("median", "spread", "slower"),
    [(104, 0.001, True), (102, 0.001, False), (110, 0.1, False), (50, 0, False)],
)
def test_a_slowdown_needs_disjoint_intervals_and_three_percent(median, spread, slower):
    now = [timing("mine", median, spread=spread), timing("new", 500)]
    hold_against(now, [timing("mine", 100)])
    assert [(each.before, each.slower) for each in now] == [(100, slower), (None, False)]


def test_the_table_is_aligned_and_ends_with_each_formats_lead():
    large, quantized = "mixtral:bf16:8192:even", "mixtral:int4:1:even"
    lines = timing_lines(
        [
            timing("mine", 10, floor=8, eager=60, peak_bytes=2**20, kernels={"route": 1.5, "gemm": 8}),
            timing("theirs", 90),
            timing("best", 80),
            timing("mine", 4000, large),
            timing("theirs", 2000, large),
            timing("best", 0, large, outcome="failed", reason="wrong"),
            timing("mine", 5, quantized),
        ]
    )
    assert lines[1].split()[4:] == "mine 10.00 9.99-10.01 1.25 60 1.00 0% 1.5 8.0".split()
    assert {line.rindex("%") for line in lines[1:7]} == {lines[0].index("budget") + 5}
    assert lines[-2:] == [
        f"best FAILED {large}: wrong",
        f"bf16: fastest peer / mine: geometric mean 2.00 of 2, worst 0.50 on {large} (theirs)",
    ]


def test_the_lead_under_load_is_over_the_peer_that_is_fastest_there_and_never_over_our_own_function():
    times = {"triton": (10, 12), "triton-function": (9, 9), "cool": (20, 21), "hot": (15, 24)}
    timings = [timing(name, rested, sustained=loaded) for name, (rested, loaded) in times.items()]
    lines = timing_lines(timings)
    assert lines[1].index("12.00") + 5 == lines[0].index("sustained us") + 12
    assert lines[-1].endswith(
        "mean 1.50 of 1, worst 1.50 on mixtral:bf16:1:even (hot); under sustained load 1.75"
    )
    timings[2].sustained = None
    assert "sustained" not in timing_lines(timings)[-1]


def test_the_floor_is_the_larger_of_reading_and_multiplying():
    roofline = Roofline(4.68e6, {"bf16": 805e6, "fp8": 1465e6})
    floors = [
        roofline.floor(timing("", 1, f"mixtral-tp2:{format}:{tokens}:even", weight_bytes=352_321_536))
        for format, tokens in (("bf16", 1), ("bf16", 8192), ("int4", 8192), ("fp8-block", 8192))
    ]
    assert floors == pytest.approx([75.3, 3585, 3585, 1970], rel=1e-3)


def test_the_streaming_read_reads_every_element():
    values = torch.randint(8, (3, 4096), device=DEVICE).float()
    assert torch.equal(read_through(values.flatten(), 4096), values.sum(1))


def test_kernels_of_one_name_are_told_apart():
    names = ["void vllm::topk<8, float>(float const*)", "gemm", "gemm"] * 3
    times = per_call(zip(names, [1, 20, 10, 9, 22, 11, 2, 21, 12], strict=True), calls=3)
    assert list(times.items()) == [("vllm::topk", 2), ("gemm", 21), ("gemm #2", 11)]


def test_one_layer_serves_all_its_token_counts_fewest_first():
    results = Results(["a"], cells(["mixtral"], ["bf16", "int4"], [16, 1], ["even", "skewed"]))
    assert [[cell.name.tokens for cell in layer] for layer in results.layers()] == [[1, 1, 16, 16]] * 2


def test_only_a_few_workers_use_the_reference_at_once(tmp_path, monkeypatch):
    signatures = [each.signature for each in load_functions("torch", "cpu")]
    judging, proceed = Semaphore(0), Event()

    class FakeWorker:
        is_running = True

        def run(self, job, timeout):
            if isinstance(job, VerifyJob):
                judging.release()
                proceed.wait(60)
                return Refusal("enough")
            return {ImportJob: signatures, DescribeJob: TargetInfo((), "cpu", {}, 2**40, False)}.get(
                type(job)
            )

        kill = close = lambda self: None

    monkeypatch.setattr(benchmark, "Worker", lambda *_, **__: FakeWorker())
    layers = benchmark.MAX_JUDGING + 1
    results = Results(["torch"], cells([f"{2 + each}x2x32x32" for each in range(layers)], tokens=[1]))
    settings = benchmark.Settings(device="cpu", workers=layers, timeout=60, profile=False)
    run = Thread(target=benchmark.Benchmark(results, settings, tmp_path, print, print).run, daemon=True)
    run.start()
    assert all(judging.acquire(timeout=60) for _ in range(benchmark.MAX_JUDGING))
    assert not judging.acquire(timeout=0.1)
    proceed.set()
    run.join(60)
    assert [each.reason for each in results.timings] == ["enough"] * layers


class FakeGpuWorker:
    """Answers as a GPU would. `steps` gets the name of each job, and `answer` may overrule."""

    is_running, memory = True, 2**40

    def __init__(self, steps, answer):
        self._steps, self._answer = steps, answer

    def run(self, job, timeout):
        self._steps.append(type(job).__name__.removesuffix("Job"))
        if (answer := self._answer(job)) is not None:
            return answer
        match job:
            case jobs.ImportJob():
                return [each.signature for each in load_functions("torch", "cpu")]
            case jobs.FinishJob():
                return timing(job.target, 0, str(job.config.name))
        return {
            DescribeJob: TargetInfo((), "cuda", {}, self.memory, False),
            jobs.SampleJob: 7.0,
            jobs.SustainJob: 8.0,
            jobs.RooflineJob: Roofline(1, {}),
            jobs.ProfileJob: {"gemm": 6.0},
        }.get(type(job))

    def stop(self):
        self.is_running = False

    kill = close = stop


@pytest.fixture
def on_fake_gpu(tmp_path, monkeypatch):
    def run(targets, configs, answer=lambda job: None, workers=1):
        steps, results = [], Results(targets, configs)
        monkeypatch.setattr(benchmark, "Worker", lambda *_, **__: FakeGpuWorker(steps, answer))
        monkeypatch.setattr(benchmark.time, "sleep", steps.append)
        settings = benchmark.Settings(device="cuda", workers=workers, timeout=60, profile=True)
        benchmark.Benchmark(results, settings, tmp_path, print, print).run()
        return steps, results.timings

    return run


def test_on_a_gpu_sampling_follows_a_cool_down_and_load_and_profiling_come_last(on_fake_gpu):
    def answer(job):
        if isinstance(job, VerifyJob) and job.target == "breaks":
            return Failure(check="exception", kind="exception", stage=jobs.CAPTURE, summary="no graph")
        return None

    steps, timings = on_fake_gpu(["good", "breaks"], cells(["4x2x32x32"], tokens=[2048, 1024]), answer)
    judge, measure = ["Verify", "Release"], ["Sample", "Finish", "Release"]
    assert [step for step, _ in groupby(steps)] == [
        *("Import", "Describe", "FirstCall", "Release", "Verify"),  # a failed capture ends the worker
        *("Import", "FirstCall", "Release", *judge, *judge, 1.0, *measure, 0.25, *measure),
        *("Roofline", *["Sustain", "CheckAgain"] * 2, "StartProfiler", "Profile"),
    ]
    assert [(each.outcome, each.median, each.sustained, each.kernels) for each in timings] == [
        ("timed", 7.0, 8.0, {"gemm": 6.0}),
        ("failed", 0, None, {}),
    ] * 2


def test_a_target_that_goes_wrong_under_load_loses_its_rested_time_too(on_fake_gpu):
    def answer(job):
        if isinstance(job, jobs.CheckAgainJob) and job.target == "races":
            return Failure(check="repeat", kind="nondeterminism", summary="other bits")
        return None

    _, timings = on_fake_gpu(["races", "good"], cells(["4x2x32x32"], tokens=[1]), answer)
    assert [(each.reason, each.median, each.sustained) for each in timings] == [
        ("other bits", 0, None),
        ("", 7.0, 8.0),
    ]


def test_tuning_has_the_gpu_alone(on_fake_gpu):
    def answer(job):
        return job.config.case.experts == 4 if isinstance(job, jobs.FirstCallJob) else None

    steps, _ = on_fake_gpu(["peer"], cells(["4x2x32x32", "8x2x32x32"], tokens=[1, 2]), answer, workers=2)
    assert [each for each in steps if each in ("Tune", "Verify")] == [
        *["Verify"] * 2,
        *["Tune"] * 2,
        *["Verify"] * 2,
    ]


def test_layers_that_do_not_fit_together_share_the_waves_evenly_and_import_once(on_fake_gpu, monkeypatch):
    monkeypatch.setattr(FakeGpuWorker, "memory", 4 * 2**30)  # for three workers
    monkeypatch.setattr(benchmark, "default_workers", lambda: 4)
    monkeypatch.setattr(benchmark, "resident_bytes", lambda layer: 2**30)
    steps, _ = on_fake_gpu(
        ["mine"], cells([f"{4 + each}x2x32x32" for each in range(4)], tokens=[1]), workers=None
    )
    waves = [
        (step, len(list(same)))
        for step, same in groupby(s for s in steps if s in ("Import", "Verify", "Finish"))
    ]
    assert waves == [("Import", 4), *[("Verify", 2), ("Finish", 2)] * 2]
