"""Microseconds for one call: by CUDA events, by the host's clock, or kernel by kernel."""

import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves

Calls = Sequence[Callable[[], Any]]  # each returns a tensor, or several

_SAMPLE_MICROSECONDS = 2000  # a shorter pass over the calls is repeated within one sample
_HEAD_START_CYCLES = 400_000  # some 200 us, in which the host queues the first launch
# A GPU under full load lowers its clock within 50 ms, by as much as its recent work dictates. So before each
# sample it spins idle for about twice as long as the last one took: at 2 GHz, this many cycles a microsecond.
_COOL_DOWN_CYCLES = 4000
_SETTLING_MICROSECONDS = 50_000  # under sustained load, so long passes untimed, and as long is then timed
_TRIAL_CALLS, _TRIAL_SAMPLES = 4, 3
_LONG_TRIAL = 2000  # microseconds; in a shorter one, the upload of a new graph would show
_HOPELESS = 1.08  # times the best trial: several times the noise of one sample
_MANY_TOKENS = 1024
_PROFILED_CALLS = 3


def call_count(tokens: int, *, backward: bool = False) -> int:
    """How many calls to time together. Their different inputs touch more weights than the cache holds.

    A backward pass flushes the cache by itself, since it writes every expert's gradient.
    """
    return 1 if backward else 12 if tokens < _MANY_TOKENS else 3


class GraphTimer:
    """The calls, warmed up and captured in one CUDA graph. `outputs` are those of its latest replay.

    Raises NotImplementedError if a call synchronizes with the GPU, which a graph cannot capture.
    """

    def __init__(self, calls: Calls) -> None:
        self._calls, self._repeats = list(calls), 1  # the calls keep their inputs alive
        self._cool_down, self._each_pass = _HEAD_START_CYCLES, float(_SAMPLE_MICROSECONDS)
        stream = _capture_stream(torch.cuda.current_device())
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # libraries keep a workspace for each stream
            for call in calls:
                call()
            _call_without_waiting(calls[0])
        torch.cuda.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream):
            self.outputs = [call() for call in calls]
        for output in _tensors(self.outputs):  # so that work done outside the graph shows
            output.fill_(math.nan if output.is_floating_point() else -1)
        self._graph.replay()
        torch.cuda.synchronize()

    def sample(self) -> float:
        torch.cuda._sleep(self._cool_down)
        self._each_pass = _replay(self._graph, untimed=int(self._repeats > 1), timed=self._repeats)
        self._repeats = _repeats_for(self._each_pass)
        self._cool_down = int(self._each_pass * self._repeats * _COOL_DOWN_CYCLES)
        return self._each_pass / len(self._calls)

    def sustained(self) -> float:
        """With no pause, once the clock has fallen to what the power limit allows. Call `sample` first."""
        passes = math.ceil(_SETTLING_MICROSECONDS / max(self._each_pass, 10))
        return _replay(self._graph, untimed=passes, timed=passes) / len(self._calls)


class TrialTimer:
    """A quick `GraphTimer`, to rank variants of the same calls. Each must have run before."""

    def __init__(self) -> None:
        self._pool, self._least = torch.cuda.graph_pool_handle(), math.inf
        self._graphs: list[torch.cuda.CUDAGraph] = []  # a pool lasts as long as its graphs

    def time(self, calls: Calls) -> float:
        calls = calls[: _TRIAL_CALLS if len(calls) > _TRIAL_CALLS else 1]  # large batches flush the cache
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
            graph.capture_begin(self._pool)  # `torch.cuda.graph` would empty the allocator's cache each time
            for call in calls:
                call()
            graph.capture_end()
        times: list[float] = []
        expected = 0 if self._least == math.inf else self._least
        while len(times) < _TRIAL_SAMPLES and not (times and min(times) > _HOPELESS * self._least):
            torch.cuda._sleep(_HEAD_START_CYCLES + int(expected * _COOL_DOWN_CYCLES))
            times.append(_replay(graph, untimed=int(expected < _LONG_TRIAL and not times), timed=1))
        self._least = min(self._least, *times)
        return min(times) / len(calls)


class EagerTimer:
    """Like `GraphTimer`, on the host's clock: for a CPU, or for a GPU with the launch overhead."""

    def __init__(self, calls: Calls) -> None:
        self._calls, self._repeats = list(calls), 1
        self.outputs = [call() for call in calls]
        on_gpu = any(each.is_cuda for each in _tensors(self.outputs))
        self._wait: Callable[[], None] = torch.cuda.synchronize if on_gpu else lambda: None

    def sample(self) -> float:
        self._wait()
        started = perf_counter()
        for _ in range(self._repeats):
            self.outputs = [call() for call in self._calls]
        self._wait()
        each_pass = (perf_counter() - started) * 1e6 / self._repeats
        self._repeats = _repeats_for(each_pass)
        return each_pass / len(self._calls)


class QueuedTimer:
    """Like `GraphTimer`, for one eager call that may wait for the GPU, as some training libraries do.

    The GPU spins while the host queues the call, so only the launches after such a wait add their overhead.
    """

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call, self.outputs = call, [call()]
        self.outputs.clear()  # so that the allocator has its blocks at hand from now on
        torch.cuda.synchronize()
        started = perf_counter()
        self.outputs.append(call())
        self._host = self._latest = (perf_counter() - started) * 1e6

    def sample(self) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self.outputs.clear()
        torch.cuda._sleep(int(max(self._latest, self._host) * _COOL_DOWN_CYCLES) + _HEAD_START_CYCLES)
        start.record()
        self.outputs.append(self._call())
        end.record()
        end.synchronize()
        self._latest = float(start.elapsed_time(end)) * 1000
        return self._latest


Timer = GraphTimer | EagerTimer | QueuedTimer


def timer_for(calls: Calls, device: str, *, backward: bool = False) -> Timer:
    return EagerTimer(calls) if device == "cpu" else QueuedTimer(calls[-1]) if backward else GraphTimer(calls)


def _replay(graph: torch.cuda.CUDAGraph, *, untimed: int, timed: int) -> float:
    """Microseconds for each of the timed replays."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(untimed):
        graph.replay()
    start.record()
    for _ in range(timed):
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1000 / timed


def _tensors(results: list[Any]) -> list[Tensor]:
    return [each for each in tree_leaves(results) if isinstance(each, Tensor)]


def _repeats_for(microseconds: float) -> int:
    return math.ceil(_SAMPLE_MICROSECONDS / max(microseconds, 10))


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _call_without_waiting(call: Callable[[], Any]) -> None:
    """Raises if the call synchronizes. Inside a capture, that would break all later captures."""
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError as error:
        if "synchronizing CUDA operation" in str(error):
            raise NotImplementedError("it waits for the GPU, so no CUDA graph can hold it") from error
        raise
    finally:
        torch.cuda.set_sync_debug_mode("default")


def kernel_times(calls: Calls) -> dict[str, float]:
    """Each kernel's time in launch order, from torch's profiler, which slows all later launches."""
    calls = calls[:_PROFILED_CALLS]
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
        nth = seen[name] % math.ceil(totals[name] / calls)
        times[f"{name} #{nth + 1}" if nth else name].append(time)
        seen[name] += 1
    return {name: median(each) for name, each in times.items()}


def _short(name: str) -> str:
    """A C++ kernel's name, without its return type, template arguments and parameters."""
    name = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split(r"[<(]", name)[0].strip() or name
