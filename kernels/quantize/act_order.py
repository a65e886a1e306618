"""Act-order: permutes the input's columns to match the order in which the loader sorted the weights."""

import torch
import triton.language as tl

from moehunt.kernels.hopper import pdl_wait
from moehunt.kernels.launch import Rows, alignment, kernel, or_empty
from moehunt.kernels.routing.metadata import RoutingMetadata, expert_at
from moehunt.kernels.tiles import Tiling, cdiv, next_power_of_2
from moehunt.kernels.weights.stack import WeightStack

_MAX_ROW_IN_SHARED_MEMORY = 16384  # a wider row is gathered from global memory


@kernel
def _reorder(
    x: tl.tensor,
    orders: tl.tensor,
    schedule: tl.tensor,
    slot_of_row: tl.tensor,
    slot_experts: tl.tensor,
    matrix_of_expert: tl.tensor | None,
    out: tl.tensor,
    M: int,
    columns: int,
    x_stride: int,
    slots_per_row: int,
    routed: int,
    is_sorted: int,
    WHOLE_ROW: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out[sorted row, k] = x[its input row, orders[its matrix, k]]."""
    pdl_wait(0)  # a GEMM released early would be scheduled on the few free SMs
    columns, x_stride = columns // ALIGN * ALIGN, x_stride // ALIGN * ALIGN
    sorted_row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    k = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    matrix, row = tl.where(sorted_row < M, 0, -1), sorted_row
    if routed:
        matrix, slot = expert_at(sorted_row, schedule, slot_of_row, slot_experts)
        row = tl.where(is_sorted != 0, sorted_row, slot // slots_per_row)
    if matrix_of_expert is not None:
        matrix = tl.load(matrix_of_expert + matrix, mask=matrix >= 0, other=-1)
    inside = (matrix >= 0) & (k < columns)
    source = tl.load(orders + matrix.to(tl.int64) * columns + k, mask=inside, other=0).to(tl.int32) & 0xFFFF
    x += row.to(tl.int64) * x_stride
    if WHOLE_ROW:
        # Flattened, because Triton runs a 2-D gather within one warp, in quadratic time.
        rows = tl.load(x + k, mask=inside, other=0.0).reshape(BLOCK_M * COLUMNS)
        source += tl.arange(0, BLOCK_M)[:, None] * COLUMNS
        value = tl.gather(rows, source.reshape(BLOCK_M * COLUMNS), 0).reshape(BLOCK_M, COLUMNS)
    else:
        value = tl.load(x + source, mask=inside, other=0.0)
    tl.store(out + sorted_row.to(tl.int64) * columns + k, value, mask=inside)


def reorder(source: Rows, stack: WeightStack, metadata: RoutingMetadata | None, tiling: Tiling) -> Rows:
    """Apply the stack's column order, if any. It differs by expert, so the result has a row per slot."""
    if stack.column_order is None:
        return source
    x, unused = source.values, or_empty(None, source.values.device, torch.int32)
    M, columns = len(x) if metadata is None else metadata.slots, x.shape[1]
    out = torch.empty((M, columns), dtype=x.dtype, device=x.device)
    width = next_power_of_2(columns, minimum=128) if columns <= _MAX_ROW_IN_SHARED_MEMORY else 1024
    per_program = tiling.rows_per_program(M, width, elements_on_gpu=1024)
    _reorder[(cdiv(M, per_program), cdiv(columns, width))](
        x,
        stack.column_order,
        *((unused,) * 3 if metadata is None else (metadata.schedule, metadata.slot_of_row, metadata.experts)),
        stack.matrix_of_expert,
        out,
        M=M,
        columns=columns,
        x_stride=x.stride(0),
        slots_per_row=M // len(x),
        routed=int(metadata is not None),
        is_sorted=int(source.is_sorted),
        WHOLE_ROW=columns <= width,
        ALIGN=alignment(columns, x.stride(0)),
        BLOCK_M=per_program,
        COLUMNS=width,
        num_warps=4 if width <= 4096 else 8,
        **tiling.gpu.pdl_options,
    )
    return Rows(out, is_sorted=metadata is not None)
