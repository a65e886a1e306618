"""Each step of training as a custom op, with the shapes of its results for `torch.compile`.

An op takes only tensors and scalars. So `rows` is a `SortedRows` as a list, and options are JSON.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import msgspec
import torch
from torch import Tensor

from moehunt.cases.spec import Activation, Routing
from moehunt.kernels import launch
from moehunt.kernels.api.custom_ops import register
from moehunt.kernels.combine import SharedExpert, combine
from moehunt.kernels.gemm.launcher import project
from moehunt.kernels.launch import Rows, with_unit_column_stride
from moehunt.kernels.routing.metadata import CombineInputs
from moehunt.kernels.routing.router import route
from moehunt.kernels.routing.sort import sort
from moehunt.kernels.training import reductions, router, row_gemm, weight_gemm
from moehunt.kernels.training.sorted_rows import TOKEN_PADDING, SortedRows, sorted_rows
from moehunt.kernels.training.tiles import ENTRY_ROWS, TrainingTiling
from moehunt.kernels.weights.stack import Format, WeightStack


def _op(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Turns a function into `torch.ops.moehunt.<its name>`, run on the device of its first argument."""

    def define(function: Callable[..., Any]) -> Any:
        @wraps(function)
        def on_device(*arguments: Any) -> Any:
            with launch.on_device_of(arguments[0]):
                return function(*arguments)

        register(function.__name__, on_device, fake)
        return getattr(torch.ops.moehunt, function.__name__).default

    return define


def _tiling(by_token: Tensor, tile: str | None, rows_per_expert: float = 0) -> TrainingTiling:
    return TrainingTiling(launch.gpu_info(by_token.device), tile, len(by_token), rows_per_expert)


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _integers(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.int32)


def _fake_top_k(logits: Tensor, _: object, routing: str, __: object) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], msgspec.json.decode(routing, type=Routing).top_k
    return _floats(logits, *shape), _integers(logits, *shape)


@_op(_fake_top_k)
def top_k(logits: Tensor, bias: Tensor | None, routing: str, tile: str | None) -> tuple[Tensor, Tensor]:
    options = msgspec.json.decode(routing, type=Routing)
    if len(logits) == 0:
        return _fake_top_k(logits, bias, routing, tile)
    routed = route(
        with_unit_column_stride(logits), options, bias, None, _tiling(logits, tile), then_sort=False
    )
    return routed.weights.view(len(logits), -1), routed.experts.view(len(logits), -1)


@_op(lambda logits, *_: logits.new_empty(logits.shape))
def top_k_grad(
    logits: Tensor, ids: Tensor, weights: Tensor, grad_weights: Tensor, routing: str, tile: str | None
) -> Tensor:
    if len(logits) == 0:
        return logits.new_empty(logits.shape)
    options, z = msgspec.json.decode(routing, type=Routing), with_unit_column_stride(logits)
    return router.logits_grad(z, ids, weights, grad_weights.contiguous(), options, _tiling(logits, tile))


def _fake_sort_slots(weights: Tensor, ids: Tensor, _: object, experts: int, *__: object) -> list[Tensor]:
    slots = ids.numel()
    entries = (slots + torch.sym_min(experts, slots) * (ENTRY_ROWS - 1)) // ENTRY_ROWS
    shapes = (slots,), (slots,), (slots,), (1 + entries, 4), (slots + TOKEN_PADDING,), (experts, 2)
    return [_floats(weights, *weights.shape), *(_integers(ids, *shape) for shape in shapes)]


@_op(_fake_sort_slots)
def sort_slots(
    weights: Tensor, ids: Tensor, expert_map: Tensor | None, experts: int, scale: float, tile: str | None
) -> list[Tensor]:
    """The fp32 weights times `scale`, with 0 in the slots that have no local expert, and then `rows`."""
    metadata = sort(weights.contiguous(), ids.contiguous(), scale, expert_map, experts, _tiling(ids, tile))
    return [metadata.weights.view(ids.shape), *sorted_rows(metadata, ids.shape[1], experts)]


