"""The loading warps: they fill the ring of stages, for one tile after another."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from moehunt.kernels.gemm.arguments import WorkTile
from moehunt.kernels.gemm.kernel import locate
from moehunt.kernels.gemm.specialized.pipeline import HALF, Ring, announce, cp_async, stage_of, tma_load
from moehunt.kernels.routing.metadata import read_entry


class Schedule(NamedTuple):
    entries: gl.tensor
    tiles: gl.tensor  # along M
    columns: gl.tensor  # tiles along N
    group_size_m: gl.tensor
    steps: gl.tensor  # along K
    counter: gl.tensor  # its index in the schedule's header, or 0 to deal the tiles out in turn


class Inputs(NamedTuple):
    data: gl.tensor
    scales: gl.tensor | None
    tma: tuple[tma.tensor_descriptor, ...]  # one for each of `Ring.inputs`; without any, rows are gathered
    stride: gl.tensor
    slot_of_row: gl.tensor
    slots_per_row: gl.tensor


class Weights(NamedTuple):
    """`tma` sees all matrices as one list of rows. A K step moves down (if blocked) or to the right."""

    tma: tma.tensor_descriptor
    rows_per_matrix: gl.tensor
    rows_per_step: gl.tensor
    columns_per_step: gl.tensor
    half_offset: gl.tensor  # the rows between the halves of a tile
    group_scales: gl.tensor | None
    zeros: gl.tensor | None
    scale_matrix_stride: gl.tensor
    scale_row_stride: gl.tensor
    scale_group_stride: gl.tensor


@gluon.jit
def _work_at(schedule: Schedule, index: gl.tensor, V: gl.constexpr) -> WorkTile:
    """The tile of this index. Past the end it is the last one, so that a loop can read one tile ahead."""
    index = gl.minimum(index, schedule.tiles * schedule.columns - 1)
    tile, column = locate(index, schedule.tiles, schedule.columns, schedule.group_size_m)
    matrix, first, count = read_entry(schedule.entries, tile)
    return WorkTile(matrix, first, count, column * (HALF if V.gated else 2 * HALF))


@gluon.jit
def _rows_of(x: Inputs, work: WorkTile, index: gl.tensor) -> gl.tensor:
    """The row of x for each index in the tile. The tile's last row fills the rest."""
    row = work.first + gl.minimum(index, work.count - 1)
    if len(x.tma) == 0:
        row = (gl.load(x.slot_of_row + row).to(gl.uint32) // x.slots_per_row.to(gl.uint32)).to(gl.int32)
    return row


@gluon.jit
def _copy_weight_scales(
    ring: Ring, w: Weights, work: WorkTile, step: gl.tensor, stage: gl.tensor, V: gl.constexpr
) -> None:
    """Of FP8 blocks, the scale of each half. Of 4-bit weights, a word of scales for each row."""
    LANES: gl.constexpr = ring.w_scales[0].shape[1]
    lane = gl.arange(0, LANES, gl.BlockedLayout([1], [32], [4], [0]))
    if V.loop == "4bit":
        group = step * V.block_k // (V.group_k * V.scales_per_word)
        row = work.column + lane // HALF * w.half_offset + lane % HALF
    else:
        group, row = step, (work.column + lane % 2 * w.half_offset) // HALF
    first = work.matrix.to(gl.int64) * w.scale_matrix_stride + group * w.scale_group_stride
    within = row * w.scale_row_stride
    cp_async(ring.w_scales[0].index(stage), w.group_scales + first + within)
    if w.zeros is not None:
        cp_async(ring.w_scales[1].index(stage), w.zeros + first + within)


@gluon.jit
def _gather(
    buffer: gl.shared_memory_descriptor, first: gl.tensor, offsets: gl.tensor, count: gl.tensor
) -> None:
    """Copy `count` rows, which start `offsets` vectors after `first`."""
    LAYOUT: gl.constexpr = offsets.type.layout.parent
    column = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, LAYOUT))
    source = first + column[None, :] + offsets.to(gl.int64)[:, None] * LAYOUT.size_per_thread[1]
    cp_async(buffer, source, (gl.arange(0, buffer.shape[0], offsets.type.layout) < count)[:, None])


