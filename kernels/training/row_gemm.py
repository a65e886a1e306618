"""The grouped GEMMs whose results have one row per slot: the forward's first, and both dgrads."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from moehunt.cases.spec import Activation
from moehunt.kernels.activation import (
    ActivationParams,
    activation_params,
    gated_activation,
    swiglu,
    ungated_activation,
)
from moehunt.kernels.gemm.kernel import locate
from moehunt.kernels.launch import Rows, alignment, kernel, or_empty
from moehunt.kernels.routing.metadata import read_entry
from moehunt.kernels.tiles import Tiling, cdiv
from moehunt.kernels.training import tiles
from moehunt.kernels.training.blocks import (
    Matrix,
    Span,
    column_slices,
    halves,
    load_block,
    load_rows,
    store_block,
)
from moehunt.kernels.training.derivatives import gated_backward, swiglu_backward, ungated_backward
from moehunt.kernels.training.sorted_rows import SortedRows
from moehunt.kernels.training.tiles import ENTRY_ROWS, Gemm

_SILU = Activation()


@dataclass(frozen=True, kw_only=True)
class _Variant:
    """The compile-time parameters, `V` in the kernel."""

    gemm: Gemm
    block_m: int
    block_n: int
    block_k: int
    columns: int  # of the result in one tile: half of block_n where that holds gate and up
    tiles_per_entry: int
    subtiles: int
    tail: bool
    persistent: bool
    align: int
    even_k: bool
    gated: bool
    simple_epilogue: bool  # SwiGLU without options, and in the forward pass no bias and no routing weight

    def __repr__(self) -> str:
        """Triton puts this into its cache key, and into the names of functions."""
        return "_".join(str(value) for value in vars(self).values())


class _Operands(NamedTuple):
    a: Matrix
    token_of_row: tl.tensor | None  # given if `a` has one row per token
    w: tl.tensor
    w_tma: tl.tensor_descriptor | None


class _Epilogue(NamedTuple):
    out: Matrix
    gate: Matrix
    up: Matrix
    grad_gate: Matrix
    grad_up: Matrix
    bias: tl.tensor
    slot_of_row: tl.tensor
    slot_weights: tl.tensor
    dots: tl.tensor
    has_bias: tl.tensor
    weighted: tl.tensor
    act_params: ActivationParams


@triton.jit
def _load_weights(
    operands: _Operands, expert: tl.tensor, k: tl.tensor, column: tl.tensor, N: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """[block_k, block_n]. The forward's weights are stored as [N, K], and a dgrad's as [K, N]."""
    K = operands.a.width
    if operands.w_tma is not None:
        if V.gemm == "up":
            block = operands.w_tma.load([expert, 0, column, k]).reshape(V.block_n, V.block_k).T
        else:
            block = operands.w_tma.load([expert, k, column]).reshape(V.block_k, V.block_n)
    else:
        lane, depth = tl.arange(0, V.block_n), k + tl.arange(0, V.block_k)
        if V.gemm == "up":
            n = column + lane % V.columns
            row = (expert.to(tl.int64) * (V.block_n // V.columns) + lane // V.columns) * N + n
            inside = (n < N)[:, None] & (depth < K)[None, :]
            block = tl.load(operands.w + (row * K)[:, None] + depth[None, :], mask=inside, other=0.0).T
        else:
            weights = Matrix(operands.w + expert.to(tl.int64) * K * N, None, N, N)
            block = load_rows(weights, depth, depth < K, column, V.block_n, False)
    return block


@triton.jit
def _activate(y: tl.tensor, e: _Epilogue, span: Span, column: tl.tensor, V: tl.constexpr) -> None:
    """Store the pre-activations, and the activation of their unrounded values."""
    if V.gated:
        gate, up = halves(y)
        gates = column_slices(gate, V.subtiles)
    else:
        up = y
    ups = column_slices(up, V.subtiles)
    for i in tl.static_range(tl.constexpr(V.subtiles)):
        at = column + i * (V.columns // V.subtiles)
        store_block(e.up, span, at, ups[i])
        if V.gated:
            store_block(e.gate, span, at, gates[i])
            h = (
                swiglu(gates[i], ups[i])
                if V.simple_epilogue
                else gated_activation(gates[i], ups[i], e.act_params)
            )
        else:
            h = ungated_activation(ups[i], e.act_params)
        store_block(e.out, span, at, h)


@triton.jit
def _differentiate(
    y: tl.tensor, weight: tl.tensor, e: _Epilogue, span: Span, column: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Store the pre-activations' gradients and weight * h, for y = grad_out W2. Returns each row's y . h."""
    ROWS: tl.constexpr = y.shape[0]
    COLUMNS: tl.constexpr = V.columns // V.subtiles
    ys, dot = column_slices(y, V.subtiles), tl.zeros((ROWS,), tl.float32)
    next_up = load_block(e.up, span, 0, column, ROWS, COLUMNS, False)
    next_gate = load_block(e.gate, span, 0, column, ROWS, COLUMNS, False) if V.gated else next_up
    for i in tl.static_range(tl.constexpr(V.subtiles)):
        at, grad = column + i * COLUMNS, ys[i] * weight[:, None]
        gate, up = next_gate.to(tl.float32), next_up.to(tl.float32)
        if i + 1 < V.subtiles:  # the compiler cannot move these loads above the stores
            next_up = load_block(e.up, span, 0, at + COLUMNS, ROWS, COLUMNS, False)
            if V.gated:
                next_gate = load_block(e.gate, span, 0, at + COLUMNS, ROWS, COLUMNS, False)
        if V.gated:
            if V.simple_epilogue:
                h, grad_gate, grad_up = swiglu_backward(gate, up, grad)
            else:
                h, grad_gate, grad_up = gated_backward(gate, up, grad, e.act_params)
            store_block(e.grad_gate, span, at, grad_gate)
        else:
            h, grad_up = ungated_backward(up, grad)
        store_block(e.grad_up, span, at, grad_up)
        store_block(e.out, span, at, h * weight[:, None])
        dot += tl.sum(ys[i] * h, 1)
    return dot


