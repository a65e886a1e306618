"""Each config under pytest-benchmark: judged first, then timed by the timer of `moehunt bench`."""

import time
from functools import cache

import pytest

from moehunt.harness.execute.loop import load_functions, use_device
from moehunt.harness.execute.timing.verify import Preparation
from moehunt.harness.execute.timing.workloads import LayerWeights, TimedTarget
from moehunt.harness.execute.triton_usage import INTERPRETED
from moehunt.harness.judge.raised import Refused

DEVICE = use_device("auto")
ROUNDS, WARM_ROUNDS = 15, 2
COOL_DOWN = 0 if DEVICE == "cpu" else 0.5  # seconds; a GPU is slow just after the reference's heavy work

latest = {}
measured_seconds = 0.0


@cache
def imported(target):
    return TimedTarget(load_functions(target, DEVICE), DEVICE)


def device_time():
    """pytest-benchmark's timer. It advances only by what the device's own clock has measured."""
    return measured_seconds


def preparation_of(cell):
    """Tests come by layer and then by config, so each layer and reference is made once."""
    if latest.get("layer") != cell.layer:
        latest.clear()
        latest.update(layer=cell.layer, weights=LayerWeights(cell.layer, DEVICE))
    if latest.get("cell") != cell:
        latest.update(cell=cell, preparation=Preparation(latest["weights"], cell))
    return latest["preparation"]


@pytest.mark.benchmark(timer=device_time)
def test_cell(benchmark, cell, target):
    preparation = preparation_of(cell)
    try:
        preparation.first_call(imported(target))
        if preparation.compile_tactics(imported(target)):
            preparation.tune(imported(target))
        verified = preparation.verify(imported(target))
    except Refused as refusal:
        (pytest.fail if str(refusal) == INTERPRETED else pytest.skip)(f"{target}: {refusal}")

    def one_call():
        global measured_seconds
        measured_seconds += verified.sample() / 1e6

    benchmark.group = str(cell.name)
    benchmark.extra_info.update(
        routing=verified.case.routing, share=verified.error_ratio, peak_bytes=verified.peak_bytes
    )
    time.sleep(COOL_DOWN)
    benchmark.pedantic(one_call, rounds=ROUNDS, warmup_rounds=WARM_ROUNDS)
    verified.check()