def _fake_up(
    x: Tensor, w1: Tensor, _: object, __: object, rows: list[Tensor], activation: str, ___: object
) -> Any:
    slots, parts = rows[0].shape[0], 2 if msgspec.json.decode(activation, type=Activation).gated else 1
    return x.new_empty((slots, w1.shape[1])), x.new_empty((slots, w1.shape[1] // parts))


@_op(_fake_up)
def up_projection(
    x: Tensor,
    w1: Tensor,
    bias: Tensor | None,
    weights: Tensor | None,
    rows: Sequence[Tensor],
    activation: str,
    tile: str | None,
) -> tuple[Tensor, Tensor]:
    options = msgspec.json.decode(activation, type=Activation)
    return row_gemm.up(
        Rows(with_unit_column_stride(x)), w1, bias, weights, SortedRows(*rows), options, _tiling(x, tile)
    )


@_op(
    lambda pre, h, w2, bias, weights, *others: h.new_empty((weights.shape[0], w2.shape[1]), dtype=others[-1])
)
def down_projection(
    pre: Tensor,
    h: Tensor,
    w2: Tensor,
    bias: Tensor | None,
    weights: Tensor,
    addend: Tensor | None,
    rows: Sequence[Tensor],
    weighted: bool,
    activation: str,
    tile: str | None,
    out_dtype: torch.dtype,
) -> Tensor:
    """addend + the sum of weight * (W2 h + bias) over each token's slots. `pre` is for the backward pass."""
    tiling, metadata = _tiling(weights, tile, len(h) / len(w2)), SortedRows(*rows).metadata(weights)
    stack = WeightStack(format=Format(), columns=w2.shape[2], codes=w2[:, None], bias=bias)
    y = project(Rows(h, is_sorted=True), [stack], metadata, tiling, h.dtype)
    like = h.new_empty(()).expand(len(weights), w2.shape[1])
    slots = CombineInputs(metadata.row_of_slot, metadata.weights)
    return combine(y, slots, like, out_dtype, tiling, weighted=weighted, shared=SharedExpert(addend))


def _fake_down_dgrad(_: object, w2: Tensor, pre: Tensor, weights: Tensor | None, *__: object) -> Any:
    grad_weights = _floats(pre, 0) if weights is None else _floats(pre, *weights.shape)
    return pre.new_empty(pre.shape), pre.new_empty((pre.shape[0], w2.shape[2])), grad_weights


@_op(_fake_down_dgrad)
def down_dgrad(
    grad_out: Tensor,
    w2: Tensor,
    pre: Tensor,
    weights: Tensor | None,
    rows: Sequence[Tensor],
    activation: str,
    tile: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    options, tiling = msgspec.json.decode(activation, type=Activation), _tiling(grad_out, tile)
    grad_pre, weighted_h, dots = row_gemm.down_dgrad(
        Rows(with_unit_column_stride(grad_out)), w2, pre, weights, SortedRows(*rows), options, tiling
    )
    return grad_pre, weighted_h, _floats(pre, 0) if dots is None else dots.view(len(grad_out), -1)


@_op(lambda grad_pre, w1, *_: grad_pre.new_empty((grad_pre.shape[0], w1.shape[2])))
def up_dgrad(grad_pre: Tensor, w1: Tensor, rows: Sequence[Tensor], tile: str | None) -> Tensor:
    return row_gemm.up_dgrad(grad_pre, w1, SortedRows(*rows), _tiling(grad_pre, tile))


@_op(lambda values, x, *_: x.new_empty(x.shape))
def token_sums(
    values: Tensor, x: Tensor, weights: Tensor | None, row_of_slot: Tensor, tile: str | None
) -> Tensor:
    """The sum of weight * values over each token's rows, with the shape and the dtype of x."""
    slots = CombineInputs(row_of_slot, launch.or_empty(weights, x.device))
    return combine(
        Rows(values, is_sorted=True), slots, x, x.dtype, _tiling(x, tile), weighted=weights is not None
    )


def _fake_wgrad(a: Tensor, b: Tensor, transposed: bool, rows: list[Tensor], _: object) -> Tensor:
    return a.new_empty((rows[-1].shape[0], *(a.shape[1], b.shape[1])[:: -1 if transposed else 1]))


@_op(_fake_wgrad)
def wgrad(a: Tensor, b: Tensor, transposed: bool, rows: Sequence[Tensor], tile: str | None) -> Tensor:
    by_token = with_unit_column_stride(a)
    return weight_gemm.wgrad(by_token, b, SortedRows(*rows), _tiling(a, tile), transposed=transposed)


@_op(lambda values, _, __, rows, ___: _floats(values, rows[-1].shape[0], values.shape[1]))
def expert_sums(
    values: Tensor, by_token: bool, weights: Tensor | None, rows: Sequence[Tensor], tile: str | None
) -> Tensor:
    values = with_unit_column_stride(values)
    return reductions.expert_sums(values, by_token, weights, SortedRows(*rows), _tiling(values, tile))


@_op(lambda by_token, _, index, __: _floats(by_token, index.shape[0]))
def slot_dots(by_token: Tensor, table: Tensor, index: Tensor, tile: str | None) -> Tensor:
    return reductions.slot_dots(with_unit_column_stride(by_token), table, index, _tiling(by_token, tile))
