"""The backward pass of each forward op in `ops.py`. Importing this module registers them.

The two projections are separate nodes, so autograd frees the pre-activations before W1's gradient is
allocated. The activation's derivative belongs to the down projection, whose dgrad applies it.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from moehunt.kernels.launch import with_unit_column_stride
from moehunt.kernels.training import ops
from moehunt.kernels.training.sorted_rows import SortedRows

Gradients = tuple[Tensor | list[None] | None, ...]


def _keep_top_k(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, _, *ctx.options = inputs
    ctx.save_for_backward(logits, *output)


def _top_k_backward(ctx: Any, grad_weights: Tensor, _: object) -> Gradients:
    logits, weights, ids = ctx.saved_tensors
    return ops.top_k_grad(logits, ids, weights, grad_weights, *ctx.options), None, None, None


def _keep_sort(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.scale = inputs[4]
    ctx.set_materialize_grads(False)


def _sort_backward(ctx: Any, grads: list[Tensor | None]) -> Gradients:
    """The projections already give 0 to the slots that have no local expert."""
    grad = grads[0]
    return grad if grad is None or ctx.scale == 1 else grad * ctx.scale, None, None, None, None, None


def _keep_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, w1, _, weights, rows, _, ctx.tile = inputs
    ctx.save_for_backward(x, w1, weights, *rows)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _up_backward(ctx: Any, grad_pre: Tensor, _: object) -> Gradients:
    (x, w1, weights, *rows), tile = ctx.saved_tensors, ctx.tile
    needs_x, needs_w1, needs_bias, needs_weights = ctx.needs_input_grad[:4]
    routed = SortedRows(*rows)
    grad_x = grad_w1 = grad_bias = grad_weights = None
    if needs_x or needs_weights:
        by_slot = ops.up_dgrad(grad_pre, w1, rows, tile)
        if needs_x:
            grad_x = ops.token_sums(by_slot, x, weights, routed.row_of_slot, tile)
        if needs_weights:
            grad_weights = ops.slot_dots(x, by_slot, routed.row_of_slot, tile).view(weights.shape)
        del by_slot  # before W1's gradient is allocated
    if needs_bias:
        grad_bias = ops.expert_sums(grad_pre, False, None, rows, tile)
    if needs_w1:
        if weights is not None:
            slot = routed.slot_of_row.clamp(0, routed.slots - 1)  # unused rows hold anything
            grad_pre = (grad_pre * weights.view(-1, 1)[slot]).to(x.dtype)
        grad_w1 = ops.wgrad(x, grad_pre, True, rows, tile)
    return grad_x, grad_w1, grad_bias, grad_weights, [None] * len(rows), None, None


def _keep_down(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    pre, _, w2, bias, weights, _, rows, weighted, ctx.activation, ctx.tile, _ = inputs
    ctx.save_for_backward(pre, w2, bias, weights if weighted else None, *rows)


def _down_backward(ctx: Any, grad_out: Tensor) -> Gradients:
    (pre, w2, bias, weights, *rows), tile = ctx.saved_tensors, ctx.tile
    needs_pre, _, needs_w2, needs_bias, needs_weights, needs_addend = ctx.needs_input_grad[:6]
    needs_weights &= weights is not None
    grad = with_unit_column_stride(grad_out.to(pre.dtype))
    grad_pre = grad_w2 = grad_bias = grad_weights = None
    if needs_pre or needs_w2 or needs_weights:
        grad_pre, weighted_h, dots = ops.down_dgrad(grad, w2, pre, weights, rows, ctx.activation, tile)
    if needs_w2:
        grad_w2 = ops.wgrad(grad, weighted_h, False, rows, tile)
    if needs_bias:
        grad_bias = ops.expert_sums(grad_out, True, weights, rows, tile)
    if needs_weights:
        grad_weights = dots
        if bias is not None:
            grad_weights = dots + ops.slot_dots(grad_out, bias, SortedRows(*rows).experts, tile).view(
                dots.shape
            )
    grads = grad_pre if needs_pre else None, None, grad_w2, grad_bias, grad_weights
    return *grads, grad_out if needs_addend else None, [None] * len(rows), None, None, None, None


def _no_second_derivative(*_: object) -> NoReturn:
    raise NotImplementedError("fused_moe has no second derivative")


torch.library.register_autograd(ops.top_k, _top_k_backward, setup_context=_keep_top_k)
torch.library.register_autograd(ops.sort_slots, _sort_backward, setup_context=_keep_sort)
torch.library.register_autograd(ops.up_projection, _up_backward, setup_context=_keep_up)
torch.library.register_autograd(ops.down_projection, _down_backward, setup_context=_keep_down)
for _op in (
    ops.top_k_grad,
    ops.down_dgrad,
    ops.up_dgrad,
    ops.token_sums,
    ops.wgrad,
    ops.expert_sums,
    ops.slot_dots,
):
    torch.library.register_autograd(_op, _no_second_derivative)
