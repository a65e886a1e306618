"""The grouped GEMM: one body for every projection and format. `projection` launches it."""

from typing import NamedTuple

import triton
import triton.language as tl

from moehunt.kernels.activation import Curve, gated, squared_relu
from moehunt.kernels.launch import kernel

SWEEP = tl.constexpr(8)  # tiles that pass over the weights together, and so find them in the L2 cache


class Matrices(NamedTuple):
    """The tensors of a `Stack`."""

    codes: tl.tensor
    channel_scales: tl.tensor
    group_scales: tl.tensor | None
    zeros: tl.tensor | None
    group_index: tl.tensor | None
    bias: tl.tensor
    members: tl.tensor | None


class Slots(NamedTuple):
    """The tensors of a `Plan`."""

    table: tl.tensor
    order: tl.tensor
    weights: tl.tensor


@triton.jit
def _locate(column_tiles: int) -> tuple[tl.tensor, tl.tensor]:
    """This program's tile of slots and its tile of columns."""
    program = tl.program_id(0)
    first = program // (SWEEP * column_tiles) * SWEEP
    together = tl.minimum(tl.num_programs(0) // column_tiles - first, SWEEP)
    rest = program - first * column_tiles
    return first + rest % together, rest // together


@triton.jit
def _spread(per_group: tl.tensor, BK: tl.constexpr) -> tl.tensor:
    """[BN, groups] as something that broadcasts against [BN, BK]."""
    BN: tl.constexpr = per_group.shape[0]
    GROUPS: tl.constexpr = per_group.shape[1]
    if GROUPS > 1 and GROUPS < BK:
        per_group = tl.broadcast_to(per_group[:, :, None], (BN, GROUPS, BK // GROUPS)).reshape(BN, BK)
    return per_group


@triton.jit
def _product(x: tl.tensor, w: tl.tensor, total: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    """total + x w^T, or its transpose if SWAP. fp8 sums reach full precision at least every 128 terms."""
    TERMS: tl.constexpr = min(x.shape[1], 128)
    if SWAP:
        total = tl.dot(w, x.T, total, "ieee", max_num_imprecise_acc=TERMS, out_dtype=total.dtype)
    else:
        total = tl.dot(x, w.T, total, "ieee", max_num_imprecise_acc=TERMS, out_dtype=total.dtype)
    return total


@triton.jit
def _pin(total: tl.tensor) -> tl.tensor:
    """No instruction, but `total` must be complete here.

    Without it a pipelined wgmma may still read weights from registers that the next step overwrites.
    """
    return tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, is_pure=False, pack=1)


@kernel
def gemm(
    x: tl.tensor,
    x_scales: tl.tensor | None,
    w: Matrices,
    plan: Slots,
    out: tl.tensor,
    curve: Curve,
    # sizes
    slots: int,
    N: int,
    K: int,
    x_stride: int,
    w_stride: int,
    slots_per_row: int,
    table_height: int,
    # scales
    x_span: int,
    row_span: int,
    column_span: int,
    scale_matrix_stride: int,
    scale_row_stride: int,
    scale_group_stride: int,
    # options
    routed: int,
    weighted: int,
    has_channel_scales: int,
    has_bias: int,
    squared: int,
    GATED: tl.constexpr,
    # format
    DECODE: tl.constexpr,
    DECODE_SCALE: tl.constexpr,
    PACK: tl.constexpr,
    RUN: tl.constexpr,
    ONE_BLOCK: tl.constexpr,
    # tile
    ALIGN: tl.constexpr,
    SWAP: tl.constexpr,
    PIN: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """out[slot] = act(weight[slot] * W[expert of slot] x[slot // slots_per_row] + bias), [slots, N].

    With `x_scales`, x and W are 8-bit codes and the scales multiply their product. Without, W is
    dequantized to x's dtype; each RUN of columns then shares a scale. ONE_BLOCK says that all columns of
    a tile share theirs. If GATED, W has 2N rows. If not `routed`, every slot belongs to the one expert.
    """
    N, K = N // ALIGN * ALIGN, K // ALIGN * ALIGN
    x_stride, w_stride = x_stride // ALIGN * ALIGN, w_stride // ALIGN * ALIGN
    COLUMNS: tl.constexpr = BN // 2 if GATED else BN
    tile, column_tile = _locate((N + COLUMNS - 1) // COLUMNS)

    matrix, first, count = 0, tile * BM, slots - tile * BM
    if routed:
        entry, skipped = plan.table + tile * BM // table_height * 3, tile * BM % table_height
        matrix, first, count = tl.load(entry), tl.load(entry + 1) + skipped, tl.load(entry + 2) - skipped
    if w.members is not None:
        matrix = tl.load(w.members + matrix)
        count = tl.where(matrix < 0, 0, count)
    if count <= 0:
        return
    matrix = tl.cast(matrix, tl.int64)
    live = tl.arange(0, BM) < count
    slot = first + tl.arange(0, BM)
    if routed:
        slot = tl.load(plan.order + slot, mask=live, other=0)
    x_row = (slot // slots_per_row).to(tl.int64)

    # Rows past the end repeat the last one, which spares every load of weights a mask.
    lane, first_column = tl.arange(0, BN), column_tile * COLUMNS
    up_offset = N if GATED else 0
    is_up = lane // 8 % 2 == 1  # 8 gate rows, then 8 up rows: a thread then holds both halves of an output
    w_row = tl.minimum(first_column + (lane // 16 * 8 + lane % 8 if GATED else lane), N - 1)
    w_row += tl.where(is_up, up_offset, 0)
    w_rows = N + up_offset
    x_at = x + (x_row * x_stride)[:, None] + tl.arange(0, BK)[None, :]
    w_at = w.codes + ((matrix * w_rows + w_row) * w_stride)[:, None] + tl.arange(0, BK // PACK)[None, :]
    if w.group_scales is not None:
        scale_base = matrix * scale_matrix_stride
        scale_at = scale_base + w_row // row_span * scale_row_stride
    if x_scales is not None:
        x_scale_at = x_scales + x_row * ((K + x_span - 1) // x_span)

    SHAPE: tl.constexpr = (BN, BM) if SWAP else (BM, BN)
    PRODUCT: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32
    total = tl.zeros(SHAPE, PRODUCT if w.group_scales is None else tl.float32)
    steps = (K + BK - 1) // BK
    tl.assume(steps > 0)  # or ptxas may serialize every wgmma
    for step in tl.range(0, steps, num_stages=STAGES):
        x_inside = live[:, None] & (tl.arange(0, BK)[None, :] < K - step * BK)
        w_inside = tl.arange(0, BK // PACK)[None, :] < w_stride - step * (BK // PACK)
        inputs = tl.load(x_at + step * BK, mask=x_inside, other=0.0)
        codes = tl.load(w_at + step * (BK // PACK), mask=w_inside, other=0.0)
        if x_scales is None:
            values = DECODE(codes)
            if w.group_scales is not None:
                k = tl.minimum(step * BK + tl.arange(0, BK // RUN) * RUN, K - 1)
                group = k // column_span if w.group_index is None else tl.load(w.group_index + matrix * K + k)
                at = scale_at[:, None] + (group * scale_group_stride)[None, :]
                if w.zeros is not None:
                    values -= _spread(tl.load(w.zeros + at).to(tl.float32), BK)
                values *= _spread(DECODE_SCALE(tl.load(w.group_scales + at)), BK)
            total = _product(inputs, values.to(inputs.dtype), total, SWAP)
            if PIN:
                total = _pin(total)
        elif w.group_scales is None:
            total = _product(inputs, codes, total, SWAP)
        else:
            scales = w.group_scales + step * BK // column_span * scale_group_stride
            if ONE_BLOCK:
                gate_scale = tl.load(scales + scale_base + first_column // row_span * scale_row_stride)
                up_scale = tl.load(
                    scales + scale_base + (first_column + up_offset) // row_span * scale_row_stride
                )
                w_scale = tl.where(is_up, up_scale, gate_scale)
            else:
                w_scale = tl.load(scales + scale_at)
            x_scale = tl.load(x_scale_at + step * BK // x_span, mask=live, other=0.0)
            scale = w_scale[:, None] * x_scale[None, :] if SWAP else x_scale[:, None] * w_scale[None, :]
            total += _product(inputs, codes, tl.zeros(SHAPE, PRODUCT), SWAP).to(tl.float32) * scale

    y = (total.T if SWAP else total).to(tl.float32)
    if x_scales is not None and w.group_scales is None:
        y *= tl.load(x_scale_at, mask=live, other=0.0)[:, None]
    if has_channel_scales:
        y *= tl.load(w.channel_scales + matrix * ((w_rows + row_span - 1) // row_span) + w_row // row_span)[
            None, :
        ]
    if weighted:
        y *= tl.load(plan.weights + slot, mask=live, other=0.0)[:, None]
    if has_bias:
        y += tl.load(w.bias + matrix * w_rows + w_row).to(tl.float32)[None, :]
    if GATED:
        gate, up = y.reshape(BM, BN // 16, 2, 8).permute(0, 1, 3, 2).reshape(BM, COLUMNS, 2).split()
        y = gated(gate, up, curve)
    elif squared:
        y = squared_relu(y)
    column = first_column + tl.arange(0, COLUMNS)[None, :]
    out_at = out + (slot.to(tl.int64) * N)[:, None] + column
    tl.store(out_at, y.to(out.dtype.element_ty), mask=live[:, None] & (column < N))
