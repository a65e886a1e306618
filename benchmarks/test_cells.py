"""Each cell under pytest-benchmark: judged first, then timed by the clock of `moehunt bench`."""

import time
from functools import cache

import pytest

from moehunt.harness.bench.contender import INTERPRETED, Contender, use_device
from moehunt.harness.bench.heat import Heat
from moehunt.harness.bench.rig import Rig
from moehunt.harness.judge.raised import Refused

DEVICE = use_device("auto")
ROUNDS, WARM_ROUNDS = 15, 2
REST = 0 if DEVICE == "cpu" else 0.5  # seconds; a GPU is slow just after the reference's heavy work

contender = cache(Contender)
latest = {}
measured_seconds = 0.0


def device_time():
    """pytest-benchmark's timer. It advances only by what the device's own clock has measured."""
    return measured_seconds


def heat_of(cell):
    """Cells come layer by layer and targets cell by cell, so each layer and reference is made once."""
    if latest.get("layer") != cell.layer:
        latest.clear()
        latest.update(layer=cell.layer, rig=Rig(cell.layer, DEVICE))
    if latest.get("cell") != cell:
        latest.update(cell=cell, heat=Heat(latest["rig"], cell))
    return latest["heat"]


@pytest.mark.benchmark(timer=device_time)
def test_cell(benchmark, cell, target):
    heat = heat_of(cell)
    try:
        runner = heat.qualify(heat.enter(contender(target, DEVICE)))
    except Refused as refusal:
        (pytest.fail if str(refusal) == INTERPRETED else pytest.skip)(f"{target}: {refusal}")

    def one_call():
        global measured_seconds
        measured_seconds += runner.sample() / 1e6

    benchmark.group = str(cell.name)
    benchmark.extra_info.update(routing=runner.case.routing, share=runner.share, peak_bytes=runner.peak_bytes)
    time.sleep(REST)
    benchmark.pedantic(one_call, rounds=ROUNDS, warmup_rounds=WARM_ROUNDS)
    runner.check()
