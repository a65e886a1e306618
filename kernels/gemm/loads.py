"""Loads the operands of one K step: by TMA if there is a descriptor, and else by pointers."""

import triton
import triton.language as tl

from moehunt.kernels.gemm.arguments import Inputs, Weights, WorkTile
from moehunt.kernels.hopper import prefetch_l2


@triton.jit
def load_inputs(
    x: Inputs, work: WorkTile, row: tl.tensor, live: tl.tensor, k: tl.tensor, K: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """x[BLOCK_M, BLOCK_K] from column k, with zeros past K."""
    if x.tma is not None:
        inputs = x.tma.load([work.first, k])
    else:
        column = tl.arange(0, V.block_k)[None, :]
        inside = live[:, None]
        if not V.even:
            inside &= column < K - k
        inputs = tl.load(x.data + (row * x.stride)[:, None] + column + k, mask=inside, other=0.0)
    return inputs


@triton.jit
def matrix_rows(w: Weights, V: tl.constexpr) -> tl.tensor:
    return 2 * w.N if V.gated else w.N


@triton.jit
def weight_row(w: Weights, work: WorkTile, lane: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The weight row of a lane in [0, block_n). Clamped to the last row, so that loads need no mask."""
    HALF: tl.constexpr = V.block_n // 2
    row = work.column + (lane % HALF if V.gated else lane)
    if not V.even:
        row = tl.minimum(row, w.N - 1)
    return row + lane // HALF * w.N if V.gated else row


@triton.jit
def scale_row(row: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return row // V.group_n if V.group_n else row * 0


@triton.jit
def load_codes(w: Weights, work: WorkTile, k: tl.tensor, FIRST: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """The packed weights of `block_k` columns from k: for the whole tile, or the half from lane FIRST."""
    ROWS: tl.constexpr = V.block_n // 2 if V.two_dots else V.block_n
    WIDTH: tl.constexpr = V.block_k // V.pack_factor
    if V.layout_width:
        stride = V.layout_width
        layout_blocks = (w.K + V.layout_width * V.pack_factor - 1) // (V.layout_width * V.pack_factor)
        layout_block = (k.to(tl.uint32) // (V.layout_width * V.pack_factor)).to(tl.int32)
        offset = (
            ((k.to(tl.uint32) // V.block_k).to(tl.int32) & (V.layout_width // WIDTH - 1)) * WIDTH
            if WIDTH < V.layout_width
            else 0
        )
    else:
        stride, layout_blocks, layout_block, offset = w.K, 1, 0, k
    if w.codes_tma is not None:
        half: tl.constexpr = 1 if FIRST and V.gated else 0
        first_row = work.column if V.gated else work.column + FIRST
        codes = w.codes_tma.load([work.matrix * layout_blocks + layout_block, half, first_row, offset])
        if codes.shape[0] > 1:
            codes = codes.permute(1, 2, 0, 3)
        codes = codes.reshape(ROWS, WIDTH)
    else:
        rows, column = matrix_rows(w, V), tl.arange(0, WIDTH)
        within = column
        if V.layout_width and V.layout_width < WIDTH:
            LAYOUT_WIDTH: tl.constexpr = V.layout_width
            within = column // V.layout_width * rows * V.layout_width + column % V.layout_width
            within = tl.max_contiguous(tl.multiple_of(within, LAYOUT_WIDTH), LAYOUT_WIDTH)
        row = weight_row(w, work, FIRST + tl.arange(0, ROWS), V)
        block = work.matrix.to(tl.int64) * layout_blocks + layout_block
        start = w.stored.codes + block * rows * stride + offset
        at = start + ((row if V.layout_width else row.to(tl.int64)) * stride)[:, None] + within[None, :]
        if V.even:
            codes = tl.load(at)
        else:
            codes = tl.load(
                at, mask=(column < layout_blocks * stride - k // V.pack_factor)[None, :], other=0.0
            )
    return codes


@triton.jit
def prefetch_weights(
    w: Weights, work: WorkTile, k: tl.tensor, l2_prefetch: tl.tensor, V: tl.constexpr
) -> None:
    """Prefetch into L2 the tile's first `l2_prefetch` layout blocks from column k. Ungated matrices only."""
    layout_blocks = (w.K + V.layout_width * V.pack_factor - 1) // (V.layout_width * V.pack_factor)
    first = k // (V.layout_width * V.pack_factor)
    ROW_BYTES: tl.constexpr = V.layout_width * w.stored.codes.dtype.element_ty.primitive_bitwidth // 8
    size = tl.minimum(w.N - work.column, V.block_n) * ROW_BYTES
    for layout_block in range(first, tl.minimum(first + l2_prefetch, layout_blocks)):
        row = (work.matrix.to(tl.int64) * layout_blocks + layout_block) * w.N + work.column
        prefetch_l2(w.stored.codes + row * V.layout_width, size)


@triton.jit
def _unpacked(words: tl.tensor, k: tl.tensor, DTYPE: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """Extract from packed int32 words the scales or zero points of the K step at column k."""
    SCALES_PER_STEP: tl.constexpr = V.block_k // V.scale_width
    BITS: tl.constexpr = 32 // V.scales_per_word
    if SCALES_PER_STEP < V.scales_per_word:
        words >>= (k.to(tl.uint32) // V.group_k % V.scales_per_word * BITS).to(tl.int32)
    if SCALES_PER_STEP == 1:
        fields = words
    elif SCALES_PER_STEP == 2 or V.scales_per_word == 2:
        fields = tl.join(words, words >> BITS)
    else:
        fields = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24))
    fields = fields.reshape(V.block_n, SCALES_PER_STEP)
    return fields.to(tl.uint8) if V.scales_per_word == 4 else fields.to(tl.int16).to(DTYPE, bitcast=True)


@triton.jit
def load_groups(
    values: tl.tensor,
    tma: tl.tensor_descriptor | None,
    w: Weights,
    work: WorkTile,
    k: tl.tensor,
    DTYPE: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """Group scales or zero points as [block_n, block_k / scale_width], for the K step at column k."""
    WORD_K: tl.constexpr = V.group_k * V.scales_per_word
    ELEMENTS: tl.constexpr = (V.block_k // V.scale_width + V.scales_per_word - 1) // V.scales_per_word
    if tma is not None:
        first = work.matrix * ((w.K + WORD_K - 1) // WORD_K) + (k.to(tl.uint32) // WORD_K).to(tl.int32)
        loaded = tma.load([first, 0, work.column]).reshape(ELEMENTS, V.block_n).T
    else:
        matrix = work.matrix.to(tl.int64)
        column = k + tl.arange(0, ELEMENTS) * (V.scale_width * V.scales_per_word)
        if not V.even:
            column = tl.minimum(column, w.K - 1)
        if w.stored.group_index is not None:
            group = tl.load(w.stored.group_index + matrix * w.K + column)
        else:
            group = (column.to(tl.uint32) // WORD_K).to(tl.int32) if WORD_K else column * 0
        row = scale_row(weight_row(w, work, tl.arange(0, V.block_n), V), V)
        start = values + matrix * w.scale_matrix_stride + row * w.scale_row_stride
        loaded = tl.load(start[:, None] + (group * w.scale_group_stride)[None, :])
    if V.scales_per_word > 1:
        loaded = _unpacked(loaded, k, DTYPE, V)
    return loaded


@triton.jit
def load_block_scale(w: Weights, work: WorkTile, k: tl.tensor, lane: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The weight scale of one or more lanes, when all columns of the K step share it."""
    group = k // V.group_k if V.group_k else 0
    start = w.stored.group_scales + work.matrix.to(tl.int64) * w.scale_matrix_stride
    return tl.load(
        start + scale_row(weight_row(w, work, lane, V), V) * w.scale_row_stride + group * w.scale_group_stride
    )
