"""The two kernels: gate and up for one slot in each program, and down with the sum over all slots."""

import triton.language as tl

from moehunt.kernels.activation import ActivationParams, gated_activation, swiglu
from moehunt.kernels.combine import add_shared
from moehunt.kernels.gemv.mainloop import (
    Operands,
    ScaleStrides,
    channel_scales,
    dot_products,
    load_weights,
    weight_rows,
)
from moehunt.kernels.hopper import pdl_wait
from moehunt.kernels.launch import kernel


@kernel
def gate_up_gemv(
    at: Operands,
    scale_matrix_stride: int,
    scale_row_stride: int,
    scale_group_stride: int,
    slot_experts: tl.tensor,
    row_of_slot: tl.tensor,
    out: tl.tensor,
    act_params: ActivationParams,
    is_sorted: int,  # x has a row for each slot, since each expert quantized it in its own way
    SWIGLU: tl.constexpr,  # the activation has no options
    V: tl.constexpr,
) -> None:
    """out[row] = act(W[expert] x), for the slot of the grid's second axis."""
    HALF: tl.constexpr = V.block_n // 2
    strides = ScaleStrides(scale_matrix_stride, scale_row_stride, scale_group_stride)
    slot, first = tl.program_id(1), tl.program_id(0) * HALF
    pdl_wait()
    matrix, row = tl.load(slot_experts + slot).to(tl.int64), tl.load(row_of_slot + slot)
    weights = load_weights(at, strides, matrix, first, 0, V)
    scales = channel_scales(at, matrix, weight_rows(at, first, V), V)
    y = dot_products(weights, at, strides, matrix, first, row * is_sorted, V).reshape(V.block_n) * scales
    gate, up = y.reshape(2, HALF).T.split()
    h = swiglu(gate, up) if SWIGLU else gated_activation(gate, up, act_params)
    column = first + tl.arange(0, HALF)
    tl.store(out + row * (at.N // 2) + column, h.to(out.dtype.element_ty), mask=matrix >= 0)


@kernel
def down_gemv(
    at: Operands,
    scale_matrix_stride: int,
    scale_row_stride: int,
    scale_group_stride: int,
    slot_experts: tl.tensor,
    row_of_slot: tl.tensor,
    slot_weights: tl.tensor,
    shared: tl.tensor,
    shared_logits: tl.tensor,
    out: tl.tensor,
    top_k: int,
    weighted: int,
    has_shared: int,
    has_shared_gate: int,
    DTYPE: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """out = sum of weight * W[expert] h[row] over the slots + the shared expert, rounded as in `combine`.

    The routing is two launches old, so the first weights are loaded while the previous kernel still runs.
    """
    strides = ScaleStrides(scale_matrix_stride, scale_row_stride, scale_group_stride)
    first, slot = tl.program_id(0) * V.block_n, tl.arange(0, V.slots * V.per_slot) // V.per_slot
    matrix = tl.load(slot_experts + slot, mask=slot < top_k, other=-1).to(tl.int64)
    row = tl.load(row_of_slot + slot, mask=slot < top_k, other=0)
    weights = load_weights(at, strides, matrix, first, 0, V)

    column, choice = weight_rows(at, first, V)[:, None], tl.arange(0, V.slots)[None, :]
    expert = tl.load(slot_experts + choice, mask=choice < top_k, other=-1).to(tl.int64)
    weight = tl.load(slot_weights + choice, mask=(choice < top_k) & (weighted != 0), other=1.0)
    scales = channel_scales(at, expert, column, V)
    pdl_wait()
    y = dot_products(weights, at, strides, matrix, first, row, V) * scales
    total = tl.sum(weight * y.to(DTYPE).to(tl.float32), 1, keep_dims=True)
    total = add_shared(total, shared + column, shared_logits, True, True, has_shared, has_shared_gate)
    tl.store(out + column, total.to(out.dtype.element_ty))
