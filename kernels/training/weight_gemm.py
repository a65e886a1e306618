"""The grouped GEMM that sums over an expert's rows: a weight's gradient (wgrad)."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from moehunt.kernels.gemm.kernel import locate
from moehunt.kernels.launch import alignment, kernel
from moehunt.kernels.tiles import Tiling, cdiv
from moehunt.kernels.training import tiles
from moehunt.kernels.training.blocks import Matrix, Span, column_slices, load_block, load_rows, store_block
from moehunt.kernels.training.sorted_rows import SortedRows, permuted


@triton.jit
def _store(
    out: tl.tensor,
    tma: tl.tensor_descriptor | None,
    expert: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    block: tl.tensor,
) -> None:
    if tma is not None:
        tma.store([expert, row, column], block.reshape(1, block.shape[0], block.shape[1]))
    else:
        matrix = Matrix(out + expert.to(tl.int64) * height * width, None, width, width)
        store_block(matrix, Span(row, height - row), column, block)


@kernel
def _weight_gemm(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    token_of_row: tl.tensor | None,
    a_tma: tl.tensor_descriptor | None,
    b_tma: tl.tensor_descriptor | None,
    out_tma: tl.tensor_descriptor | None,
    M: int,
    N: int,
    a_stride: int,
    group_size_m: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SUBTILES: tl.constexpr,
    FLATTEN: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    """out[expert] = a^T b over the expert's rows in their order, or if TRANSPOSED b^T a.

    A program stays with one expert. So all its tiles have as many K steps, and Triton can fuse the two loops.
    """
    M, N = M // ALIGN * ALIGN, N // ALIGN * ALIGN
    left, right = Matrix(a, a_tma, a_stride // ALIGN * ALIGN, M), Matrix(b, b_tma, N, N)
    expert, lane = tl.program_id(1), tl.arange(0, BLOCK_K)
    first = tl.load(bounds + 2 * expert)
    span = Span(first, tl.load(bounds + 2 * expert + 1) - first)
    steps = tl.maximum(tl.cdiv(span.count, BLOCK_K), 1)  # an idle expert sums one step of zeros
    tl.assume(steps > 0)
    if token_of_row is not None:
        tokens = token_of_row + first + lane
        token = tl.load(tokens)
    tiles, columns = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    for index in tl.range(tl.program_id(0), tiles * columns, tl.num_programs(0), flatten=FLATTEN):
        tile, column = locate(index, tiles, columns, group_size_m)
        m, n = tile * BLOCK_M, column * BLOCK_N
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(steps):
            k = step * BLOCK_K
            b_block = load_block(right, span, k, n, BLOCK_K, BLOCK_N, False)
            if token_of_row is None:
                a_block = load_block(left, span, k, m, BLOCK_K, BLOCK_M, EVEN)
            else:
                a_block = load_rows(left, token, lane < span.count - k, m, BLOCK_M, EVEN)
                # One step ahead, in registers. Triton would send them through shared memory, far slower.
                token = tl.load(tokens + tl.where(step + 1 < steps, k + BLOCK_K, 0))
            total = tl.dot(a_block.T, b_block, total, "ieee")
        slices = column_slices(total.to(out.dtype.element_ty), SUBTILES)
        for i in tl.static_range(SUBTILES):
            at = n + i * (BLOCK_N // SUBTILES)
            if TRANSPOSED:
                _store(out, out_tma, expert, N, M, at, m, slices[i].T)
            else:
                _store(out, out_tma, expert, M, N, m, at, slices[i])


def wgrad(by_token: Tensor, b: Tensor, rows: SortedRows, tiling: Tiling, *, transposed: bool) -> Tensor:
    """Each expert's a^T b, or if `transposed` b^T a, where a has the row of `by_token` for each row of `b`.

    `b` is contiguous and in expert order. A gather is slower than TMA, so `a` takes the tile's short side.
    """
    experts, a, M, N = len(rows.bounds), by_token, by_token.shape[1], b.shape[1]
    out = b.new_empty((experts, N, M) if transposed else (experts, M, N))
    align = alignment(M, N, a.stride(0), a.data_ptr(), b.data_ptr())
    tile = tiles.tile_for("wgrad", tiling, b.dtype, align > 1, M, N, cdiv(rows.slots, experts))
    if tile.permute:
        a = permuted(by_token, rows)
        if transposed:
            a, b, M, N, transposed = b, a, N, M, False
    stored = [tile.block_m, tile.block_n // tile.subtiles][:: -1 if transposed else 1]
    programs = cdiv(cdiv(M, tile.block_m) * cdiv(N, tile.block_n), tile.tiles_per_program)
    _weight_gemm[programs, experts](
        a,
        b,
        out,
        rows.bounds,
        None if tile.permute else rows.token_of_row,
        create_ragged_descriptor(a, [tile.block_k, tile.block_m]) if tile.tma and tile.permute else None,
        create_ragged_descriptor(b, [tile.block_k, tile.block_n]) if tile.tma else None,
        TensorDescriptor.from_tensor(out, [1, *stored]) if tile.tma else None,
        M=M,
        N=N,
        a_stride=a.stride(0),
        group_size_m=tile.group_size_m,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        SUBTILES=tile.subtiles,
        FLATTEN=tile.tiles_per_program > 1,
        TRANSPOSED=transposed,
        ALIGN=align,
        EVEN=tile.tma and M % tile.block_m == 0,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
