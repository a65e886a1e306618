"""The time of each GPU kernel in one call, from torch's profiler.

Once the profiler has run, every later launch of the process costs more, so it runs after all timing.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import median

import torch
from torch.profiler import ProfilerActivity, profile

from moehunt.harness.bench.clock import Calls

_CALLS = 3


def kernel_times(calls: Calls) -> dict[str, float]:
    """Microseconds, in the order of the launches. Empty if the profiler sees nothing."""
    calls = calls[:_CALLS]
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for call in calls:
            call()
        torch.cuda.synchronize()
    kernels = [event for event in trace.events() or () if event.device_type.name == "CUDA"]
    kernels.sort(key=lambda event: event.time_range.start)
    return per_call([(event.name, event.time_range.elapsed_us()) for event in kernels], len(calls))


def per_call(launches: Iterable[tuple[str, float]], calls: int) -> dict[str, float]:
    """A kernel that one call launches twice, as for both projections, is "name" and "name #2"."""
    named = [(_short(name), time) for name, time in launches]
    totals, seen = Counter(name for name, _ in named), Counter[str]()
    times: dict[str, list[float]] = defaultdict(list)
    for name, time in named:
        turn = seen[name] % -(-totals[name] // calls)
        times[f"{name} #{turn + 1}" if turn else name].append(time)
        seen[name] += 1
    return {name: median(each) for name, each in times.items()}


def _short(name: str) -> str:
    """A C++ kernel's name, without its return type, template arguments and parameters."""
    name = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split(r"[<(]", name)[0].strip() or name
