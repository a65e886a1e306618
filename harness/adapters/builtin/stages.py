"""The `triton-stages` target: each launch of the built-in layer by itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from moehunt.cases.fields import OPTIONS
from moehunt.cases.spec import Activation, ActivationKind, GroupScore, Routing, Score
from moehunt.harness.adapters.declaring import require, supporting
from moehunt.kernels import activation as activations
from moehunt.kernels import combine as combining
from moehunt.kernels.api.function import default_group_score
from moehunt.kernels.api.tensor_arguments import ProjectionArguments, weight_stack
from moehunt.kernels.gemm.launcher import project
from moehunt.kernels.gemm.selection import code_dtype, mainloop_of
from moehunt.kernels.launch import Rows, gpu_info
from moehunt.kernels.quantize.e4m3 import Fp8Quantization
from moehunt.kernels.routing.metadata import CombineInputs, RoutingMetadata
from moehunt.kernels.routing.router import route
from moehunt.kernels.routing.sort import sort
from moehunt.kernels.tiles import TILE_NAMES, Tiling

# The layer returns before any launch if there is no token.
_COMMON = {"tokens": {"min": 1}, "knobs": {"tile": [None, *TILE_NAMES]}}
_IDS = {name: OPTIONS[name] for name in ("topk_ids_dtype", "empty_slots", "repeated_ids")}
_ROWS = {"claims": ["independent_tokens", "token_order"]}


def _tiling(tokens: Tensor, tile: str | None, rows_per_expert: float = 1) -> Tiling:
    return Tiling(gpu_info(tokens.device), tile, len(tokens), rows_per_expert)


def _sorted(ids: Tensor, experts: int, tiling: Tiling, expert_map: Tensor | None = None) -> RoutingMetadata:
    local = experts if expert_map is None else max(int(expert_map.max()) + 1, 1)
    return sort(torch.ones(ids.shape, device=ids.device), ids, 1.0, expert_map, local, tiling)


@cache  # for ever, since a CUDA graph may read it
def _indices(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=device)


def _entries(metadata: RoutingMetadata) -> Tensor:
    """The schedule's experts, first rows and sizes, with 0 for the unused tiles."""
    schedule = metadata.schedule
    is_used = _indices(len(schedule) - 1, schedule.device) < schedule[0, 0]
    return schedule[1:, :3].T.where(is_used, 0)


@supporting(**_COMMON, **_ROWS, scoring_func=OPTIONS["scoring_func"])
def router(
    router_logits: Tensor,
    top_k: int,
    scoring_func: Score,
    renormalize: bool,
    num_expert_group: int | None,
    topk_group: int | None,
    group_score: GroupScore | None,
    e_score_correction_bias: Tensor | None,
    routed_scaling_factor: float,
    router_jitter_noise: float,
    tile: str | None,
) -> tuple[Tensor, Tensor]:
    routing = Routing(
        top_k=top_k,
        score=scoring_func,
        renormalize=renormalize,
        groups=num_expert_group,
        kept_groups=topk_group,
        group_score=group_score or default_group_score(e_score_correction_bias),
        scale=routed_scaling_factor,
        jitter=router_jitter_noise,
    )
    tiling = _tiling(router_logits, tile)
    chosen = route(router_logits, routing, e_score_correction_bias, None, tiling, then_sort=False)
    return chosen.weights.view(-1, top_k), chosen.experts.view(-1, top_k)


@dataclass(frozen=True)
class _OneBlockSize(Tiling):
    block_size: int = 0

    @property
    def block_ms(self) -> set[int]:
        return {self.block_size}


