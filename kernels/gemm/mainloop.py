"""The GEMM's mainloop: one tile of x W^T, accumulated over K."""

import triton
import triton.language as tl

from moehunt.kernels.gemm.arguments import Inputs, Weights, WorkTile
from moehunt.kernels.gemm.decode import dequantized
from moehunt.kernels.gemm.int4x2 import dequantize_int4x2, undo_gain
from moehunt.kernels.gemm.loads import load_block_scale, load_codes, load_groups, load_inputs
from moehunt.kernels.hopper import fence_accumulator


@triton.jit
def _dot(x: tl.tensor, w: tl.tensor, acc: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """acc + x w^T, transposed if `swap_ab`."""
    first, second = (w, x) if V.swap_ab else (x, w)
    return tl.dot(first, second.T, acc, "ieee", max_num_imprecise_acc=V.imprecise, out_dtype=acc.dtype)


@triton.jit
def _spread(per_scale: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Broadcast scales [block_n, block_k / scale_width] to [block_n, block_k]."""
    runs = tl.broadcast_to(per_scale[:, :, None], (V.block_n, V.block_k // V.scale_width, V.scale_width))
    return runs.reshape(V.block_n, V.block_k)


@triton.jit
def _add_decoded(
    acc: tl.tensor,
    inputs: tl.tensor,
    codes: tl.tensor,
    w: Weights,
    work: WorkTile,
    k: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """One K step that dequantizes the weights to the inputs' dtype in registers."""
    CODES: tl.constexpr = V.codes
    SCALES: tl.constexpr = V.scales
    scales = None
    zeros = None
    if w.stored.group_scales is not None:
        scales = _spread(load_groups(w.stored.group_scales, w.scales_tma, w, work, k, inputs.dtype, V), V)
    if w.stored.zeros is not None:
        zeros = _spread(load_groups(w.stored.zeros, w.zeros_tma, w, work, k, inputs.dtype, V), V)
    if V.use_int4x2:
        values = dequantize_int4x2(codes, scales, zeros, CODES, SCALES, inputs.dtype)
    else:
        values = dequantized(codes, scales, zeros, CODES, SCALES).to(inputs.dtype)
    return fence_accumulator(_dot(inputs, values, acc, V))


@triton.jit
def _add_scaled(
    acc: tl.tensor,
    inputs: tl.tensor,
    codes: tl.tensor,
    x_scale: tl.tensor,
    w: Weights,
    work: WorkTile,
    k: tl.tensor,
    FIRST: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """One K step of an 8-bit dot, whose result is multiplied by the step's input and weight scales."""
    HALF: tl.constexpr = V.block_n // 2
    lane = FIRST + tl.arange(0, HALF if V.two_dots else V.block_n)
    x_scale = x_scale[None, :] if V.swap_ab else x_scale[:, None]
    lane = lane[:, None] if V.swap_ab else lane[None, :]
    if not V.one_block:
        scale = x_scale * load_block_scale(w, work, k, lane, V)
    elif V.two_dots or (not V.gated and V.group_n % V.block_n == 0):
        scale = x_scale * load_block_scale(w, work, k, FIRST, V)
    else:
        lower, upper = load_block_scale(w, work, k, 0, V), load_block_scale(w, work, k, HALF, V)
        scale = tl.where(lane < HALF, x_scale * lower, x_scale * upper)
    empty = tl.zeros(acc.shape, tl.int32 if inputs.dtype == tl.int8 else tl.float32)
    return acc + _dot(inputs, codes, empty, V).to(tl.float32) * scale


@triton.jit
def mainloop(
    x: Inputs, w: Weights, work: WorkTile, row: tl.tensor, live: tl.tensor, steps: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """fp32 [BLOCK_M, block_n] over this program's split of K. The epilogue applies the channel scales."""
    BLOCK_M: tl.constexpr = row.shape[0]
    BLOCK_N: tl.constexpr = V.block_n // 2 if V.two_dots else V.block_n
    DTYPE: tl.constexpr = x.data.dtype.element_ty
    SCALE_PER_STEP: tl.constexpr = x.scales is not None and w.stored.group_scales is not None
    acc = tl.zeros(
        (BLOCK_N, BLOCK_M) if V.swap_ab else (BLOCK_M, BLOCK_N),
        tl.int32 if tl.int8 == DTYPE and not SCALE_PER_STEP else tl.float32,
    )
    second = tl.zeros_like(acc)
    if x.scales is not None:
        x_scales = x.scales + (row * ((w.K + V.x_group_k - 1) // V.x_group_k) if V.x_group_k else row)

    tl.assume(steps > 0)  # or ptxas may serialize every wgmma
    for step in tl.range(0, steps, num_stages=V.scale_stages):
        k = (tl.program_id(1) * steps + step) * V.block_k
        codes = load_codes(w, work, k, 0, V)  # first, since the inputs may still wait for their row indices
        inputs = load_inputs(x, work, row, live, k, w.K, V)
        if SCALE_PER_STEP:
            x_scale = tl.load(x_scales + (k // V.x_group_k if V.x_group_k else 0), mask=live, other=0.0)
            acc = _add_scaled(acc, inputs, codes, x_scale, w, work, k, 0, V)
            if V.two_dots:  # in sequence, or both dots would need registers at once
                acc = fence_accumulator(acc)
                second = _add_scaled(
                    second, inputs, load_codes(w, work, k, BLOCK_N, V), x_scale, w, work, k, BLOCK_N, V
                )
        elif x.scales is not None or V.codes == "float":
            acc = _dot(inputs, codes, acc, V)
        else:
            acc = _add_decoded(acc, inputs, codes, w, work, k, V)

    if V.swap_ab:
        acc, second = acc.T, second.T
    if V.two_dots:
        acc = tl.join(acc, second).permute(0, 2, 1).reshape(BLOCK_M, V.block_n)
    acc = acc.to(tl.float32)
    if V.use_int4x2:
        acc = undo_gain(acc, w.stored.zeros is None, tl.constexpr(V.codes), DTYPE)
    if x.scales is not None and not SCALE_PER_STEP:
        acc *= tl.load(x_scales, mask=live, other=0.0)[:, None]
    return acc
