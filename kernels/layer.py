"""The whole layer as a sequence of launches. `api/` has already checked the arguments."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from msgspec import structs
from torch import Tensor

from moehunt.cases.spec import Activation, Routing
from moehunt.kernels import launch
from moehunt.kernels.activation import activate
from moehunt.kernels.combine import NO_SHARED_EXPERT, SharedExpert, combine
from moehunt.kernels.gemm.launcher import project
from moehunt.kernels.gemm.selection import e4m3_group_k, gemv_stages, mainloop_of, specializable
from moehunt.kernels.gemv import launcher as gemv
from moehunt.kernels.launch import Rows
from moehunt.kernels.quantize.e4m3 import Fp8Quantization
from moehunt.kernels.routing.logits import logits
from moehunt.kernels.routing.metadata import CombineInputs, RoutingMetadata
from moehunt.kernels.routing.router import MAX_TOP_K_FOR_FUSED_COUNT, route
from moehunt.kernels.routing.sort import sort
from moehunt.kernels.tiles import GpuInfo, Tiling
from moehunt.kernels.tuning.tile_table import Key, tuned
from moehunt.kernels.weights.stack import Experts, WeightStack

_MAX_TOKENS_FOR_FUSED_QUANTIZATION = 1024  # above this, a separate launch with fewer registers is faster


@dataclass(frozen=True, kw_only=True)
class Layer:
    """out = latent_out(sum of weight * expert(latent_in x)) + sigmoid(shared_gate . x) * shared(x)."""

    routing: Routing
    activation: Activation
    experts: Experts
    expert_map: Tensor | None = None  # int32 [all experts]: the local index, or -1
    selection_bias: Tensor | None = None  # fp32 [all experts]
    expert_scale: Tensor | None = None  # fp32 [all experts]
    # Where this rank adds the zero experts: the first of their ids, which run to the end of `expert_map`.
    first_zero_expert: int | None = None
    shared: Experts | None = None
    shared_activation: Activation | None = None  # None: as the routed experts
    shared_gate: Tensor | None = None  # [1, hidden], in fp32 or the layer's dtype
    latent_in: list[WeightStack] | None = None
    latent_out: list[WeightStack] | None = None
    tile: str | None = None


def _tiling(gpu: GpuInfo, x: Tensor, top_k: int, layer: Layer) -> Tiling:
    """The tiles for the routed experts: a tuned table entry if there is one, and else the defaults."""
    (tokens, hidden), experts = x.shape, layer.experts
    loop = mainloop_of(experts.up[0], x.dtype, gpu)
    count = experts.count if layer.expert_map is None else len(layer.expert_map)
    sizes = {"experts": count, "top_k": top_k, "hidden": hidden, "intermediate": experts.down[0].columns}
    pair = None if layer.tile else tuned(Key(gpu=gpu.model, loop=loop, **sizes), tokens)
    plain_gate = experts.gate is None and layer.activation.gated and not layer.routing.weight_on_input
    up = experts.up if plain_gate else []
    specialized = specializable(x, up, experts.down, loop, gpu)
    # The down GEMV ends the layer, so it cannot precede a latent projection.
    gemvs = gemv_stages(x, top_k, up, experts.down if layer.latent_out is None else [], loop, gpu)
    return Tiling(gpu, layer.tile, tokens, tokens * top_k / count, loop, pair, specialized, gemvs)


def _gate_up(
    x: Rows,
    dtype: torch.dtype,
    experts: Experts,
    metadata: RoutingMetadata | None,
    layer: Layer,
    tiling: Tiling,
) -> Rows:
    """The first GEMM and the activation: act(gate x) * up x."""
    if metadata is not None and tiling.gemv("up"):
        return gemv.gate_up(x, experts.up[0], metadata, layer.activation, tiling, dtype)
    weighted = metadata is not None and layer.routing.weight_on_input
    first = partial(project, x, metadata=metadata, tiling=tiling, dtype=dtype, stage="up", weighted=weighted)
    if experts.gate is None:
        return first(experts.up, activation=layer.activation, next_stacks=experts.down)
    halves = (first(stacks, out_dtype=torch.float32) for stacks in (experts.gate, experts.up))
    return activate(next(halves), next(halves), layer.activation, dtype, None, tiling)


def _sort_by_expert(
    weights: Tensor, ids: Tensor, scale: float, layer: Layer, tiling: Tiling
) -> RoutingMetadata:
    return sort(weights.contiguous(), ids.contiguous(), scale, layer.expert_map, layer.experts.count, tiling)


def _route(x: Tensor, router_logits: Tensor, layer: Layer, tiling: Tiling) -> tuple[RoutingMetadata, Rows]:
    """Top-k and the sort. Also returns the experts' input, in FP8 if the router kernel quantized it."""
    quant, rows, group_k = None, Rows(x), e4m3_group_k(layer.experts.up, tiling.gpu)
    if group_k is not None and layer.experts.gate is None and len(x) <= _MAX_TOKENS_FOR_FUSED_QUANTIZATION:
        quant = Fp8Quantization.of(x, group_k)
        rows = Rows(quant.codes, scales=quant.scales)
    z, routing = launch.with_unit_column_stride(router_logits), layer.routing
    router_counts = layer.expert_map is None and routing.top_k <= MAX_TOP_K_FOR_FUSED_COUNT
    metadata = route(
        z, routing, layer.selection_bias, layer.expert_scale, tiling, quant=quant, then_sort=router_counts
    )
    if not router_counts:
        metadata = _sort_by_expert(
            metadata.weights.view(len(x), -1), metadata.experts.view(len(x), -1), 1.0, layer, tiling
        )
    return metadata, rows


