"""The activation as a launch of its own, where no one tile of a GEMM holds the finished gate and up."""

import torch
import triton.language as tl

from moehunt.cases.spec import Activation
from moehunt.kernels.activation import Curve, curve_of, gated
from moehunt.kernels.hopper import await_inputs, hand_on_at_once
from moehunt.kernels.launch import TRITON_DTYPES, alignment, kernel
from moehunt.kernels.quantize.e4m3 import empty_codes, groups_of, to_e4m3
from moehunt.kernels.rows import Rows
from moehunt.kernels.tiles import Tiling, cdiv, power_of_two

_SPAN = 256  # of a program's row, where no quantization dictates it


@kernel
def _activate(
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor | None,
    curve: Curve,
    rows: int,
    columns: int,
    span: int,
    stride: int,
    DTYPE: tl.constexpr,
    PARTS: tl.constexpr,
    ALIGN: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """out = gated(sum of the gate's parts, sum of the up's), quantized if there are `out_scales`."""
    hand_on_at_once()
    columns, span, stride = columns // ALIGN * ALIGN, span // ALIGN * ALIGN, stride // ALIGN * ALIGN
    group, row, column, inside = groups_of(tl.program_id(0), rows, columns, span, GROUPS, WIDTH)
    gate, up = tl.zeros((GROUPS, WIDTH), tl.float32), tl.zeros((GROUPS, WIDTH), tl.float32)
    await_inputs(0)
    for part in tl.static_range(PARTS):
        at = (row + part * rows) * stride + column
        gate += tl.load(gates + at, mask=inside, other=0.0)
        up += tl.load(ups + at, mask=inside, other=0.0)
    h = tl.where(inside, gated(gate, up, curve), 0.0).to(DTYPE)
    if out_scales is not None:
        h, scale = to_e4m3(h)
        tl.store(out_scales + group, scale, mask=group < tl.cast(rows, tl.int64) * tl.cdiv(columns, span))
    tl.store(out + row * columns + column, h, mask=inside)


def activate(
    gate: Rows, up: Rows, activation: Activation, dtype: torch.dtype, e4m3_span: int | None, tiling: Tiling
) -> Rows:
    """With `e4m3_span`, the result is quantized in groups of that many columns."""
    rows, columns, stride, device = len(up), up.values.shape[1], up.values.stride(0), up.values.device
    if e4m3_span is None:
        out, scales = torch.empty((rows, columns), dtype=dtype, device=device), None
    else:
        out, scales = empty_codes(rows, columns, e4m3_span, device)
    span = e4m3_span or _SPAN
    count, width = rows * cdiv(columns, span), power_of_two(span, least=16)
    groups = tiling.rows_of_width(count, width, elements_on_card=_SPAN)
    _activate[(cdiv(count, groups),)](
        gate.values,
        up.values,
        out,
        scales,
        curve_of(activation),
        rows=rows,
        columns=columns,
        span=span,
        stride=stride,
        DTYPE=TRITON_DTYPES[dtype],
        PARTS=up.parts,
        ALIGN=alignment(columns, span, stride),
        GROUPS=groups,
        WIDTH=width,
        num_warps=power_of_two(width // 128, least=2, most=16),
        **tiling.card.chained,
    )
    return Rows(out, up.per_place, scales)