@gluon.jit
def _load_tile(
    ring: Ring, x: Inputs, w: Weights, work: WorkTile, start: gl.tensor, steps: gl.tensor, V: gl.constexpr
) -> None:
    X_BYTES: gl.constexpr = x.data.dtype.element_ty.primitive_bitwidth // 8
    VECTOR: gl.constexpr = 16 // X_BYTES
    GATHER: gl.constexpr = gl.BlockedLayout([1, VECTOR], [4, 8], [gl.num_warps(), 1], [1, 0])
    offsets: gl.tuple = ()
    scale_offsets: gl.tuple = ()
    for part in gl.static_range(len(ring.inputs)):
        if len(x.tma) == 0:
            index = part * V.main_rows + gl.arange(0, ring.inputs[part].shape[1], gl.SliceLayout(1, GATHER))
            offsets += (_rows_of(x, work, index) * (x.stride // VECTOR),)
        if x.scales is not None:
            index = gl.arange(0, ring.inputs[part].shape[1], gl.BlockedLayout([1], [32], [4], [0]))
            groups = steps if V.loop == "8bit_block" else 1
            scale_offsets += (_rows_of(x, work, part * V.main_rows + index) * groups,)

    for step in range(steps):
        stage, phase = stage_of(start + step, V)
        full = ring.full.index(stage)
        mbarrier.wait(ring.empty.index(stage), phase ^ 1)
        if step == 0:
            announce(ring, stage, work)
        if len(x.tma) == 2:
            if work.count > V.main_rows:
                mbarrier.expect(full, w.tma.block_type.nbytes + V.block_m * V.block_k * X_BYTES)
            else:
                mbarrier.expect(full, w.tma.block_type.nbytes + V.main_rows * V.block_k * X_BYTES)
        else:
            mbarrier.expect(full, w.tma.block_type.nbytes + len(x.tma) * V.main_rows * V.block_k * X_BYTES)
        row = work.matrix * w.rows_per_matrix + step * w.rows_per_step + work.column
        tma_load(w.tma, [0, row, step * w.columns_per_step], full, ring.weights.index(stage))
        for part in gl.static_range(len(ring.inputs)):
            skipped, k = part * V.main_rows, step * V.block_k
            if work.count > skipped:
                if len(x.tma) > 0:
                    tma_load(x.tma[part], [work.first + skipped, k], full, ring.inputs[part].index(stage))
                else:
                    _gather(ring.inputs[part].index(stage), x.data + k, offsets[part], work.count - skipped)
            if x.scales is not None:
                if V.loop == "8bit_block":
                    cp_async(ring.x_scales[part].index(stage), x.scales + step + scale_offsets[part])
                elif step == steps - 1:
                    cp_async(ring.x_scales[part].index(stage), x.scales + scale_offsets[part])
        if w.group_scales is not None:
            _copy_weight_scales(ring, w, work, step, stage, V)
        if gl.num_warps() > 1:
            async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def load(ring: Ring, schedule: Schedule, x: Inputs, w: Weights, V: gl.constexpr) -> None:
    """With a counter, tiles that share an operand start at about the same time, and so find it in L2."""
    index, start = gl.program_id(0), 0
    work = _work_at(schedule, index, V)
    while index < schedule.tiles * schedule.columns:
        index += gl.num_programs(0)
        following = _work_at(schedule, index, V)
        _load_tile(ring, x, w, work, start, schedule.steps, V)
        if schedule.counter != 0:
            index = gl.num_programs(0) + gl.atomic_add(schedule.entries + schedule.counter, 1, sem="relaxed")
            following = _work_at(schedule, index, V)
        work, start = following, start + schedule.steps
    stage, phase = stage_of(start, V)  # a tile without rows ends the math warps
    mbarrier.wait(ring.empty.index(stage), phase ^ 1)
    announce(ring, stage, WorkTile(0, 0, 0, 0))
    mbarrier.arrive(ring.full.index(stage))
    if gl.num_warps() > 1:
        async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)
