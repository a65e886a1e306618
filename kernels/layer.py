"""The whole layer as a sequence of launches. Its arguments have been checked before they get here."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from moehunt.cases.spec import Activation, Routing
from moehunt.kernels import launch
from moehunt.kernels.activate import activate
from moehunt.kernels.combine import combine
from moehunt.kernels.gemm.method import e4m3_span, loop_of
from moehunt.kernels.gemm.projection import project
from moehunt.kernels.quantize.e4m3 import Job
from moehunt.kernels.routing.logits import logits
from moehunt.kernels.routing.metadata import Choices, Plan
from moehunt.kernels.routing.router import MOST_CHOICES_TO_COUNT, route
from moehunt.kernels.routing.sort import sort
from moehunt.kernels.rows import Rows
from moehunt.kernels.tiles import Card, Tiling
from moehunt.kernels.tuning.tile_table import Key, tuned
from moehunt.kernels.weights.stack import Experts, Stack

_MOST_TOKENS_BESIDE_ROUTER = 256  # more are quantized faster by a launch with fewer registers


@dataclass(frozen=True, kw_only=True)
class Layer:
    """out = latent_out(sum of weight * expert(latent_in x)) + sigmoid(shared_gate . x) * shared(x)."""

    routing: Routing
    activation: Activation
    experts: Experts
    expert_map: Tensor | None = None  # int32 [all experts]: the local index, or -1
    selection_bias: Tensor | None = None  # fp32 [all experts]
    expert_scale: Tensor | None = None  # fp32 [all experts]
    shared: Experts | None = None
    shared_gate: Tensor | None = None  # [1, hidden], in fp32 or the layer's dtype
    latent_in: list[Stack] | None = None
    latent_out: list[Stack] | None = None
    tile: str | None = None


def _tiling(card: Card, x: Tensor, top_k: int, layer: Layer) -> Tiling:
    (tokens, hidden), experts = x.shape, layer.experts
    loop = loop_of(experts.up[0], x.dtype, card)
    count = experts.count if layer.expert_map is None else len(layer.expert_map)
    sizes = {"experts": count, "top_k": top_k, "hidden": hidden, "intermediate": experts.down[0].columns}
    pair = None if layer.tile else tuned(Key(gpu=card.model, loop=loop, **sizes), tokens)
    return Tiling(card, layer.tile, tokens, tokens * top_k / count, loop, pair)


def _activated(
    x: Rows, dtype: torch.dtype, experts: Experts, plan: Plan | None, layer: Layer, tiling: Tiling
) -> Rows:
    """act(gate x) * up x, with a row for each place."""
    weighted = plan is not None and layer.routing.weight_on_input
    first = partial(project, x, plan=plan, tiling=tiling, dtype=dtype, stage="up", weighted=weighted)
    if experts.gate is None:
        return first(experts.up, activation=layer.activation, next_stacks=experts.down)
    halves = (first(stacks, out_dtype=torch.float32) for stacks in (experts.gate, experts.up))
    return activate(next(halves), next(halves), layer.activation, dtype, None, tiling)


def _sorted(weights: Tensor, ids: Tensor, scale: float, layer: Layer, tiling: Tiling) -> Plan:
    return sort(weights.contiguous(), ids.contiguous(), scale, layer.expert_map, layer.experts.count, tiling)


def _routed(x: Tensor, router_logits: Tensor, layer: Layer, tiling: Tiling) -> tuple[Plan, Rows]:
    """The plan, and the experts' input: quantized already, if the router's launch could do that."""
    job, rows, span = None, Rows(x), e4m3_span(layer.experts.up, tiling.card)
    if span is not None and layer.experts.gate is None and len(x) <= _MOST_TOKENS_BESIDE_ROUTER:
        job = Job.of(x, span)
        rows = Rows(job.codes, scales=job.scales)
    z, routing = launch.with_adjacent_columns(router_logits), layer.routing
    counted = layer.expert_map is None and routing.top_k <= MOST_CHOICES_TO_COUNT
    plan = route(z, routing, layer.selection_bias, layer.expert_scale, tiling, job=job, then_sort=counted)
    if not counted:
        plan = _sorted(plan.weights.view(len(x), -1), plan.experts.view(len(x), -1), 1.0, layer, tiling)
    return plan, rows


def _experts(
    x: Tensor,
    router_logits: Tensor | None,
    weights: Tensor | None,
    ids: Tensor | None,
    layer: Layer,
    card: Card,
) -> tuple[Rows, Choices]:
    """The routed experts' results, and how they are still to be summed."""
    tiling = _tiling(card, x, layer.routing.top_k if ids is None else ids.shape[1], layer)
    if router_logits is None:
        assert weights is not None and ids is not None
        plan, rows = _sorted(weights, ids, layer.routing.scale, layer, tiling), Rows(x)
    else:
        plan, rows = _routed(x, router_logits, layer, tiling)
    rows = _activated(rows, x.dtype, layer.experts, plan, layer, tiling)  # which frees a quantized input
    y = project(rows, layer.experts.down, plan, tiling, x.dtype, in_parts=True)
    return y, Choices(plan.places, plan.weights)


def run_layer(
    layer: Layer,
    x: Tensor,
    router_logits: Tensor | None,
    weights: Tensor | None,
    ids: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    """The layer on x [tokens, hidden], routed by `router_logits` or else by `weights` and `ids`."""
    card, weighted = launch.card_of(x.device), not layer.routing.weight_on_input
    if len(x) == 0:
        return torch.empty(x.shape, dtype=out_dtype, device=x.device)
    with launch.on_device_of(x):
        x = inner = launch.with_adjacent_columns(x)
        dense = Tiling(card, layer.tile, len(x), rows_per_expert=len(x))
        if layer.latent_in is not None:
            inner = project(Rows(x), layer.latent_in, None, dense, x.dtype).values
        y, plan = Rows(x[:0]), None
        if layer.experts.count > 0:
            y, plan = _experts(inner, router_logits, weights, ids, layer, card)
        if layer.latent_out is not None:
            summed = combine(y, plan, inner, x.dtype, dense, weighted=weighted)
            y, plan = project(Rows(summed), layer.latent_out, None, dense, x.dtype), None

        shared = shared_logits = None
        if layer.shared is not None:
            h = _activated(Rows(x), x.dtype, layer.shared, None, layer, dense)
            shared = project(h, layer.shared.down, None, dense, x.dtype).values
        if layer.shared_gate is not None:
            shared_logits = logits(x, layer.shared_gate, dense)
        return combine(
            y, plan, x, out_dtype, dense, weighted=weighted, shared=shared, shared_logits=shared_logits
        )
