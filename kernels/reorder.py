"""Act-order: bringing an input's columns into the order in which its expert's weights were sorted."""

import torch
import triton.language as tl

from moehunt.kernels.launch import alignment, kernel, or_empty
from moehunt.kernels.quantize import Rows
from moehunt.kernels.sort import Plan
from moehunt.kernels.tiles import Tiling, cdiv
from moehunt.kernels.weights import Stack


@kernel
def _reorder(
    x: tl.tensor,
    orders: tl.tensor,
    slot_experts: tl.tensor,
    members: tl.tensor | None,
    out: tl.tensor,
    slots: int,
    columns: int,
    x_stride: int,
    slots_per_row: int,
    routed: int,
    ALIGN: tl.constexpr,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out[slot, k] = x[slot // slots_per_row, orders[matrix of slot, k]]."""
    columns = columns // ALIGN * ALIGN
    slot = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)[:, None]
    k = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    matrix = tl.load(slot_experts + slot, mask=(slot < slots) & (routed != 0), other=0)
    if members is not None:
        matrix = tl.load(members + matrix, mask=matrix >= 0, other=-1)
    inside = (slot < slots) & (matrix >= 0) & (k < columns)
    source = tl.load(orders + matrix.to(tl.int64) * columns + k, mask=inside, other=0)
    value = tl.load(x + (slot // slots_per_row).to(tl.int64) * x_stride + source, mask=inside, other=0.0)
    tl.store(out + slot.to(tl.int64) * columns + k, value, mask=inside)


def reorder(source: Rows, stack: Stack, plan: Plan | None, tiling: Tiling) -> Rows:
    """Each expert has an order of its own, so the result has a row for each slot."""
    if stack.column_order is None:
        return source
    x = source.values
    slots, columns = len(x if plan is None else plan.experts), x.shape[1]
    out = torch.empty((slots, columns), dtype=x.dtype, device=x.device)
    per_program, width = tiling.block(slots, columns, on_card=(1, 1024))
    _reorder[(cdiv(slots, per_program), cdiv(columns, width))](
        x,
        stack.column_order,
        or_empty(None if plan is None else plan.experts, x.device, torch.int32),
        stack.members,
        out,
        slots=slots,
        columns=columns,
        x_stride=x.stride(0),
        slots_per_row=slots // len(x),
        routed=int(plan is not None),
        ALIGN=alignment(columns),
        SLOTS=per_program,
        COLUMNS=width,
    )
    return Rows(out, per_slot=plan is not None)
