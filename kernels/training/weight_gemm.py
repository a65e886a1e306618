"""The grouped GEMM that sums over an expert's rows: a weight's gradient (wgrad)."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from moehunt.kernels.gemm.kernel import _locate
from moehunt.kernels.launch import alignment, kernel
from moehunt.kernels.tiles import Tiling, cdiv
from moehunt.kernels.training import tiles
from moehunt.kernels.training.blocks import Matrix, Span, column_slices, load_block, load_rows, store_block
from moehunt.kernels.training.sorted_rows import SortedRows


@triton.jit
def _load_step(
    matrix: Matrix,
    token_of_row: tl.tensor | None,
    span: Span,
    k: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    if token_of_row is None:
        block = load_block(matrix, span, k, column, ROWS, COLUMNS, EVEN)
    else:
        row = k + tl.arange(0, ROWS)
        token = tl.load(token_of_row + span.first + row, mask=row < span.count, other=0)
        block = load_rows(matrix, token, row < span.count, column, COLUMNS, EVEN)
    return block


@kernel
def _weight_gemm(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    a_tokens: tl.tensor | None,
    b_tokens: tl.tensor | None,
    a_tma: tl.tensor_descriptor | None,
    b_tma: tl.tensor_descriptor | None,
    out_tma: tl.tensor_descriptor | None,
    M: int,
    N: int,
    a_stride: int,
    b_stride: int,
    group_size_m: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SUBTILES: tl.constexpr,
    FLATTEN: tl.constexpr,
    ALIGN: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    """out[expert] = a^T b over the expert's rows, in their order.

    A program stays with one expert. So all its tiles have as many K steps, and Triton can fuse the two loops.
    """
    M, N = M // ALIGN * ALIGN, N // ALIGN * ALIGN
    left = Matrix(a, a_tma, a_stride // ALIGN * ALIGN, M)
    right = Matrix(b, b_tma, b_stride // ALIGN * ALIGN, N)
    expert = tl.program_id(1)
    first = tl.load(bounds + 2 * expert)
    span = Span(first, tl.load(bounds + 2 * expert + 1) - first)
    steps = tl.maximum(tl.cdiv(span.count, BLOCK_K), 1)  # an idle expert sums one step of zeros
    tl.assume(steps > 0)
    tiles, columns = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    for index in tl.range(tl.program_id(0), tiles * columns, tl.num_programs(0), flatten=FLATTEN):
        tile, column = _locate(index, tiles, columns, group_size_m)
        m, n = tile * BLOCK_M, column * BLOCK_N
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(steps):
            a_block = _load_step(left, a_tokens, span, step * BLOCK_K, m, BLOCK_K, BLOCK_M, EVEN)
            b_block = _load_step(right, b_tokens, span, step * BLOCK_K, n, BLOCK_K, BLOCK_N, EVEN)
            total = tl.dot(a_block.T, b_block, total, "ieee")
        slices = column_slices(total.to(out.dtype.element_ty), SUBTILES)
        for i in tl.static_range(SUBTILES):
            at = n + i * (BLOCK_N // SUBTILES)
            if out_tma is not None:
                out_tma.store([expert, m, at], slices[i].reshape(1, BLOCK_M, BLOCK_N // SUBTILES))
            else:
                store_block(
                    Matrix(out + expert.to(tl.int64) * M * N, None, N, N), Span(m, M - m), at, slices[i]
                )


def wgrad(a: Tensor, b: Tensor, by_token: str, rows: SortedRows, tiling: Tiling) -> Tensor:
    """[experts, columns of a, columns of b]. The operand named by `by_token` has one row per token."""
    experts, M, N = len(rows.bounds), a.shape[1], b.shape[1]
    out = a.new_empty((experts, M, N))
    align = alignment(M, N, a.stride(0), b.stride(0), a.data_ptr(), b.data_ptr())
    tile = tiles.tile_for("wgrad", tiling, a.dtype, align > 1, M, N, cdiv(rows.slots, experts))
    out_block = [1, tile.block_m, tile.block_n // tile.subtiles]
    programs = cdiv(cdiv(M, tile.block_m) * cdiv(N, tile.block_n), tile.tiles_per_program)
    _weight_gemm[programs, experts](
        a,
        b,
        out,
        rows.bounds,
        rows.token_of_row if by_token == "a" else None,
        rows.token_of_row if by_token == "b" else None,
        create_ragged_descriptor(a, [tile.block_k, tile.block_m]) if tile.tma and by_token != "a" else None,
        create_ragged_descriptor(b, [tile.block_k, tile.block_n]) if tile.tma and by_token != "b" else None,
        TensorDescriptor.from_tensor(out, out_block) if tile.tma_epilogue else None,
        M=M,
        N=N,
        a_stride=a.stride(0),
        b_stride=b.stride(0),
        group_size_m=tile.group_size_m,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        SUBTILES=tile.subtiles,
        FLATTEN=tile.tiles_per_program > 1,
        ALIGN=align,
        EVEN=M % tile.block_m == 0 and N % tile.block_n == 0,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **({"maxnreg": tile.registers} if tile.registers else {}),
    )
    return out
