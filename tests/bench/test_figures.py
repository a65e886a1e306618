"""From samples to what is reported."""

from contextlib import ExitStack
from threading import Thread

import numpy as np
import pytest
import torch
from support import DEVICE

from moehunt.harness.bench import clock
from moehunt.harness.bench.ceilings import read_through
from moehunt.harness.bench.cells import cells, parse_cell
from moehunt.harness.bench.clock import Loop
from moehunt.harness.bench.interval import median_interval
from moehunt.harness.bench.profiling import per_call
from moehunt.harness.bench.protocol import Ceilings
from moehunt.harness.bench.sheet import Sheet
from moehunt.harness.bench.turns import AT_ONCE, turn_at_reference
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
    monkeypatch.setattr(clock, "perf_counter", lambda: sum(spent))
    loop = Loop([lambda: spent.append(7e-6) or torch.zeros(1)] * 12)
    assert [loop.sample(), loop.sample()] == pytest.approx([7, 7])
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
        f"bf16: best other target / mine: geometric mean 2.00 of 2, worst 0.50 on {large}",
    ]


def test_the_floor_is_the_larger_of_reading_and_multiplying():
    ceilings = Ceilings(4.68e6, {"bf16": 805e6, "fp8": 1465e6})
    floors = [
        ceilings.floor(timing("", 1, f"mixtral-tp2:{format}:{tokens}:even", weight_bytes=352_321_536))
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
    sheet = Sheet(["a"], cells(["mixtral"], ["bf16", "int4"], [16, 1], ["even", "skewed"]))
    assert [[cell.name.tokens for cell in layer] for layer in sheet.layers()] == [[1, 1, 16, 16]] * 2


def test_a_worker_waits_only_while_every_turn_at_the_reference_is_taken(tmp_path):
    def take_a_turn():
        with turn_at_reference(tmp_path):
            pass

    with ExitStack() as others:
        for _ in range(AT_ONCE - 1):
            others.enter_context(turn_at_reference(tmp_path))
        with turn_at_reference(tmp_path):
            waiting = Thread(target=take_a_turn, daemon=True)
            waiting.start()
            waiting.join(0.1)
            assert waiting.is_alive()
        waiting.join(60)
        assert not waiting.is_alive()
