"""The backward pass of each differentiable stage. Each yields the gradient of every float input."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from moehunt.cases.spec import Activation
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.arithmetic.floats import Float
from moehunt.reference.backward.activations import activation_gradients
from moehunt.reference.backward.arithmetic import (
    CHUNK_ELEMENTS,
    GradientBudget,
    Piece,
    RowSums,
    masked,
    selected,
    zeros,
)
from moehunt.reference.backward.routing import logits_gradient
from moehunt.reference.ops.grouped_gemm import GroupedGemm
from moehunt.reference.stages.routing_budget import RouterBudget

_ALL = slice(None)


def _chunks(x: Tensor) -> Iterator[slice]:
    step = max(1, CHUNK_ELEMENTS[x.device.type] // x.shape[1:].numel())
    return (slice(start, start + step) for start in range(0, len(x), step))


def router(budget: RouterBudget, ids: Tensor, grad_output: Tensor, a: GradientBudget) -> Iterator[Piece]:
    """`grad_output` [T, E] has the gradient of each expert's weight, were it chosen."""
    d = a.upstream(grad_output.gather(1, ids))
    if (scale := budget.routing.scale) != 1:
        d = a.product(d, Estimate.exactly(d.value.new_tensor(scale)), roundings=2)
    yield Piece("router_logits", (_ALL,), logits_gradient(budget, ids, d, a))


def permute(topk_ids: Tensor, grad_output: Tensor, a: GradientBudget) -> Iterator[Piece]:
    """`grad_output` [T, k, H] has the gradient of each slot's row."""
    for rows in _chunks(grad_output):
        tokens, choices = (topk_ids[rows] >= 0).nonzero().unbind(1)
        sums = RowSums(grad_output[rows, 0], a.dtype)
        sums.add(Estimate.exactly(grad_output[rows][tokens, choices]), tokens)
        yield Piece("hidden_states", (rows,), sums.total())


def grouped_gemm(gemm: GroupedGemm, grad_output: Tensor, a: GradientBudget) -> Iterator[Piece]:
    """Each gradient is one GEMM, so it is rounded once. Quantized weights have none."""
    shapes = {"w": gemm.w.shape[1:]} if gemm.w_scale is None else {}
    shapes |= {} if gemm.bias is None else {"bias": gemm.bias.shape[1:]}
    for expert, rows in gemm.groups():
        g, x, weight = a.upstream(grad_output[rows]), gemm.x[rows], gemm.weight(expert, a.dtype)
        dx = a.contracted(g, weight, torch.matmul, len(weight.value), equal=a.repeats, rounds_terms=False)
        yield Piece("x", (rows,), dx.rounded(a.dtype, True))
        for name in shapes:
            inputs = Estimate.exactly(x if name == "w" else torch.ones_like(x[:, :1]))
            for part, each in a.of_weights(g, inputs, [len(x)], rounds_terms=False):
                each = each if name == "w" else selected(each, _ALL, _ALL, 0)
                yield Piece(name, (slice(expert, expert + 1), part), each)
    for name, shape in shapes.items():
        yield from zeros(name, (gemm.group_sizes == 0).nonzero()[:, 0], shape)


def activation(gate_up: Tensor, kind: Activation, grad_output: Tensor, a: GradientBudget) -> Iterator[Piece]:
    width = grad_output.shape[1]
    for rows in _chunks(gate_up):
        *gate, up = map(Estimate.exactly, gate_up[rows].split(width, 1))
        halves = activation_gradients(a.upstream(grad_output[rows]), gate[0] if gate else None, up, kind, a)
        for index, each in enumerate(halves):
            yield Piece("gate_up", (rows, slice(index * width, (index + 1) * width)), each)


def combine(
    expert_outputs: Tensor,
    topk_weights: Tensor,
    is_live: Tensor | None,
    scale: float,
    precision: Float,
    grad_output: Tensor,
    a: GradientBudget,
) -> Iterator[Piece]:
    """Both gradients are exactly 0 in a slot that is not live. `precision` is the weights' format."""
    for rows in _chunks(expert_outputs):
        weights = Estimate.exactly(topk_weights[rows].reshape(-1, 1))
        live = torch.ones_like(weights.value).bool() if is_live is None else is_live[rows].reshape(-1, 1)
        y = masked(Estimate.exactly(expert_outputs[rows].flatten(0, 1)), live)
        g = a.upstream(grad_output[rows].repeat_interleave(topk_weights.shape[1], 0))
        if scale != 1:  # it may multiply grad_output, or the weights and so their gradient
            factor = Estimate.exactly(g.value.new_tensor(scale))
            g, weights = a.product(g, factor, roundings=1), weights.rounded(precision, True)
        dy = a.product(g, weights.rounded(a.dtype, True), roundings=1)
        dw = a.dot(g, y).rounded(a.dtype).rounded(precision)
        dw = dw if scale == 1 else dw.rounded(precision).add_error(bound=scale * precision.floor)
        for name, each, like in (("expert_outputs", dy, expert_outputs), ("topk_weights", dw, topk_weights)):
            shaped = partial(torch.reshape, shape=like[rows].shape)
            yield Piece(name, (rows,), masked(each, live).moved(shaped))
