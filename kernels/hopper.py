"""Hopper-only instructions. On other GPUs and in the interpreter each is a no-op or portable Triton."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import current_target

from moehunt.kernels.launch import INTERPRETED

_COMPILED = tl.constexpr(not INTERPRETED)
_PREFETCH_PTX = tl.constexpr(
    "{ .reg .b32 thread; .reg .pred first; mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;"
    " @first cp.async.bulk.prefetch.L2.global [$1], $2; }"
)


@triton.constexpr_function
def on_hopper() -> bool:
    return bool(_COMPILED) and current_target().arch == 90


@triton.jit
def pdl_wait(launch_dependents: int = 1) -> None:
    """Programmatic dependent launch (PDL): wait for the previous kernel, then optionally release the next.

    A kernel launched with `GpuInfo.pdl_options` must call this before it touches memory. Since every kernel
    waits before it releases, data written two or more launches back may be read before the wait (three, after
    a kernel that calls `pdl_launch_dependents`).
    """
    if on_hopper():
        gdc_wait()
        if launch_dependents:
            gdc_launch_dependents()


@triton.jit
def pdl_launch_dependents() -> None:
    """Release the next kernel before waiting for the previous one. For short kernels.

    Safe only if the next kernel reads none of the previous one's output before its own `pdl_wait`.
    """
    if on_hopper():
        gdc_launch_dependents()


@triton.jit
def prefetch_l2(at: tl.tensor, size: tl.tensor) -> None:
    """Asynchronously prefetch `size` bytes into L2. The size and the address must be multiples of 16."""
    if on_hopper():
        tl.inline_asm_elementwise(
            _PREFETCH_PTX, "=r,l,r", [at.to(tl.int64), size], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def reciprocal(value: tl.tensor) -> tl.tensor:
    """1 / value to within an ulp. One instruction on Hopper, which flushes a subnormal result to 0."""
    if on_hopper():
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [value], tl.float32, True, 1)
    else:
        result = 1.0 / value
    return result


@triton.jit
def round_through(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round fp32 to DTYPE and back. On Hopper the packed conversion is four times as fast as the scalar."""
    if on_hopper() and DTYPE == tl.bfloat16:
        pair: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
        value = tl.inline_asm_elementwise(pair, "=r,f", [value], tl.int32, True, 1).to(
            tl.float32, bitcast=True
        )
    else:
        value = value.to(DTYPE).to(tl.float32)
    return value


@triton.jit
def fence_accumulator(acc: tl.tensor) -> tl.tensor:
    """Emit no instruction, but make the compiler wait here for the wgmma that writes `acc`.

    Without it, a pipelined wgmma may still be reading weights from registers that the next step overwrites.
    """
    if on_hopper():
        acc = tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, is_pure=False, pack=1)
    return acc
