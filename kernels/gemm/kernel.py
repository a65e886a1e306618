"""The kernel: which program takes which tile."""

import triton
import triton.language as tl

from moehunt.kernels.activation import Curve
from moehunt.kernels.gemm.arguments import Inputs, Matrices, Results, Slots, Weights, Work
from moehunt.kernels.gemm.epilogue import finish
from moehunt.kernels.gemm.loads import fetch_ahead
from moehunt.kernels.gemm.product import product
from moehunt.kernels.hopper import await_inputs
from moehunt.kernels.launch import kernel
from moehunt.kernels.routing.metadata import read_entry


@triton.jit
def _locate(
    index: tl.tensor, tiles: tl.tensor, columns: tl.tensor, sweep: int
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of places and one of columns. `sweep` tiles pass over the weights together, through L2."""
    first = index // (sweep * columns) * sweep
    together = tl.minimum(tiles - first, sweep)
    rest = index - first * columns
    return first + rest % together, rest // together


@triton.jit
def _run_tile(
    x: Inputs,
    w: Weights,
    plan: Slots | None,
    out: Results,
    work: Work,
    steps: int,
    BM: tl.constexpr,
    V: tl.constexpr,
) -> None:
    live = tl.arange(0, BM) < work.count
    row = work.first + tl.arange(0, BM)
    if plan is not None and x.tma is None:
        slot = tl.load(plan.order + row, mask=live & (x.gathered != 0), other=0)
        row = tl.where(x.gathered != 0, slot, row) // x.slots_per_row
    finish(product(x, w, work, row.to(tl.int64), live, steps, V), w, plan, out, work, live, V)


@kernel
def gemm(
    values: tl.tensor,
    scales: tl.tensor | None,
    matrices: Matrices,
    plan: Slots | None,
    out_values: tl.tensor,
    out_scales: tl.tensor | None,
    curve: Curve,
    # descriptors, each for what would else go by pointers
    x_tma: tl.tensor_descriptor | None,
    x_tail_tma: tl.tensor_descriptor | None,
    codes_tma: tl.tensor_descriptor | None,
    scales_tma: tl.tensor_descriptor | None,
    zeros_tma: tl.tensor_descriptor | None,
    out_tma: tl.tensor_descriptor | None,
    # sizes
    places: int,
    N: int,
    K: int,
    steps: int,
    x_stride: int,
    slots_per_row: int,
    scale_matrix_stride: int,
    scale_row_stride: int,
    scale_group_stride: int,
    tiles_per_entry: int,
    sweep: int,
    ahead: int,
    # options
    gathered: int,
    plan_is_old: int,
    hand_on: int,
    weighted: int,
    has_bias: int,
    squared: int,
    V: tl.constexpr,
) -> None:
    """out[place] = act(weight * W[expert] x + bias), for the expert, weight and x of the place's slot.

    With `scales`, x and W are 8-bit codes and the scales multiply their product. Without, W is dequantized
    to x's dtype. Without a plan every row belongs to the one expert. The grid's second axis cuts K into
    parts of `steps` steps, whose results lie one after the other.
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
    out = Results(out_values, out_scales, out_tma, places, curve, weighted, has_bias != 0, squared)
    COLUMNS: tl.constexpr = V.weight_rows // 2 if V.gated else V.weight_rows
    columns = (N + COLUMNS - 1) // COLUMNS

    if V.persistent and plan is not None:
        await_inputs(hand_on)
        tiles = tl.load(plan.table)
        for index in tl.range(tl.program_id(0), tiles * columns, tl.num_programs(0), flatten=True):
            tile, column = _locate(index, tiles, columns, sweep)
            matrix, first, count = read_entry(plan.table, tile)
            _run_tile(x, w, plan, out, Work(matrix, first, count, column * COLUMNS), steps, V.slots, V)
    else:
        tile, column = _locate(tl.program_id(0), tl.num_programs(0) // columns, columns, sweep)
        if plan is None:
            matrix, first, count = tile * 0, tile * V.slots, places - tile * V.slots
        else:
            if plan_is_old == 0:  # else the tile is looked up while the previous kernel still runs
                await_inputs(hand_on)
            entry, skipped = tile // tiles_per_entry, tile % tiles_per_entry * V.slots
            matrix, first, count = read_entry(plan.table, entry)
            first, count = first + skipped, tl.where(entry < tl.load(plan.table), count - skipped, 0)
            if V.panel > 0 and not V.gated and matrices.members is None:  # noqa: SIM102 (at compile time)
                if (ahead > 0) & (count > 0):
                    k = tl.program_id(1) * steps * V.depth
                    fetch_ahead(w, Work(matrix, first, count, column * COLUMNS), k, ahead, V)
        await_inputs(hand_on)
        if matrices.members is not None:
            matrix = tl.load(matrices.members + matrix, mask=count > 0, other=-1)
            count = tl.where(matrix < 0, 0, count)
        if count > 0:
            work = Work(matrix, first, tl.minimum(count, V.slots), column * COLUMNS)
            if V.tail and count <= V.slots // 2:
                x_tail = Inputs(values, scales, x_tail_tma, x_stride, gathered, slots_per_row)
                out_tail = Results(
                    out_values, out_scales, None, places, curve, weighted, has_bias != 0, squared
                )
                _run_tile(x_tail, w, plan, out_tail, work, steps, V.slots // 2, V)
            else:
                _run_tile(x, w, plan, out, work, steps, V.slots, V)
