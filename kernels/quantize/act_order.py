"""Act-order: bringing an input's columns into the order in which its expert's weights were sorted."""

import torch
import triton.language as tl

from moehunt.kernels.hopper import await_inputs
from moehunt.kernels.launch import alignment, kernel, or_empty
from moehunt.kernels.routing.metadata import Plan, expert_at
from moehunt.kernels.rows import Rows
from moehunt.kernels.tiles import Tiling, cdiv, power_of_two
from moehunt.kernels.weights.stack import Stack

_WIDEST_ROW = 16384  # that a program shuffles in shared memory; a wider one is gathered from global memory


@kernel
def _reorder(
    x: tl.tensor,
    orders: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    slot_experts: tl.tensor,
    members: tl.tensor | None,
    out: tl.tensor,
    places: int,
    columns: int,
    x_stride: int,
    slots_per_row: int,
    routed: int,
    per_place: int,
    WHOLE_ROW: tl.constexpr,
    ALIGN: tl.constexpr,
    PLACES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out[place, k] = x[row of the place, orders[matrix of the place, k]]."""
    await_inputs(0)  # a GEMM that started beside these programs would crowd onto the few free processors
    columns, x_stride = columns // ALIGN * ALIGN, x_stride // ALIGN * ALIGN
    place = tl.program_id(0) * PLACES + tl.arange(0, PLACES)[:, None]
    k = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    matrix, row = tl.where(place < places, 0, -1), place
    if routed:
        matrix, slot = expert_at(place, table, order, slot_experts)
        row = tl.where(per_place != 0, place, slot // slots_per_row)
    if members is not None:
        matrix = tl.load(members + matrix, mask=matrix >= 0, other=-1)
    inside = (matrix >= 0) & (k < columns)
    source = tl.load(orders + matrix.to(tl.int64) * columns + k, mask=inside, other=0).to(tl.int32) & 0xFFFF
    x += row.to(tl.int64) * x_stride
    if WHOLE_ROW:
        # Flat, for Triton does a gather along a matrix's rows within one warp, in quadratic time.
        rows = tl.load(x + k, mask=inside, other=0.0).reshape(PLACES * COLUMNS)
        source += tl.arange(0, PLACES)[:, None] * COLUMNS
        value = tl.gather(rows, source.reshape(PLACES * COLUMNS), 0).reshape(PLACES, COLUMNS)
    else:
        value = tl.load(x + source, mask=inside, other=0.0)
    tl.store(out + place.to(tl.int64) * columns + k, value, mask=inside)


def reorder(source: Rows, stack: Stack, plan: Plan | None, tiling: Tiling) -> Rows:
    """Each expert has an order of its own, so the result has a row for each place."""
    if stack.column_order is None:
        return source
    x, unused = source.values, or_empty(None, source.values.device, torch.int32)
    places, columns = len(x) if plan is None else plan.slots, x.shape[1]
    out = torch.empty((places, columns), dtype=x.dtype, device=x.device)
    width = power_of_two(columns, least=128) if columns <= _WIDEST_ROW else 1024
    per_program = tiling.rows_of_width(places, width, elements_on_card=1024)
    _reorder[(cdiv(places, per_program), cdiv(columns, width))](
        x,
        stack.column_order,
        *((unused,) * 3 if plan is None else (plan.table, plan.order, plan.experts)),
        stack.members,
        out,
        places=places,
        columns=columns,
        x_stride=x.stride(0),
        slots_per_row=places // len(x),
        routed=int(plan is not None),
        per_place=int(source.per_place),
        WHOLE_ROW=columns <= width,
        ALIGN=alignment(columns, x.stride(0)),
        PLACES=per_program,
        COLUMNS=width,
        num_warps=4 if width <= 4096 else 8,
        **tiling.card.chained,
    )
    return Rows(out, per_place=plan is not None)
