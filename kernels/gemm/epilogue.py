"""From a tile's product to memory: scales, bias, activation, and the next GEMM's quantization."""

import triton
import triton.language as tl
from triton.tools.ragged_tma import store_ragged

from moehunt.kernels.activation import gated, squared_relu, swiglu
from moehunt.kernels.gemm.arguments import Results, Slots, Weights, Work
from moehunt.kernels.gemm.loads import matrix_rows, scale_row, weight_row
from moehunt.kernels.hopper import rounded
from moehunt.kernels.quantize.e4m3 import to_e4m3


@triton.jit
def finish(
    y: tl.tensor, w: Weights, plan: Slots | None, out: Results, work: Work, live: tl.tensor, V: tl.constexpr
) -> None:
    BM: tl.constexpr = y.shape[0]
    COLUMNS: tl.constexpr = V.weight_rows // 2 if V.gated else V.weight_rows
    matrix, rows, part = work.matrix.to(tl.int64), matrix_rows(w, V), tl.program_id(1)
    w_row = weight_row(w, work, tl.arange(0, V.weight_rows), V)
    place = work.first + tl.arange(0, BM)
    if w.stored.channel_scales is not None:
        first_scale = w.stored.channel_scales + matrix * (scale_row(rows - 1, V) + 1)
        y *= tl.load(first_scale + scale_row(w_row, V))[None, :]
    if not V.plain:
        if plan is not None:  # noqa: SIM102 (only the outer condition is known at compile time)
            if out.weighted:
                slot = tl.load(plan.order + place, mask=live, other=0)
                y *= tl.load(plan.weights + slot, mask=live, other=0.0)[:, None]
        if out.has_bias & (part == 0):
            y += tl.load(w.stored.bias + matrix * rows + w_row).to(tl.float32)[None, :]
        if out.squared:
            y = squared_relu(y)
    if V.gated:
        gate, up = y.reshape(BM, 2, COLUMNS).permute(0, 2, 1).split()
        y = swiglu(gate, up) if V.plain else gated(gate, up, out.curve)

    out_row = (part * out.places + place).to(tl.int64)
    if out.scales is not None:
        y, scale = to_e4m3(rounded(y, V.rounded_to))
        tl.store(out.scales + out_row * (w.N // COLUMNS) + work.column // COLUMNS, scale, mask=live)
    y = y.to(out.data.dtype.element_ty)
    if out.tma is not None:
        store_ragged(out.tma, work.first, work.count, [0, work.column], y)
    else:
        column = work.column + tl.arange(0, COLUMNS)[None, :]
        inside = live[:, None] if V.even else live[:, None] & (column < w.N)
        tl.store(out.data + (out_row * w.N)[:, None] + column, y, mask=inside)
