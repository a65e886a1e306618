"""Microseconds for one call: by the device's events around a CUDA graph, or by the host's clock."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from time import perf_counter

import torch
from torch import Tensor

Calls = Sequence[Callable[[], Tensor]]

_SAMPLE_MICROSECONDS = 2000  # a shorter pass over the calls is repeated within one sample
_HEAD_START_CYCLES = 400_000  # some 200 us, in which the host queues the first launch
# A card under full load lowers its clock within 50 ms, by as much as its recent work dictates. So before each
# sample it spins idle for about twice as long as the last one took: at 2 GHz, so many cycles a microsecond.
_REST_CYCLES = 4000
_MANY_TOKENS = 1024


def call_count(tokens: int) -> int:
    """Calls with different inputs touch more weights than the cache holds, as a model's layers do."""
    return 12 if tokens < _MANY_TOKENS else 3


class Replay:
    """The calls, warmed up and captured in one CUDA graph. `outputs` are those of its latest replay.

    Raises NotImplementedError if a call waits for the device, which no graph can hold.
    """

    def __init__(self, calls: Calls) -> None:
        self._calls, self._repeats = list(calls), 1  # the calls keep their inputs alive
        self._rest = _HEAD_START_CYCLES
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
        for output in self.outputs:
            output.fill_(math.nan)  # work that escaped the graph must not pass for its own
        self._graph.replay()
        torch.cuda.synchronize()

    def sample(self) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(self._rest)
        if self._repeats > 1:
            self._graph.replay()
        start.record()
        for _ in range(self._repeats):
            self._graph.replay()
        end.record()
        end.synchronize()
        each_pass = float(start.elapsed_time(end)) * 1000 / self._repeats
        self._repeats = _repeats_for(each_pass)
        self._rest = int(each_pass * self._repeats * _REST_CYCLES)
        return each_pass / len(self._calls)


class Loop:
    """`Replay`'s counterpart on the host's clock: for a CPU, or for a GPU with the cost of launching."""

    def __init__(self, calls: Calls) -> None:
        self._calls, self._repeats = list(calls), 1
        self.outputs = [call() for call in calls]
        self._wait: Callable[[], None] = torch.cuda.synchronize if self.outputs[0].is_cuda else lambda: None

    def sample(self) -> float:
        self._wait()
        started = perf_counter()
        for _ in range(self._repeats):
            self.outputs = [call() for call in self._calls]
        self._wait()
        each_pass = (perf_counter() - started) * 1e6 / self._repeats
        self._repeats = _repeats_for(each_pass)
        return each_pass / len(self._calls)


def clock_for(calls: Calls, device: str) -> Replay | Loop:
    return Loop(calls) if device == "cpu" else Replay(calls)


def _repeats_for(microseconds: float) -> int:
    return math.ceil(_SAMPLE_MICROSECONDS / max(microseconds, 10))


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _call_without_waiting(call: Callable[[], Tensor]) -> None:
    """Inside a capture, the same wait would leave the process unable to capture again."""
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
