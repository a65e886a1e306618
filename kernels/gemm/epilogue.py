"""The GEMM's epilogue: channel scales, routing weight, bias, activation, FP8 quantization and the store."""

import triton
import triton.language as tl
from triton.tools.ragged_tma import store_ragged

from moehunt.kernels.activation import gated_activation, swiglu, ungated_activation
from moehunt.kernels.gemm.arguments import Results, RoutingPointers, Weights, WorkTile
from moehunt.kernels.gemm.loads import matrix_rows, scale_row, weight_row
from moehunt.kernels.hopper import round_through
from moehunt.kernels.quantize.e4m3 import to_e4m3


@triton.jit
def epilogue(
    y: tl.tensor,
    w: Weights,
    metadata: RoutingPointers | None,
    out: Results,
    work: WorkTile,
    live: tl.tensor,
    V: tl.constexpr,
) -> None:
    BLOCK_M: tl.constexpr = y.shape[0]
    COLUMNS: tl.constexpr = V.block_n // 2 if V.gated else V.block_n
    matrix, rows, k_split = work.matrix.to(tl.int64), matrix_rows(w, V), tl.program_id(1)
    w_row = weight_row(w, work, tl.arange(0, V.block_n), V)
    sorted_row = work.first + tl.arange(0, BLOCK_M)
    if w.stored.channel_scales is not None:
        first_scale = w.stored.channel_scales + matrix * (scale_row(rows - 1, V) + 1)
        y *= tl.load(first_scale + scale_row(w_row, V))[None, :]
    if not V.simple_epilogue:
        if metadata is not None:  # noqa: SIM102 (only the outer condition is known at compile time)
            if out.weighted:
                slot = tl.load(metadata.slot_of_row + sorted_row, mask=live, other=0)
                y *= tl.load(metadata.weights + slot, mask=live, other=0.0)[:, None]
        if out.has_bias & (k_split == 0):
            y += tl.load(w.stored.bias + matrix * rows + w_row).to(tl.float32)[None, :]
        if out.ungated:
            y = ungated_activation(y, out.act_params)
    if V.gated:
        gate, up = y.reshape(BLOCK_M, 2, COLUMNS).permute(0, 2, 1).split()
        y = swiglu(gate, up) if V.simple_epilogue else gated_activation(gate, up, out.act_params)

    out_row = (k_split * out.M + sorted_row).to(tl.int64)
    if out.scales is not None:
        y, scale = to_e4m3(round_through(y, V.rounded_to))
        tl.store(out.scales + out_row * (w.N // COLUMNS) + work.column // COLUMNS, scale, mask=live)
    y = y.to(out.data.dtype.element_ty)
    if out.tma is not None:
        store_ragged(out.tma, work.first, work.count, [0, work.column], y)
    else:
        column = work.column + tl.arange(0, COLUMNS)[None, :]
        inside = live[:, None] if V.even else live[:, None] & (column < w.N)
        tl.store(out.data + (out_row * w.N)[:, None] + column, y, mask=inside)