@triton.jit
def _run_tile(
    operands: _Operands,
    e: _Epilogue,
    expert: tl.tensor,
    span: Span,
    column: tl.tensor,
    ROWS: tl.constexpr,
    V: tl.constexpr,
) -> None:
    row, live, N = span.first + tl.arange(0, ROWS), tl.arange(0, ROWS) < span.count, e.out.width
    if operands.token_of_row is not None:
        token = tl.load(operands.token_of_row + row, mask=live, other=0)
    slot = tl.load(e.slot_of_row + row, mask=live & e.weighted, other=0)  # the mainloop hides the latency
    weight = tl.load(e.slot_weights + slot, mask=live & e.weighted, other=1.0)
    BLOCK_N: tl.constexpr = V.block_n
    y = tl.zeros((ROWS, BLOCK_N), tl.float32)
    steps = tl.maximum(tl.cdiv(operands.a.width, V.block_k), 1)
    tl.assume(steps > 0)  # with a path around the loop, ptxas may serialize every wgmma
    for step in range(steps):
        k = step * V.block_k
        w = _load_weights(operands, expert, k, column, N, V)
        if operands.token_of_row is not None:
            a = load_rows(operands.a, token, live, k, V.block_k, V.even_k)
        else:
            a = load_block(operands.a, span, 0, k, ROWS, V.block_k, V.even_k)
        y = tl.dot(a, w, y, "ieee")

    if V.gemm == "up":
        if not V.simple_epilogue:
            lane = tl.arange(0, V.block_n)
            n = column + lane % V.columns
            at = (expert.to(tl.int64) * (V.block_n // V.columns) + lane // V.columns) * N + n
            y = y * weight[:, None] + tl.load(e.bias + at, mask=(n < N) & e.has_bias, other=0.0)[None, :]
        _activate(y, e, span, column, V)
    elif V.gemm == "down_dgrad":
        dot = _differentiate(y, weight, e, span, column, V)
        at = slot.to(tl.int64) * tl.cdiv(N, V.columns) + column // V.columns
        tl.store(e.dots + at, dot, mask=live & e.weighted)
    else:
        ys = column_slices(y, V.subtiles)
        for i in tl.static_range(tl.constexpr(V.subtiles)):
            store_block(e.out, span, column + i * (V.columns // V.subtiles), ys[i])


@kernel
def _row_gemm(
    a: tl.tensor,
    w: tl.tensor,
    out: tl.tensor,
    pre: tl.tensor,
    grad_pre: tl.tensor,
    bias: tl.tensor,
    slot_weights: tl.tensor,
    dots: tl.tensor,
    schedule: tl.tensor,
    slot_of_row: tl.tensor,
    token_of_row: tl.tensor | None,
    act_params: ActivationParams,
    a_tma: tl.tensor_descriptor | None,
    w_tma: tl.tensor_descriptor | None,
    out_tma: tl.tensor_descriptor | None,
    N: int,
    K: int,
    a_stride: int,
    group_size_m: int,
    has_bias: int,
    weighted: int,
    V: tl.constexpr,
) -> None:
    """y[row] = a[row or its token] W[expert], followed by the epilogue of `V.gemm`."""
    N, K, a_stride = N // V.align * V.align, K // V.align * V.align, a_stride // V.align * V.align
    operands = _Operands(Matrix(a, a_tma, a_stride, K), token_of_row, w, w_tma)
    first_up = N if V.gated else 0
    e = _Epilogue(
        Matrix(out, out_tma, N, N),
        Matrix(pre, None, first_up + N, N),
        Matrix(pre + first_up, None, first_up + N, N),
        Matrix(grad_pre, None, first_up + N, N),
        Matrix(grad_pre + first_up, None, first_up + N, N),
        bias,
        slot_of_row,
        slot_weights,
        dots,
        has_bias != 0,
        weighted != 0,
        act_params,
    )
    tiles, columns = tl.load(schedule) * V.tiles_per_entry, (N + V.columns - 1) // V.columns
    if V.persistent:
        for index in tl.range(tl.program_id(0), tiles * columns, tl.num_programs(0), flatten=True):
            tile, column = locate(index, tiles, columns, group_size_m)
            expert, first, count = read_entry(schedule, tile)
            _run_tile(operands, e, expert, Span(first, count), column * V.columns, V.block_m, V)
    elif tl.program_id(0) < tiles * columns:
        tile, column = locate(tl.program_id(0), tiles, columns, group_size_m)
        expert, first, count = read_entry(schedule, tile // V.tiles_per_entry)
        skipped = tile % V.tiles_per_entry * V.block_m
        span = Span(first + skipped, tl.minimum(count - skipped, V.block_m))
        if V.tail and span.count <= V.block_m // 2:
            _run_tile(operands, e, expert, span, column * V.columns, V.block_m // 2, V)
        elif span.count > 0:
            _run_tile(operands, e, expert, span, column * V.columns, V.block_m, V)


def _launch(
    gemm: Gemm,
    source: Rows,
    w: Tensor,
    rows: SortedRows,
    tiling: Tiling,
    activation: Activation = _SILU,
    *,
    pre: Tensor | None = None,
    grad_pre: Tensor | None = None,
    bias: Tensor | None = None,
    weights: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Returns the result [slots, N] and, for a weighted "down_dgrad", y . h as [slots, column tiles]."""
    a = source.values
    K, parts = a.shape[1], 2 if gemm == "up" and activation.gated else 1
    N = w.shape[1] // parts if gemm == "up" else w.shape[2]
    out, gathers = a.new_empty((rows.slots, N)), not source.is_sorted
    align = alignment(N, K, a.stride(0), *(each.data_ptr() for each in (a, w, pre) if each is not None))
    tile = tiles.tile_for(gemm, tiling, a.dtype, align > 1, cdiv(rows.slots, len(w)), N * parts, K)
    columns = tile.block_n // parts
    dots = None
    if gemm == "down_dgrad" and weights is not None:  # zeros, for the slots that have no row
        dots = weights.new_zeros((rows.slots, cdiv(N, columns)))

    a_tma = w_tma = out_tma = None
    if tile.tma and gemm == "up":
        w_tma = TensorDescriptor.from_tensor(w.unflatten(1, (parts, N)), [1, parts, columns, tile.block_k])
    elif tile.tma:
        w_tma = TensorDescriptor.from_tensor(w, [1, tile.block_k, tile.block_n])
    if tile.tma and not gathers:
        a_tma = create_ragged_descriptor(a, [tile.block_m, tile.block_k])
    if tile.tma and tile.persistent:  # the store then overlaps the next tile
        out_tma = create_ragged_descriptor(out, [tile.block_m, columns // tile.subtiles])

    variant = _Variant(
        gemm=gemm,
        block_m=tile.block_m,
        block_n=tile.block_n,
        block_k=tile.block_k,
        columns=columns,
        tiles_per_entry=ENTRY_ROWS // tile.block_m,
        subtiles=tile.subtiles,
        tail=tile.tail,
        persistent=tile.persistent,
        align=align,
        even_k=tile.tma and gathers and K % tile.block_k == 0,
        gated=activation.gated,
        simple_epilogue=activation == _SILU and (gemm != "up" or (bias is None and weights is None)),
    )
    programs = (len(rows.schedule) - 1) * variant.tiles_per_entry * cdiv(N, columns)
    _row_gemm[(min(programs, tiling.gpu.num_sms or programs) if tile.persistent else programs,)](
        a,
        w,
        out,
        out if pre is None else pre,
        out if grad_pre is None else grad_pre,
        or_empty(bias, a.device).float(),
        or_empty(weights, a.device),
        or_empty(dots, a.device),
        rows.schedule,
        rows.slot_of_row,
        rows.token_of_row if gathers else None,
        activation_params(activation),
        a_tma,
        w_tma,
        out_tma,
        N=N,
        K=K,
        a_stride=a.stride(0),
        group_size_m=tile.group_size_m,
        has_bias=int(bias is not None),
        weighted=int(weights is not None),
        V=variant,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out, dots


def up(
    x: Rows,
    w1: Tensor,
    bias: Tensor | None,
    weights: Tensor | None,
    rows: SortedRows,
    activation: Activation,
    tiling: Tiling,
) -> tuple[Tensor, Tensor]:
    """The pre-activations weight * W1 x + bias, and their activation h."""
    pre = w1.new_empty((rows.slots, w1.shape[1]))
    h, _ = _launch("up", x, w1, rows, tiling, activation, pre=pre, bias=bias, weights=weights)
    return pre, h


def down_dgrad(
    grad_out: Rows,
    w2: Tensor,
    pre: Tensor,
    weights: Tensor | None,
    rows: SortedRows,
    activation: Activation,
    tiling: Tiling,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradient of `pre`; weight * h, for W2's gradient; and that of `weights`, apart from W2's bias.

    The last is (grad_out W2) . h, which equals grad_out . (W2 h) and so needs no saved expert outputs.
    """
    # Anomaly mode would find NaN in the rows that are not in use.
    grad_pre = torch.zeros_like(pre) if torch.is_anomaly_enabled() else torch.empty_like(pre)
    weighted_h, dots = _launch(
        "down_dgrad", grad_out, w2, rows, tiling, activation, pre=pre, grad_pre=grad_pre, weights=weights
    )
    return grad_pre, weighted_h, None if dots is None else dots.sum(1)


def up_dgrad(grad_pre: Tensor, w1: Tensor, rows: SortedRows, tiling: Tiling) -> Tensor:
    """grad_pre W1: each slot's term of the hidden states' gradient."""
    return _launch("up_dgrad", Rows(grad_pre, is_sorted=True), w1, rows, tiling)[0]
