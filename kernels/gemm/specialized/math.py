"""The two math warpgroups. Neither waits for the other, so one can scale or dequantize during its wgmma."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from moehunt.kernels.gemm.arguments import WorkTile
from moehunt.kernels.gemm.decode import in_column_order
from moehunt.kernels.gemm.int4x2 import dequantize_int4x2, undo_gain
from moehunt.kernels.gemm.specialized.epilogue import Results, epilogue, halves
from moehunt.kernels.gemm.specialized.pipeline import (
    HALF,
    WGMMA_ROWS,
    Ring,
    next_work,
    release,
    scalars,
    stage_of,
    wait_until_loaded,
)


class ChannelScales(NamedTuple):
    data: gl.tensor | None  # [matrices, rows / group_n]
    per_matrix: gl.tensor
    half_offset: gl.tensor  # the scales between the halves of a tile


@gluon.constexpr_function
def _accumulator_layout(columns: int, dtype: gl.dtype) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // dtype.primitive_bitwidth])


@gluon.constexpr_function
def _operand_layout(accumulator: gl.NVMMADistributedLayout, dtype: gl.dtype) -> gl.DotOperandLayout:
    """Of wgmma's first operand, if it is in registers."""
    return gl.DotOperandLayout(0, accumulator, 32 // dtype.primitive_bitwidth)


@gluon.jit
def _zeros(COLUMNS: gl.constexpr, ring: Ring) -> gl.tensor:
    return gl.zeros([WGMMA_ROWS, COLUMNS], gl.float32, _accumulator_layout(COLUMNS, ring.inputs[0].dtype))


@gluon.jit
def _weights(ring: Ring, stage: gl.tensor) -> gl.shared_memory_descriptor:
    return ring.weights.index(stage).reshape([2 * HALF, ring.weights.shape[3]])


@gluon.jit
def _channel_scales(scales: ChannelScales, work: WorkTile, lane: gl.tensor, V: gl.constexpr) -> gl.tensor:
    if V.per_channel:  # the divisions tell the compiler that pairs are aligned
        matrix = scales.data + work.matrix.to(gl.int64) * (scales.per_matrix // HALF * HALF)
        at = (
            matrix
            + work.column // HALF * HALF
            + lane // HALF * (scales.half_offset // HALF * HALF)
            + lane % HALF
        )
    else:
        at = scales.data + work.matrix * scales.per_matrix + lane // HALF * scales.half_offset
    return gl.load(at)


@gluon.jit
def _rows_first(
    ring: Ring,
    scales: ChannelScales,
    work: WorkTile,
    start: gl.tensor,
    steps: gl.tensor,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    """This warpgroup's 64 rows of x times all the weights."""
    acc = _zeros(2 * HALF, ring)
    if scales.data is not None:
        w_scale = _channel_scales(scales, work, gl.arange(0, 2 * HALF, gl.SliceLayout(0, acc.type.layout)), V)
    for step in range(steps):
        stage = wait_until_loaded(ring, start + step, V)
        x = ring.inputs[0].index(stage).slice(GROUP * WGMMA_ROWS, WGMMA_ROWS)
        issued = warpgroup_mma(x, _weights(ring, stage).permute([1, 0]), acc, is_async=True)
        acc = warpgroup_mma_wait(1, [issued])
        release(ring, start + step - 1, V, step > 0)
    last = start + steps - 1
    if V.loop == "8bit":
        x_scales = ring.x_scales[0].index(stage_of(last, V)[0]).slice(GROUP * WGMMA_ROWS, WGMMA_ROWS)
        x_scale = x_scales.load(gl.SliceLayout(1, acc.type.layout))
    acc = warpgroup_mma_wait(0, [acc])
    release(ring, last, V)
    if V.loop == "8bit":
        acc = acc * x_scale[:, None] * w_scale[None, :]
    return halves(acc, 1)


@gluon.jit
def _block_scaled(
    ring: Ring, start: gl.tensor, steps: gl.tensor, GROUP: gl.constexpr, V: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """As `_rows_first`, with scales for each step. The halves take turns in one temporary accumulator."""
    lower, upper, product = _zeros(HALF, ring), _zeros(HALF, ring), _zeros(HALF, ring)
    for step in range(steps):
        stage = wait_until_loaded(ring, start + step, V)
        x, w = ring.inputs[0].index(stage).slice(GROUP * WGMMA_ROWS, WGMMA_ROWS), _weights(ring, stage)
        issued = warpgroup_mma(x, w.slice(0, HALF).permute([1, 0]), product, use_acc=False, is_async=True)
        x_scales = ring.x_scales[0].index(stage).slice(GROUP * WGMMA_ROWS, WGMMA_ROWS)
        x_scale = x_scales.load(gl.SliceLayout(1, lower.type.layout))
        lower_scale, upper_scale = scalars(ring.w_scales[0].index(stage))
        product = warpgroup_mma_wait(0, [issued])
        lower = _pinned(lower + product * (x_scale * lower_scale)[:, None])
        issued = warpgroup_mma(x, w.slice(HALF, HALF).permute([1, 0]), product, use_acc=False, is_async=True)
        product = warpgroup_mma_wait(0, [issued])
        release(ring, start + step, V)
        upper += product * (x_scale * upper_scale)[:, None]
    return lower, upper


@gluon.jit
def _pinned(acc: gl.tensor) -> gl.tensor:
    """Keeps the compiler from moving its sum below the next wgmma, which would take a fourth accumulator."""
    return gl.inline_asm_elementwise("", "=f,0", [acc], gl.float32, is_pure=False, pack=1)


@gluon.jit
def _as_operand(a: gl.tensor, b: gl.tensor, c: gl.tensor, d: gl.tensor) -> gl.tensor:
    """`in_column_order`, with the registers in wgmma's order, so that packed instructions pair neighbors."""
    return gl.convert_layout(in_column_order(a, b, c, d), a.type.layout, assert_trivial=True)


@gluon.jit
def _group_values(
    words: gl.shared_memory_descriptor, like: gl.tensor, step: gl.tensor, DTYPE: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    """Each weight's scale or zero point, from one word for each row."""
    BITS: gl.constexpr = 32 // V.scales_per_word
    group = step.to(gl.uint32) * V.block_k // V.group_k
    if V.group_k < V.block_k:
        group += gl.arange(0, V.block_k, gl.SliceLayout(0, like.type.layout))[None, :] // V.group_k
    word = words.load(gl.SliceLayout(1, like.type.layout))[:, None]
    fields = word >> (group % V.scales_per_word * BITS).to(gl.int32)
    if BITS == 8:
        fields = fields.to(gl.uint8)
    elif BITS == 16:
        fields = fields.to(gl.int16).to(DTYPE, bitcast=True)
    return gl.broadcast(fields, like)[0]


@gluon.jit
def _first_operand(
    ring: Ring, stage: gl.tensor, step: gl.tensor, FIRST: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    """64 rows of weights from row FIRST of the tile, in registers, and dequantized if they have 4 bits."""
    DTYPE: gl.constexpr = ring.inputs[0].dtype
    weights = _weights(ring, stage).slice(FIRST, WGMMA_ROWS).load(_operand_layout(LAYOUT, DTYPE))
    if V.loop == "4bit":
        like = _as_operand(weights, weights, weights, weights)
        scales = _group_values(ring.w_scales[0].index(stage).slice(FIRST, WGMMA_ROWS), like, step, DTYPE, V)
        zeros = None
        if len(ring.w_scales) == 2:
            zeros = _group_values(
                ring.w_scales[1].index(stage).slice(FIRST, WGMMA_ROWS), like, step, DTYPE, V
            )
        weights = dequantize_int4x2(
            weights, scales, zeros, gl.constexpr(V.codes), gl.constexpr(V.scales), DTYPE, _as_operand
        )
    return weights


@gluon.jit
def _rows_of(
    buffers: gl.tuple,
    stage: gl.tensor,
    FIRST: gl.constexpr,
    ROWS: gl.constexpr,
    V: gl.constexpr,
) -> gl.shared_memory_descriptor:
    return buffers[FIRST // V.main_rows].index(stage).slice(FIRST % V.main_rows, ROWS)


@gluon.jit
def _issue(
    ring: Ring, stage: gl.tensor, step: gl.tensor, accs: gl.tuple, FIRST: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """Start the wgmmas of 64 weight rows with all rows of x."""
    weights = _first_operand(ring, stage, step, FIRST, gl.constexpr(accs[0].type.layout), V)
    issued: gl.tuple = ()
    for part in gl.static_range(len(accs)):
        x = _rows_of(ring.inputs, stage, part * accs[0].shape[1], accs[part].shape[1], V)
        operand = gl.convert_layout(
            weights, _operand_layout(accs[part].type.layout, x.dtype), assert_trivial=True
        )
        issued += (warpgroup_mma(operand, x.permute([1, 0]), accs[part], is_async=True),)
    return issued


@gluon.jit
def _wait(issued: gl.tuple) -> gl.tuple:
    done = warpgroup_mma_wait(0, issued)
    accs: gl.tuple = ()
    for part in gl.static_range(len(issued)):
        accs += (done if len(issued) == 1 else done[part],)
    return accs


@gluon.constexpr_function
def _parts(rows: int) -> tuple[int, ...]:
    """`rows` as a sum of powers of two, the largest first."""
    return tuple(1 << bit for bit in reversed(range(rows.bit_length())) if rows >> bit & 1)


@gluon.jit
def _weights_first(
    ring: Ring,
    scales: ChannelScales,
    out: Results,
    buffers: gl.shared_memory_descriptor,
    work: WorkTile,
    start: gl.tensor,
    steps: gl.tensor,
    ROWS: gl.constexpr,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> None:
    """This warpgroup's 64 weight rows of each half times ROWS rows of x, which are wgmma's N."""
    PARTS: gl.constexpr = _parts(ROWS)
    FIRST: gl.constexpr = GROUP * WGMMA_ROWS
    lower: gl.tuple = ()
    for part in gl.static_range(len(PARTS)):
        lower += (_zeros(PARTS[part], ring),)
    upper = lower
    if scales.data is not None:
        lane = FIRST + gl.arange(0, WGMMA_ROWS, gl.SliceLayout(1, lower[0].type.layout))
        w_scales = _channel_scales(scales, work, lane, V), _channel_scales(scales, work, HALF + lane, V)
    last = start + steps - 1
    for step in range(steps):
        stage = wait_until_loaded(ring, start + step, V)
        first = _issue(ring, stage, step, lower, FIRST, V)
        if V.loop == "4bit" and ROWS > 128:  # the registers hold only one half's weights
            first = _wait(first)
        second = _issue(ring, stage, step, upper, HALF + FIRST, V)
        both = _wait(first + second)
        lower, upper = both[: len(PARTS)], both[len(PARTS) :]
        # The last stage also holds the scales of 8-bit rows.
        release(ring, start + step, V, step < steps - 1 if V.loop == "8bit" else True)
    both = lower + upper
    scaled: gl.tuple = ()
    for index in gl.static_range(len(both)):
        y = both[index]
        if V.loop == "8bit":
            x_scales = _rows_of(
                ring.x_scales, stage_of(last, V)[0], index % len(PARTS) * PARTS[0], y.shape[1], V
            )
            y *= x_scales.load(gl.SliceLayout(0, y.type.layout))[None, :]
        if V.loop == "4bit":
            y = undo_gain(y, len(ring.w_scales) == 1, gl.constexpr(V.codes), ring.inputs[0].dtype)
        if scales.data is not None:
            w_scale = w_scales[index // len(PARTS)]
            y *= gl.convert_layout(w_scale, gl.SliceLayout(1, y.type.layout), assert_trivial=True)[:, None]
        scaled += (y.permute(1, 0),)
    if V.loop == "8bit":
        release(ring, last, V)
    share = WorkTile(work.matrix, work.first, work.count, work.column + FIRST)
    epilogue(scaled[: len(PARTS)], scaled[len(PARTS) :], out, buffers, share, V)


@gluon.jit
def multiply(
    ring: Ring,
    steps: gl.tensor,
    scales: ChannelScales,
    out: Results,
    buffers: gl.shared_memory_descriptor,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> None:
    """Warpgroup GROUP's share of each of the program's tiles."""
    start = 0
    gl.assume(steps > 0)  # or ptxas may serialize every wgmma
    work = next_work(ring, start, V)
    while work.count > 0:
        if V.swap_ab:
            for size in gl.static_range(1, V.block_m // V.row_step + 1):
                if (work.count + V.row_step - 1) // V.row_step == size:
                    _weights_first(
                        ring, scales, out, buffers, work, start, steps, size * V.row_step, GROUP, V
                    )
        elif work.count > GROUP * WGMMA_ROWS:
            if V.loop == "8bit_block":
                lower, upper = _block_scaled(ring, start, steps, GROUP, V)
            else:
                lower, upper = _rows_first(ring, scales, work, start, steps, GROUP, V)
            skipped = GROUP * WGMMA_ROWS
            share = WorkTile(work.matrix, work.first + skipped, work.count - skipped, work.column)
            epilogue((lower,), (upper,), out, buffers, share, V)
        else:
            for step in range(steps):
                wait_until_loaded(ring, start + step, V)
                release(ring, start + step, V)
        start += steps
        work = next_work(ring, start, V)
    tma.store_wait(0)