@supporting(**_COMMON, **_IDS)
def align(
    topk_ids: Tensor, num_experts: int, block_size: int, expert_map: Tensor | None, tile: str | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The sort's tile schedule, with each tile written out as a padded block."""
    tiling = _OneBlockSize(gpu_info(topk_ids.device), tile, len(topk_ids), block_size=block_size)
    metadata = _sorted(topk_ids, num_experts, tiling, expert_map)
    experts, first_rows, sizes = _entries(metadata)
    within = torch.arange(block_size, device=topk_ids.device)
    is_used = within < sizes[:, None]
    slots = metadata.slot_of_row[(first_rows[:, None] + within).where(is_used, 0)]
    return slots.where(is_used, metadata.slots).flatten(), experts, metadata.schedule[0, :1] * block_size


@supporting(**_COMMON, **_IDS)
def permute(
    hidden_states: Tensor, topk_ids: Tensor, num_experts: int, tile: str | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The sort's two permutations. The GEMM gathers its rows by `slot_of_row`; here torch does."""
    metadata = _sorted(topk_ids, num_experts, _tiling(topk_ids, tile))
    experts, _, sizes = _entries(metadata)
    slots = metadata.slot_of_row.where(_indices(metadata.slots, topk_ids.device) < metadata.schedule[0, 1], 0)
    permuted = hidden_states.index_select(0, slots // topk_ids.shape[1])
    group_sizes = sizes.new_zeros(num_experts).index_add(0, experts, sizes)
    return permuted, metadata.row_of_slot.view(topk_ids.shape), group_sizes


@supporting(
    **_COMMON,
    format=["unquantized", "fp8"],
    input_quant=[None, "fp8_tensor", "fp8_token", "fp8_group"],
    group_size=[None, 64, 128],  # the layer dequantizes narrower blocks first
    claims=["weight_updates"],
)
def grouped_gemm(
    x: Tensor,
    w: Tensor,
    group_sizes: Tensor,
    bias: Tensor | None,
    x_scale: Tensor | None,
    w_scale: Tensor | None,
    out_dtype: torch.dtype | None,
    tile: str | None,
    block_shape: Sequence[int] | None = None,  # without a default it would get only block scales
) -> Tensor:
    blocks, gpu = None if block_shape is None else list(block_shape), gpu_info(x.device)
    stack = weight_stack(ProjectionArguments(1, w, bias, w_scale, None), True, True, blocks)
    require(x_scale is None or code_dtype(stack, gpu), "this GPU does not multiply in FP8")
    dtype = x.dtype if x_scale is None else out_dtype or torch.bfloat16
    tiling = Tiling(gpu, tile, len(x), len(x) / len(w), mainloop_of(stack, dtype, gpu))
    ids = torch.repeat_interleave(group_sizes, output_size=len(x))[:, None]
    rows = Rows(x, True, None if x_scale is None else x_scale.expand(len(x), -1).contiguous())
    metadata = _sorted(ids, len(w), tiling)
    # On sorted rows the GEMM reads the schedule early, since in the layer another launch follows the sort.
    metadata.weights[:1].fill_(1)
    return project(rows, [stack], metadata, tiling, dtype, out_dtype=out_dtype).values


@supporting(**_COMMON, **_ROWS, activation=["silu", "gelu", "gelu_tanh"])  # relu2 is in the GEMM alone
def activation(
    gate_up: Tensor,
    activation: ActivationKind,
    swiglu_limit: float | None,
    swiglu_alpha: float | None,
    swiglu_beta: float | None,
    quant_group_size: int | None,
    tile: str | None,
) -> Tensor | tuple[Tensor, Tensor]:
    gate, up = map(Rows, gate_up.chunk(2, dim=1))
    spec = Activation(kind=activation, limit=swiglu_limit, alpha=swiglu_alpha or 1.0, beta=swiglu_beta or 0.0)
    result = activations.activate(gate, up, spec, gate_up.dtype, quant_group_size, _tiling(gate_up, tile))
    return result.values if result.scales is None else (result.values, result.scales)


@supporting(**_COMMON, **_ROWS)
def quantize(x: Tensor, quant_group_size: int, tile: str | None) -> tuple[Tensor, Tensor]:
    quantization = Fp8Quantization.of(x, quant_group_size)
    quantization.run(_tiling(x, tile))
    return quantization.codes, quantization.scales


def _summed(expert_outputs: Tensor, inputs: CombineInputs, tiling: Tiling) -> Tensor:
    y, like_output = Rows(expert_outputs.flatten(0, 1)), expert_outputs[:, 0]
    return combining.combine(y, inputs, like_output, expert_outputs.dtype, tiling, weighted=True)


@supporting(**_COMMON)
def weighted_sum(expert_outputs: Tensor, topk_weights: Tensor, tile: str | None) -> Tensor:
    """The last launch alone, which is what a benchmark should time."""
    inputs = CombineInputs(_indices(topk_weights.numel(), topk_weights.device), topk_weights.flatten())
    return _summed(expert_outputs, inputs, _tiling(topk_weights, tile))


@supporting(**_COMMON, **_IDS, **_ROWS, topk_weights_dtype=OPTIONS["topk_weights_dtype"])
def combine(
    expert_outputs: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    routed_scaling_factor: float,
    tile: str | None,
) -> Tensor:
    """The sort scales the weights and drops the slots of other ranks. The rows stay in their slots' order."""
    tiling, experts = _tiling(topk_ids, tile), int((topk_ids if expert_map is None else expert_map).max()) + 1
    metadata = sort(topk_weights, topk_ids, routed_scaling_factor, expert_map, max(experts, 1), tiling)
    rows = _indices(metadata.slots, topk_ids.device).where(metadata.row_of_slot >= 0, -1)
    return _summed(expert_outputs, CombineInputs(rows, metadata.weights), tiling)


ENTRIES = (router, align, permute, grouped_gemm, activation, quantize, weighted_sum, combine)
