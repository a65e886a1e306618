"""One tile's product x W^T, summed over K."""

import triton
import triton.language as tl

from moehunt.kernels.gemm.arguments import Inputs, Weights, Work
from moehunt.kernels.gemm.decode import dequantized
from moehunt.kernels.gemm.int4x2 import dequantized_in_pairs, undo_gain
from moehunt.kernels.gemm.loads import load_block_scale, load_codes, load_groups, load_inputs
from moehunt.kernels.hopper import pin


@triton.jit
def _dot(x: tl.tensor, w: tl.tensor, total: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """total + x w^T, or its transpose."""
    first, second = (w, x) if V.swap else (x, w)
    return tl.dot(first, second.T, total, "ieee", max_num_imprecise_acc=V.imprecise, out_dtype=total.dtype)


@triton.jit
def _spread(per_run: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """[weight rows, runs] as [weight rows, depth]."""
    runs = tl.broadcast_to(per_run[:, :, None], (V.weight_rows, V.depth // V.run, V.run))
    return runs.reshape(V.weight_rows, V.depth)


@triton.jit
def _add_decoded(
    total: tl.tensor,
    inputs: tl.tensor,
    codes: tl.tensor,
    w: Weights,
    work: Work,
    k: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """Weights become the inputs' dtype in registers."""
    CODES: tl.constexpr = V.codes
    SCALES: tl.constexpr = V.scales
    scales = None
    zeros = None
    if w.stored.group_scales is not None:
        scales = _spread(load_groups(w.stored.group_scales, w.scales_tma, w, work, k, inputs.dtype, V), V)
    if w.stored.zeros is not None:
        zeros = _spread(load_groups(w.stored.zeros, w.zeros_tma, w, work, k, inputs.dtype, V), V)
    if V.paired:
        values = dequantized_in_pairs(codes, scales, zeros, CODES, SCALES, inputs.dtype)
    else:
        values = dequantized(codes, scales, zeros, CODES, SCALES).to(inputs.dtype)
    return pin(_dot(inputs, values, total, V))


@triton.jit
def _add_scaled(
    total: tl.tensor,
    inputs: tl.tensor,
    codes: tl.tensor,
    x_scale: tl.tensor,
    w: Weights,
    work: Work,
    k: tl.tensor,
    FIRST: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """8-bit codes are multiplied as they are, and the step's scales multiply their product."""
    HALF: tl.constexpr = V.weight_rows // 2
    lane = FIRST + tl.arange(0, HALF if V.twice else V.weight_rows)
    x_scale = x_scale[None, :] if V.swap else x_scale[:, None]
    lane = lane[:, None] if V.swap else lane[None, :]
    if not V.one_block:
        scale = x_scale * load_block_scale(w, work, k, lane, V)
    elif V.twice or (not V.gated and V.row_span % V.weight_rows == 0):
        scale = x_scale * load_block_scale(w, work, k, FIRST, V)
    else:
        lower, upper = load_block_scale(w, work, k, 0, V), load_block_scale(w, work, k, HALF, V)
        scale = tl.where(lane < HALF, x_scale * lower, x_scale * upper)
    empty = tl.zeros(total.shape, tl.int32 if inputs.dtype == tl.int8 else tl.float32)
    return total + _dot(inputs, codes, empty, V).to(tl.float32) * scale


@triton.jit
def product(
    x: Inputs, w: Weights, work: Work, row: tl.tensor, live: tl.tensor, steps: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """fp32 [slots, weight rows], over this program's part of K. Channel scales are not in it."""
    BM: tl.constexpr = row.shape[0]
    BN: tl.constexpr = V.weight_rows // 2 if V.twice else V.weight_rows
    DTYPE: tl.constexpr = x.data.dtype.element_ty
    BY_STEP: tl.constexpr = x.scales is not None and w.stored.group_scales is not None
    total = tl.zeros(
        (BN, BM) if V.swap else (BM, BN), tl.int32 if tl.int8 == DTYPE and not BY_STEP else tl.float32
    )
    second = tl.zeros_like(total)
    if x.scales is not None:
        x_scales = x.scales + (row * ((w.K + V.x_span - 1) // V.x_span) if V.x_span else row)

    tl.assume(steps > 0)  # or ptxas may serialize every wgmma
    for step in tl.range(0, steps, num_stages=V.prefetch):
        k = (tl.program_id(1) * steps + step) * V.depth
        codes = load_codes(w, work, k, 0, V)  # first, as the inputs may still be waiting for their rows
        inputs = load_inputs(x, work, row, live, k, w.K, V)
        if BY_STEP:
            x_scale = tl.load(x_scales + (k // V.x_span if V.x_span else 0), mask=live, other=0.0)
            total = _add_scaled(total, inputs, codes, x_scale, w, work, k, 0, V)
            if V.twice:  # one after the other, or both products would need registers at once
                total = pin(total)
                second = _add_scaled(
                    second, inputs, load_codes(w, work, k, BN, V), x_scale, w, work, k, BN, V
                )
        elif x.scales is not None or V.codes == "float":
            total = _dot(inputs, codes, total, V)
        else:
            total = _add_decoded(total, inputs, codes, w, work, k, V)

    if V.swap:
        total, second = total.T, second.T
    if V.twice:
        total = tl.join(total, second).permute(0, 2, 1).reshape(BM, V.weight_rows)
    total = total.to(tl.float32)
    if V.paired:
        total = undo_gain(total, w.stored.zeros is None, tl.constexpr(V.codes), DTYPE)
    if x.scales is not None and not BY_STEP:
        total *= tl.load(x_scales, mask=live, other=0.0)[:, None]
    return total