def _activations(
    x: Tensor,
    router_logits: Tensor | None,
    weights: Tensor | None,
    ids: Tensor | None,
    layer: Layer,
    tiling: Tiling,
) -> tuple[Rows, RoutingMetadata]:
    """Route x. Returns the down projection's input in expert order."""
    if router_logits is None:
        assert weights is not None and ids is not None
        metadata, rows = _sort_by_expert(weights, ids, layer.routing.scale, layer, tiling), Rows(x)
    else:
        metadata, rows = _route(x, router_logits, layer, tiling)
    h = _gate_up(rows, x.dtype, layer.experts, metadata, layer, tiling)
    prepares_input = any(each.format.inputs or each.column_order is not None for each in layer.experts.down)
    if not (prepares_input or tiling.gemv("down")):  # nothing reads them again, and the peak memory is ahead
        metadata = replace(metadata, experts=launch.or_empty(None, x.device, torch.int32))
    return h, metadata


def _shared_expert(x: Tensor, layer: Layer, dense: Tiling) -> SharedExpert:
    if layer.shared is None:
        return NO_SHARED_EXPERT
    own = replace(layer, activation=layer.shared_activation) if layer.shared_activation else layer
    h = _gate_up(Rows(x), x.dtype, layer.shared, None, own, dense)
    values = project(h, layer.shared.down, None, dense, x.dtype).values
    return SharedExpert(values, None if layer.shared_gate is None else logits(x, layer.shared_gate, dense))


def _zero_experts(x: Tensor, weights: Tensor, ids: Tensor, layer: Layer) -> Tensor:
    """x times the routing weights of the zero experts that each token chose."""
    assert layer.first_zero_expert is not None and layer.expert_map is not None
    chosen = (ids >= layer.first_zero_expert) & (ids < len(layer.expert_map))
    total = torch.where(chosen, weights.float(), 0).sum(1, keepdim=True) * layer.routing.scale
    return (x * total).to(x.dtype).contiguous()


def run_layer(
    layer: Layer,
    x: Tensor,
    router_logits: Tensor | None,
    weights: Tensor | None,
    ids: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    """The layer on x [tokens, hidden], routed by `router_logits` or else by `weights` and `ids`."""
    gpu, weighted = launch.gpu_info(x.device), not layer.routing.weight_on_input
    if len(x) == 0:
        return torch.empty(x.shape, dtype=out_dtype, device=x.device)
    with launch.on_device_of(x):
        x = inner = launch.with_unit_column_stride(x)
        dense = Tiling(gpu, layer.tile, len(x), rows_per_expert=len(x))
        if layer.latent_in is not None:
            inner = project(Rows(x), layer.latent_in, None, dense, x.dtype).values
        zero = None
        if layer.first_zero_expert is not None:
            if router_logits is not None:  # the sort would drop the ids that are not local
                z, unscaled = (
                    launch.with_unit_column_stride(router_logits),
                    structs.replace(layer.routing, scale=1.0),
                )
                routed = route(z, unscaled, layer.selection_bias, layer.expert_scale, dense, then_sort=False)
                router_logits, weights, ids = (
                    None,
                    routed.weights.view(len(x), -1),
                    routed.experts.view(len(x), -1),
                )
            assert weights is not None and ids is not None and layer.shared is None
            zero = SharedExpert(_zero_experts(x, weights, ids, layer))
        y, slots = Rows(x[:0]), None
        if layer.experts.count > 0:
            tiling = _tiling(gpu, inner, layer.routing.top_k if ids is None else ids.shape[1], layer)
            h, metadata = _activations(inner, router_logits, weights, ids, layer, tiling)
            if tiling.gemv("down"):
                down, shared = layer.experts.down[0], zero or _shared_expert(x, layer, dense)
                return gemv.down_and_combine(
                    h, down, metadata, shared, tiling, x.dtype, out_dtype, weighted=weighted
                )
            y = project(h, layer.experts.down, metadata, tiling, x.dtype, allow_split_k=True)
            slots = CombineInputs(metadata.row_of_slot, metadata.weights)
            del h, metadata  # before the output is allocated
        if layer.latent_out is not None:
            summed = combine(y, slots, inner, x.dtype, dense, weighted=weighted)
            y, slots = project(Rows(summed), layer.latent_out, None, dense, x.dtype), None
        shared = zero or _shared_expert(x, layer, dense)
        return combine(y, slots, x, out_dtype, dense, weighted=weighted, shared=shared)
