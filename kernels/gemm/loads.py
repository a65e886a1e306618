"""One step's operands: by Hopper's copy engine where there is a descriptor, and else by pointers."""

import triton
import triton.language as tl

from moehunt.kernels.gemm.arguments import Inputs, Weights, Work
from moehunt.kernels.hopper import fetch_into_l2


@triton.jit
def load_inputs(
    x: Inputs, work: Work, row: tl.tensor, live: tl.tensor, k: tl.tensor, K: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """[slots, depth] from column k, and 0 past K."""
    if x.tma is not None:
        inputs = x.tma.load([work.first, k])
    else:
        column = tl.arange(0, V.depth)[None, :]
        inside = live[:, None]
        if not V.even:
            inside &= column < K - k
        inputs = tl.load(x.data + (row * x.stride)[:, None] + column + k, mask=inside, other=0.0)
    return inputs


@triton.jit
def matrix_rows(w: Weights, V: tl.constexpr) -> tl.tensor:
    return 2 * w.N if V.gated else w.N


@triton.jit
def weight_row(w: Weights, work: Work, lane: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The matrix's row for a lane of the tile. Past the end it is the last, which spares loads a mask."""
    HALF: tl.constexpr = V.weight_rows // 2
    row = work.column + (lane % HALF if V.gated else lane)
    if not V.even:
        row = tl.minimum(row, w.N - 1)
    return row + lane // HALF * w.N if V.gated else row


@triton.jit
def scale_row(row: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return row // V.row_span if V.row_span else row * 0


@triton.jit
def load_codes(w: Weights, work: Work, k: tl.tensor, FIRST: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """The stored elements for `depth` columns from k: of the whole tile, or of the half at lane FIRST."""
    ROWS: tl.constexpr = V.weight_rows // 2 if V.twice else V.weight_rows
    WIDTH: tl.constexpr = V.depth // V.pack
    if V.panel:
        stride = V.panel
        panels = (w.K + V.panel * V.pack - 1) // (V.panel * V.pack)
        panel = (k.to(tl.uint32) // (V.panel * V.pack)).to(tl.int32)
        offset = (
            ((k.to(tl.uint32) // V.depth).to(tl.int32) & (V.panel // WIDTH - 1)) * WIDTH
            if WIDTH < V.panel
            else 0
        )
    else:
        stride, panels, panel, offset = w.K, 1, 0, k
    if w.codes_tma is not None:
        half: tl.constexpr = 1 if FIRST and V.gated else 0
        first_row = work.column if V.gated else work.column + FIRST
        codes = w.codes_tma.load([work.matrix * panels + panel, half, first_row, offset])
        if codes.shape[0] > 1:
            codes = codes.permute(1, 2, 0, 3)
        codes = codes.reshape(ROWS, WIDTH)
    else:
        rows, column = matrix_rows(w, V), tl.arange(0, WIDTH)
        within = column
        if V.panel and V.panel < WIDTH:
            PANEL: tl.constexpr = V.panel
            within = column // V.panel * rows * V.panel + column % V.panel
            within = tl.max_contiguous(tl.multiple_of(within, PANEL), PANEL)
        row = weight_row(w, work, FIRST + tl.arange(0, ROWS), V)
        start = w.stored.codes + (work.matrix.to(tl.int64) * panels + panel) * rows * stride + offset
        at = start + ((row if V.panel else row.to(tl.int64)) * stride)[:, None] + within[None, :]
        if V.even:
            codes = tl.load(at)
        else:
            codes = tl.load(at, mask=(column < panels * stride - k // V.pack)[None, :], other=0.0)
    return codes


@triton.jit
def fetch_ahead(w: Weights, work: Work, k: tl.tensor, ahead: tl.tensor, V: tl.constexpr) -> None:
    """Start the tile's first `ahead` panels from column k on their way. For a matrix without a gate."""
    panels = (w.K + V.panel * V.pack - 1) // (V.panel * V.pack)
    first = k // (V.panel * V.pack)
    ROW_BYTES: tl.constexpr = V.panel * w.stored.codes.dtype.element_ty.primitive_bitwidth // 8
    size = tl.minimum(w.N - work.column, V.weight_rows) * ROW_BYTES
    for panel in range(first, tl.minimum(first + ahead, panels)):
        row = (work.matrix.to(tl.int64) * panels + panel) * w.N + work.column
        fetch_into_l2(w.stored.codes + row * V.panel, size)


@triton.jit
def _unpacked(words: tl.tensor, k: tl.tensor, DTYPE: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """The fields of int32 words that the step at column k needs."""
    RUNS: tl.constexpr = V.depth // V.run
    BITS: tl.constexpr = 32 // V.fields
    if RUNS < V.fields:
        words >>= (k.to(tl.uint32) // V.column_span % V.fields * BITS).to(tl.int32)
    if RUNS == 1:
        fields = words
    elif RUNS == 2 or V.fields == 2:
        fields = tl.join(words, words >> BITS)
    else:
        fields = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24))
    fields = fields.reshape(V.weight_rows, RUNS)
    return fields.to(tl.uint8) if V.fields == 4 else fields.to(tl.int16).to(DTYPE, bitcast=True)


@triton.jit
def load_groups(
    values: tl.tensor,
    tma: tl.tensor_descriptor | None,
    w: Weights,
    work: Work,
    k: tl.tensor,
    DTYPE: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """Group scales or zero points as [weight rows, runs], for `depth` columns from k."""
    SPAN: tl.constexpr = V.column_span * V.fields
    ELEMENTS: tl.constexpr = (V.depth // V.run + V.fields - 1) // V.fields
    if tma is not None:
        first = work.matrix * ((w.K + SPAN - 1) // SPAN) + (k.to(tl.uint32) // SPAN).to(tl.int32)
        loaded = tma.load([first, 0, work.column]).reshape(ELEMENTS, V.weight_rows).T
    else:
        matrix = work.matrix.to(tl.int64)
        column = k + tl.arange(0, ELEMENTS) * (V.run * V.fields)
        if not V.even:
            column = tl.minimum(column, w.K - 1)
        if w.stored.group_index is not None:
            group = tl.load(w.stored.group_index + matrix * w.K + column)
        else:
            group = (column.to(tl.uint32) // SPAN).to(tl.int32) if SPAN else column * 0
        row = scale_row(weight_row(w, work, tl.arange(0, V.weight_rows), V), V)
        start = values + matrix * w.scale_matrix_stride + row * w.scale_row_stride
        loaded = tl.load(start[:, None] + (group * w.scale_group_stride)[None, :])
    if V.fields > 1:
        loaded = _unpacked(loaded, k, DTYPE, V)
    return loaded


@triton.jit
def load_block_scale(w: Weights, work: Work, k: tl.tensor, lane: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The scale of one lane or several, where all columns of a step share it."""
    group = k // V.column_span if V.column_span else 0
    start = w.stored.group_scales + work.matrix.to(tl.int64) * w.scale_matrix_stride
    return tl.load(
        start + scale_row(weight_row(w, work, lane, V), V) * w.scale_row_stride + group * w.scale_group_stride
    )
