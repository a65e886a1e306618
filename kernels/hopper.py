"""What only Hopper does inside a kernel. Elsewhere each of these is nothing, or plain Triton."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import current_target

from moehunt.kernels.launch import INTERPRETED

_COMPILED = tl.constexpr(not INTERPRETED)
_FETCH = tl.constexpr(
    "{ .reg .b32 thread; .reg .pred first; mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;"
    " @first cp.async.bulk.prefetch.L2.global [$1], $2; }"
)


@triton.constexpr_function
def on_hopper() -> bool:
    return bool(_COMPILED) and current_target().arch == 90


@triton.jit
def await_inputs(hand_on: int = 1) -> None:
    """Wait for the previous kernel; then, if `hand_on`, let the next one start while this one runs.

    A kernel launched with `Card.chained` calls this before it touches memory. Because of the order, it may
    read earlier what was written two or more launches back, or three if it follows `hand_on_at_once`.
    """
    if on_hopper():
        gdc_wait()
        if hand_on:
            gdc_launch_dependents()


@triton.jit
def hand_on_at_once() -> None:
    """For a short kernel, if the next one reads nothing that the previous one wrote before it waits."""
    if on_hopper():
        gdc_launch_dependents()


@triton.jit
def fetch_into_l2(at: tl.tensor, size: tl.tensor) -> None:
    """`size` bytes, without waiting for them. They and the address are multiples of 16."""
    if on_hopper():
        tl.inline_asm_elementwise(_FETCH, "=r,l,r", [at.to(tl.int64), size], tl.int32, is_pure=False, pack=1)


@triton.jit
def reciprocal(value: tl.tensor) -> tl.tensor:
    """To within an ulp, and on Hopper in one instruction: 0 where the result would be subnormal."""
    if on_hopper():
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [value], tl.float32, True, 1)
    else:
        result = 1.0 / value
    return result


@triton.jit
def rounded(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """fp32 by way of DTYPE. Hopper converts a pair, here with 0, four times as fast as a single value."""
    if on_hopper() and DTYPE == tl.bfloat16:
        pair: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
        value = tl.inline_asm_elementwise(pair, "=r,f", [value], tl.int32, True, 1).to(
            tl.float32, bitcast=True
        )
    else:
        value = value.to(DTYPE).to(tl.float32)
    return value


@triton.jit
def pin(total: tl.tensor) -> tl.tensor:
    """No instruction, but `total` must be complete here.

    Without it a pipelined wgmma may still read weights from registers that the next step overwrites.
    """
    if on_hopper():
        total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, is_pure=False, pack=1)
    return total
