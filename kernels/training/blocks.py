"""Loads and stores of a block of one expert's rows: by TMA if there is a descriptor, and else by pointers."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.tools.ragged_tma import load_ragged, store_ragged


class Matrix(NamedTuple):
    data: tl.tensor
    tma: tl.tensor_descriptor | None  # ragged; it serves only blocks of its own height
    stride: tl.tensor
    width: tl.tensor


class Span(NamedTuple):
    """`count` sorted rows from `first`. A block reads zeros past them, and writes nothing there."""

    first: tl.tensor
    count: tl.tensor


@triton.jit
def load_rows(
    matrix: Matrix,
    row: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    COLUMNS: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """matrix[row, column : column + COLUMNS] for any rows. EVEN says that those columns exist."""
    lane, inside = tl.arange(0, COLUMNS)[None, :], live[:, None]
    if not EVEN:
        inside &= lane < matrix.width - column
    # Unsigned, the 64-bit product is one instruction.
    stride = matrix.stride.to(tl.uint32) if matrix.stride.dtype == tl.int32 else matrix.stride
    offset = row.to(tl.uint32).to(tl.int64) * stride.to(tl.int64)
    return tl.load(matrix.data + (lane + column) + offset[:, None], mask=inside, other=0.0)


@triton.jit
def load_block(
    matrix: Matrix,
    span: Span,
    skipped: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """ROWS rows of the span, after its first `skipped`."""
    if matrix.tma is not None and matrix.tma.block_shape[2] == ROWS:
        block = load_ragged(matrix.tma, span.first, span.count, [skipped, column])
    else:
        row = skipped + tl.arange(0, ROWS)
        block = load_rows(matrix, span.first + row, row < span.count, column, COLUMNS, EVEN)
    return block


@triton.jit
def store_block(matrix: Matrix, span: Span, column: tl.tensor, block: tl.tensor) -> None:
    block = block.to(matrix.data.dtype.element_ty)
    if matrix.tma is not None and matrix.tma.block_shape[2] == block.shape[0]:
        store_ragged(matrix.tma, span.first, span.count, [0, column], block)
    else:
        row, lane = tl.arange(0, block.shape[0])[:, None], column + tl.arange(0, block.shape[1])[None, :]
        at = matrix.data + (span.first + row).to(tl.int64) * matrix.stride + lane
        tl.store(at, block, mask=(row < span.count) & (lane < matrix.width))


@triton.jit
def halves(block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    left, right = block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()
    return left, right


@triton.jit
def column_slices(block: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The block as 1, 2, 4 or 8 slices of its columns."""
    if COUNT == 1:
        slices = (block,)
    else:
        left, right = halves(block)
        slices = column_slices(left, COUNT // 2) + column_slices(right, COUNT // 2)
    return slices
