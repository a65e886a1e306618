"""The GPU's memory bandwidth and GEMM throughput, measured on random data."""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from moehunt.harness.execute.timing.jobs import Roofline
from moehunt.harness.execute.timing.timers import GraphTimer

_READ_BYTES = 2**31  # many times any cache
_READ_BLOCKS = (4096, 8192, 16384)
_GEMM_SIZE = 8192
_SAMPLES = 3  # few, because a GPU that stays this busy lowers its clock


@triton.jit  # type: ignore[untyped-decorator]
def _sum_blocks(values, sums, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    block = tl.program_id(0)
    tl.store(sums + block, tl.sum(tl.load(values + block * BLOCK + tl.arange(0, BLOCK))))


def read_through(values: Tensor, block: int) -> Tensor:
    """Each block's sum. A copy would write as much as it reads, and so understate the rate."""
    sums = values.new_empty(len(values) // block)
    _sum_blocks[(len(sums),)](values, sums, BLOCK=block, num_warps=8)
    return sums


def measure_roofline() -> Roofline:
    free = torch.cuda.mem_get_info()[0]
    values = torch.randn(min(_READ_BYTES, free // 2) // 4 // 2**16 * 2**16, device="cuda")
    reading = min(_best_time(partial(read_through, values, block)) for block in _READ_BLOCKS)
    bytes_read = values.nbytes / reading
    del values
    a, b = (torch.randn(_GEMM_SIZE, _GEMM_SIZE, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    times = {"bf16": _best_time(partial(torch.mm, a, b.T))}
    if torch.version.hip is None and torch.cuda.get_device_capability() >= (8, 9):
        a, b, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.ones((), device="cuda")
        times["fp8"] = _best_time(
            partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
        )
    return Roofline(bytes_read, {name: 2 * _GEMM_SIZE**3 / time for name, time in times.items()})


def _best_time(call: Callable[[], Tensor]) -> float:
    timer = GraphTimer([call])
    return min(timer.sample() for _ in range(_SAMPLES))
