"""The backward pass's sums that are no GEMMs. Each adds in fp32, in a fixed order."""

import torch
import triton.language as tl
from torch import Tensor

from moehunt.kernels.launch import alignment, kernel
from moehunt.kernels.tiles import Tiling, cdiv
from moehunt.kernels.training.blocks import Matrix, load_rows
from moehunt.kernels.training.sorted_rows import SortedRows


@kernel
def _expert_sums(
    values: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    token_of_row: tl.tensor | None,
    slot_of_row: tl.tensor,
    slot_weights: tl.tensor | None,
    width: int,
    stride: int,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    matrix = Matrix(values, None, stride // ALIGN * ALIGN, width // ALIGN * ALIGN)
    expert, column = tl.program_id(1), tl.program_id(0) * COLUMNS
    end, total = tl.load(bounds + 2 * expert + 1), tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.load(bounds + 2 * expert), end, ROWS):
        row = first + tl.arange(0, ROWS)
        source = row if token_of_row is None else tl.load(token_of_row + row, mask=row < end, other=0)
        block = load_rows(matrix, source, row < end, column, COLUMNS, False).to(tl.float32)
        if slot_weights is not None:
            slot = tl.load(slot_of_row + row, mask=row < end, other=0)
            block *= tl.load(slot_weights + slot, mask=row < end, other=0.0)[:, None]
        total += block
    lane = column + tl.arange(0, COLUMNS)
    tl.store(out + expert.to(tl.int64) * width + lane, tl.sum(total, 0), mask=lane < width)


def expert_sums(
    values: Tensor, by_token: bool, weights: Tensor | None, rows: SortedRows, tiling: Tiling
) -> Tensor:
    """fp32 [experts, columns]: the sum of weight * values over each expert's rows. A bias's gradient."""
    experts, width = len(rows.bounds), values.shape[1]
    out = values.new_empty((experts, width), dtype=torch.float32)
    block = tiling.block(cdiv(rows.slots, experts), width, on_gpu=(32, 128))
    _expert_sums[cdiv(width, block[1]), experts](
        values,
        out,
        rows.bounds,
        rows.token_of_row if by_token else None,
        rows.slot_of_row,
        weights,
        width,
        values.stride(0),
        alignment(width, values.stride(0)),
        *block,
    )
    return out


@kernel
def _slot_dots(
    by_token: tl.tensor,
    table: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    slots: int,
    top_k: int,
    width: int,
    stride: int,
    ALIGN: tl.constexpr,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    width = width // ALIGN * ALIGN
    left, right = Matrix(by_token, None, stride // ALIGN * ALIGN, width), Matrix(table, None, width, width)
    slot = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    row = tl.load(index + slot, mask=slot < slots, other=-1)
    total = tl.zeros((SLOTS, COLUMNS), tl.float32)
    for column in range(0, width, COLUMNS):
        one = load_rows(left, slot // top_k, row >= 0, column, COLUMNS, False).to(tl.float32)
        total += one * load_rows(right, row, row >= 0, column, COLUMNS, False).to(tl.float32)
    tl.store(out + slot, tl.sum(total, 1), mask=slot < slots)


def slot_dots(by_token: Tensor, table: Tensor, index: Tensor, tiling: Tiling) -> Tensor:
    """fp32 [slots]: by_token[the slot's token] . table[index[slot]], or 0 where that index is -1."""
    (tokens, width), slots = by_token.shape, len(index)
    out = by_token.new_empty(slots, dtype=torch.float32)
    block = tiling.block(slots, width, on_gpu=(4, 512))
    stride = by_token.stride(0)
    _slot_dots[(cdiv(slots, block[0]),)](
        by_token, table, index, out, slots, slots // tokens, width, stride, alignment(width, stride), *block
    )
    return out
