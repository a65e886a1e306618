"""The router kernel: top-k, the sort's per-chunk counts, and optionally the input's FP8 quantization."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from moehunt.cases.spec import Routing
from moehunt.kernels.hopper import pdl_wait
from moehunt.kernels.launch import kernel
from moehunt.kernels.quantize.e4m3 import Fp8Quantization, quantize_block
from moehunt.kernels.routing.metadata import RoutingMetadata, write_entries
from moehunt.kernels.routing.sort import empty_counts, scatter
from moehunt.kernels.routing.top_k import choose
from moehunt.kernels.tiles import Tiling, cdiv, next_power_of_2

_WARP, _WARPS = 32, 4
MAX_TOP_K_FOR_FUSED_COUNT = 16  # above this, a program's slots are too large a chunk for the sort
_NO_QUANTIZATION = {"columns": 0, "group_k": 0, "x_stride": 0, "ALIGN": 0, "GROUPS": 0, "WIDTH": 0}


class _MetadataPointers(NamedTuple):
    experts: tl.tensor
    weights: tl.tensor
    row_of_slot: tl.tensor
    slot_of_row: tl.tensor
    schedule: tl.tensor
    counts: tl.tensor


@kernel
def _route(
    logits: tl.tensor,
    biases: tl.tensor | None,
    expert_scale: tl.tensor | None,
    metadata: _MetadataPointers,
    tokens: int,
    experts: int,
    logits_stride: int,
    lanes: int,
    top_k: int,
    groups: int,
    group_size: int,
    kept_groups: int,
    renormalize: int,
    min_sum: float,
    jitter: float,
    scale: float,
    SCORE: tl.constexpr,
    GROUP_SCORE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    TOKENS: tl.constexpr,
    MEMBERS: tl.constexpr,
    FULL: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
    # for `quantize_block`
    x: tl.tensor | None,
    codes: tl.tensor | None,
    scales: tl.tensor | None,
    columns: int,
    group_k: int,
    x_stride: int,
    ALIGN: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each program routes TOKENS tokens and counts their experts. Any further programs quantize x."""
    if FULL:  # without masks, a thread's comparisons do not queue for one predicate register
        group_size, experts = MEMBERS, BLOCK_GROUPS * MEMBERS
    program, routers = tl.program_id(0), (tokens + TOKENS - 1) // TOKENS
    member, choice = tl.arange(0, MEMBERS)[None, None, :], tl.arange(0, BLOCK_TOP_K)[None, None, :]
    expert = tl.arange(0, BLOCK_GROUPS)[None, :, None] * group_size + member
    token = program * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    real, live = (member < group_size) & (expert < experts), token < tokens
    pdl_wait()
    if program < routers:
        z = tl.load(logits + token.to(tl.int64) * logits_stride + expert, mask=live & real, other=0.0)
        counts = metadata.counts + program.to(tl.int64) * lanes
        lane = tl.arange(0, BLOCK_GROUPS * MEMBERS)
        tl.store(counts + lane, 0, mask=lane < lanes)
        bias = None if biases is None else tl.load(biases + expert + token * 0, mask=real, other=0.0)
        ids, weights = choose(
            z.to(tl.float32),
            bias,
            expert,
            real,
            top_k,
            groups,
            kept_groups,
            renormalize,
            min_sum,
            jitter,
            SCORE,
            GROUP_SCORE,
            BLOCK_TOP_K,
        )
        slot, used = token * top_k + choice, live & (choice < top_k)
        if expert_scale is not None:
            weights *= tl.load(expert_scale + ids, mask=used, other=1.0)
        tl.store(metadata.experts + slot, ids, mask=used)
        tl.store(metadata.weights + slot, weights * scale, mask=used)
        if tokens == 1:  # its experts are distinct, so each slot is a tile and nothing needs sorting
            tl.store(metadata.row_of_slot + slot, slot, mask=used)
            tl.store(metadata.slot_of_row + slot, slot, mask=used)
            write_entries(metadata.schedule, slot, ids, slot, 1, used)
            tl.store(metadata.schedule + tl.arange(0, 2), top_k)
        else:
            tl.debug_barrier()  # for the zeros. A `tl.sum` over the warps would take up to half of the time
            tl.atomic_add(counts + ids, 1, mask=used, sem="relaxed", scope="cta")
    elif x is not None:
        quantize_block(
            x, codes, scales, program - routers, tokens, columns, group_k, x_stride, ALIGN, GROUPS, WIDTH
        )


def route(
    logits: Tensor,
    routing: Routing,
    bias: Tensor | None,
    expert_scale: Tensor | None,
    tiling: Tiling,
    *,
    quant: Fp8Quantization | None = None,
    then_sort: bool = True,
) -> RoutingMetadata:
    """Select each token's experts, and sort the slots by expert.

    Without `then_sort`, only `experts` and `weights` of the result are valid. `quant` is run in the same
    launch.
    """
    (tokens, experts), device = logits.shape, logits.device
    grouped = (routing.groups or 1) > 1
    group_size = experts // (routing.groups or 1) if grouped else _WARP
    block_groups, members = next_power_of_2(cdiv(experts, group_size)), next_power_of_2(group_size)
    tokens_per_program = tiling.router(tokens, routing.top_k, block_groups * members)
    metadata = RoutingMetadata.empty(tokens, routing.top_k, experts, tiling.block_ms, device)
    counts = empty_counts(cdiv(tokens, tokens_per_program), experts, device)
    blocks, quant_sizes = (0, _NO_QUANTIZATION) if quant is None else quant.blocks(tiling, _WARPS)
    _route[(len(counts) + blocks,)](
        logits,
        bias,
        expert_scale,
        _MetadataPointers(
            metadata.experts,
            metadata.weights,
            metadata.row_of_slot,
            metadata.slot_of_row,
            metadata.schedule,
            counts,
        ),
        tokens=tokens,
        experts=experts,
        logits_stride=logits.stride(0),
        lanes=counts.shape[1],
        top_k=routing.top_k,
        groups=routing.groups or 1,
        group_size=group_size,
        kept_groups=routing.kept_groups or 1,
        renormalize=int(routing.renormalize),
        min_sum=float(routing.min_sum),
        jitter=float(routing.jitter),
        scale=float(routing.scale),
        SCORE=routing.score,
        GROUP_SCORE=routing.group_score if grouped else None,
        BLOCK_GROUPS=block_groups,
        TOKENS=tokens_per_program,
        MEMBERS=members,
        FULL=experts == block_groups * members,
        BLOCK_TOP_K=next_power_of_2(routing.top_k, minimum=_WARP),
        x=quant and quant.x,
        codes=quant and quant.codes,
        scales=quant and quant.scales,
        **quant_sizes,
        num_warps=_WARPS,
        **tiling.gpu.pdl_options,
    )
    if then_sort and tokens > 1:
        scatter(metadata, counts, experts, tokens_per_program * routing.top_k, tiling)
    return metadata


def weigh(logits: Tensor, ids: Tensor, routing: Routing, tiling: Tiling) -> Tensor:
    """The fp32 weights [tokens, k] of the experts `ids`: the router takes k of their k logits.

    So a softmax is only right if it is renormalized.
    """
    weights = torch.empty(ids.shape, dtype=torch.float32, device=ids.device)
    if len(ids) == 0:
        return weights
    best_first = route(
        logits.gather(1, ids.long()).contiguous(), routing, None, None, tiling, then_sort=False
    )
    return weights.scatter_(1, best_first.experts.view(ids.shape).long(), best_first.weights.view(ids.shape))
