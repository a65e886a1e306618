"""The grouped GEMM kernel: maps programs to tiles, and runs the mainloop and the epilogue on each."""

import triton
import triton.language as tl

from moehunt.kernels.activation import ActivationParams
from moehunt.kernels.gemm.arguments import Inputs, Matrices, Results, RoutingPointers, Weights, WorkTile
from moehunt.kernels.gemm.epilogue import epilogue
from moehunt.kernels.gemm.loads import prefetch_weights
from moehunt.kernels.gemm.mainloop import mainloop
from moehunt.kernels.hopper import pdl_wait
from moehunt.kernels.launch import kernel
from moehunt.kernels.routing.metadata import read_entry


@triton.jit
def locate(
    index: tl.tensor, tiles: tl.tensor, columns: tl.tensor, group_size_m: int
) -> tuple[tl.tensor, tl.tensor]:
    """The (M, N) tile of a program, in grouped order: `group_size_m` M tiles reuse the weights in L2."""
    first = index // (group_size_m * columns) * group_size_m
    together = tl.minimum(tiles - first, group_size_m)
    rest = index - first * columns
    return first + rest % together, rest // together


@triton.jit
def _run_tile(
    x: Inputs,
    w: Weights,
    metadata: RoutingPointers | None,
    out: Results,
    work: WorkTile,
    steps: int,
    BLOCK_M: tl.constexpr,
    V: tl.constexpr,
) -> None:
    live = tl.arange(0, BLOCK_M) < work.count
    row = work.first + tl.arange(0, BLOCK_M)
    if metadata is not None and x.tma is None:
        slot = tl.load(metadata.slot_of_row + row, mask=live & (x.gathered != 0), other=0)
        row = tl.where(x.gathered != 0, slot, row) // x.slots_per_row
    epilogue(mainloop(x, w, work, row.to(tl.int64), live, steps, V), w, metadata, out, work, live, V)


@kernel
def gemm(
    values: tl.tensor,
    scales: tl.tensor | None,
    matrices: Matrices,
    metadata: RoutingPointers | None,
    out_values: tl.tensor,
    out_scales: tl.tensor | None,
    act_params: ActivationParams,
    # TMA descriptors; an operand without one is accessed by pointers
    x_tma: tl.tensor_descriptor | None,
    x_tail_tma: tl.tensor_descriptor | None,
    codes_tma: tl.tensor_descriptor | None,
    scales_tma: tl.tensor_descriptor | None,
    zeros_tma: tl.tensor_descriptor | None,
    out_tma: tl.tensor_descriptor | None,
    # sizes
    M: int,
    N: int,
    K: int,
    steps: int,
    x_stride: int,
    slots_per_row: int,
    scale_matrix_stride: int,
    scale_row_stride: int,
    scale_group_stride: int,
    tiles_per_entry: int,
    group_size_m: int,
    l2_prefetch: int,
    # options
    gathered: int,
    metadata_is_ready: int,
    launch_dependents: int,
    weighted: int,
    has_bias: int,
    ungated: int,
    V: tl.constexpr,
) -> None:
    """out[row] = act(weight * W[expert] x + bias), with the expert, weight and x of each sorted row's slot.

    With `scales`, x and W are 8-bit codes and the scales multiply their dot. Without, W is dequantized to x's
    dtype. Without `metadata` it is a dense GEMM with one matrix. The grid's second axis is split-K: each
    split runs `steps` K steps, and writes its own M rows of partial sums.
    """
    N, K, x_stride = N // V.align * V.align, K // V.align * V.align, x_stride // V.align * V.align
    x = Inputs(values, scales, x_tma, x_stride, gathered, slots_per_row)
    w = Weights(
        matrices,
        codes_tma,
        scales_tma,
        zeros_tma,
        N,
        K,
        scale_matrix_stride,
        scale_row_stride,
        scale_group_stride,
    )
    out = Results(out_values, out_scales, out_tma, M, act_params, weighted, has_bias != 0, ungated)
    COLUMNS: tl.constexpr = V.block_n // 2 if V.gated else V.block_n
    columns = (N + COLUMNS - 1) // COLUMNS

    if V.persistent and metadata is not None:
        pdl_wait(launch_dependents)
        tiles = tl.load(metadata.schedule)
        for index in tl.range(tl.program_id(0), tiles * columns, tl.num_programs(0), flatten=True):
            tile, column = locate(index, tiles, columns, group_size_m)
            matrix, first, count = read_entry(metadata.schedule, tile)
            _run_tile(
                x, w, metadata, out, WorkTile(matrix, first, count, column * COLUMNS), steps, V.block_m, V
            )
    else:
        tile, column = locate(tl.program_id(0), tl.num_programs(0) // columns, columns, group_size_m)
        if metadata is None:
            matrix, first, count = tile * 0, tile * V.block_m, M - tile * V.block_m
        else:
            if metadata_is_ready == 0:  # else the schedule is read while the previous kernel runs
                pdl_wait(launch_dependents)
            entry, skipped = tile // tiles_per_entry, tile % tiles_per_entry * V.block_m
            matrix, first, count = read_entry(metadata.schedule, entry)
            first, count = first + skipped, tl.where(entry < tl.load(metadata.schedule), count - skipped, 0)
            if V.layout_width > 0 and not V.gated and matrices.matrix_of_expert is None:  # noqa: SIM102 (constexpr)
                if (l2_prefetch > 0) & (count > 0):
                    k = tl.program_id(1) * steps * V.block_k
                    prefetch_weights(w, WorkTile(matrix, first, count, column * COLUMNS), k, l2_prefetch, V)
        pdl_wait(launch_dependents)
        if matrices.matrix_of_expert is not None:
            matrix = tl.load(matrices.matrix_of_expert + matrix, mask=count > 0, other=-1)
            count = tl.where(matrix < 0, 0, count)
        if count > 0:
            work = WorkTile(matrix, first, tl.minimum(count, V.block_m), column * COLUMNS)
            if V.tail and count <= V.block_m // 2:
                x_tail = Inputs(values, scales, x_tail_tma, x_stride, gathered, slots_per_row)
                out_tail = Results(
                    out_values, out_scales, None, M, act_params, weighted, has_bias != 0, ungated
                )
                _run_tile(x_tail, w, metadata, out_tail, work, steps, V.block_m // 2, V)
            else:
                _run_tile(x, w, metadata, out, work, steps, V.block_m, V)
