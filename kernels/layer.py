"""The whole layer as a sequence of launches. Its arguments have been checked before they get here."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moehunt.cases.spec import Activation, Routing
from moehunt.kernels import launch
from moehunt.kernels.activation import activate
from moehunt.kernels.combine import combine
from moehunt.kernels.logits import logits
from moehunt.kernels.projection import project
from moehunt.kernels.quantize import Rows
from moehunt.kernels.router import route
from moehunt.kernels.sort import Plan, sort
from moehunt.kernels.tiles import Tiling
from moehunt.kernels.weights import Experts, Stack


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


def _mlp(x: Tensor, experts: Experts, plan: Plan | None, layer: Layer, tiling: Tiling) -> Tensor:
    """down(act(gate x) * up x), with a row for each slot."""
    weighted = plan is not None and layer.routing.weight_on_input
    if experts.gate is None:
        h = project(Rows(x), experts.up, plan, tiling, activation=layer.activation, weighted=weighted)
    else:
        gate = project(Rows(x), experts.gate, plan, tiling, weighted=weighted, dtype=torch.float32)
        up = project(Rows(x), experts.up, plan, tiling, weighted=weighted, dtype=torch.float32)
        h = Rows(activate(gate.values, up.values, layer.activation, x.dtype, tiling), up.per_slot)
    return project(h, experts.down, plan, tiling).values


def _routed(
    x: Tensor, weights: Tensor, ids: Tensor, layer: Layer, tiling: Tiling
) -> tuple[Tensor, Plan | None]:
    """The routed experts' results, and the plan by which they are still to be summed."""
    if layer.latent_in is not None:
        x = project(Rows(x), layer.latent_in, None, tiling).values
    y, plan = x[:0], None
    if layer.experts.count > 0:
        plan = sort(weights, ids, layer.routing.scale, layer.expert_map, layer.experts.count, tiling)
        y = _mlp(x, layer.experts, plan, layer, tiling)
    if layer.latent_out is None:
        return y, plan
    summed = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    combine(y, plan, summed, tiling, weighted=not layer.routing.weight_on_input)
    return project(Rows(summed), layer.latent_out, None, tiling).values, None


def run_layer(
    layer: Layer,
    x: Tensor,
    router_logits: Tensor | None,
    weights: Tensor | None,
    ids: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    """The layer on x [tokens, hidden], routed by `router_logits` or else by `weights` and `ids`."""
    tiling = Tiling(launch.card_of(x.device), layer.tile)
    out = torch.empty(x.shape, dtype=out_dtype, device=x.device)
    if len(x) == 0:
        return out
    with launch.on_device_of(x):
        x = launch.with_adjacent_columns(x)
        if router_logits is not None:
            router_logits = launch.with_adjacent_columns(router_logits)
            weights, ids = route(
                router_logits, layer.routing, layer.selection_bias, layer.expert_scale, tiling
            )
        assert weights is not None and ids is not None
        y, plan = _routed(x, weights.contiguous(), ids.contiguous(), layer, tiling)

        shared = shared_logits = None
        if layer.shared is not None:
            shared = _mlp(x, layer.shared, None, layer, tiling)
        if layer.shared_gate is not None:
            shared_logits = logits(x, layer.shared_gate, tiling)
        weighted = not layer.routing.weight_on_input
        return combine(y, plan, out, tiling, weighted=weighted, shared=shared, shared_logits=shared_logits)
